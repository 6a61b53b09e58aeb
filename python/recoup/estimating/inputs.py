"""Makes up a diffusers model's inputs from the names of its `forward`'s arguments.

diffusers gives an argument the same name in every class. A size that is wrong for some class does
not pass unseen, since the meta device checks shapes.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .clips import Clip
from .families import Family

# The settings that give an input's width, the first that is set.
_TEXT_WIDTH = (
    "joint_attention_dim", "text_dim", "text_embed_dim", "caption_channels", "cap_feat_dim",
    "context_in_dim", "in_text_dim", "text_in_dim", "text_hidden_dim", "encoder_hid_dim",
    "cross_attention_dim",
)  # fmt: skip
_POOLED_WIDTH = ("pooled_projection_dim", "in_text_dim2")
_AUDIO_WIDTH = ("audio_in_channels", "in_audio_dim")
_ROTARY_AXES = ("axes_dims_rope", "axes_dims")

_FRAMES_PER_SECOND = 24
_CLIP_IMAGE_TOKENS, _SIGLIP_IMAGE_TOKENS, _GLYPH_TOKENS = 257, 729, 256
#: SDXL is told the original size, the crop's corner and the target size.
_TIME_IDS = 6


@dataclass(frozen=True)
class Batch:
    """Makes meta inputs, or real ones where models read the contents. No text token is masked."""

    config: Mapping[str, Any]
    family: Family
    size: int
    latent: Clip
    grid: Clip
    frames: int
    text_tokens: int
    dtype: torch.dtype

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def audio_tokens(self) -> int:
        channels, rate = self.family.audio
        return channels * max(round(self.frames / _FRAMES_PER_SECOND * rate), 1)

    @property
    def all_tokens(self) -> int:
        has_audio = "audio_in_channels" in self.config
        return self.text_tokens + self.tokens + (self.audio_tokens if has_audio else 0)

    def setting(self, *names: str) -> Any:
        for name in names:
            if self.config.get(name):
                return self.config[name]
        raise ValueError(f"its configuration sets none of {', '.join(names)}")

    def floats(self, *shape: int) -> Tensor:
        return torch.empty(self.size, *shape, dtype=self.dtype, device="meta")

    def mask(self, tokens: int) -> Tensor:
        return torch.ones(self.size, tokens, dtype=torch.bool)

    def video(self, channels: int) -> Tensor:
        extents = dict(zip("FHW", self.latent, strict=True), C=channels, T=self.tokens)
        return self.floats(*(extents[letter] for letter in self.family.layout))


def make_inputs(forward: Callable[..., Any], batch: Batch) -> dict[str, Any]:
    inputs = {}
    for name, argument in inspect.signature(forward).parameters.items():
        made = _RULES[name](batch) if name in _RULES else None
        if made is not None:
            inputs[name] = made
        elif argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD:
            raise ValueError(f"there is no rule for its input {name!r}")
    if not {"timestep", "timesteps", "t"} & inputs.keys():
        raise ValueError("it takes no timestep, so it is not the model that denoises")
    return inputs


def _latent(batch: Batch) -> Tensor:
    config, channels = batch.config, batch.setting("in_channels", "in_visual_dim")
    if config.get("visual_cond"):  # The condition and its mask come along.
        channels = 2 * channels + 1
    if batch.family.layout == "TC" and batch.family.packing is None:
        channels *= math.prod(batch.latent) // batch.tokens
    return batch.video(channels)


def _timestep(batch: Batch) -> Tensor:
    shape = (batch.size, batch.tokens) if batch.family.has_token_timesteps else (batch.size,)
    return torch.empty(shape, device="meta")


def _text(batch: Batch) -> Tensor | None:
    config = batch.config
    if config.get("use_crossattn_projection"):
        return batch.floats(batch.text_tokens, config["crossattn_proj_in_channels"])
    if config.get("use_prompt_embeddings") is False:  # They come already projected.
        return batch.floats(batch.text_tokens, config["cross_attention_dim"])
    layers = [config["num_text_layers"]] if "num_text_layers" in config else []
    return batch.floats(batch.text_tokens, *layers, batch.setting(*_TEXT_WIDTH))


def _audio_text(batch: Batch) -> Tensor:
    is_projected = batch.config.get("use_prompt_embeddings") is False
    name = "audio_cross_attention_dim" if is_projected else "caption_channels"
    return batch.floats(batch.text_tokens, batch.setting(name))


def _text_mask(batch: Batch) -> Tensor:
    return batch.mask(batch.text_tokens)


def _second_text(batch: Batch) -> Tensor | None:
    width = batch.config.get("text_embed_2_dim")
    return batch.floats(_GLYPH_TOKENS, width) if width else None


def _t5_text(batch: Batch) -> Tensor | None:
    widths = batch.config.get("caption_channels")
    return batch.floats(batch.text_tokens, widths[0]) if widths else None


def _llama_layers(batch: Batch) -> Tensor:
    layers, width = max(batch.setting("llama_layers")) + 1, batch.setting("caption_channels")[1]
    return batch.floats(layers, batch.text_tokens, width).transpose(0, 1)


def _clip_image(batch: Batch) -> Tensor | None:
    """CLIP's image embedding. A first and a last frame come as two samples."""
    width, tokens = batch.config.get("image_dim"), batch.config.get("pos_embed_seq_len")
    if not width:
        return None
    images = batch.floats(2, tokens // 2, width).flatten(0, 1) if tokens else None
    return batch.floats(_CLIP_IMAGE_TOKENS, width) if images is None else images


def _siglip_image(batch: Batch) -> Tensor | None:
    """A real tensor, since HunyuanVideo 1.5 checks whether the embedding is all zeros."""
    width = batch.config.get("image_embed_dim")
    one = torch.ones((), dtype=batch.dtype)
    return one.expand(batch.size, _SIGLIP_IMAGE_TOKENS, width) if width else None


def _faces(batch: Batch) -> Tensor:
    """Wan Animate's face crops. The first latent frame is the reference image, and has none."""
    side = batch.setting("motion_encoder_size")
    return batch.floats(3, max(batch.frames - batch.family.vae_stride.frames, 1), side, side)


def _rotary_tables(batch: Batch) -> tuple[Tensor, ...] | None:
    if not batch.config.get("use_rotary_positional_embeddings"):
        return None
    shape = (batch.tokens, batch.config["attention_head_dim"])
    return tuple(torch.empty(shape, device="meta") for _ in ("cos", "sin"))


def _positions(batch: Batch, tokens: int) -> Tensor:
    axes = next((len(batch.config[name]) for name in _ROTARY_AXES if name in batch.config), 3)
    return torch.empty(tokens, axes, device="meta")


def _indices(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="meta")


def _labels(batch: Batch) -> Tensor | None:
    config = batch.config
    has_classes = config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"
    return _indices(batch.size) if has_classes else None


def _added_conditions(batch: Batch) -> dict[str, Tensor]:
    conditions = {"resolution": batch.floats(2), "aspect_ratio": batch.floats(1)}
    if batch.config.get("addition_embed_type") == "text_time":
        width = batch.setting("projection_class_embeddings_input_dim")
        width -= _TIME_IDS * batch.setting("addition_time_embed_dim")
        conditions = {"text_embeds": batch.floats(width), "time_ids": batch.floats(_TIME_IDS)}
    return conditions


def _if_set(name: str) -> Callable[[Batch], Tensor | None]:
    """One number for each sample, for a model that has the layer for it."""
    return lambda batch: batch.floats() if batch.config.get(name) else None


def _pooled(batch: Batch) -> Tensor | None:
    width = next(filter(None, map(batch.config.get, _POOLED_WIDTH)), None)
    return batch.floats(width) if width else None


#: By an argument's name. None leaves it out.
_RULES: dict[str, Callable[[Batch], object]] = {
    "hidden_states": _latent,
    "sample": _latent,
    "x": lambda b: list(_latent(b).unsqueeze(2)),
    "control_hidden_states": lambda b: b.video(b.setting("vace_in_channels")),
    "padding_mask": lambda b: b.floats(1, b.latent.height, b.latent.width)[:1],
    "audio_hidden_states": lambda b: b.floats(b.audio_tokens, b.setting(*_AUDIO_WIDTH)),
    # The noise level
    "timestep": _timestep,
    "timesteps": _timestep,
    "t": _timestep,
    "sigma": _timestep,
    "timestep_r": _if_set("use_meanflow"),
    "guidance": _if_set("guidance_embeds"),
    "pdd_step_index": lambda _: 0,
    "ofs": _if_set("ofs_embed_dim"),
    "fps": lambda b: [1] * b.size if b.config.get("inject_sample_info") else None,
    # The prompt
    "encoder_hidden_states": _text,
    "text_bth": _text,
    "cap_feats": lambda b: list(b.floats(b.text_tokens, b.setting(*_TEXT_WIDTH))),
    "audio_encoder_hidden_states": _audio_text,
    "encoder_hidden_states_2": _second_text,
    "encoder_attention_mask": _text_mask,
    "encoder_hidden_states_mask": _text_mask,
    "audio_encoder_attention_mask": _text_mask,
    "encoder_attention_mask_2": lambda b: (
        None if _second_text(b) is None else b.mask(_GLYPH_TOKENS)
    ),
    "txt_seq_lens": lambda b: [b.text_tokens] * b.size,
    "text_lens": lambda b: torch.full((b.size,), b.text_tokens),
    "pooled_projections": _pooled,
    "pooled_embeds": lambda b: b.floats(b.setting("text_emb_dim")),
    "encoder_hidden_states_t5": _t5_text,
    "encoder_hidden_states_llama3": _llama_layers,
    # Other conditions
    "encoder_hidden_states_image": _clip_image,
    "image_embeds": _siglip_image,
    "pose_hidden_states": lambda b: b.video(b.setting("latent_channels"))[:, :, 1:],
    "face_pixel_values": _faces,
    "additional_t_cond": lambda b: (
        _indices(b.size) if b.config.get("use_additional_t_cond") else None
    ),
    "class_labels": _labels,
    "added_cond_kwargs": _added_conditions,
    "original_size": lambda b: b.floats(2),
    "target_size": lambda b: b.floats(2),
    "crop_coords": lambda b: b.floats(2),
    # Where the tokens are
    "num_frames": lambda b: b.grid.frames,
    "height": lambda b: b.grid.height,
    "width": lambda b: b.grid.width,
    "audio_num_frames": lambda b: b.audio_tokens,
    "img_shapes": lambda b: [[(1, *b.grid[1:])] * b.grid.frames] * b.size,
    "image_rotary_emb": _rotary_tables,
    "img_ids": lambda b: _positions(b, b.tokens),
    "txt_ids": lambda b: _positions(b, b.text_tokens),
    "position_ids": lambda b: _positions(b, b.all_tokens),
    "visual_rope_pos": lambda b: list(map(_indices, b.grid)),
    "text_rope_pos": lambda b: _indices(b.text_tokens),
    "timestep_indices": lambda b: _indices(b.all_tokens),
    "token_tags": lambda b: _indices(b.all_tokens),
    "video_indices": lambda b: _indices(b.tokens),
    "image_indices": lambda b: _indices(b.tokens),
    "audio_indices": lambda b: _indices(b.audio_tokens),
    "text_indices": lambda b: _indices(b.text_tokens),
    "return_dict": lambda _: False,
}
