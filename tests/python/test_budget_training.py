"""Real models train under a budget exactly as they do without one."""

import contextlib
import copy

import peft
import pytest
import transformers

import recoup
from support import sweeps, zoo
from support.gpu import standin
from support.training import VARIANTS, differences, plain_record, reused, train

TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be on "
    "his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other of "
    "their daughters."
)


def dropped_bytes(handle):
    return handle.stats().recomputed_bytes + handle.stats().offloaded_bytes


@pytest.mark.parametrize(("name", "variant"), sweeps.pairs(zoo.MODELS, VARIANTS))
def test_zoo_drops_values_and_matches_plain_training(name, variant, device, tmp_path):
    def check(budget, **tiers):
        training = reused(name, variant, device)
        handle = recoup.apply(training.model, budget=budget, **tiers)
        assert differences(training.train(), plain_record(name, variant, device)) == []
        assert dropped_bytes(handle) > 0
        handle.remove()
        return handle.stats(), max(training.peaks)

    lean, _ = check("min", offload=False)
    assert lean.offloaded_bytes == 0
    check("min", offload_dir=tmp_path)

    training = reused(name, variant, device)
    handle = recoup.apply(training.model, policy="none")
    train(training.model, training.loss, steps=1)
    middling_bytes = (lean.peak_bytes + handle.stats().peak_bytes) // 2
    for folder in (None, tmp_path):
        _, peak_bytes = check(f"+{middling_bytes}B", offload_dir=folder)
        assert peak_bytes <= middling_bytes


GPU_SETTINGS = {
    "defaults": lambda folder: {},
    "min": lambda folder: {"budget": "min"},
    "full": lambda folder: {"policy": "full", "verify": "always"},
    "offload": lambda folder: {"policy": "offload"},
    "spilling": lambda folder: {"policy": "offload", "host_budget": 2**16, "offload_dir": folder},
}


def gpu_cases():
    """Each model runs under `min`, and Wan under all settings. The rest is a sweep."""
    for name in zoo.MODELS:
        for setting in GPU_SETTINGS:
            marks = () if name == "wan" or setting == "min" else pytest.mark.sweep
            yield pytest.param(name, setting, marks=marks)


@pytest.mark.parametrize(("name", "setting"), list(gpu_cases()))
def test_zoo_on_a_gpu_matches_plain_training(name, setting, gpu, tmp_path):
    expected, training = plain_record(name, "lora_dropout", gpu), reused(name, "lora_dropout", gpu)
    handle = recoup.apply(training.model, **GPU_SETTINGS[setting](tmp_path))
    with standin.counting() if standin else contextlib.nullcontext() as counted:
        assert differences(training.train(), expected) == []
    handle.remove()
    if setting in ("min", "offload", "spilling"):
        assert handle.stats().offloaded_bytes > 0
        assert not standin or counted["bytes_in"] >= handle.stats().offloaded_bytes


@pytest.mark.parametrize("variant", ["lora_dropout", pytest.param("full", marks=pytest.mark.sweep)])
def test_pretrained_language_model_matches_plain_training(variant, device, tmp_path):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, use_kernels=False)
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    if variant == "full":
        # Otherwise the gradients would set the peak, and there would be no reason to drop anything.
        pretrained.get_input_embeddings().requires_grad_(False)
        tokens = tokens.repeat(3, 1)
    else:
        adapter = peft.LoraConfig(lora_dropout=0.1, fan_in_fan_out=True, init_lora_weights=False)
        pretrained, tokens = peft.get_peft_model(pretrained, adapter), tokens[:, :32]

    def record(**settings):
        model, peaks = copy.deepcopy(pretrained).to(device).train(), []
        handle = recoup.apply(model, **settings) if settings else None
        result = train(
            model, lambda _: model(tokens, labels=tokens, use_cache=False).loss, peaks=peaks
        )
        if handle:
            assert differences(result, expected) == []
            assert dropped_bytes(handle) > 0
            handle.remove()
        return result, max(peaks)

    expected, plain_bytes = record()
    middling_bytes = (record(budget="min")[1] + plain_bytes) // 2
    assert record(budget=f"+{middling_bytes}B", offload_dir=tmp_path)[1] <= middling_bytes
    if variant == "full":
        record(budget="min", offload_dir=tmp_path)
        assert record(budget=f"+{middling_bytes}B")[1] <= middling_bytes
