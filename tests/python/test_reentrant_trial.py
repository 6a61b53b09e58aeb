"""A reentrant checkpoint is taken over only once its second pass has done what its first did."""

import contextlib
import cProfile
import functools
import itertools
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recoup
from support.exactness import assert_exact, record_of
from support.hazards import DEPTH, DIM, Net, residual, sample
from support.training import differences
from support.whole_programs import KeptSine

reentrant = functools.partial(checkpoint, use_reentrant=True)
PLACES = ["around", "inside"]


def checkpointed(place, body, **extras):
    def route(blocks, x):
        for block in blocks:
            x = reentrant(block, x)
        return x

    if place == "around":
        return lambda: Net(body, route, **extras)
    return lambda: Net(lambda block, x: reentrant(functools.partial(body, block), x), **extras)


def stays_with_torch(objection):
    return pytest.warns(recoup.RecoupWarning, match=f"is reentrant, and .*{objection}")


@pytest.mark.parametrize("place", PLACES)
def test_an_ordinary_one_runs_twice_only_in_the_first_step(place, device):
    runs = []
    build = checkpointed(place, lambda block, x: runs.append(1) or residual(block, x))
    stats = assert_exact(build, device, {"budget": "min"}, steps=4)
    assert len(runs) == DEPTH * (2 * 4 + 2 + 3)  # The reference, the first step, and the rest.
    assert stats.rerun_calls == 0


@pytest.mark.parametrize("place", PLACES)
def test_what_the_second_pass_writes_to_buffers_is_put_back(place, device):
    def body(block, x):
        block.count += 1
        return x + block.mlp(block.statistics(x.flatten(0, 1)).view_as(x))

    extras = {"statistics": lambda: nn.BatchNorm1d(DIM), "count": lambda: 0}
    plain, _ = record_of(lambda: Net(body, **extras), device)
    found, handle = record_of(checkpointed(place, body, **extras), device, {})
    assert differences(found, plain) == []
    assert [block.count for block in handle._model.blocks] == [4] * DEPTH


def with_statistics(block, x):
    return x + block.mlp(block.statistics(x.flatten(0, 1)).view_as(x))


def nested(blocks, x):
    def each(x):
        for block in blocks:
            x = reentrant(block, x)
        return x

    return reentrant(each, x)


def test_buffers_are_put_back_after_nested_checkpoints_have_run_a_third_time(device):
    extras = {"statistics": lambda: nn.BatchNorm1d(DIM)}
    plain, _ = record_of(lambda: Net(with_statistics, **extras), device)
    found, _ = record_of(lambda: Net(with_statistics, nested, **extras), device, {})
    assert differences(found, plain) == []


def test_buffers_stay_as_torch_leaves_them_if_the_trial_fails_late_in_backward(device):
    def build():
        def route(blocks, x):
            return nested(blocks, nested(blocks, x))

        return Net(with_statistics, route, statistics=lambda: nn.BatchNorm1d(DIM))

    with stays_with_torch("trained weights elsewhere"):
        assert_exact(build, device, {})


def swapping(is_backward):
    """Two slots hold the weights of three blocks, and each block fetches its neighbour's."""
    homes, slots = [], []

    def body(block, x):
        index = block.index
        ahead = index - 1 if is_backward(x) else index + 1
        if 0 <= ahead < DEPTH:
            slots[ahead % 2].data.copy_(homes[ahead])
        return residual(block, x)

    def place_weights(blocks, x):
        if not homes:
            for index, block in enumerate(blocks):
                homes.append(block.down.requires_grad_(False).weight.detach().clone())
                slots.append(homes[-1].clone())
                block.index, block.down.weight.data = index, slots[index % 2]
        for block in blocks:
            x = reentrant(block, x)
        return x

    return Net(body, place_weights)


@pytest.mark.parametrize(
    ("is_backward", "objection"),
    [
        (lambda x: torch.is_grad_enabled(), "asks whether gradients are enabled"),
        (lambda x: (x + 1).requires_grad, "writes to a tensor that outlives it"),
    ],
)
def test_a_swapper_that_tells_the_passes_apart_stays_with_torch(is_backward, objection, device):
    with stays_with_torch(objection) as caught:
        assert_exact(lambda: swapping(is_backward), device, {})
    assert len(caught) == 1


