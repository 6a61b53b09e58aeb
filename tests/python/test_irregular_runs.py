"""The budget holds on every step, whatever came before it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import recoup
from recoup._devices import cuda_memory
from recoup._pytorch import private
from support import devices, irregular
from support.gpu import failed_allocations, leaving_free, traced_peak_of
from support.hazards.opaque_kernels import unlisted_tanh
from support.small_transformer import WIDTH, Transformer, tokens, train

pytestmark = pytest.mark.usefixtures("on_device")

MIB = 2**20


@pytest.mark.cpu_only
def test_the_peak_of_full_checkpointing_is_enough_and_is_not_met_by_staying_lean():
    outcomes = [irregular.on_cpu(irregular.draw(seed)) for seed in range(4)]
    assert [outcome.faults for outcome in outcomes] == [{}] * 4
    assert irregular.replayed_share(outcomes) < 0.6


@pytest.mark.parametrize("settings", [{}, {"offload": False}], ids=["host_tier", "no_tier"])
@pytest.mark.parametrize("seed", [2, 3])
def test_a_gpu_of_just_that_size_is_enough(seed, settings, gpu):
    assert irregular.on_gpu(irregular.draw(seed, steps=12), **settings).faults == {}


def test_a_rise_is_recovered_from_on_a_gpu_that_has_never_seen_it(on_gpu):
    model, x = Transformer(layers=8), tokens()
    plain_bytes = peak_of(lambda: train(model, x))
    with leaving_free(int(1.6 * plain_bytes)):
        handle = recoup.apply(model, offload=False)
        train(model, x, steps=10)
        assert handle.stats().recomputed_bytes == 0
        loss, failures = model(x).sum(), failed_allocations()
        torch._foreach_neg([x] * (plain_bytes * 3 // 4 // x.nbytes))  # One operator, small pieces.
        loss.backward()
    assert failed_allocations() > failures
    assert handle.stats().recomputed_bytes > 0


@pytest.mark.cpu_only
def test_the_first_step_of_a_process_does_not_pay_for_setting_recoup_up():
    program = """if True:
        import recoup
        from support.memory import held_bytes
        from support.small_transformer import Transformer, tokens, train

        model, x = Transformer(), tokens()
        train(model, x)
        recoup.apply(model, budget="min")
        before = held_bytes(x.device)
        train(model, x)
        rise = held_bytes(x.device) - before
        assert rise < 1.5 * 2**20, rise
    """
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def peak_of(step):
    """On a GPU, PyTorch's counter of the peak is not reset, as it is not in ordinary training."""
    return (traced_peak_of if devices.current().type == "cuda" else devices.peak_of)(step)


def test_a_model_that_has_always_fitted_is_called_four_times():
    model, x = Transformer(), tokens()
    budget_bytes = int(1.3 * peak_of(lambda: train(model, x)))
    handle = recoup.apply(model, budget=f"+{budget_bytes}B", offload=False)
    train(model, x, steps=10)
    assert handle.stats().recomputed_bytes == 0
    assert peak_of(lambda: sum(model(x).sum() for _ in range(4)).backward()) <= budget_bytes
    model.zero_grad()
    train(model, x)
    assert handle.stats().recomputed_bytes == 0


@pytest.mark.parametrize("budget", ["+12MiB", "min"])
def test_a_long_clip_after_images_needs_no_more_than_the_next(budget):
    model, clip = Transformer(layers=6), tokens(640)
    recoup.apply(model, budget=budget, offload=False)
    train(model, tokens(16), steps=4)
    first, second = (peak_of(lambda: train(model, clip)) for _ in range(2))
    assert first <= (12 * MIB if budget != "min" else 1.1 * second)


def test_a_step_thirty_times_larger_than_any_before_keeps_a_budget_near_its_floor():
    model, clip = Transformer(), tokens(240)
    recoup.apply(model, budget="min", offload=False)
    train(model, clip, steps=2)
    budget_bytes = int(1.1 * peak_of(lambda: train(model, clip)))
    handle = recoup.apply(model, budget=f"+{budget_bytes}B", offload=False)
    train(model, tokens(8), steps=4)
    assert peak_of(lambda: train(model, clip)) <= budget_bytes
    assert handle.stats().steps_over_budget == 0


def test_a_heavy_loss_seen_at_a_small_shape_is_provided_for_at_a_large_one():
    model, classes = Transformer(), torch.ones(WIDTH, 10 * WIDTH, device=devices.current())

    def step(count, is_heavy):
        y = model(tokens(count))
        (y @ classes if is_heavy else y).log_softmax(-1).mean().backward()
        model.zero_grad()

    handle = recoup.apply(model, budget="+7MiB", offload=False)
    for count, is_heavy in [(32, False), (32, True), *[(32, False)] * 66, *[(256, False)] * 4]:
        step(count, is_heavy)
    assert peak_of(lambda: step(256, True)) <= 7 * MIB
    assert handle.stats().steps_over_budget == 0


def test_compiled_blocks_that_were_kept_can_still_be_shed():
    model, x = Transformer(), tokens()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    train(model, x)
    budget_bytes = int(1.3 * peak_of(lambda: train(model, x)))
    handle = recoup.apply(model, budget=f"+{budget_bytes}B")
    train(model, x, steps=4)
    assert handle.stats().rerun_calls == 0
    assert peak_of(lambda: sum(model(x).sum() for _ in range(3)).backward()) <= budget_bytes
    assert handle.stats().rerun_calls > 0


