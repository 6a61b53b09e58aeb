"""Programs that are hard to checkpoint train exactly, or fail loudly, and in less memory."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import recoup
from recoup._devices.registry import device_for
from recoup._pytorch import extensions
from recoup._tape import raw_access
from support import devices, hazards, zoo
from support.gpu import skip_on_standin
from support.hazards.opaque_kernels import unlisted_tanh
from support.sweeps import pairs
from support.training import differences, train

pytestmark = pytest.mark.usefixtures("on_device")

SETTINGS = {
    "min": lambda folder: {"budget": "min", "offload": False},
    "min_with_tiers": lambda folder: {"budget": "min", "offload_dir": folder},
    "full": lambda folder: {"policy": "full"},
}
#: Each of these is explained in docs/exactness.md.
LOUD = {
    "frozen_teacher_updated_after_forward": "RecoupError: blocks.\\d: backward needs a weight",
    "weights_clipped_through_data": "RecoupError: blocks.\\d: (backward needs a weight|replaying)",
    "later_block_writes_to_shared_argument": "RecoupError: blocks.\\d: cannot restore",
    "functional_gradient_inside_block": "RecoupError: blocks.0 calls torch.func.grad",
}
#: PyTorch's checkpoint raises for the first too, and gets wrong gradients for the second. A small
#: argument is copied as a precaution.
LOUD_WHEN_LARGE = dict.fromkeys(
    ["condition_refilled_before_backward", "condition_refilled_through_numpy"],
    "was changed in place. Clone",
)
#: The most that a step may take of plain training's peak, where saved tensors are most of that.
SHARE = 0.8
OTHER_SHARES = {
    # Torch's own checkpoint has dropped most of them already.
    "nested_checkpoint": 0.95,
    # A retained graph frees nothing that a plan has kept.
    "retain_graph_twice": 0.9,
    "backward_in_two_parts": 0.9,
    # The tangents hold what is restored.
    "forward_mode_derivative": 0.9,
    # The convolution's temporaries are a large part of the peak.
    "conv3d_feature_cache": 0.9,
}
#: It writes to a buffer far larger than its activations, of which each block may hold a copy.
COPIES_A_CACHE, CACHE_BYTES = "static_cache_overwritten", 4608 * hazards.DIM * 4
NOT_ON_THE_STANDIN = {"recurrent_layer": "cuDNN's RNNs", "sparse_operand": "cuSPARSE"}
#: A budget this far above the peak of `budget="min"` must not be refused.
FLOOR_MARGIN = 1.25
QUIET = [name for name in hazards.CASES if name not in LOUD]
LEANER = [name for name in QUIET if name not in (COPIES_A_CACHE, "double_backward")]


@pytest.fixture(autouse=True)
def plain_training_works(request, device):
    name = request.getfixturevalue("name") if "name" in request.fixturenames else None
    if name in NOT_ON_THE_STANDIN:
        skip_on_standin(device, NOT_ON_THE_STANDIN[name])


def train_case(name, settings):
    handles = []
    run = hazards.train(name, lambda model: handles.append(recoup.apply(model, **settings)))
    handles[0].remove()
    return run, handles[0].stats()


@pytest.mark.parametrize(
    ("name", "setting"), pairs(LEANER, reversed(SETTINGS), rest=pytest.mark.gpu_sweep)
)
def test_hazard_trains_exactly_in_less_memory(name, setting, tmp_path):
    plain = hazards.plain_run(name)
    run, stats = train_case(name, SETTINGS[setting](tmp_path))
    assert hazards.differences_between(plain, run) == []
    assert stats.recomputed_bytes + stats.offloaded_bytes > 0
    assert run.peaks[-1] / plain.peaks[-1] <= OTHER_SHARES.get(name, SHARE)


@pytest.mark.parametrize("setting", SETTINGS)
def test_large_cache_is_copied_only_if_the_policy_demands_it(setting, tmp_path):
    plain = hazards.plain_run(COPIES_A_CACHE)
    run, _ = train_case(COPIES_A_CACHE, SETTINGS[setting](tmp_path))
    assert hazards.differences_between(plain, run) == []
    copies = hazards.DEPTH if setting == "full" else 0
    assert run.peaks[-1] <= SHARE * plain.peaks[-1] + copies * CACHE_BYTES


@pytest.mark.parametrize("setting", SETTINGS)
def test_double_backward_costs_at_most_its_checksums(setting, device, tmp_path):
    """Backward's own graph holds what is restored, so there is next to nothing to save."""
    plain = hazards.plain_run("double_backward")
    run, _ = train_case("double_backward", SETTINGS[setting](tmp_path))
    assert hazards.differences_between(plain, run) == []
    assert run.peaks[-1] / plain.peaks[-1] <= (0.99 if device.type == "cpu" else 1.005)


@pytest.mark.parametrize(("name", "setting"), pairs(QUIET, SETTINGS))
def test_hazard_with_large_activations_trains_exactly(name, setting, tmp_path):
    plain = hazards.plain_run(name, large=True)
    with hazards.enlarged():
        run, _ = train_case(name, SETTINGS[setting](tmp_path))
    if name in LOUD_WHEN_LARGE:
        assert re.search(LOUD_WHEN_LARGE[name], run.error)
    else:
        assert hazards.differences_between(plain, run) == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted({*hazards.CASES} - {*LOUD, "unrepeatable_op"}))