@pytest.mark.parametrize("place", PLACES)
def test_passes_that_give_other_values_stay_with_torch(place, device):
    def body(block, x):
        hidden = block.mlp(x)
        return x + hidden * (2 if hidden.requires_grad else 1)

    with stays_with_torch("other values"):
        assert_exact(checkpointed(place, body), device, {})


@pytest.mark.parametrize("place", PLACES)
def test_a_function_that_keeps_tensors_on_ctx_stays_with_torch_and_inputs_leave(place, tmp_path):
    build = checkpointed(place, lambda block, x: x + block.down(KeptSine.apply(block.up(x))))
    with stays_with_torch("attributes of `ctx`"):
        stats = assert_exact(build, "cpu", {"budget": "min", "offload_dir": tmp_path})
    assert stats.offloaded_bytes >= sample().nbytes


def test_a_budget_below_the_librarys_peak_is_not_refused():
    def body(block, x):
        for _ in range(8):
            x = x + block.mlp(x)
        return x

    build = checkpointed("around", body)
    least = assert_exact(build, "cpu", {"budget": "min"}).peak_bytes
    torchs = assert_exact(build, "cpu", {"budget": "min"}, steps=1).peak_bytes
    assert least < 0.7 * torchs
    stats = assert_exact(build, "cpu", {"budget": f"+{(least + torchs) // 2}B"}, steps=5)
    assert stats.steps_over_budget == 1


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("is_left", [False, True])
def test_streamed_weights_are_there_in_both_passes(is_left, place, device, tmp_path):
    def body(block, x):
        return (
            x
            + block.down(KeptSine.apply(block.up(x)) if is_left else block.up(x).sin()) * block.gain
        )

    def build():
        model = checkpointed(place, body, gain=lambda: nn.Parameter(torch.ones(DIM)))()
        for block in model.blocks:
            block.up.requires_grad_(False), block.down.requires_grad_(False)
        return model

    with stays_with_torch("ctx") if is_left else contextlib.nullcontext():
        stats = assert_exact(build, device, {"weights": "stream", "offload_dir": tmp_path})
    assert stats.streamed_bytes > 0


def test_a_trainers_own_checkpointing_function_is_exact_and_named_once(device):
    def route(blocks, x):
        for block in blocks:
            x = torch.utils.checkpoint.CheckpointFunction.apply(block, True, x)
        return x

    with pytest.warns(recoup.RecoupWarning, match="Function checkpoints it") as caught:
        assert_exact(lambda: Net(route=route), device, {})
    assert len(caught) == 1


@pytest.mark.parametrize("sharer", ["block", "outside"])
def test_a_shared_weight_stays_with_torch_since_ddp_counts_its_gradients(sharer, device):
    def route(blocks, x):
        x = reentrant(blocks[0], x)
        return reentrant(blocks[0], x) if sharer == "block" else blocks[0].mlp(x)

    with stays_with_torch("uses one of its trained weights elsewhere"):
        assert_exact(lambda: Net(route=route), device, {})


def test_no_trial_is_passed_while_a_profiler_hides_the_code():
    runs = []
    build = checkpointed("around", lambda block, x: runs.append(1) or residual(block, x))
    with cProfile.Profile() if sys.version_info < (3, 12) else pytest.skip("uses sys.monitoring"):
        record_of(build, "cpu", {}, steps=3)
    assert len(runs) == DEPTH * 2 * 3


