"""What a settled plan is said to gain, and the figures for a logger."""

import dataclasses
import json
import re

import pytest
import torch
from torch import nn

import recoup
from recoup import profiles
from recoup.profiles import Link, Policy, gain
from recoup.stats import Stats
from support.commands import PROFILE_V2


def told(links, slowdown=1):
    """Of a step with a quarter of the room between its floor and keeping everything."""
    profile = profiles.load(PROFILE_V2).with_weights("keep")
    profile = dataclasses.replace(profile, links=links, home=None)
    least, most = (profile.plan(Policy(name)).peak_bytes for name in ("full", "none"))
    plan = profile.plan(Policy(), (3 * least + most) // 4)
    fates = (plan.kept_bytes, plan.recomputed_bytes, plan.offloaded_bytes)
    stats = Stats(plan.peak_bytes, plan.peak_bytes, *fates, 0, 0, 0, (), 0, 0, 0, 9)
    text = "\n".join(gain.describe(profile, stats, 0, slowdown * plan.seconds))
    return text, plan.seconds, profile.plan(Policy("full")).seconds


@pytest.mark.parametrize("slowdown", [1, 3])
def test_the_gain_is_a_share_of_the_time_that_was_measured(slowdown):
    text, seconds, full_seconds = told((), slowdown)
    share = (full_seconds - seconds) / (full_seconds + (slowdown - 1) * seconds)
    assert share > 0.01
    assert f"predicted to be {share:.0%} less time than full checkpointing" in text


def test_more_room_is_suggested_only_where_it_saves_over_a_twentieth():
    def places(*arguments):
        return re.findall(r"Offloading .* to (RAM|a drive)", told(*arguments)[0])

    small, large = (Link("host", count, 1e15, 1e15) for count in (1, 2**40))
    assert "RAM" in places((small,))
    assert places((large,)) == places((small,), 100) == []
    assert places((dataclasses.replace(small, name="disk"),)) == ["a drive"]


def test_stats_are_flat_numbers_for_a_logger():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    handle = recoup.apply(model, policy="full")
    model(torch.randn(4, 8)).sum().backward()
    stats = handle.stats()
    figures = json.loads(json.dumps(stats.to_dict()))
    assert {type(value) for value in figures.values()} == {int, float}
    assert (figures["steps"], figures["recomputed_bytes"]) == (1, stats.recomputed_bytes)
    assert set(vars(stats)) - set(figures) == {"blocks"}
