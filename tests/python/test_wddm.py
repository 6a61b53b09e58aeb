"""Under Windows' display driver a full card spills into RAM, and no allocation fails.

Here the GPU stands for the card together with that RAM, and a budget for the card.
"""

import copy
import functools
import math
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recoup
from recoup import _engine
from recoup._devices import registry, wddm
from recoup._devices.cuda import Cuda
from recoup.estimating import allocator, machines
from support.gpu import failed_allocations, leaving_free, release_memory

MIB, GIB = 2**20, 2**30
CONTEXT_BYTES = 300 * MIB
#: Of the budget, what recoup uses.
SAFE_SHARE = 31 / 32
WIDTH, ROWS, BLOCKS = 256, 512, 16


@pytest.fixture
def card(gpu, monkeypatch):
    def video_memory(index):
        return card.budget_bytes, torch.cuda.memory_reserved() + CONTEXT_BYTES

    def leave(room_bytes):
        card.most_reserved_bytes = torch.cuda.memory_reserved() + room_bytes
        card.budget_bytes = math.ceil((card.most_reserved_bytes + CONTEXT_BYTES) / SAFE_SHARE)

    card = types.SimpleNamespace(leave=leave, device=Cuda(gpu))
    monkeypatch.setattr(wddm, "is_in_use", lambda: True)
    monkeypatch.setattr(_engine, "video_memory", video_memory)
    with leaving_free(2 * GIB), registry.standing_in(card.device):
        leave(GIB)
        yield card


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x + (x.sin().sin().sin().sin().sin() * self.scale).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def gradients(model):
    model.zero_grad()
    model(torch.ones(ROWS, WIDTH, device="cuda")).sum().backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


@pytest.fixture
def step(card):
    """Trains one step, checks its gradients, and returns the most that it has reserved."""

    def step():
        torch.cuda.reset_peak_memory_stats()
        assert all(map(torch.equal, gradients(model), expected))
        return torch.cuda.max_memory_reserved()

    model = Net().cuda()
    expected = gradients(copy.deepcopy(model))
    release_memory()
    step.apply = functools.partial(recoup.apply, model, offload=False)
    return step


def test_room_is_what_the_budget_leaves(card):
    idle_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert card.device.room().free_bytes == GIB + idle_bytes
    card.leave(-GIB)
    assert card.device.room().free_bytes == 0


def test_plans_use_the_budget_and_follow_it_when_the_desktop_grows(card, step):
    card.leave(48 * MIB)
    handle = step.apply()
    assert max(step() for _ in range(7)) <= card.most_reserved_bytes
    before_bytes = handle.stats().peak_bytes
    assert before_bytes > 24 * MIB

    card.leave(card.most_reserved_bytes - torch.cuda.memory_reserved() - 24 * MIB)
    step()
    assert max(step() for _ in range(3)) <= card.most_reserved_bytes
    assert handle.stats().peak_bytes < before_bytes


def test_a_cache_that_has_spilled_between_steps_is_emptied(card, step):
    card.leave(48 * MIB)
    step.apply()
    step()
    torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")  # As a VAE's decoding would.
    reserved = []
    handle = nn.modules.module.register_module_forward_hook(
        lambda *_: reserved.append(torch.cuda.memory_reserved())
    )
    with handle:
        step()
    assert max(reserved) <= card.most_reserved_bytes


def test_a_job_that_cannot_help_spilling_still_trains(card, step):
    card.leave(2 * MIB)
    failures = failed_allocations()
    step.apply()
    with pytest.warns(recoup.RecoupWarning, match="more than the .* that the device can give"):
        assert max(step() for _ in range(4)) > card.most_reserved_bytes
    assert failed_allocations() == failures


def test_an_estimate_counts_on_neither_expandable_segments_nor_much_pinning(monkeypatch):
    machine = machines.find("4090")
    monkeypatch.setattr(wddm, "is_in_use", lambda: True)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    assert allocator.gaps_on(machine) is allocator.ORDINARY
    assert machines.home_room_bytes(machine) < 32 * GIB
