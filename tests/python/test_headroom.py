"""Plans on a GPU take memory by degrees, leave what fragmentation loses, and learn from failure.

A step here keeps as many values as its cap allows, on PyTorch's own allocator.
"""

import gc
import itertools
import os

import pytest
import torch

from recoup._devices import cuda_memory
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


@pytest.fixture
def retry(monkeypatch):
    """Adds one to the allocator's count of retries, as recoup reads it."""
    added, read = [], cuda_memory.read_counters

    def read_more(*arguments):
        counters = read(*arguments)
        return counters._replace(retries=counters.retries + len(added))

    monkeypatch.setattr(cuda_memory, "read_counters", read_more)
    return lambda: added.append(1)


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
        advice = self.memory.cap_bytes(budget and budget + self.others, 0)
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
            self.memory.step_abandoned(False)
            raise
        live.clear()
        peak = count * self.kept + self.temporary
        self.memory.step_ended(peak)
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
    memory.start_afresh()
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
def test_memory_is_taken_by_degrees_and_nearly_all_if_none_is_lost():
    training = Training(temporary_mib=100)
    peaks = [training.step() for _ in range(10)]
    assert peaks[1] < 7 * GIB
    assert all(a < b for a, b in itertools.pairwise(peaks[:6]))
    assert 0.95 * 20 * GIB < peaks[-1] < 0.99 * 20 * GIB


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
def test_a_full_device_still_gets_more_than_the_leanest_plan():
    training = Training()
    assert training.settle(budget=int(7.5 * GIB)) > training.lean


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


@on_the_card
def test_a_cache_that_has_filled_the_device_is_emptied_for_other_libraries():
    training = Training(temporary_mib=100)
    settled = training.settle()
    training.step(during=lambda: allocate(400 * MIB))
    assert torch.cuda.memory_reserved() < 5 * GIB
    assert training.step() < settled


@on_the_card
def test_an_upper_bound_above_the_cap_does_not_pass_for_the_leanest_plan():
    training = Training()
    training.settle()
    cap = training.memory.cap_bytes(None, 0)
    training.memory.step_ended(2 * cap)
    assert training.memory.headroom.lean_bytes == training.lean


@on_the_card
def test_a_step_counts_from_where_it_really_begins():
    training = Training()
    weights = allocate(2 * GIB)
    training.step()
    cap = training.memory.cap_bytes(None, 0)
    del weights
    gc.collect(1)
    assert cap < training.memory.cap_bytes(None, 0) < cap + GIB


@on_the_card
def test_a_first_batch_that_was_too_large_is_forgotten():
    training = Training()
    with pytest.raises(torch.OutOfMemoryError):
        training.step(during=lambda: allocate(30 * GIB))
    settled = training.settle()
    del training
    assert settled == Training().settle()


@on_the_card
def test_a_step_without_backward_is_no_failure():
    training = Training()
    settled = training.settle()
    training.memory.cap_bytes(None, 0)
    training.memory.step_abandoned(False)
    assert training.step() == settled


@on_the_card
def test_retries_after_the_cap_has_risen_lead_back_to_the_last_calm_plan(retry):
    training = Training()
    calm = [training.step() for _ in range(2)][-1]
    peaks = [training.step(during=retry) for _ in range(8)]
    assert peaks[0] > peaks[1] > calm >= peaks[-1]


@on_the_card
def test_retries_that_the_leanest_plan_needs_too_are_not_held_against_others(retry):
    assert Training().settle(during=retry) >= Training().settle()


@on_the_card
def test_retries_make_plans_leaner_until_all_has_been_calm(retry):
    training = Training(temporary_mib=100)
    settled = training.settle()
    training.step(during=retry)
    assert abs(training.step() - (training.lean + settled) / 2) < GIB
    for _ in range(40):
        training.step(during=retry)
    assert training.step() > (2 * training.lean + settled) / 3
    assert [training.step() for _ in range(620)][-1] >= settled


@on_the_card
def test_a_model_that_joins_a_step_gets_what_is_left_of_its_cap():
    training = Training()
    training.settle()
    cap = training.memory.cap_bytes(None, 0)
    training.memory.meter()
    block = allocate(training.temporary)
    assert training.memory.cap_bytes(None, 0) == cap - block.nbytes


@on_the_card
def test_a_limit_that_running_out_has_set_is_lifted_once_all_has_been_calm():
    training = Training(temporary_mib=100)
    settled = training.settle()

    with pytest.raises(torch.OutOfMemoryError):
        training.step(during=lambda: allocate(24 * GIB))
    leaner = training.step()
    assert leaner < 0.7 * settled
    assert [training.step() for _ in range(300)][-1] > leaner