class KeptInClosure(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        kept = x.detach()
        ctx.slope = lambda: kept.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope()


def kept_by_a_hook(x):
    if x.requires_grad:
        kept = x.detach()
        x.register_hook(lambda gradient: gradient * kept.sign())
    return x.sin()


def kept_by_its_own_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return x.sin()


@pytest.mark.parametrize("keep", [KeptInClosure.apply, kept_by_a_hook, kept_by_its_own_hooks])
def test_a_graph_that_holds_what_it_has_not_saved_stays_with_torch(keep, device):
    build = checkpointed("around", lambda block, x: x + block.down(keep(block.up(x))))
    with stays_with_torch("autograd has not saved"):
        assert_exact(build, device, {})


def test_casts_inputs_and_detached_statistics_that_live_on_are_no_objection(device):
    def body(block, x):
        runs.append(1)
        hidden = block.up(x) + block.up(KeptSine.apply(x))
        block.largest = hidden.max().detach()
        return x + block.down(hidden.sin())

    def route(blocks, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return functools.reduce(lambda x, block: reentrant(block, x), blocks, x)

    runs = []
    record_of(lambda: Net(body, route), device, {}, steps=3)
    assert len(runs) == DEPTH * 4


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_stored_activation_does_not_begin_to_get_gradients_in_step_two(is_attribute, device):
    def body(block, x):
        (vars(block) if is_attribute else elsewhere)["branch"] = branch = block.mlp(x)
        return x + branch

    elsewhere = {}

    def route(blocks, x):
        for block in blocks:
            x = reentrant(block, x) + (vars(block) if is_attribute else elsewhere)["branch"].sin()
        return x

    with stays_with_torch("begin to get gradients"):
        assert_exact(lambda: Net(body, route), device, {})


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the hooks cannot be seen")
@pytest.mark.parametrize("place", PLACES)
def test_torch_func_works_inside_it(place, device):
    slope = torch.func.grad(lambda x: x.sin().sum())
    with stays_with_torch("torch.func"):
        assert_exact(checkpointed(place, lambda block, x: x + slope(block.mlp(x))), device, {})


def counting(block, x):
    block.count += 1
    return x + block.mlp(x) / block.count


def drawing(block, x):
    block.statistics.running_mean += random.random()
    return residual(block, x)


def rolling(block, x):
    block.queue = torch.cat([block.queue[1:], x[0, :1].detach()])
    return residual(block, x)


@pytest.mark.parametrize(
    ("body", "objection"), [(counting, "other values"), (drawing, "draws"), (rolling, "not saved")]
)
def test_effects_that_cannot_be_undone_stay_as_under_torch(body, objection, device):
    def build():
        random.seed(0)
        extras = {"count": lambda: 0, "queue": lambda: torch.zeros(8192, DIM)}
        return checkpointed("around", body, statistics=lambda: nn.BatchNorm1d(DIM), **extras)()

    with stays_with_torch(objection):
        assert_exact(build, device, {})


def two_kinds(checkpoint, first_step):
    """The second kind stays with torch, and is called from `first_step` on."""
    steps = itertools.count()

    def route(blocks, x):
        x = checkpoint(blocks[0], x)
        if next(steps) < first_step:
            return x
        return checkpoint(lambda x: KeptSine.apply(blocks[1](x)), x)

    return Net(with_statistics, route, statistics=lambda: nn.BatchNorm1d(DIM))


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize("first_step", [0, 2])
def test_all_of_a_models_buffers_follow_one_reference(first_step, device):
    reference = reentrant if first_step == 0 else lambda function, x: function(x)
    expected, _ = record_of(lambda: two_kinds(reference, first_step), device)
    found, _ = record_of(lambda: two_kinds(reentrant, first_step), device, {})
    assert differences(found, expected) == []


@pytest.mark.parametrize("place", PLACES)
def test_one_that_begins_to_keep_tensors_on_ctx_later_goes_back_to_torch(place, device):
    def body(block, x):
        hidden = block.up(block.statistics(x.flatten(0, 1)).view_as(x))
        is_late = block.statistics.num_batches_tracked > 2
        return x + block.down(KeptSine.apply(hidden) if is_late else hidden.sin())

    extras = {"statistics": lambda: nn.BatchNorm1d(DIM)}
    plain, _ = record_of(lambda: Net(body, **extras), device)
    with stays_with_torch("attributes of `ctx`"):
        found, _ = record_of(checkpointed(place, body, **extras), device, {"budget": "min"})
    assert differences(found, plain) == []
