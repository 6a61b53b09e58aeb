"""The models that `recoup estimate` takes. bench/estimate.py runs the presets at full depth."""

import json
from functools import partial

import diffusers
import huggingface_hub
import pytest
import torch

from recoup.errors import ArgumentError
from recoup.estimating import machines
from recoup.estimating.clips import Clip
from recoup.estimating.configs import find_config
from recoup.estimating.families import PRESETS
from recoup.estimating.quantized import format_like
from recoup.estimating.sketch import agree
from recoup.estimating.traced import Training
from recoup.estimating.video_model import VideoModel
from recoup.settings import Budget
from support.commands import json_of, refusal_of

WAN = {"_class_name": "WanTransformer3DModel", "num_layers": 2}
QWEN = {"_class_name": "QwenImageTransformer2DModel", "num_layers": 2}
OWN_WAN = {
    "_class_name": "WanModel",
    "dim": 1536,
    "num_heads": 12,
    "ffn_dim": 8960,
    "num_layers": 2,
}
SDXL = {
    "_class_name": "UNet2DConditionModel",
    "sample_size": 128,
    "block_out_channels": [320, 640],
    "layers_per_block": 1,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [5, 10],
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
#: The video tokens of the standard clip, and billions of weights as the makers round them.
SIZES = {
    "wan-1.3b": (32_760, 1.4),
    "wan-14b": (75_600, 14),
    "wan-2.2-5b": (31 * 22 * 40, 5),
    "wan-2.2-14b": (75_600, 14),
    "hunyuan-video": (118_800, 13),
    "hunyuan-video-1.5": (31 * 45 * 80, 8.3),
    "mochi": (44_520, 10),
    "cogvideox-5b": (17_550, 5.5),
    "ltx-video": (7_392, 1.9),
    "ltx-2": (16 * 16 * 24, 19),
    "minimax-h3": (37 * 24 * 42, 33),
    "flux": (4096, 12),
    "qwen-image": (4096, 20),
    "z-image": (4096, 6),
}
IMAGE_PRESETS = ("flux", "qwen-image", "z-image")


def write(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder / "config.json"


def estimate(source, *argv):
    return json_of("estimate", "--model", source, "--lora", 32, "--no-longest", *argv)


def needing(class_name):
    if not hasattr(diffusers, class_name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {class_name}")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_real_size(name):
    needing(PRESETS[name].class_name)
    model, (tokens, billions) = VideoModel(name, torch.bfloat16), SIZES[name]
    latent = model.latent_of(model.standard_clip)
    assert (model.tokens_of(latent), model.clip_of(latent)) == (tokens, model.standard_clip)
    assert model.module.num_parameters() == pytest.approx(billions * 1e9, rel=0.03)


@pytest.mark.parametrize(
    "name", [name for name in PRESETS if not name.endswith(("14b", *IMAGE_PRESETS))]
)
def test_each_class_is_estimated_at_its_standard_clip(name, tmp_path):
    preset = PRESETS[name]
    needing(preset.class_name)
    settings = {"_class_name": preset.class_name, **preset.config, "num_layers": 2}
    if name == "hunyuan-video":
        settings["num_single_layers"] = 2
    write(tmp_path / "transformer", settings)
    result = estimate(tmp_path, *(["--size", "480p"] if preset.clip else []))
    plain, full = result["policies"]["none"], result["policies"]["full"]
    assert result["tokens"] == SIZES[name][0]
    assert plain["peak_bytes"] > full["peak_bytes"] > result["weights_bytes"]
    assert plain["relative_time"] == 1 and 1.2 < full["relative_time"] < 1.55
    assert plain["host_bytes"] == 0 < result["policies"]["offload"]["host_bytes"]
    # At 720p HunyuanVideo 1.5 makes a mask of 111,600 squared, which attention then casts.
    assert result["policies"]["auto"]["fits"] is (name != "hunyuan-video-1.5")


def test_a_preset_that_diffusers_lacks_names_the_release(monkeypatch):
    monkeypatch.setattr(diffusers, "LTX2VideoTransformer3DModel", None, raising=False)
    assert "needs diffusers 0.37 or newer" in refusal_of("estimate", "--model", "LTX_2")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Wan2.1-T2V-14B", "wan-14b"),
        ("wan2.2_ti2v_5b", "wan-2.2-5b"),
        ("FLUX.1-dev", "flux"),
        ("Z-Image-Turbo", "z-image"),
    ],
)
def test_presets_are_found_by_their_makers_names(typed, name):
    assert find_config(typed) is PRESETS[name]


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"_class_name": "FluxTransformer2DModel", "num_layers": 2, "num_single_layers": 2}, 4096),
        (QWEN, 4096),
        ({"_class_name": "SD3Transformer2DModel", "num_layers": 2}, 4096),
        ({"_class_name": "SanaTransformer2DModel", "num_layers": 2}, 1024),
        ({"_class_name": "ZImageTransformer2DModel", "n_layers": 2}, 4096),
        (SDXL, 128 * 128),
    ],
    ids=lambda value: value["_class_name"] if isinstance(value, dict) else "",
)
def test_models_of_images_are_estimated(settings, tokens, tmp_path):
    needing(settings["_class_name"])
    path = write(tmp_path, settings)
    result = estimate(path, "--batch-size", 2)
    assert (result["frames"], result["height"], result["tokens"]) == (1, 1024, tokens)
    assert result["policies"]["none"]["step_bytes"] > result["policies"]["full"]["step_bytes"]
    assert result["notes"] == []


