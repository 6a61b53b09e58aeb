"""An operation that runs out of GPU memory is run again after shedding, and draws the same."""

import contextlib

import pytest
import torch
from torch import nn

import recoup
from support import hazards
from support.gpu import failed_allocations, leaving_free
from support.training import differences, train

WIDTH = 64 * 1024
STEPS = 5


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.drop = drop

    def forward(self, x):
        return self.drop(x.sin().sin().sin().sin() * self.weight)


def drop(x):
    return torch.native_dropout(x, 0.1, True)[0]


@pytest.mark.parametrize("where", ["settled block", "new shape", "loss"])
def test_the_gradients_and_the_random_stream_are_as_without_the_failure(on_gpu, where):
    def drop_in_a_full_device(x):
        with leaving_free(x.nbytes * 3 // 4):  # Room for the mask, and none for the result.
            return drop(x)

    def record(is_managed):
        torch.manual_seed(0)
        model = nn.Sequential(*(Dropping() for _ in range(6))).to(on_gpu)
        if is_managed:
            recoup.apply(model)

        def loss_at(step):
            is_last = step == STEPS - 1
            last_drop = drop_in_a_full_device if is_managed and is_last else drop
            in_block, in_loss = (drop, last_drop) if where == "loss" else (last_drop, drop)
            model[-1].drop = in_block
            x = torch.ones(2 if is_last and where == "new shape" else 1, WIDTH, device=on_gpu)
            return in_loss(model(x)).sum()

        return train(model, loss_at, STEPS) | {"next": torch.rand(4, device=on_gpu)}

    expected, failures = record(False), failed_allocations()
    assert differences(record(True), expected) == []
    assert failed_allocations() > failures


@pytest.mark.parametrize("earlier_steps", [1, 2, STEPS])
def test_a_loss_that_runs_out_after_a_long_calm_gets_room(on_gpu, earlier_steps):
    """As a reward loss does that begins in mid-run, and decodes after many small operations."""
    model, x = nn.Sequential(*(Dropping() for _ in range(6))).to(on_gpu), torch.ones(WIDTH).cuda()
    recoup.apply(model)
    for _ in range(earlier_steps):
        model(x).sum().backward()
    output, failures = model(x), failed_allocations()
    for _ in range(500):
        x[:8].neg()
    with leaving_free(x.nbytes * 3 // 4):
        decoded = output.cos()
    decoded.sum().backward()
    assert failed_allocations() > failures


@pytest.mark.parametrize("percent", range(60, 120, 10))
def test_a_replay_whose_own_results_are_shed_is_not_tried_for_ever(on_gpu, percent):
    """That happens where a block differentiates something in its forward."""
    name, handles = "grad_inside_forward", []
    plain = hazards.plain_run(name)

    def apply(model):
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        stack.enter_context(leaving_free(plain.peaks[0] * percent // 100 + 3 * weight_bytes))
        handles.append(recoup.apply(model, offload=False))

    with contextlib.ExitStack() as stack:
        found = hazards.differences_between(plain, hazards.train(name, apply))
    handles[0].remove()
    assert found == [] or (len(found) == 1 and "OutOfMemoryError" in found[0])
