"""Budgets that count all that the process holds, for one model and for two on one device."""

import gc

import pytest
import torch

import recoup
from recoup import _engine
from recoup._devices.cpu import Cpu, count_cpu_tensors
from recoup._devices.device import Room
from recoup._devices.registry import device_for
from support.ranks.toys import Stack, loss_of

MIB = 2**20
TOKENS = 2048


class SmallDevice:
    """Has the CPU hold only the tensors made from now on, since resident memory is too coarse."""

    def __init__(self, monkeypatch):
        gc.collect()
        count_cpu_tensors()
        self.total_bytes = 2**30
        self._start_bytes = _engine.heap_read()[0]
        monkeypatch.setattr(Cpu, "total_bytes", lambda _: self.total_bytes)
        monkeypatch.setattr(Cpu, "room", lambda _: self._room())

    def held_bytes(self):
        return _engine.heap_read()[0] - self._start_bytes

    def peak_bytes(self, step):
        held_bytes = self.held_bytes()
        with recoup.measure_peak() as peak:
            step()
        return held_bytes + peak.bytes

    def _room(self):
        held_bytes = self.held_bytes()
        return Room(held_bytes, max(self.total_bytes - held_bytes, 0))


@pytest.fixture
def small_device(monkeypatch):
    return SmallDevice(monkeypatch)


def adam_step(model, tokens=TOKENS):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss_of(model, 0, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def weight_bytes(model):
    return sum(p.numel() * p.itemsize for p in model.parameters())


@pytest.mark.parametrize(
    ("budget", "total_mib"), [("32MiB", 1024), (32 * MIB, 1024), ("80%", 40), ("auto", 32)]
)
def test_budget_holds_before_and_after_the_optimizer_has_state(small_device, budget, total_mib):
    small_device.total_bytes = total_mib * MIB
    model = Stack(64, depth=8)
    step = adam_step(model)
    handle = recoup.apply(model, budget=budget)
    peaks = [small_device.peak_bytes(step) for _ in range(4)]
    assert max(peaks) <= 32 * MIB
    assert peaks[-1] > 24 * MIB  # The room is used.
    handle.remove()
    assert small_device.peak_bytes(step) > 40 * MIB


def test_what_is_held_is_read_anew_each_step(small_device):
    model = Stack(64, depth=8)
    step = adam_step(model)
    handle = recoup.apply(model, budget="40MiB")
    kept, ballast = [], []
    for ballast_mib in (0, 0, 0, 12, 0):
        ballast[:] = [torch.empty(ballast_mib * MIB, dtype=torch.uint8)]
        assert small_device.peak_bytes(step) <= 40 * MIB
        kept.append(handle.stats().kept_bytes)
    assert kept[3] < kept[4] - 8 * MIB


def test_room_is_left_for_optimizer_state_until_it_appears(small_device):
    model = Stack(256, depth=4)
    recoup.apply(model, budget="1MiB")
    optimizer = torch.optim.AdamW(model.parameters())

    def refusal():
        with pytest.raises(recoup.BudgetError) as raised:
            for _ in range(2):
                loss_of(model, 0, 64).backward()
                model.zero_grad()
        return raised.value

    before = refusal()
    assert "forecast for optimizer state" in str(before)
    assert before.floor_bytes > 4 * weight_bytes(model)  # Weights, gradients and two moments.

    recoup.handle_of(model).set_budget(before.floor_bytes)
    for _ in range(3):
        assert (
            small_device.peak_bytes(lambda: loss_of(model, 0, 64).backward()) <= before.floor_bytes
        )
        optimizer.step()
        optimizer.zero_grad()

    recoup.handle_of(model).set_budget("1MiB")
    after = refusal()
    assert "forecast" not in str(after)
    assert after.floor_bytes == pytest.approx(before.floor_bytes, rel=0.02)


def test_auto_that_is_too_small_warns_once_and_trains(small_device):
    small_device.total_bytes = 4 * MIB
    model = Stack(64, depth=8)
    step = adam_step(model)
    handle = recoup.apply(model)
    with pytest.warns(recoup.RecoupWarning, match="that the device can give") as caught:
        for _ in range(4):
            step()
    assert len(caught) == 1
    assert handle.stats().recomputed_bytes > 3 * handle.stats().kept_bytes


@pytest.mark.parametrize("budget", ["90%", "auto", "1TiB"])
def test_nothing_is_dropped_when_the_real_memory_has_room(budget):
    model = Stack()
    step = adam_step(model, tokens=64)
    handle = recoup.apply(model, budget=budget)
    for _ in range(3):
        step()
    assert handle.stats().recomputed_bytes == 0 < handle.stats().kept_bytes


def test_resident_memory_counts_on_the_cpu():
    model = Stack()
    step = adam_step(model, tokens=64)
    recoup.apply(model, budget="64MiB")  # Less than PyTorch itself takes.
    with pytest.raises(recoup.BudgetError, match="held before it starts"):
        for _ in range(2):
            step()


def adversarial_steps(generator, critic):
    """The critic's update, on real and on made-up data, then the generator's, through both."""
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (critic, generator)]
    real, noise = torch.randn(2, TOKENS, 16, generator=torch.Generator().manual_seed(0))

    def update(optimizer, loss):
        loss.backward()
        optimizer.step()
        generator.zero_grad()
        critic.zero_grad()

    def update_critic():
        with torch.no_grad():
            fake = generator(noise)
        update(optimizers[0], critic(fake).mean() - critic(real).mean())

    return update_critic, lambda: update(optimizers[1], -critic(generator(noise)).mean())


