"""A video diffusion transformer with the layers and the arithmetic of Wan, from torch alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS = 16
_PATCH = (1, 2, 2)
_TIME_FEATURES = 256


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    head_size: int
    ffn_width: int
    text_tokens: int
    text_width: int
    #: The latent's frames, height and width.
    clip: tuple[int, int, int]
    #: 0 trains every weight.
    lora_rank: int
    lora_dropout: float = 0.0

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def tokens(self) -> int:
        return math.prod(self.clip) // math.prod(_PATCH)

    @property
    def block_weights(self) -> int:
        return 8 * self.width**2 + 2 * self.width * self.ffn_width


class _Projection(nn.Linear):
    """A linear layer, with a LoRA adapter if the shape has a rank."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape.width, shape.width)
        self.adapter = None
        if shape.lora_rank:
            self.adapter = nn.Sequential(
                nn.Dropout(shape.lora_dropout),
                nn.Linear(shape.width, shape.lora_rank, bias=False),
                nn.Linear(shape.lora_rank, shape.width, bias=False),
            )

    def forward(self, x: Tensor) -> Tensor:
        result = super().forward(x)
        return result if self.adapter is None else result + self.adapter(x)


class _Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.to_q, self.to_k, self.to_v, self.to_out = (_Projection(shape) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(shape.width, eps=1e-6) for _ in range(2))

    def forward(self, x: Tensor, context: Tensor, turns: Tensor | None) -> Tensor:
        parts = self.norm_q(self.to_q(x)), self.norm_k(self.to_k(context)), self.to_v(context)
        q, k, v = (part.unflatten(2, (self.heads, -1)).type_as(x) for part in parts)
        if turns is not None:
            q, k = _rotate(q, turns), _rotate(k, turns)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v)
        result: Tensor = self.to_out(attended.transpose(1, 2).flatten(2))
        return result


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    (cos, sin), (even, odd) = turns, x.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = [(even * cos - odd * sin).type_as(x), (even * sin + odd * cos).type_as(x)]
    return torch.stack(pairs, -1).flatten(-2)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return (F.layer_norm(x.float(), x.shape[-1:], eps=1e-6) * (1 + scale) + shift).type_as(x)


def _mlp(inner: int, middle: int, outer: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inner, middle), nn.GELU("tanh"), nn.Linear(middle, outer))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 6, shape.width) / shape.width**0.5)
        self.self_attention, self.cross_attention = _Attention(shape), _Attention(shape)
        self.norm = nn.LayerNorm(shape.width, eps=1e-6)
        self.ffn = _mlp(shape.width, shape.ffn_width, shape.width)

    def forward(self, x: Tensor, text: Tensor, time: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, *for_ffn = (self.modulation + time.float()).chunk(6, dim=1)
        normed = _modulate(x, shift, scale)
        x = (x.float() + self.self_attention(normed, normed, turns) * gate).type_as(x)
        x = x + self.cross_attention(self.norm(x).type_as(x), text, None)
        shift, scale, gate = for_ffn
        result: Tensor = x.float() + self.ffn(_modulate(x, shift, scale)).float() * gate
        return result.type_as(x)


class VideoTransformer(nn.Module):
    """Its frozen weights are in `dtype`, and its adapters in fp32, so it needs autocast."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        #: Called with each block and its arguments, as in diffusers.
        self.checkpoint: Callable[..., Tensor] | None = None
        self.embed_clip = nn.Conv3d(CHANNELS, shape.width, _PATCH, _PATCH)
        self.embed_text = _mlp(shape.text_width, shape.width, shape.width)
        self.embed_time = _mlp(_TIME_FEATURES, shape.width, 6 * shape.width)
        self.head = nn.Linear(shape.width, CHANNELS * math.prod(_PATCH))
        _prepare(self, shape, dtype)
        # Each block is cast as soon as it is made, so that only one is ever in fp32.
        self.blocks = nn.ModuleList(
            _prepare(Block(shape), shape, dtype) for _ in range(shape.layers)
        )

    def forward(self, clip: Tensor, text: Tensor, timestep: Tensor) -> Tensor:
        x = self.embed_clip(clip).flatten(2).transpose(1, 2).contiguous()
        time = self.embed_time(torch.cat([*_waves(timestep, _TIME_FEATURES)], -1))
        places = torch.arange(x.shape[1], device=x.device)
        turns = _waves(places, self.shape.head_size).unsqueeze(2)
        arguments = self.embed_text(text), time.unflatten(1, (6, -1)), turns
        for block in self.blocks:
            x = self.checkpoint(block, x, *arguments) if self.checkpoint else block(x, *arguments)
        velocity: Tensor = self.head(F.layer_norm(x, x.shape[-1:]))
        return velocity.view(clip.shape)


def _waves(places: Tensor, features: int) -> Tensor:
    rates = 10_000 ** -torch.linspace(0, 1, features // 2, device=places.device)
    angles = places.float().unsqueeze(-1) * rates
    return torch.stack([angles.cos(), angles.sin()])


def _prepare(module: nn.Module, shape: Shape, dtype: torch.dtype) -> nn.Module:
    for name, parameter in module.named_parameters():
        if ".adapter." not in name:
            parameter.data = parameter.data.to(dtype)
            parameter.requires_grad_(not shape.lora_rank)
    return module
