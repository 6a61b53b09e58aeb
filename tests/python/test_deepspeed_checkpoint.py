"""DeepSpeed's checkpointing functions join the plan, where DeepSpeed is installed."""

import pytest

import recoup
from support import checkpointing as styles
from support.training import differences


@pytest.mark.parametrize("name", ["checkpoint", "non_reentrant_checkpoint"])
def test_same_gradients_with_one_forward_until_remove(name, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    function = getattr(pytest.importorskip("deepspeed").checkpointing, name)
    expected, own_peaks, _ = styles.record(styles.around(function))
    model = styles.around(function)
    handle = recoup.apply(model, budget="min")
    found, peaks, runs = styles.record(model)
    assert (differences(found, expected), runs) == ([], 1.5 if name == "checkpoint" else 1)
    assert peaks[1] < own_peaks[1]
    handle.remove()
    assert styles.record(model, steps=1)[2] == 2
