"""What recoup makes of CUDA's counters, which are made up here, so that no GPU is needed."""

from unittest import mock

import pytest
import torch

import recoup
from recoup._devices.cuda_memory import CudaMemory, read_counters
from recoup._devices.device import Room
from recoup._pytorch import private
from recoup._tape.global_state import KernelSettings

GIB = 2**30


def stats_with(allocated):
    gibs = {"allocated": allocated, "active": allocated, "reserved": 14, "inactive_split": 0}
    stats = {
        f"{name}_bytes": {"all": dict.fromkeys(("current", "peak", "allocated"), gib * GIB)}
        for name, gib in gibs.items()
    }
    return stats | {"num_alloc_retries": 0, "num_ooms": 0}


def room_on_80_gib(*, outside=0, fraction=1.0, **more):
    """PyTorch has 10 GiB allocated and 14 reserved, on device 1, the only one that answers."""
    # Its hook for garbage collections would outlive these answers.
    with (
        mock.patch("recoup._devices.cuda_memory.around_collections"),
        mock.patch.multiple(
            torch.cuda,
            mem_get_info={1: ((66 - outside) * GIB, 80 * GIB)}.__getitem__,
            memory_stats_as_nested_dict={1: stats_with(10) | more}.__getitem__,
            get_per_process_memory_fraction={1: fraction}.__getitem__,
        ),
    ):
        return CudaMemory(1, is_integrated=False).room()


def test_idle_cache_is_free_and_the_context_is_held():
    assert room_on_80_gib(outside=1) == Room(11 * GIB, 69 * GIB, 0)


def test_memory_fraction_bounds_what_is_free():
    assert room_on_80_gib(outside=1, fraction=0.25).free_bytes == 10 * GIB


def test_a_neighbour_is_not_held_against_the_process():
    assert room_on_80_gib(outside=43) == Room(13 * GIB, 27 * GIB, 40 * GIB)


def test_the_pool_of_a_cuda_graph_is_not_free():
    pools = {(0, 1): {"all": {"current": 3 * GIB}}}
    assert room_on_80_gib(reserved_bytes_by_private_pools=pools) == Room(13 * GIB, 67 * GIB, 0)


@pytest.mark.parametrize(("budget", "held"), [(22, 13), (40, 13), (72, 45), (200, 53)])
def test_a_neighbour_counts_as_far_as_it_cuts_into_the_budget(budget, held):
    room = Room(held_bytes=13, free_bytes=27, foreign_bytes=40).under(budget)
    assert (room.held_bytes, room.free_bytes) == (held, 27)


def test_garbage_that_is_collected_during_a_reading_counts_once(monkeypatch):
    hooks, answers = [], iter([10, 10, 10, 4, 4])

    def read(_):
        stats = stats_with(next(answers))
        while hooks:  # Building the dict of counters starts a collection, which frees 6 GiB.
            note = hooks.pop()
            note(True)
            note(False)
        return stats

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", read)
    with mock.patch("recoup._devices.cuda_memory.around_collections") as register:
        memory = CudaMemory(0, is_integrated=False)
    hooks.append(register.call_args.args[0])
    assert memory.meter() == (10 * GIB,) * 3
    assert memory.meter()[0] == 10 * GIB


def test_allocator_without_statistics_is_named(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    with pytest.raises(recoup.RecoupError, match="allocator that keeps statistics"):
        read_counters(0)


def test_cudas_kernel_settings_are_put_back_around_a_replay(monkeypatch):
    forward = KernelSettings(private.kernel_settings("cuda"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with forward.imposed():
        assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark
