"""Random programs under random plans train as they do without recoup."""

import sys

import numpy as np
import pytest
import torch

import recoup
from support.programs import Outcome, fault_in, generate, is_refused, trial
from support.programs.generate import Line

pytestmark = pytest.mark.usefixtures("on_device")

GROUPS, GROUP_SIZE = 8, 20
#: Seeds that once found a fault.
FORMER_FAULTS = [1, 19, 30, 159, 1288, 5746, 6792, 11231, 12168]


@pytest.mark.parametrize("group", range(GROUPS))
def test_random_programs_match_plain_training(group, tmp_path):
    seeds = range(1000 + group * GROUP_SIZE, 1000 + (group + 1) * GROUP_SIZE)
    outcomes = {seed: trial(generate(seed), tmp_path) for seed in seeds}
    assert {seed: fault for seed in seeds if (fault := fault_in(*outcomes[seed]))} == {}
    dropping = [
        any(stats and stats.recomputed_bytes + stats.offloaded_bytes for stats in managed.stats)
        for _, managed in outcomes.values()
    ]
    assert sum(dropping) > GROUP_SIZE // 2


@pytest.mark.parametrize("seed", FORMER_FAULTS)
def test_programs_that_once_failed_match_plain_training(seed, tmp_path):
    assert fault_in(*trial(generate(seed), tmp_path)) is None


@pytest.mark.parametrize("seed", [5902, 12681])
def test_unseen_write_to_what_an_earlier_block_saved_and_replays_from_is_refused(seed, tmp_path):
    plain, managed = trial(generate(seed), tmp_path)
    assert plain.error is None
    assert is_refused(managed)


@pytest.mark.skipif(
    not np.from_dlpack(torch.ones(1)).flags.writeable, reason="the program's write needs DLPack 1.0"
)
def test_block_that_is_run_again_gets_what_it_saved_although_a_later_one_overwrote_it(tmp_path):
    plain, managed = trial(generate(14859), tmp_path)
    assert managed.steps[0] == managed.corrected[0] != plain.steps[0]


def test_statistics_that_batch_norm_updates_are_no_excuse(tmp_path, monkeypatch):
    program = generate(0)
    program.bodies = [[Line("batch_norm", 0, 0), Line("sin", 2, 2)]] * 2
    monkeypatch.setattr(sys.modules[trial.__module__], "fault_in", lambda *outcomes: "a fault")
    plain, managed = trial(program, tmp_path)
    assert plain.steps
    assert managed.corrected == {}


def test_the_comparison_notices_each_kind_of_fault():
    plain, refusing = Outcome([{"loss": b"1"}]), Outcome([], RuntimeError())
    assert "silently wrong" in fault_in(plain, Outcome([{"loss": b"2"}]))
    assert "raised" in fault_in(plain, refusing)
    assert "raised" in fault_in(plain, Outcome([], recoup.RecoupError("it was changed in place")))
    assert "although plain training raised" in fault_in(refusing, plain)
