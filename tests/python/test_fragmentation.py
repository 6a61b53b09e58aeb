"""Caps hold on PyTorch's own allocators. tests/c/test_controller.c tests the rules themselves.

A step here keeps as many values as its cap allows.
"""

import gc
import os

import pytest
import torch

from recoup._devices.cuda_memory import CudaMemory
from recoup._pytorch import allocator_settings
from support.gpu import run_on_standin, standin

MIB, GIB = 2**20, 2**30
#: What the stand-in's context takes.
CONTEXT = GIB


def allocate(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


@pytest.fixture
def card(gpu):
    """With 24 GiB free, and ordinary segments unless the environment says otherwise."""
    settings, (free, total) = allocator_settings.read(), torch.cuda.mem_get_info()
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        allocator_settings.write("expandable_segments:False")
    standin.set_memory(total - free + 24 * GIB)
    yield
    gc.collect()
    torch.cuda.empty_cache()
    standin.set_memory(total)
    allocator_settings.write(settings)


def on_the_card(test):
    return pytest.mark.standin(pytest.mark.usefixtures("card")(test))


def retries():
    return torch.cuda.memory_stats()["num_alloc_retries"]


class Training:
    """Each kept value is made just after a temporary has been freed, and so pins its segment."""

    def __init__(self, kept_mib=100, temporary_mib=140):
        gc.collect()
        torch.cuda.empty_cache()
        self.kept, self.temporary = kept_mib * MIB, temporary_mib * MIB
        self.lean = 20 * self.kept + self.temporary
        self.memory = CudaMemory(0, is_integrated=False)
        #: Budgets leave out the context, and what earlier tests still hold.
        self.others = CONTEXT + torch.cuda.memory_allocated()
        self.weights = allocate(4 * GIB + 512)

    def step(self, budget=None, during=lambda: None, cap=None):
        advice = self.memory.cap_bytes(budget + self.others if budget else 0, 0)
        count = (max(cap or advice, self.lean) - self.temporary) // self.kept
        live = []
        try:
            for _ in range(count):
                allocate(self.temporary)
                live.append(allocate(self.kept))
            self.memory.meter()
            allocate(self.temporary)
            during()
        except torch.OutOfMemoryError:
            live.clear()
            self.memory.end_step(None)
            raise
        live.clear()
        peak = count * self.kept + self.temporary
        self.memory.end_step(peak)
        return peak

    def settle(self, **options):
        return [self.step(**options) for _ in range(12)][-1]


@pytest.mark.parametrize("settings", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators(settings):
    """They are chosen when a process starts, and their memory would take the host's."""
    arguments = ("-m", "pytest", "-q", __file__, "-k", "however_much or until_one_fits or earlier")
    done = run_on_standin("--hollow", *arguments, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout + done.stderr


@on_the_card
def test_an_earlier_peak_neither_hides_a_temporary_nor_inflates_it():
    allocate(20 * GIB)
    memory = CudaMemory(0, is_integrated=False)
    memory.cap_bytes(0, 0)
    start, *_ = memory.meter()
    for _ in range(30):
        allocate(GIB)
    now, most, least = memory.meter()
    assert now == least == start
    assert GIB <= most - start < 1.1 * GIB
    assert torch.cuda.max_memory_allocated() >= 20 * GIB


@on_the_card
def test_a_fixed_margin_would_run_out():
    with pytest.raises(torch.OutOfMemoryError):
        Training().step(cap=int(0.8 * 20 * GIB))


@pytest.mark.parametrize("temporary_mib", [100, 140, 190, 560])
@on_the_card
def test_no_step_runs_out_however_much_is_lost(temporary_mib):
    training, earlier_retries = Training(temporary_mib=temporary_mib), retries()
    assert training.settle() > 2 * training.lean
    assert retries() == earlier_retries


@on_the_card
def test_what_is_lost_counts_against_a_stated_budget():
    training = Training()
    assert training.settle(budget=14 * GIB) > 2 * training.lean
    assert torch.cuda.memory_reserved() <= 14 * GIB


@on_the_card
def test_a_gap_that_holds_the_step_is_no_loss():
    training = Training(temporary_mib=100)
    allocate(19 * GIB)
    training.pin = allocate(50 * MIB)
    assert training.settle() > 18 * GIB


@on_the_card
def test_each_plan_after_running_out_is_leaner_until_one_fits():
    training = Training()
    settled = training.settle()

    def surprise():
        allocate(13 * GIB)

    failures, peak = 0, None
    while peak is None and failures < 5:
        try:
            peak = training.step(during=surprise)
        except torch.OutOfMemoryError:
            failures += 1
    assert 1 <= failures <= 3
    assert training.lean < training.settle(during=surprise) <= peak < settled