def test_an_image_model_takes_no_clip(tmp_path):
    path = write(tmp_path, {"_class_name": "SD3Transformer2DModel", "num_layers": 2})
    assert "to 1 frame of" in refusal_of("estimate", "--model", path, "--frames", 9)


def test_a_model_whose_inputs_are_unknown_points_to_the_function(tmp_path):
    path = write(tmp_path, {"_class_name": "PriorTransformer", "num_layers": 2})
    assert "give them to recoup.estimate" in refusal_of("estimate", "--model", path)


def test_a_guess_at_the_vae_is_said_and_can_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(diffusers, "New3DModel", diffusers.WanTransformer3DModel, raising=False)
    path = write(tmp_path, WAN | {"_class_name": "New3DModel"})
    guessed, told = estimate(path), estimate(path, "--vae-stride", "8x16x16")
    assert guessed["tokens"] == 21 * 30 * 52 and "--vae-stride" in guessed["notes"][0]
    assert told["tokens"] == 11 * 15 * 26 and told["notes"] == []


def test_a_class_cannot_be_made_to_build_modules_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr("recoup.estimating.video_model._MOST_MODULES", 300)
    path = write(tmp_path, SDXL | {"layers_per_block": 10**6})
    assert "modules" in refusal_of("estimate", "--model", path)


def test_wan_5b_has_a_timestep_for_each_token(tmp_path):
    model = VideoModel(
        str(write(tmp_path, OWN_WAN | {"in_dim": 48, "out_dim": 48})), torch.bfloat16
    )
    inputs = model.inputs(model.latent_of(Clip(5, 64, 96)), 2)
    assert inputs["hidden_states"].shape == (2, 48, 2, 4, 6)
    assert inputs["timestep"].shape == (2, 2 * 2 * 3)


@pytest.mark.parametrize(
    ("own", "same"),
    [
        ({"model_type": "t2v"}, {}),
        (
            {"model_type": "flf2v", "in_dim": 36},
            {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 1536}
            | {"pos_embed_seq_len": 514},
        ),
        (
            {"_class_name": "VaceWanModel", "vace_layers": [0, 1], "vace_in_dim": 96},
            {"_class_name": "WanVACETransformer3DModel", "vace_layers": [0, 1]},
        ),
    ],
    ids=["text", "first and last frame", "VACE"],
)
def test_wan_s_own_format_gives_what_diffusers_does(own, same, tmp_path):
    sizes = {"num_attention_heads": 12, "ffn_dim": 8960}
    first = estimate(write(tmp_path / "own", OWN_WAN | own), "--batch-size", 2)
    second = estimate(write(tmp_path / "same", WAN | sizes | same), "--batch-size", 2)
    assert (first["weights_bytes"], first["policies"]) == (
        second["weights_bytes"],
        second["policies"],
    )


