"""Each fixed policy, and each trainer's function for it: blocks chosen, memory saved, gradients."""

from dataclasses import dataclass

import pytest

import recoup
from recoup import compat
from recoup._devices import folders
from recoup._devices.device import Device
from recoup.blocks import find_blocks
from support import hazards, sweeps, zoo
from support.training import Training, differences, plain_peak_bytes, plain_record, reused, train

pytestmark = pytest.mark.usefixtures("on_device")


@dataclass
class Recipe:
    through_compat: object  # called with the model and the classes of its blocks
    settings: dict
    chooses: object  # called with a block's ordinal in the model and its index in its list
    drops_by: str = "recomputed_bytes"


RECIPES = {
    "full": Recipe(
        lambda model, _: compat.apply_activation_checkpointing(model),
        {"policy": "full"},
        lambda ordinal, index: True,
    ),
    "ops": Recipe(
        lambda model, _: compat.apply_activation_checkpointing(model, compat.CheckpointType.OPS),
        {"policy": "ops"},
        lambda ordinal, index: True,
    ),
    "block_skip": Recipe(
        lambda model, _: compat.apply_activation_checkpointing(model, "block_skip", 2),
        {"policy": "block_skip", "n_layer": 2},
        lambda ordinal, index: index % 2 == 0,
    ),
    "half": Recipe(
        lambda model, classes: compat.apply_checkpointing(model, classes, "1/2"),
        {"policy": "fraction", "p": 0.5},
        lambda ordinal, index: ordinal % 2 == 0,
    ),
    "third": Recipe(
        lambda model, _: compat.apply_fsdp_checkpointing(model, p="1/3"),
        {"policy": "fraction", "p": "1/3"},
        lambda ordinal, index: ordinal % 3 == 1,
    ),
    "offload": Recipe(
        lambda model, classes: compat.apply_selective_checkpointing(model, classes, "2/3", False),
        {"policy": "offload", "p": "2/3"},
        lambda ordinal, index: ordinal % 3 != 1,
        drops_by="offloaded_bytes",
    ),
    "full_offload": Recipe(
        lambda model, classes: compat.apply_selective_checkpointing(model, classes, 1, True),
        {"policy": "full_offload"},
        lambda ordinal, index: True,
    ),
}


def check_three_ways(name, recipe, device, switch_on):
    training = reused(name, "lora_dropout", device)
    blocks = find_blocks(training.model)
    switch_on(training.model, tuple({type(block.module) for block in blocks}))
    handle = recoup.handle_of(training.model)

    assert differences(training.train(), plain_record(name, "lora_dropout", device)) == []

    chosen = {b.name for ordinal, b in enumerate(blocks) if recipe.chooses(ordinal, b.index)}
    dropping = {b.name for b in handle.stats().blocks if getattr(b, recipe.drops_by) > 0}
    # Under LoRA, a UNet's first resnets and its samplers save nothing that could be dropped.
    adapted = {b.name for b in blocks if any(p.requires_grad for p in b.module.parameters())}
    assert chosen & adapted <= dropping <= chosen
    assert (handle.stats().offloaded_bytes > 0) == ("offload" in recipe.settings["policy"])

    assert training.peaks[-1] < plain_peak_bytes(name, "lora_dropout", device)
    handle.remove()


@pytest.mark.gpu_sweep
@pytest.mark.parametrize(("name", "recipe"), sweeps.pairs(zoo.MODELS, RECIPES, laps=2))
def test_trainers_function_on_the_zoo(name, recipe, device):
    check_three_ways(name, RECIPES[recipe], device, RECIPES[recipe].through_compat)


@pytest.mark.parametrize("recipe", ["offload", "full_offload"])
def test_hunyuan_video_with_and_without_deepspeeds_kind_of_checkpointing(recipe, device):
    check_three_ways("hunyuan_video", RECIPES[recipe], device, RECIPES[recipe].through_compat)


@pytest.mark.parametrize("recipe", RECIPES)
def test_policy_given_to_apply(recipe, device):
    settings = RECIPES[recipe].settings
    check_three_ways("wan", RECIPES[recipe], device, lambda m, _: recoup.apply(m, **settings))


def test_ops_lies_between_full_and_plain_in_memory_and_in_work(device):
    usage = {}
    for policy in ("none", "ops", "full"):
        training = Training("wan", "full", device)
        recoup.apply(training.model, policy=policy, verify="never")
        train(training.model, training.loss, steps=2)
        usage[policy] = training.usage()
    none, ops, full = usage.values()
    assert none.peak_bytes > ops.peak_bytes > full.peak_bytes
    assert none.heavy_operations < ops.heavy_operations < full.heavy_operations


def test_measure_peak_agrees_with_the_profiler(device):
    training = Training("wan", "full", device)
    training.train()
    assert training.peaks[-1] == pytest.approx(training.usage().peak_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("p", "expected"),
    [(0, "nnn"), ("1/3", "nyn"), ("50%", "yny"), (2 / 3, "yny"), (1, "yyy")],
)
def test_fraction_spaces_its_blocks_evenly(p, expected):
    model = compat.apply_fsdp_checkpointing(hazards.Net(), p)
    model(hazards.sample()).sum().backward()
    blocks = recoup.handle_of(model).stats().blocks
    assert "".join("y" if block.recomputed_bytes else "n" for block in blocks) == expected


@pytest.mark.parametrize("case", ["dropout", "global_context_gone", "autocast_backward_outside"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_functions_lack_the_faults_of_the_originals(recipe, case):
    assert hazards.check(case, lambda m: RECIPES[recipe].through_compat(m, hazards.Block)) == []


def test_full_offload_leaves_the_callers_tensors_alone():
    model, inputs = hazards.Net(), []
    compat.apply_selective_checkpointing(model, hazards.Block, 1, use_deepspeed_ac=True)
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.append((args[0], args[0].clone())))
    model(hazards.sample()).sum().backward()
    assert [given.equal(original) for given, original in inputs] == [True] * 3


@pytest.mark.cpu_only
def test_offloading_policy_avoids_a_temporary_folder_in_memory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        folders, "_file_system", lambda p: "ext4" if p == str(tmp_path) else "tmpfs"
    )
    model, opened, tier = hazards.Net(), [], Device.tier
    monkeypatch.setattr(Device, "tier", lambda *given: opened.append(given[1]) or tier(*given))
    recoup.apply(model, policy="full_offload")
    model(hazards.sample()).sum().backward()
    assert opened == [str(tmp_path)]


def test_checkpointing_type_is_text_and_an_unknown_one_lists_the_choices():
    model = hazards.Net()
    assert compat.CheckpointType.BLOCK_SKIP == "block_skip"
    assert compat.apply_activation_checkpointing(model, "Block-Skip") is model
    with pytest.raises(ValueError, match=r"'fraction'.*full, ops, block_skip"):
        compat.apply_activation_checkpointing(model, "fraction")
