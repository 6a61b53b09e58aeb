"""`recoup check` passes where all is well, and finds the faults that it is there to find."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import recoup
from recoup._devices.device import Room
from recoup._devices.registry import device_for
from recoup.checking import sizes, trials
from recoup.checking.reference import Reference
from recoup.checking.wan import VideoTransformer
from support.commands import json_of, refusal_of, run
from support.gpu import expecting_problems, standin

GIB = 2**30
TINY = replace(sizes.SMALLEST, layers=5, heads=1, ffn_width=128, clip=(2, 32, 32))


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(sizes, "SMALLEST", TINY)


@pytest.mark.whole_gpu
def test_on_a_gpu_it_fine_tunes_within_a_budget_through_the_host_tier(gpu, tiny):
    torch.use_deterministic_algorithms(False)  # As the command has it.
    report = json_of("check", "--quick", "--device", "cuda")
    found = {trial["name"]: trial for trial in report["attention"] + report["fine_tuning"]}
    assert (report["device"], report["faults"]) == (torch.cuda.get_device_name(), [])
    kernels = found["flash attention"], found["cuDNN attention"]
    assert [trial["skipped"] for trial in kernels] == [None, None]
    same = found["recoup, in the same memory"]
    assert same["cost"]["peak_bytes"] <= found["full checkpointing"]["cost"]["peak_bytes"]
    assert same["offloaded_bytes"] > 0
    resident, streamed = report["streaming"]
    assert streamed["cost"]["peak_bytes"] < 0.75 * resident["cost"]["peak_bytes"]
    assert streamed["streamed_bytes"] > streamed["budget_bytes"]
    assert [trial["faults"] for trial in report["full_fine_tuning"]] == [[], []]
    if standin:  # A real GPU's kernels differ from run to run, which `faults` allows for.
        assert [trial["agreement"]["error"] for trial in (*kernels, same, streamed)] == [0] * 4


@pytest.mark.standin
def test_copies_that_arrive_too_late_are_a_fault(gpu, tiny, monkeypatch):
    for name in ("fine_tuning_trials", "streaming_trials", "full_fine_tuning_trials"):
        monkeypatch.setattr(f"recoup.commands.check.{name}", lambda *_: [])
    with expecting_problems() as races, standin.ignoring_waits():
        status, out, _ = run("check", "--quick", "--device", "cuda")
    assert races
    assert status == 1
    assert "FAULT: flash attention" in out


def test_step_beyond_its_budget_is_a_fault(gpu, monkeypatch):
    apply = trials.apply
    monkeypatch.setattr(trials, "apply", lambda model, **_: apply(model, policy="none"))
    found = trials.fine_tuning_trials(TINY, torch.float32, device_for(gpu), None)
    assert next(found).faults == []
    assert "with a budget of" in next(found).faults[0]


def full_fine_tune(device, folder):
    shape = replace(sizes.fully_trained(TINY), layers=8)
    return trials.full_fine_tuning_trials(shape, torch.float32, device_for(device), str(folder))


def test_full_fine_tune_ends_with_the_same_weights_in_less_memory(device, tmp_path):
    full, streamed = full_fine_tune(device, tmp_path)
    assert (streamed.faults, streamed.warnings, streamed.agreement.error) == ([], [], 0)
    assert streamed.cost.peak_bytes < full.cost.peak_bytes / 2


def test_full_fine_tune_that_stays_on_the_device_or_loses_an_update_is_a_fault(
    device, tmp_path, monkeypatch
):
    def apply(model, **_):
        model.blocks[0].modulation.requires_grad_(False)
        return recoup.apply(model, trained="keep")

    monkeypatch.setattr(trials, "apply", apply)
    _, kept = full_fine_tune(device, tmp_path)
    wrong, large = kept.faults
    assert "a weight is off" in wrong
    assert "with a budget of" in large


@pytest.mark.parametrize(
    ("noise", "error", "holds"),
    [
        (0, 0, True),
        (0, 1e-6, False),
        (1e-3, 1e-3, True),
        (1e-3, 0.1, False),
        (1e-3, torch.nan, False),
    ],
)
def test_gradients_may_differ_only_as_much_as_pytorchs_own_runs(noise, error, holds):
    draw = torch.Generator().manual_seed(0)

    def outcome(spread):
        return [1 + spread * torch.randn(1000, generator=draw)]

    assert Reference(lambda: outcome(noise)).judge(outcome(error)).holds == holds


@pytest.mark.parametrize(
    ("free_gib", "teraflops", "layers", "tokens"),
    [(79, 700, 30, 32_760), (23, 160, 30, 14_040), (11, 25, 30, 4_680), (3.5, 100, 16, 3_120)],
    ids=["h100", "rtx-4090", "rtx-3060", "4-gib"],
)
def test_model_is_sized_to_the_card(free_gib, teraflops, layers, tokens, monkeypatch):
    class Card:
        device = torch.device("cuda", 0)

        def room(self):
            return Room(0, int(free_gib * GIB))

    monkeypatch.setattr(sizes, "_flops_per_second", lambda *_: teraflops * 1e12)
    shape = sizes.choose_shape(Card(), torch.bfloat16)
    assert (shape.layers, shape.tokens) == (layers, tokens)


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_old_cards_train_in_fp16(has_bf16, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert sizes.choose_dtype(torch.device("cuda")) == dtype


def test_largest_model_has_wans_size():
    with torch.device("meta"):
        model = VideoTransformer(sizes.WAN_1_3B, torch.bfloat16)
    frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    assert frozen == pytest.approx(1.419e9, rel=0.01)  # as diffusers builds Wan 1.3B


@pytest.mark.parametrize("name", ["meta", "gpu", "cuda:99", ""])
def test_device_that_cannot_be_used_is_named(name):
    assert f"--device {name!r}" in refusal_of("check", "--device", name)


@pytest.mark.sweep
def test_on_the_cpu_it_needs_only_torch():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['diffusers', 'peft', 'pytest', 'numpy']));"
        "from recoup.cli import main; sys.exit(main(['check', '--device', 'cpu', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["faults"] == []
