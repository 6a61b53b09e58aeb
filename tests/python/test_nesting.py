"""Any part of a model may ask for checkpointing; the requests merge instead of multiplying."""

import functools
import gc
from contextlib import nullcontext

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import recoup
from support import checkpointing as styles
from support import devices, hazards
from support.memory import held_bytes
from support.training import Training, differences, plain_peak_bytes, plain_record, train

pytestmark = pytest.mark.usefixtures("on_device")

FULL = {"policy": "full", "verify": "never"}


def stages(unet):
    return [*unet.down_blocks, unet.mid_block, *unet.up_blocks]


def on_blocks(unet):
    recoup.apply(unet, **FULL)


def on_stages(unet):
    recoup.apply(unet, blocks=stages(unet), **FULL)


def on_parts(unet):
    for stage in stages(unet)[1:3]:
        recoup.apply(stage, **FULL)


def inside_each_stage(unet):
    for stage in stages(unet):
        recoup.apply(stage, **FULL)


def through_diffusers(unet):
    unet.enable_gradient_checkpointing(recoup.checkpoint)


def around_stages(unet):
    for stage in stages(unet):
        stage.forward = functools.partial(recoup.checkpoint, stage.forward)


NESTINGS = {
    "twice": (on_blocks, on_blocks),
    "parts_then_whole": (on_parts, on_blocks),
    "whole_then_parts": (on_blocks, on_parts),
    "blocks_inside_blocks": (on_stages, inside_each_stage),
    "function_inside_apply": (through_diffusers, on_blocks),
    "function_around_apply": (around_stages, on_blocks),
    "all": (through_diffusers, around_stages, on_parts, on_blocks),
}


@functools.cache
def unet_usage(requests, device):
    training = Training("sdxl_unet", "lora_dropout", device)
    for request in requests:
        request(training.model)
    assert differences(training.train(), plain_record("sdxl_unet", "lora_dropout", device)) == []
    return training.usage()


@pytest.mark.parametrize(
    "nesting", [pytest.param(n, marks=() if n == "all" else pytest.mark.sweep) for n in NESTINGS]
)
def test_nesting_costs_no_more_than_the_best_single_level(nesting, device):
    levels = [unet_usage((level,), device) for level in (on_blocks, on_stages, through_diffusers)]
    best = min(levels, key=lambda usage: usage.peak_bytes)
    nested = unet_usage(NESTINGS[nesting], device)
    assert best.peak_bytes < plain_peak_bytes("sdxl_unet", "lora_dropout", device)
    assert nested.peak_bytes <= 1.02 * best.peak_bytes
    assert nested.heavy_operations <= best.heavy_operations


@pytest.mark.gpu_sweep
def test_memory_is_flat_over_many_nested_steps_with_accumulation(device):
    training = Training("sdxl_unet", "lora", device)
    for request in NESTINGS["all"]:
        request(training.model)
    held = {}
    for step in range(1, 51):
        training.loss(step).backward()
        if step % 2 == 0:
            training.model.zero_grad()
        if step in (10, 50):
            held[step] = held_bytes(device)
    assert held[50] - held[10] < 256 * 1024


@pytest.mark.parametrize("part_first", [True, False])
def test_budget_of_the_whole_holds_beside_a_part_with_a_handle_of_its_own(part_first):
    model, x = torch.nn.Sequential(hazards.Net(), hazards.Net()), hazards.sample(8, 128, 64)
    gc.collect()  # An earlier test's graph would keep its step open.
    budget_bytes = 5 * 2**20
    requests = [(model[0], FULL), (model, {"budget": f"+{budget_bytes}B"})]
    for module, settings in requests if part_first else reversed(requests):
        recoup.apply(module, **settings)
    for _ in range(4):
        with recoup.measure_peak(devices.current()) as peak:
            model(x).sum().backward()
        model.zero_grad()
        assert peak.bytes <= budget_bytes
    assert recoup.handle_of(model).stats().kept_bytes > 0