def test_wan_animate_is_known_by_its_keys_and_counted(tmp_path):
    needing("WanAnimateTransformer3DModel")
    own = OWN_WAN | {"model_type": "i2v", "in_dim": 36, "num_layers": 5, "eps": 1e-6}
    plain = VideoModel(str(write(tmp_path, own)), torch.bfloat16).module
    result = estimate(write(tmp_path, own | {"motion_encoder_dim": 512}), "--frames", 9)
    assert result["weights_bytes"] > 2 * (plain.num_parameters() + 50e6)
    assert len(result["notes"]) == 1


def test_ltx_2_3_s_own_format_gives_what_diffusers_does(tmp_path):
    needing("LTX2VideoTransformer3DModel")
    sizes = {"num_layers": 2, "rope_type": "split"}
    own = sizes | {"_class_name": "AVTransformer3DModel", "qk_norm": "rms_norm", "share_ff": False}
    own |= {"apply_gated_attention": True, "cross_attention_adaln": True}
    own |= {"caption_proj_before_connector": True, "connector_num_layers": 8}
    same = sizes | {"_class_name": "LTX2VideoTransformer3DModel", "use_prompt_embeddings": False}
    same |= {a + b: True for a in ("", "audio_") for b in ("gated_attn", "cross_attn_mod")}
    first = estimate(write(tmp_path / "own", {"transformer": own, "vae": {"dims": 3}}))
    second = estimate(write(tmp_path / "same", same))
    assert (first["weights_bytes"], first["policies"]) == (
        second["weights_bytes"],
        second["policies"],
    )
    assert len(first["notes"]) == 1


def test_qwen_image_layered_has_a_frame_for_each_image(tmp_path):
    needing("QwenImageLayeredPipeline")
    result = estimate(
        write(tmp_path, QWEN | {"use_layer3d_rope": True, "use_additional_t_cond": True})
    )
    assert (result["frames"], result["tokens"]) == (6, 6 * 40 * 40)
    assert "--frames counts images" in result["notes"][0]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (WAN | {"audio_dim": 1024}, "audio_dim"),
        (OWN_WAN | {"add_control_adapter": True}, "add_control_adapter"),
        (OWN_WAN | {"model_type": "s2v"}, "model_type"),
        (WAN | {"quantization_config": {"load_in_4bit": True}}, "quantization_config"),
    ],
)
def test_a_key_that_is_not_counted_is_named(settings, key, tmp_path):
    note = VideoModel(str(write(tmp_path, settings)), torch.bfloat16).notes[-1]
    assert key in note and "not counted" in note


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"load_in_4bit": True, "load_in_8bit": False}, "nf4"),
        ({"load_in_4bit": False, "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}, "int8"),
        ({"quant_type": "float8wo_e4m3"}, "int8"),
        ({"quant_type": {"default": {"_type": "Int4WeightOnlyConfig", "_version": 2}}}, "nf4"),
        ({"quant_type": {"default": {"_type": "Int8WeightOnlyConfig", "size": 64}}}, "int8"),
        ({"weights_dtype": "uint4"}, "nf4"),
        ({"quant_method": "gguf"}, None),
        ("nf4", None),
    ],
)
def test_a_quantization_config_is_known_by_its_bits(config, name):
    assert format_like(config) == name


