"""What a running plan has chosen, and what the simulator says it gains."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..settings import format_bytes
from ..stats import Stats, describe_fates
from . import compare
from .profile import MOST_BYTES, USUAL_DISK_RATE, Link, Plan, Policy, Profile

#: The share of a step that more RAM or a drive must save to be worth a line.
_WORTH_TELLING = 0.05


def describe(profile: Profile, stats: Stats, weights_bytes: int, seconds: float) -> Iterator[str]:
    """`seconds` is what a pass was measured to take.

    `weights_bytes` are on the device. The profile's plans count them, and `stats` does not.
    """
    # A GPU's plans stay below the budget by what its allocator loses, which no profile records.
    limit_bytes = stats.predicted_peak_bytes + weights_bytes
    plan, kept = profile.plan(profile.policy, limit_bytes), profile.with_weights("keep")
    if stats.recomputed_bytes or stats.offloaded_bytes or stats.streamed_bytes:
        plain_bytes = kept.memory.held_bytes + kept.plan(Policy("none")).peak_bytes
        yield f"Keeping every activation would take about {format_bytes(plain_bytes)} in all."
        yield f"So {describe_fates(stats)}."
    else:
        yield f"It keeps all {format_bytes(stats.kept_bytes)} of activations, and recomputes none."
        if count := stats.offloaded_state_bytes:
            yield f"{format_bytes(count)} of gradients and optimizer state have left the device."
    peak_bytes = profile.memory.held_bytes + weights_bytes + stats.peak_bytes
    yield (
        f"A batch takes {seconds:.3g} s and peaks at {format_bytes(peak_bytes)}, "
        f"of which forward and backward add {format_bytes(stats.peak_bytes)}."
    )
    if profile.count_untaped_calls():  # Nothing tells what recomputing them would cost.
        return
    # What the simulator leaves out of a step, such as loading data, is the same under any plan.
    seconds = max(seconds, plan.seconds)
    full = compare.outcome(kept, Policy("full"), kept.budget)
    gain = compare.describe_gain(seconds, seconds + full.seconds - plan.seconds)
    fits = full.peak_bytes + stats.offloaded_state_bytes <= kept.memory.device_bytes
    unless = "" if fits else ", which would not fit"
    yield f"That is predicted to be {gain} full checkpointing{unless}."
    if profile.policy.name == "auto" and profile.budget.kind != "min":
        for place, other in _with_more_room(profile, limit_bytes):
            if (share := (plan.seconds - other.seconds) / seconds) > _WORTH_TELLING:
                yield f"Offloading {place} is predicted to save {share:.0%} of the time."


def _with_more_room(profile: Profile, limit_bytes: int) -> Iterator[tuple[str, Plan]]:
    """The plan if RAM were unlimited, and the plan if a drive were, each with advice in words."""
    links = {link.name: link for link in profile.links}

    def plan_with(link: Link, home: Link | None) -> tuple[Plan, int]:
        link = dataclasses.replace(link, capacity_bytes=MOST_BYTES, frugal=True, scarce_bytes=0)
        more = links | {link.name: link}
        changed = dataclasses.replace(profile, links=tuple(more.values()), home=home)
        plan = changed.plan(Policy(), limit_bytes)
        return plan, plan.tier_bytes[list(more).index(link.name)]

    if "host" in links:
        # Without a home, streamed weights take room in the tiers.
        plan, count = plan_with(links["host"], None)
        yield f"{format_bytes(count)} to RAM (more RAM, or a higher --host-budget)", plan
    usual = Link("disk", 0, USUAL_DISK_RATE, USUAL_DISK_RATE)
    plan, count = plan_with(links.get("disk", usual), profile.home)
    flag = "a higher --disk-budget" if "disk" in links else "--offload-dir, on NVMe"
    yield f"{format_bytes(count)} to a drive ({flag})", plan