def recomputes(model):
    loss = model(hazards.sample()).sum()
    with torch.profiler.profile() as profiler:
        loss.backward()
    return any(event.name == "aten::gelu" for event in profiler.events())


@pytest.mark.parametrize("outer", ["apply", "checkpoint"])
def test_outer_request_gives_way_to_the_blocks_inside_it_until_they_are_removed(outer):
    stage = hazards.Net()
    model = torch.nn.Sequential(stage)
    if outer == "apply":
        recoup.apply(model, blocks=[stage], **FULL)
    else:
        model.forward = functools.partial(recoup.checkpoint, stage)
    inner = recoup.apply(stage, policy="none")
    assert not recomputes(model)
    inner.remove()
    assert recomputes(model)


def count_runs(model):
    runs = []
    model.originals[0].up.register_forward_pre_hook(lambda *_: runs.append(1))
    model(hazards.sample()).sum().backward()
    return len(runs)


def test_wrappers_are_taken_over_and_come_back_on_remove():
    model = hazards.Net()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    handle = recoup.apply(model, policy="full")
    assert count_runs(model) == 1
    assert handle.stats().recomputed_bytes > 0
    handle.remove()
    assert count_runs(model) == 2


def called_through(checkpoint):
    def route(blocks, x):
        for block in blocks:
            x = checkpoint(block, x)
        return x

    return lambda model: setattr(model, "route", route)


def called_inside(checkpoint):
    def change(model):
        for block in model.blocks:
            block.body = functools.partial(checkpoint, block.body)

    return change


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("place", [called_through, called_inside])
def test_torchs_own_function_keeps_dropout_right(place, use_reentrant):
    def change(model):
        place(functools.partial(torch_checkpoint, use_reentrant=use_reentrant))(model)
        recoup.apply(model, policy="full")

    assert hazards.check("dropout", change) == []


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("place", [called_through, called_inside])
def test_checkpoint_takes_the_arguments_of_torchs_function(place, managed):
    checkpoint = functools.partial(
        recoup.checkpoint,
        use_reentrant=True,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), nullcontext()),
        determinism_check="none",
        debug=False,
    )

    def change(model):
        place(checkpoint)(model)
        if managed:
            recoup.apply(model, policy="full")

    assert hazards.check("dropout", change) == []


def test_checkpoint_runs_forward_in_the_first_context_and_passes_keywords_on():
    def function(x, *, scale):
        return (x @ x).sin() * scale

    def contexts():
        return [torch.autocast(x.device.type, torch.bfloat16) for _ in range(2)]

    x = hazards.sample(4, 4)
    ours = recoup.checkpoint(function, x, scale=2, context_fn=contexts)
    theirs = torch_checkpoint(function, x, scale=2, context_fn=contexts, use_reentrant=False)
    assert ours.dtype == torch.bfloat16
    assert torch.equal(*(torch.autograd.grad(output.sum(), x)[0] for output in (ours, theirs)))


def test_nested_checkpoints_drop_the_inner_inputs_as_torchs_do():
    model = styles.Model(functools.partial(styles.nested, checkpoint=recoup.checkpoint))
    (found, peaks, runs), (expected, own_peaks, _) = (
        styles.record(model),
        styles.own_record("nested"),
    )
    assert (differences(found, expected), runs) == ([], 1)
    assert max(peaks) <= 1.05 * own_peaks[1]


def test_vae_at_min_is_no_higher_than_under_its_own_nested_checkpoints(device):
    from diffusers import AutoencoderKLCogVideoX

    def peak_bytes(prepare):
        torch.manual_seed(0)
        model = AutoencoderKLCogVideoX(
            latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=3, norm_num_groups=2
        )
        prepare(model.to(device))
        latents, peaks = torch.randn(1, 4, 2, 4, 4, device=device), []
        train(
            model,
            lambda _: model.decode(latents).sample.mean(),
            2,
            peaks,
            devices.measure_requested,
        )
        return max(peaks)

    own_bytes = peak_bytes(lambda model: model.enable_gradient_checkpointing())
    assert peak_bytes(functools.partial(recoup.apply, budget="min")) <= 1.05 * own_bytes
