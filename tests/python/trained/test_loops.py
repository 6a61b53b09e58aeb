"""With weights, gradients and optimizer state off the device, no bit of training changes."""

import itertools

import pytest
import torch

import recoup
from support import loops, zoo
from support.gpu import skip_on_standin
from support.training import differences


def cases():
    """Each optimizer, feature and model takes part. `--sweep` adds each pair of the first two."""
    names = itertools.cycle(zoo.MODELS)
    for row, optimizer in enumerate(loops.OPTIMIZERS):
        for column, feature in enumerate(loops.FEATURES):
            is_usual = column == row % len(loops.FEATURES)
            is_usual |= optimizer == "adamw_foreach" and feature in ("scaler", "clipping")
            # A fused kernel moves no version on.
            is_usual |= (optimizer, feature) == ("adamw_fused", "groups_in_backward")
            yield pytest.param(
                next(names), optimizer, feature, marks=[pytest.mark.sweep] * (not is_usual)
            )


@pytest.mark.parametrize(("name", "optimizer", "feature"), list(cases()))
def test_four_steps_and_a_resume_have_the_bits_of_plain_training(name, optimizer, feature, device):
    if optimizer == "adamw_8bit":
        skip_on_standin(device, "the values of bitsandbytes' kernels")
    if optimizer == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this PyTorch has no Muon")
    expected, _ = loops.four_steps_and_a_resume(name, optimizer, feature, device)
    record, handle = loops.four_steps_and_a_resume(
        name, optimizer, feature, device, lambda model: recoup.apply(model, trained="stream")
    )
    assert differences(record, expected) == []
    assert handle.stats().streamed_bytes > 0
    assert handle.stats().offloaded_state_bytes > 0 or "backward" in feature