def test_steps_over_the_budget_are_counted_and_a_worse_one_warns_again(device):
    if device.type == "cuda":  # Below an earlier test's peak, PyTorch only bounds a step's.
        torch.cuda.reset_peak_memory_stats()
    model = Transformer()
    handle = recoup.apply(model, budget="+2MiB")
    train(model, tokens(32), steps=2)
    for count, warns in [(512, True), (450, False), (400, False), (1024, True)]:
        expected = pytest.warns(recoup.RecoupWarning, match="a step took .* more than the budget")
        with expected if warns else contextlib.nullcontext():
            train(model, tokens(count))
    train(model, tokens(32))
    assert handle.stats().steps_over_budget == 4


def test_an_earlier_peak_of_the_process_is_not_taken_for_the_steps(on_gpu):
    model, x = Transformer(), tokens()
    torch.empty(256 * MIB, dtype=torch.uint8, device=on_gpu)
    handle = recoup.apply(model, budget="+16MiB")
    for _ in range(4):
        loss = model(x).sum()
        with torch.no_grad():
            for _ in range(8):
                model(x)
        loss.backward()
        model.zero_grad()
    assert handle.stats().peak_bytes < 16 * MIB
    assert handle.stats().recomputed_bytes == 0


@pytest.mark.parametrize(("share", "is_ample"), [(4, True), (1.5, False)])
def test_a_step_with_ample_room_is_watched_only_until_its_loss_is_made(share, is_ample, on_gpu):
    model, x, seen = Transformer(), tokens(16), {}

    def note(place):
        key = next(iter(private.TAPE_KEYS.values()))
        seen[place] = torch._C._dispatch_tls_is_dispatch_key_included(key)

    model.blocks[1].up.register_forward_hook(lambda *_: note("block"))
    model.blocks[1].up.weight.register_hook(lambda _: note("backward"))
    plain_bytes = peak_of(lambda: train(model, x))
    recoup.apply(model, budget=f"+{int(share * plain_bytes)}B")
    train(model, x, steps=8)
    loss = model(x).sum()
    torch.ones_like(x[0, 0, 0])  # Only the loss's own gradient ends the watch.
    note("loss")
    loss.backward()
    assert seen == {"block": True, "loss": True, "backward": not is_ample}


class Waves(nn.Linear):
    """Its backward makes many temporaries, one after another, between two saved tensors."""

    def forward(self, x):
        x = super().forward(x).tanh()
        for _ in range(12):
            x = x * 0.5
        return x.tanh()


def test_a_gpu_finds_the_floor_that_the_cpu_measures_exactly(on_gpu):
    def floor_bytes(device):
        model = nn.Sequential(*(Waves(WIDTH, WIDTH) for _ in range(4))).to(device)
        handle = recoup.apply(model, budget="min", offload=False, blocks=Waves)
        train(model, tokens(512).to(device), steps=3)
        return handle.stats().predicted_peak_bytes

    torch.empty(256 * MIB, dtype=torch.uint8, device=on_gpu)  # PyTorch's peak now says nothing.
    assert floor_bytes(on_gpu) <= 1.05 * floor_bytes("cpu")


class Syncing(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * x.sum().item()


def test_a_block_that_reads_a_number_is_not_measured_for_ever(on_gpu, monkeypatch):
    model = nn.Sequential(*(Syncing(WIDTH, WIDTH) for _ in range(4))).to(on_gpu)
    readings, read = [], cuda_memory.read_counters
    monkeypatch.setattr(
        cuda_memory, "read_counters", lambda *a, **k: (readings.append(1), read(*a, **k))[1]
    )
    recoup.apply(model, blocks=Syncing, budget="+1GiB")
    counts = []
    for _ in range(5):
        readings.clear()
        train(model, tokens(8))
        counts.append(len(readings))
    assert counts[-1] < counts[1] / 2


def test_a_reading_that_fails_is_raised_and_misleads_no_plan(on_gpu, monkeypatch):
    model, x = Transformer(), tokens()
    handle = recoup.apply(model, budget="+5MiB", offload=False)
    train(model, x)

    def fail(*_):
        raise RuntimeError("no statistics.")

    hook = model.blocks[1].register_forward_hook(
        lambda *_: monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", fail)
    )
    with pytest.raises(recoup.RecoupError, match="no statistics"):
        train(model, x)
    hook.remove()
    monkeypatch.undo()
    assert max(peak_of(lambda: train(model, x)) for _ in range(3)) <= 5 * MIB
    assert handle.stats().steps_over_budget == 0


class Opaque(nn.Linear):
    def forward(self, x):
        return unlisted_tanh(super().forward(x)).sin()


def test_statistics_can_be_read_from_a_hook_during_a_rerun():
    model, seen = nn.Sequential(*(nn.Sequential(Opaque(WIDTH, WIDTH)) for _ in range(3))), []
    handle = recoup.apply(model.to(devices.current()), blocks=list(model), policy="full")
    model[1][0].register_forward_hook(lambda *_: seen.append(handle.summary()))
    train(model, tokens(), steps=2)
    assert handle.stats().rerun_calls == 3
    assert len(seen) == 4