def test_hazard_trains_exactly_under_any_budget_above_its_floor(name, tmp_path):
    """Between the extremes, steps shed as they go. A re-run of that one rounds as it pleases."""
    plain = hazards.plain_run(name)
    for folder in (None, tmp_path):
        lean, _ = train_case(name, {"budget": "min", "offload_dir": folder})
        ample_bytes = int(FLOOR_MARGIN * max(lean.peaks))
        for budget in [ample_bytes, *(max(plain.peaks) * p // 100 for p in range(45, 100, 10))]:
            run, _ = train_case(name, {"budget": f"+{budget}B", "offload_dir": folder})
            found = hazards.differences_between(plain, run)
            may_be_refused = budget < ample_bytes
            assert [each for each in found if not (may_be_refused and "budget of" in each)] == []


@pytest.mark.gpu_sweep
@pytest.mark.parametrize("name", QUIET)
def test_hazard_trains_exactly_while_its_saves_are_checked(name, monkeypatch):
    monkeypatch.setattr(extensions, "may_write_unseen", lambda: True)
    run, _ = train_case(name, {"budget": "min"})
    assert hazards.differences_between(hazards.plain_run(name), run) == []


def test_the_first_forwards_of_a_process_may_be_on_two_threads(device):
    program = """if True:
        import functools, sys, recoup
        from support import devices, hazards
        sys.setswitchinterval(1e-5)

        def apply(model):  # `recoup.apply` would register the kernels beforehand.
            for block in model.blocks:
                block.forward = functools.partial(recoup.checkpoint, block.forward)

        with devices.using(sys.argv[1]):
            found = hazards.check("forwards_on_two_threads", apply)
        assert found == [], found
        assert recoup._pytorch.keys.borrow()
    """
    subprocess.run(
        [sys.executable, "-c", program, str(device)], cwd=Path(__file__).parents[1], check=True
    )


def test_a_write_in_backward_to_what_came_from_a_tier_reaches_no_replay(tmp_path):
    name = "backward_reuses_the_blocks_input"
    run, _ = train_case(name, {"policy": "full_offload", "offload_dir": tmp_path})
    assert hazards.differences_between(hazards.plain_run(name), run) == []


def test_a_tensor_that_is_filled_after_it_was_saved_is_offloaded_filled(tmp_path):
    name = "random_activations"
    run, stats = train_case(name, {"policy": "offload", "offload_dir": tmp_path})
    assert hazards.differences_between(hazards.plain_run(name), run) == []
    assert stats.offloaded_bytes > 0


@pytest.mark.parametrize("name", ["inplace_on_input", "instance_norm_stats"])
def test_a_block_may_be_shed_to_a_rerun_as_its_backward_begins(name, tmp_path):
    """That happens in a narrow range of budgets, in a first step."""
    plain = hazards.plain_run(name)
    for percent in (75, 85):
        for folder in (None, tmp_path):
            budget = f"+{plain.peaks[0] * percent // 100}B"
            run, _ = train_case(name, {"budget": budget, "offload_dir": folder})
            assert hazards.differences_between(plain, run) == []


def test_a_step_that_another_thread_ends_just_before_a_block_is_joined_again(monkeypatch):
    watch = raw_access.watch

    def end_the_step():
        device_for(devices.current())._end_step()
        return watch()

    plain = hazards.plain_run("random_activations")
    monkeypatch.setattr(raw_access, "watch", end_the_step)
    run, _ = train_case("random_activations", {"policy": "full"})
    assert hazards.differences_between(plain, run) == []


@pytest.mark.parametrize("name", LOUD)
def test_hazard_that_cannot_be_met_fails_loudly(name):
    run, _ = train_case(name, {"policy": "full"})
    assert hazards.plain_run(name).error is None
    assert re.search(LOUD[name], run.error)
    assert run.snapshots == []


def wan_with_lora_scale(prepare):
    """diffusers scales the adapters before the blocks run, and back before backward."""
    workload, peaks = zoo.add_lora(zoo.wan()), []
    prepare(workload.model.to(devices.current()))

    def loss_at(step):
        inputs = tree_map_only(
            torch.Tensor, lambda t: t.to(devices.current()), workload.inputs(step)
        )
        inputs |= {"attention_kwargs": {"scale": 0.5}}
        return workload.loss(workload.model, inputs)

    return train(workload.model, loss_at, peaks=peaks), peaks[-1]


@functools.cache
def plain_wan(device):
    return wan_with_lora_scale(lambda model: None)


@pytest.mark.parametrize("setting", SETTINGS)
def test_lora_scale_is_the_one_that_forward_had(setting, device, tmp_path):
    settings = SETTINGS[setting](tmp_path)
    record, peak_bytes = wan_with_lora_scale(lambda model: recoup.apply(model, **settings))
    assert differences(record, plain_wan(device)[0]) == []
    assert peak_bytes < 0.5 * plain_wan(device)[1]


def test_lora_scale_is_the_one_that_forward_had_in_a_block_that_is_run_again():
    calls = []

    def with_kernels(model):
        for block in model.blocks:
            block.ffn.net[0].gelu = lambda x: calls.append(1) or unlisted_tanh(x)

    expected, _ = wan_with_lora_scale(with_kernels)
    plain_calls = len(calls)
    record, _ = wan_with_lora_scale(lambda m: (with_kernels(m), recoup.apply(m, policy="full")))
    assert differences(record, expected) == []
    assert len(calls) == 3 * plain_calls
