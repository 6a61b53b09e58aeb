"""What shows only in a process that has been running for a while."""

import gc
import sys
import threading

import pytest
import torch

import recoup
from support import devices, hazards
from support.memory import held_bytes

pytestmark = pytest.mark.usefixtures("on_device")

MIB = 2**20


@pytest.mark.parametrize("disk", [False, True], ids=["no_disk", "disk"])
def test_memory_between_steps_does_not_grow(disk, device, tmp_path):
    model = hazards.Net(hazards.parts.noisy)
    optimizer = torch.optim.AdamW(model.parameters())
    handle = recoup.apply(model, budget="min", offload_dir=tmp_path if disk else None)
    held, objects = {}, {}
    for step in range(1, 241):
        model(hazards.sample(1, 128, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (40, 240):
            held[step], objects[step] = held_bytes(device), sys.getallocatedblocks()
    assert handle.stats().recomputed_bytes + handle.stats().offloaded_bytes > 0
    assert held[240] - held[40] < 32 * 1024  # One activation. malloc's own caches take some.
    assert objects[240] - objects[40] < 100


def holds_budget_after_first_step_with(make_disturbance):
    model, x = hazards.Net(), hazards.sample(16, 128, 64)

    def peak_bytes():
        with recoup.measure_peak(devices.current()) as peak:
            model(x).sum().backward()
        model.zero_grad()
        x.grad = None
        return peak.bytes

    budget_bytes = int(0.8 * peak_bytes())
    handle = recoup.apply(model, budget=f"+{budget_bytes}B")
    disturb = make_disturbance()
    hook = model.blocks[0].register_forward_hook(lambda *_: (disturb(), None)[1])
    peak_bytes()
    hook.remove()
    holds = max(peak_bytes() for _ in range(2)) <= budget_bytes
    handle.remove()
    return holds


@pytest.mark.parametrize("generation", [1, 2])
def test_garbage_collected_during_a_measured_step_does_not_mislead_the_plan(generation):
    def make_garbage():
        gc.collect()
        garbage = [torch.empty(8 * MIB, dtype=torch.uint8, device=devices.current())]
        garbage.append(garbage)
        gc.collect(generation - 1)  # Makes it that old.
        return lambda: gc.collect(generation)

    assert holds_budget_after_first_step_with(make_garbage)


def test_old_memory_that_another_thread_frees_does_not_mislead_the_plan():
    def make_buffer():
        thread = threading.Thread(
            target=[torch.empty(8 * MIB, dtype=torch.uint8, device=devices.current())].clear
        )
        return lambda: (thread.start(), thread.join())

    assert holds_budget_after_first_step_with(make_buffer)