def test_adapters_are_counted_on_the_base_that_the_configuration_quantizes(tmp_path):
    flagged = estimate(write(tmp_path, WAN), "--quantize", "nf4")
    path = write(tmp_path, WAN | {"quantization_config": {"load_in_4bit": True}})
    lora, dora, lokr = (estimate(path, "--adapter", name) for name in ("lora", "DoRA", "lokr"))
    assert (lora["weights_bytes"], lora["policies"]) == (
        flagged["weights_bytes"],
        flagged["policies"],
    )
    assert "--quantize nf4" in lora["notes"][0]
    layers, width = 2 * 8, 5120
    assert dora["gradients_bytes"] - lora["gradients_bytes"] == layers * width * 4
    assert dora["activations_bytes"] > 1.2 * lora["activations_bytes"]
    # 5,120 is 64 times 80: a full factor of 64 by 64, and two of 80 by the rank.
    assert lokr["gradients_bytes"] == layers * (64 * 64 + 2 * 80 * 32) * 4


@pytest.mark.parametrize("value", [None, float("nan"), "wide", 2.5, True, [1, None]], ids=str)
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (WAN, "ffn_dim"),
        (WAN, "num_layers"),
        (WAN, "patch_size"),
        (OWN_WAN, "ffn_dim"),
        (OWN_WAN, "in_dim"),
        (OWN_WAN, "dim"),
    ],
    ids=lambda value: value["_class_name"] if isinstance(value, dict) else value,
)
def test_what_is_no_size_is_refused_by_its_key(settings, key, value, tmp_path):
    with pytest.raises(ArgumentError, match=f"'{key}' must be a"):
        VideoModel(str(write(tmp_path, settings | {key: value})), torch.bfloat16)


def test_a_null_is_taken_where_the_class_means_something_by_it(tmp_path):
    path = write(tmp_path, WAN | {"image_dim": None, "out_channels": None, "qk_norm": None})
    assert VideoModel(str(path), torch.bfloat16).notes == []


def test_only_wan_2_1_embeds_the_image(tmp_path):
    settings = OWN_WAN | {"model_type": "i2v", "in_dim": 36}
    write(tmp_path / "2.2" / "high_noise_model", settings)
    assert find_config(str(write(tmp_path / "2.1", settings))).config["image_dim"] == 1280
    assert "image_dim" not in find_config(str(tmp_path / "2.2")).config


def test_a_model_on_the_hub_is_read_from_its_configuration_alone(tmp_path, monkeypatch):
    download = partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    write(repository / "snapshots" / commit / "unet", SDXL)
    write(repository / "snapshots" / commit / "transformer_2", WAN)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert find_config("someone/model").class_name == "UNet2DConditionModel"
    address = "https://huggingface.co/someone/model/blob/main/transformer_2/config.json"
    for source in ("someone/model/transformer_2", address):
        assert find_config(source).config == {"num_layers": 2}
    assert "Hub gave no config.json" in refusal_of("estimate", "--model", "someone/other")
    assert "Choose from wan" in refusal_of("estimate", "--model", "gone/config.json")


@pytest.mark.parametrize(
    ("settings", "agrees"),
    [
        ({"_class_name": "FluxTransformer2DModel", "num_layers": 8, "num_single_layers": 9}, True),
        (
            {"_class_name": "WanVACETransformer3DModel", "num_layers": 9, "vace_layers": [0, 5]},
            False,
        ),
    ],
    ids=["two lists", "blocks that differ"],
)
def test_a_sketch_is_trusted_where_it_gives_the_whole_step_s_sizes(settings, agrees, tmp_path):
    model = VideoModel(str(write(tmp_path, settings)), torch.bfloat16)
    names = [name for name, _ in model.module.named_modules()]
    training = Training(machines.GPUS["h100"], Budget("auto"), autocast=torch.bfloat16)
    job = (model.latent_of(model.standard_clip), 1, training)
    sketched, whole = model.trace(*job, sketching=True), model.trace(*job)
    assert [name for name, _ in model.module.named_modules()] == names
    assert agree(sketched, whole) is agrees
    assert (sketched.footprint == whole.footprint) or not agrees
