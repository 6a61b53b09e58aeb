"""The emulated GPU behaves as a real one does, and notices what a real one would punish."""

import gc
import threading

import pytest
import torch

import recoup
from recoup.errors import RecoupWarning
from support.emulated_gpu import emulated_gpu
from support.hazards import DEPTH, Net, loss_of, noisy, sample

MIB = 2**20


def gradients(model):
    model.zero_grad()
    torch.manual_seed(1)
    loss_of(model(sample())).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_device_runs_out_and_recovers(emulated):
    emulated.leave_free(3 * MIB)
    held = torch.empty(2 * MIB, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(2 * MIB, dtype=torch.uint8)
    assert emulated.cuda.memory_stats_as_nested_dict()["num_ooms"] == 1
    del held
    assert emulated.peak_of(lambda: torch.empty(2 * MIB, dtype=torch.uint8)) == 2 * MIB


def test_hosts_tensors_take_nothing_of_the_device():
    before = torch.ones(8)
    with emulated_gpu(MIB) as gpu:
        with gpu.on_host():
            large = torch.ones(MIB)
        assert [gpu.device.holds(t) for t in (before, large, before + 1)] == [False, False, True]


def test_backward_has_its_own_thread_and_the_callers_autocast(emulated):
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(
        lambda _: seen.append((threading.get_ident(), torch.is_autocast_enabled("cpu")))
    )
    with torch.autocast("cpu"):
        x.sum().backward()
    x.sum().backward()
    assert [autocast for _, autocast in seen] == [True, False]
    assert seen[0][0] == seen[1][0] != threading.get_ident()


def test_values_travel_through_the_host_tier(emulated):
    model = Net(noisy)
    expected = gradients(model)
    handle = recoup.apply(model, policy="offload")
    assert all(map(torch.equal, gradients(model), expected))
    assert emulated.state.out_bytes >= handle.stats().offloaded_bytes > 0
    # The input that a block does not save comes back only if it has to be run again.
    assert emulated.state.in_bytes >= emulated.state.out_bytes - DEPTH * sample().nbytes


def host_tier(gpu):
    return gpu.device.tier(None, 64 * MIB).native


def test_memory_is_pinned_after_its_first_use_and_given_back_after_its_last(emulated):
    model = Net(noisy)
    handle = recoup.apply(model, policy="offload", host_budget=64 * MIB)
    gradients(model)
    host_tier(emulated).await_pinning()
    staged_pieces = emulated.state.host_functions
    gradients(model)
    assert emulated.state.host_functions == staged_pieces > 0
    assert host_tier(emulated).describe()["pinned_bytes"] >= handle.stats().offloaded_bytes

    recoup.apply(model, budget="+1GiB", host_budget=64 * MIB)
    for _ in range(36):
        gradients(model)
    host_tier(emulated).await_pinning()
    assert host_tier(emulated).describe()["pinned_bytes"] == 0


def test_driver_that_pins_little_is_named_once_and_training_is_exact():
    with emulated_gpu(most_pinned_bytes=MIB) as gpu, pytest.warns(RecoupWarning) as caught:
        model = Net(noisy)
        expected = gradients(model)
        handle = recoup.apply(model, policy="offload", host_budget=64 * MIB)
        for _ in range(4):
            assert all(map(torch.equal, gradients(model), expected))
            assert handle.stats().offloaded_bytes > 0
            host_tier(gpu).await_pinning()
    assert ["pins less memory" in str(warning.message) for warning in caught] == [True]


def test_memory_that_an_earlier_gpu_pinned_makes_no_room_when_it_is_freed():
    with emulated_gpu() as earlier:
        model = Net(noisy)
        recoup.apply(model, policy="offload", host_budget=64 * MIB)
        gradients(model)
        host_tier(earlier).await_pinning()
        assert earlier.state.pinned_bytes > 2 * MIB
    with emulated_gpu(most_pinned_bytes=MIB) as gpu:
        del earlier, model
        gc.collect()
        assert (gpu.state.pinned_bytes, gpu.state.most_pinned_bytes) == (0, MIB)


def test_ignoring_the_waits_for_copies_is_noticed():
    with pytest.raises(AssertionError, match="freed while a copy"), emulated_gpu() as gpu:
        model = Net(noisy)
        expected = gradients(model)
        recoup.apply(model, policy="offload", verify="never")
        gpu.state.ignores_waits = True
        is_exact = all(map(torch.equal, gradients(model), expected))
    assert not is_exact
