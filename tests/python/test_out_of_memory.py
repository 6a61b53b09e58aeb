"""An operation that runs out of GPU memory is run again after shedding, and draws the same."""

import contextlib

import pytest
import torch
from torch import nn

import recoup
from recoup._pytorch import private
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


def is_watched():
    return any(map(torch._C._dispatch_tls_is_dispatch_key_included, private.TAPE_KEYS.values()))


@pytest.mark.parametrize("earlier_steps", [0, STEPS])
@pytest.mark.parametrize("work", ["steady", "growing", "large"])
def test_long_work_before_backward_is_watched_only_if_room_may_run_out(on_gpu, work, earlier_steps):
    model, x = nn.Sequential(*(Dropping() for _ in range(6))).to(on_gpu), torch.ones(WIDTH).cuda()
    recoup.apply(model, budget="+128MiB")
    for _ in range(earlier_steps):
        model(x).sum().backward()
    loss, held = model(x).sum(), [x.new_empty(2**24)] if work == "large" else []
    for _ in range(200):
        result = x[: WIDTH // 8].neg()
        held += [result] * (work == "growing")
    assert is_watched() == (work != "steady")
    loss.backward()
    loss = model(x).sum()
    assert is_watched()
    loss.backward()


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
