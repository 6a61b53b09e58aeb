"""Offloading to pinned memory: what is copied and pinned, and that its waits are needed."""

import pytest
import torch

import recoup
from recoup._devices.registry import device_for
from recoup.errors import RecoupWarning
from support.gpu import expecting_problems, standin
from support.hazards import DEPTH, Net, loss_of, noisy, sample

pytestmark = pytest.mark.usefixtures("on_gpu")

MIB = 2**20


def gradients(model):
    model.zero_grad()
    torch.manual_seed(1)
    loss_of(model(sample())).backward()
    return [parameter.grad for parameter in model.parameters()]


def host_tier():
    return device_for(torch.device("cuda", 0)).tier(None, 64 * MIB).native


@pytest.mark.standin
def test_values_travel_through_the_host_tier():
    model = Net(noisy)
    expected = gradients(model)
    handle = recoup.apply(model, policy="offload")
    with standin.counting() as counted:
        found = gradients(model)
    assert all(map(torch.equal, found, expected))
    assert counted["bytes_out"] >= handle.stats().offloaded_bytes > 0
    # The input that a block does not save comes back only if it has to be run again.
    assert counted["bytes_in"] >= handle.stats().offloaded_bytes - DEPTH * sample().nbytes


@pytest.mark.standin
def test_values_are_staged_only_until_their_memory_is_pinned():
    model = Net(noisy)
    recoup.apply(model, policy="offload", host_budget=64 * MIB)
    with standin.counting() as first:
        gradients(model)
    host_tier().await_pinning()
    with standin.counting() as second:
        gradients(model)
    assert first["host_functions"] > 0 == second["host_functions"]


def test_memory_is_pinned_after_its_first_use_and_given_back_after_its_last():
    model = Net(noisy)
    handle = recoup.apply(model, policy="offload", host_budget=64 * MIB)
    gradients(model)
    host_tier().await_pinning()
    assert host_tier().describe()["pinned_bytes"] >= handle.stats().offloaded_bytes > 0

    recoup.apply(model, budget="+1GiB", host_budget=64 * MIB)
    for _ in range(36):
        gradients(model)
    host_tier().await_pinning()
    assert host_tier().describe()["pinned_bytes"] == 0


@pytest.mark.standin
def test_driver_that_pins_little_is_named_once_and_training_is_exact():
    model = Net(noisy)
    expected = gradients(model)
    with standin.pinning_at_most(MIB), pytest.warns(RecoupWarning) as caught:
        handle = recoup.apply(model, policy="offload", host_budget=64 * MIB)
        for _ in range(4):
            assert all(map(torch.equal, gradients(model), expected))
            assert handle.stats().offloaded_bytes > 0
            host_tier().await_pinning()
    assert ["pins less memory" in str(warning.message) for warning in caught] == [True]


@pytest.mark.standin
def test_ignoring_the_waits_for_copies_is_noticed():
    model = Net(noisy)
    expected = gradients(model)
    handle = recoup.apply(model, policy="offload", verify="never")
    with expecting_problems() as races, standin.ignoring_waits():
        found = gradients(model)
        handle.remove()
    assert any(problem.startswith("race") for problem in races)
    assert not all(map(torch.equal, found, expected))