@pytest.mark.parametrize("budget", ["auto", "40MiB"])
def test_generator_and_critic_do_not_both_claim_the_memory(small_device, budget):
    small_device.total_bytes = (40 if budget == "auto" else 1024) * MIB

    def train(**settings):
        models = Stack(64, depth=6), Stack(48, depth=7)
        for model in models if settings else ():
            recoup.apply(model, **settings)
        peaks = [small_device.peak_bytes(step) for step in adversarial_steps(*models) * 3]
        return peaks, [p.detach() for model in models for p in model.parameters()]

    peaks, weights = train(budget=budget)
    plain_peaks, plain_weights = train()
    assert max(peaks) <= 40 * MIB < 50 * MIB < min(plain_peaks)
    assert min(peaks[-2:]) > 30 * MIB
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)


@pytest.mark.parametrize("has_resumed", [False, True], ids=["sgd", "resumed_adam"])
def test_optimizer_state_that_never_comes_is_no_reason_to_refuse(small_device, has_resumed):
    model = Stack(256, depth=4)
    optimizer = (torch.optim.AdamW if has_resumed else torch.optim.SGD)(model.parameters(), lr=0.1)
    if has_resumed:
        loss_of(model, 0, 16).backward()
        optimizer.step()
        optimizer.zero_grad()
    budget_bytes = small_device.held_bytes() + int(1.8 * weight_bytes(model))
    handle = recoup.apply(model, budget=budget_bytes)
    for _ in range(3):  # As under accumulation, no update shows what the optimizer keeps.
        assert small_device.peak_bytes(lambda: loss_of(model, 0, 16).backward()) <= budget_bytes
        optimizer.zero_grad()
    assert handle.stats().steps == 3


def test_memory_that_the_heap_has_freed_is_not_counted_as_held():
    model = Stack(64, depth=4)
    loss_of(model, 0, 64).backward()
    model.zero_grad()
    cpu = device_for(torch.device("cpu"))
    cpu.release_idle_memory()
    handle = recoup.apply(model, budget=cpu.room().held_bytes + 48 * 2**20)
    pieces = [torch.ones(2**14) for _ in range(2**11)]
    del pieces[:-1]  # The last keeps the heap from shrinking by itself.
    for _ in range(3):
        loss_of(model, 0, 64).backward()
        model.zero_grad()
    assert handle.stats().recomputed_bytes == 0
