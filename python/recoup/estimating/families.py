"""What diffusers' pipelines know of a model and its configuration does not say, and the presets."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .clips import Clip, Geometry


@dataclass(frozen=True)
class Family:
    #: The latent's dimensions after the batch: Channels, Frames, Height, Width, or Tokens.
    layout: str
    vae_stride: Clip
    #: The standard clip. An image model has one frame.
    clip: Clip
    text_tokens: int = 512
    #: Where the pipeline, and not the model, packs cells into tokens.
    packing: Clip | None = None
    #: How the VAE groups frames, as in `Geometry`: the frames that it encodes first, the latent
    #: frames that those become, and the latent frames that each later `vae_stride.frames` become.
    chunking: tuple[int, int, int] = (1, 1, 1)
    #: As (channels, tokens a second).
    audio: tuple[int, int] = (1, 25)
    has_token_timesteps: bool = False
    #: What the user should know of its inputs.
    note: str = ""

    @property
    def is_video(self) -> bool:
        return self.clip.frames > 1

    def geometry(self, config: Mapping[str, Any]) -> Geometry:
        patch = self.packing or config.get("patch_size") or config.get("all_patch_size") or 1
        sides = [patch] if isinstance(patch, int) else list(patch)
        frames = sides[0] if len(sides) == 3 else config.get("patch_size_t") or 1
        patch = Clip(frames, *(sides * 2)[-2:])
        if min(*self.vae_stride, *patch) < 1:
            raise ValueError("a patch size or a stride is below 1")
        return Geometry(self.vae_stride, patch, *self.chunking)


_VIDEO = Family("CFHW", Clip(4, 8, 8), Clip(81, 480, 832))
_IMAGE = Family("CHW", Clip(1, 8, 8), Clip(1, 1024, 1024))
_PACKED_IMAGE = dataclasses.replace(_IMAGE, layout="TC", packing=Clip(1, 2, 2))
_like = dataclasses.replace

#: By class, less its "Transformer3DModel" or the like.
_FAMILIES = {
    "Allegro": _like(_VIDEO, clip=Clip(88, 720, 1280), chunking=(4, 1, 1)),
    "ChronoEdit": _VIDEO,
    "CogVideoX": Family("FCHW", Clip(4, 8, 8), Clip(49, 480, 720)),
    "ConsisID": Family("FCHW", Clip(4, 8, 8), Clip(49, 480, 720)),
    "Cosmos": Family("CFHW", Clip(8, 8, 8), Clip(121, 704, 1280)),
    "EasyAnimate": _like(_VIDEO, clip=Clip(49, 512, 512), text_tokens=256),
    "HunyuanVideo": _like(_VIDEO, clip=Clip(129, 720, 1280), text_tokens=256),
    "HunyuanVideo15": Family("CFHW", Clip(4, 16, 16), Clip(121, 720, 1280), 1000),
    "Kandinsky5": Family("FHWC", Clip(4, 8, 8), Clip(121, 512, 768)),
    "Kandinsky6": Family("FHWC", Clip(4, 8, 8), Clip(121, 512, 768), 1024, audio=(1, 43)),
    "LTXVideo": Family("TC", Clip(8, 32, 32), Clip(161, 512, 704), 128),
    "LTX2Video": Family("TC", Clip(8, 32, 32), Clip(121, 512, 768), 1024),
    "MiniMaxH3": Family(
        "TC", Clip(17, 16, 16), Clip(124, 768, 1344), chunking=(5, 2, 5), audio=(2, 40)
    ),
    "Mochi": Family("CFHW", Clip(6, 8, 8), Clip(163, 480, 848)),
    "MotifVideo": _like(_VIDEO, clip=Clip(121, 736, 1280)),
    "PAN2": Family("CFHW", Clip(4, 16, 16), Clip(313, 704, 1248)),
    "SanaVideo": _like(_VIDEO, text_tokens=300),
    "SkyReelsV2": _like(_VIDEO, clip=Clip(97, 544, 960)),
    "Wan": _like(_VIDEO, clip=Clip(81, 720, 1280)),
    "WanAnimate": _like(_VIDEO, clip=Clip(81, 720, 1280)),
    "WanVACE": _VIDEO,
    "AuraFlow": _like(_IMAGE, text_tokens=256),
    "Bria": _like(_PACKED_IMAGE, text_tokens=128),
    "Chroma": _PACKED_IMAGE,
    "CogView3Plus": _like(_IMAGE, text_tokens=224),
    "CogView4": _like(_IMAGE, text_tokens=1024),
    "DiT": _like(_IMAGE, clip=Clip(1, 256, 256)),
    "ErnieImage": _like(_IMAGE, vae_stride=Clip(1, 16, 16)),
    "Flux": _PACKED_IMAGE,
    "Flux2": _PACKED_IMAGE,
    "Flux3": _PACKED_IMAGE,
    "HiDreamImage": _like(_IMAGE, text_tokens=128),
    "HunyuanImage": Family("CHW", Clip(1, 32, 32), Clip(1, 2048, 2048), 1000),
    "Krea2": _PACKED_IMAGE,
    "LongCatImage": _PACKED_IMAGE,
    "Lumina2": _like(_IMAGE, text_tokens=256),
    "MiniMaxH3Image": _like(_IMAGE, layout="TC", vae_stride=Clip(1, 16, 16)),
    "NucleusMoEImage": _PACKED_IMAGE,
    "OvisImage": _like(_PACKED_IMAGE, text_tokens=256),
    "PixArt": _like(_IMAGE, text_tokens=300),
    "PRX": _like(_IMAGE, clip=Clip(1, 512, 512), text_tokens=256),
    "QwenImage": _PACKED_IMAGE,
    "Sana": _like(_IMAGE, vae_stride=Clip(1, 32, 32), text_tokens=300),
    "SD3": _like(_IMAGE, text_tokens=77 + 256),
    "UNet2DConditionModel": _like(_IMAGE, text_tokens=77),
    "ZImage": _IMAGE,
}
_WAN_2_2_CHANNELS = 48


def find_family(class_name: str, config: Mapping[str, Any]) -> Family | None:
    name = class_name.partition("Transformer")[0]
    family = _FAMILIES.get(name)
    if family is None:
        return None
    text_tokens = config.get("max_text_seq_length") or config.get("max_sequence_length")
    family = _like(family, text_tokens=text_tokens or family.text_tokens)
    # Where one class serves several VAEs, only the configuration tells them apart.
    if name == "Wan" and config["out_channels"] == _WAN_2_2_CHANNELS:
        stride, clip = Clip(4, 16, 16), Clip(121, 704, 1280)
        return _like(family, vae_stride=stride, clip=clip, has_token_timesteps=True)
    if name == "HunyuanVideo15" and config["target_size"] < 960:
        return _like(family, clip=Clip(121, 480, 848))
    if name == "QwenImage" and config.get("use_layer3d_rope"):
        note = "--frames counts images: the input, the layers (4 by default), and their composite."
        return _like(family, clip=Clip(6, 640, 640), note=note)
    if name == "QwenImage" and config.get("zero_cond_t"):
        note = "--frames counts images: the result, and its references (1 by default)."
        return _like(family, clip=Clip(2, 1024, 1024), note=note)
    if name == "CogVideoX":
        return _like(family, vae_stride=Clip(config["temporal_compression_ratio"], 8, 8))
    if name == "Cosmos" and config["extra_pos_embed_type"] is None:
        return _like(family, vae_stride=Clip(4, 8, 8), clip=Clip(93, 704, 1280))
    if name in ("SanaVideo", "PRX") and config["in_channels"] != 16:
        return None
    if name in ("UNet2DConditionModel", "PixArt", "DiT") and isinstance(config["sample_size"], int):
        return _like(family, clip=Clip(1, 8 * config["sample_size"], 8 * config["sample_size"]))
    return family


def guess_family(class_name: str, arguments: list[str]) -> Family:
    """The commonest kind of model that takes these arguments."""
    if "3D" in class_name:
        return _VIDEO
    return _PACKED_IMAGE if {"img_ids", "img_shapes"} & set(arguments) else _IMAGE


@dataclass(frozen=True)
class Preset:
    class_name: str
    #: Where it differs from the constructor's defaults.
    config: dict[str, Any] = field(default_factory=dict)
    clip: Clip | None = None
    #: What the user should know of the result.
    note: str = ""
    #: Whether it is one of two experts of the same sizes.
    is_expert: bool = False


_WAN = "WanTransformer3DModel"
PRESETS = {
    "wan-1.3b": Preset(
        _WAN, {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}, Clip(81, 480, 832)
    ),
    "wan-14b": Preset(_WAN),
    "wan-2.2-5b": Preset(
        _WAN,
        {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336}
        | {"in_channels": _WAN_2_2_CHANNELS, "out_channels": _WAN_2_2_CHANNELS},
    ),
    "wan-2.2-14b": Preset(_WAN, is_expert=True),
    "hunyuan-video": Preset("HunyuanVideoTransformer3DModel"),
    "hunyuan-video-1.5": Preset("HunyuanVideo15Transformer3DModel", {"target_size": 960}),
    "mochi": Preset("MochiTransformer3DModel"),
    "cogvideox-5b": Preset(
        "CogVideoXTransformer3DModel",
        {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True},
    ),
    "ltx-video": Preset("LTXVideoTransformer3DModel"),
    "ltx-2": Preset("LTX2VideoTransformer3DModel", {"rope_type": "split"}),
    "minimax-h3": Preset("MiniMaxH3Transformer3DModel"),
    "flux": Preset("FluxTransformer2DModel", {"guidance_embeds": True}),
    "qwen-image": Preset("QwenImageTransformer2DModel"),
    "z-image": Preset("ZImageTransformer2DModel", {"axes_lens": [1536, 512, 512]}),
}
#: What `--adapter` takes, and how each is spelled in prose.
ADAPTERS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}
#: The first release of diffusers with each preset's class, where 0.35 lacks it.
FIRST_RELEASES = {
    "HunyuanVideo15Transformer3DModel": "0.36",
    "ZImageTransformer2DModel": "0.36",
    "LTX2VideoTransformer3DModel": "0.37",
    "MiniMaxH3Transformer3DModel": "0.40",
}
