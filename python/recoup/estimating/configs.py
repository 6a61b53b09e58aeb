"""Finds a model's configuration: a preset, a file, a folder, or a repository on the hub."""

from __future__ import annotations

import inspect
import json
import math
import os
import re
from typing import Any

from .. import _json
from ..errors import ArgumentError
from .families import PRESETS, Preset

MOST_CONFIG_BYTES = 2**20
MOST_LAYERS = 256
MOST_SIZE = 2**24
#: Where config.json may be: a pipeline's transformer or UNet, Wan 2.2's expert, or the top.
_PLACES = ("transformer/", "unet/", "high_noise_model/", "")
_HUB_ID = re.compile(
    r"(?:https://(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:tree|blob|resolve)/([\w.-]+))?((?:/\w[\w.-]*)*?)(?:/config\.json|/)?"
)
#: Wan's own names for sizes, and diffusers'.
_WAN_NAMES = {
    "in_dim": "in_channels",
    "out_dim": "out_channels",
    "num_heads": "num_attention_heads",
    "vace_in_dim": "vace_in_channels",
}
#: LTX-2's own names for what its release 2.3 switched on, and diffusers'.
_LTX_NAMES = {
    "apply_gated_attention": ("gated_attn", "audio_gated_attn"),
    "cross_attention_adaln": ("cross_attn_mod", "audio_cross_attn_mod"),
}
#: Settings of those two formats that change no size, or are the text encoder's.
_IDLE_KEYS = re.compile(
    r"connector|caption_proj|text_encoder|positional|norm|timestep_scale|indices_grid|frequencies"
    r"|^(attention_type|model_type|window_size|dim|text_len|use_img_emb)$"
)
#: Settings that every release of LTX-2 has, and that diffusers' class takes for granted.
_LTX_GIVEN = (
    {"use_audio_video_cross_attention": True}
    | dict.fromkeys(
        ("double_self_attention", "only_cross_attention", "share_ff", "upcast_attention"), False
    )
    | {"use_linear_projection": False, "dropout": 0}
)
_SIZE_KEY = re.compile(r"(^|_)(dims?|channels|heads|size|layers|lens?|length)(_|$)")


def find_config(source: str) -> Preset:
    for name, preset in PRESETS.items():
        if _bare(source) == _bare(name):
            return preset
    path = os.path.expanduser(source)
    if os.path.basename(path) == "model_index.json" and os.path.exists(path):
        path = os.path.dirname(path) or os.curdir
    if os.path.isdir(path):
        places = [os.path.join(path, f"{place}config.json") for place in _PLACES]
        path = next(filter(os.path.isfile, places), places[-1])
    elif not os.path.exists(path):
        path = _download(source)
    with _json.reading(path, MOST_CONFIG_BYTES) as config:
        return _preset_of(config, _is_expert(os.path.dirname(os.path.abspath(path))))


def _is_expert(folder: str) -> bool:
    """Wan 2.2's own release names a folder for each expert, and diffusers' has a transformer_2."""
    parent, name = os.path.split(folder)
    has_second = name.startswith("transformer") and os.path.isdir(f"{parent}/transformer_2")
    return has_second or name.endswith("_noise_model")


def settings_for(model_class: type, config: dict[str, Any]) -> dict[str, Any]:
    """The part of `config` that the class takes, with types checked, since diffusers does not."""
    taken = inspect.signature(model_class).parameters
    settings = {key: value for key, value in config.items() if key in taken}
    for key, value in settings.items():
        default = taken[key].default
        kinds = set(re.findall(r"\w+", f"{taken[key].annotation} {type(default).__name__}"))
        # Most classes take a null `out_channels` to mean `in_channels`.
        if value is None and (kinds & {"None", "NoneType", "Optional"} or key == "out_channels"):
            continue
        if isinstance(default, bool) and isinstance(value, str):
            raise ValueError(f"{key!r} must be true or false, not {_shown(value)}")
        if kinds & {"int", "float"} and not kinds & {"str", "bool"}:
            _check_numbers(key, value)
    return settings


def _check_numbers(key: str, value: Any) -> None:
    kinds = (int,) if _SIZE_KEY.search(key) else (int, float)
    if isinstance(value, list):
        for item in value:
            _check_numbers(key, item)
    elif type(value) not in kinds:
        wanted = "a number" if float in kinds else "a whole number"
        raise ValueError(f"{key!r} must be {wanted}, not {_shown(value)}")


def _shown(value: object) -> str:
    return json.dumps(value)[:80]


def _bare(name: str) -> str:
    """So that "Wan2.1-T2V-14B", "wan2.2_ti2v_5b" and "FLUX.1-dev" are found too."""
    noise = r"(?<=wan)2\.1|ti?2v|a(?=14b)|(?<=flux)(\.?1)?(dev)?$|(?<=zimage)turbo"
    return re.sub(noise, "", re.sub(r"[\s_-]", "", name.lower()))


def _download(source: str) -> str:
    unknown = f"--model {source!r} is neither a preset nor a file"
    match = _HUB_ID.fullmatch(source.strip())
    is_path = not match or match[1].endswith(".json") or os.path.isdir(source.partition("/")[0])
    if not match or is_path:
        raise ArgumentError(
            f"{unknown}. Choose from {', '.join(PRESETS)}, or give a diffusers model's "
            "config.json, its folder, or its id on the Hugging Face Hub."
        )
    import huggingface_hub
    from huggingface_hub import errors

    repository, revision, folder = match.groups()
    failures: list[Exception] = []
    for place in [f"{folder[1:]}/"] if folder else _PLACES:
        name = f"{place}config.json"
        try:
            return str(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except errors.EntryNotFoundError as error:  # Offline too, when another place may be cached.
            failures.append(error)
        except Exception as error:  # huggingface_hub's releases raise different HTTP errors.
            failures = [error]
            break
    cause = _json.printable(" ".join(str(failures[0]).split()))
    raise ArgumentError(f"{unknown}, and the Hugging Face Hub gave no config.json for it: {cause}")


def _preset_of(config: dict[str, Any], is_expert: bool) -> Preset:
    if "_class_name" not in config and isinstance(config.get("transformer"), dict):
        config = config["transformer"]  # LTX's own format, with the VAE's settings beside it.
    class_name = config.get("_class_name")
    if not isinstance(class_name, str) or not class_name.isidentifier():
        given = "missing" if class_name is None else repr(str(class_name)[:80])
        raise ValueError(
            f"its _class_name is {given}, not a class of diffusers. "
            "For any other model, call recoup.estimate(model, inputs)"
        )
    settings = {key: _checked(key, value) for key, value in config.items() if key[:1] != "_"}
    if class_name in ("WanModel", "VaceWanModel", "WanAnimateModel"):
        return _from_wan(class_name, settings, is_expert)
    if class_name == "AVTransformer3DModel":
        return _from_ltx(settings)
    return Preset(class_name, settings, is_expert=is_expert)


def _checked(key: str, value: Any) -> Any:
    """JSON does not tell 2 from 2.0, but a layer's size must be an integer."""
    if isinstance(value, list):
        return [_checked(key, item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{key[:80]!r} must be a number, not {_shown(value)}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if re.fullmatch(r"n(um)?_(\w+_)?(layers|blocks)", key) and value is not None:
        if type(value) is not int or not 0 <= value <= MOST_LAYERS:
            raise ValueError(f"{key[:80]!r} must be a whole number from 0 to {MOST_LAYERS}")
    elif type(value) is int and abs(value) > MOST_SIZE and "theta" not in key:
        raise ValueError(f"{key[:80]!r} is beyond any model's: the limit is {MOST_SIZE:,}")
    return value


def _without_idle_keys(own: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in own.items() if not _IDLE_KEYS.search(key)}


def _from_wan(class_name: str, own: dict[str, Any], is_expert: bool) -> Preset:
    own = {key: value for key, value in own.items() if value is not None or "vace" not in key}
    for key in ("dim", "num_layers", *_WAN_NAMES):
        _check_numbers(key, own.get(key, 0))
    width, heads, layers = (own.get(key, 0) for key in ("dim", "num_heads", "num_layers"))
    if not all(type(size) is int and size > 0 for size in (width, heads, layers)) or width % heads:
        raise ValueError("it needs dim, num_heads and num_layers, and num_heads must divide dim")
    settings = {_WAN_NAMES.get(key, key): value for key, value in _without_idle_keys(own).items()}
    settings["attention_head_dim"] = width // heads
    kind, name = own.get("model_type"), "Wan"
    if class_name == "WanAnimateModel" or kind == "animate" or "motion_encoder_dim" in own:
        kind, name = "i2v", "WanAnimate"
    elif class_name == "VaceWanModel":
        name, settings["vace_layers"] = "WanVACE", own.get("vace_layers") or [*range(0, layers, 2)]
    elif kind not in (None, "t2v", "ti2v", "i2v", "flf2v"):
        settings["model_type"] = kind  # So that the estimate says it is not counted.
    # Wan 2.2's experts say "i2v" too, but take no embedding of the image.
    if kind in ("i2v", "flf2v") and not is_expert:
        settings |= {"image_dim": 1280, "added_kv_proj_dim": width}
    if kind == "flf2v":
        settings["pos_embed_seq_len"] = 2 * 257
    note = "It is estimated with diffusers' class. Wan's own code keeps more in fp32."
    return Preset(f"{name}Transformer3DModel", settings, note=note, is_expert=is_expert)


def _from_ltx(own: dict[str, Any]) -> Preset:
    settings = {
        name: value
        for key, value in _without_idle_keys(own).items()
        if (key, value) not in _LTX_GIVEN.items()
        for name in _LTX_NAMES.get(key, (key,))
    }
    if (
        own.get("caption_proj_before_connector")
        or own.get("caption_projection_first_linear") is False
    ):
        settings["use_prompt_embeddings"] = False
        settings.pop("caption_channels", None)
    note = "It is estimated with diffusers' class, and without the text encoder's connectors."
    return Preset("LTX2VideoTransformer3DModel", settings, note=note)
