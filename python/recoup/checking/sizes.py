"""Chooses the largest model that a device can train in a few minutes."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import torch

from .._devices.device import Device
from .wan import Shape

#: 81 frames of 480x832, which are 32,760 tokens.
WAN_1_3B = Shape(30, 12, 128, 8960, 512, 4096, (21, 60, 104), lora_rank=32)
SMALLEST = Shape(6, 2, 32, 512, 16, 32, (2, 32, 32), lora_rank=4)
_SHAPES = (
    *(replace(WAN_1_3B, clip=(frames, 60, 104)) for frames in (21, 13, 9, 5, 3, 2)),
    *(replace(WAN_1_3B, layers=layers, clip=(2, 60, 104)) for layers in (16, 8)),
    Shape(8, 6, 64, 2240, 64, 256, (4, 32, 32), lora_rank=16),
    Shape(8, 3, 64, 1120, 32, 64, (2, 32, 32), lora_rank=8),
)
_MOST_CPU_SECONDS, _MOST_GPU_SECONDS = 1.0, 5.0


def choose_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def choose_shape(device: Device, dtype: torch.dtype) -> Shape:
    is_cpu = device.device.type == "cpu"
    # A step runs at about half the rate of a large matmul, and should leave a third of memory free.
    flops = _flops_per_second(device, dtype, 512 if is_cpu else 4096) / 2
    flops *= _MOST_CPU_SECONDS if is_cpu else _MOST_GPU_SECONDS
    room_bytes = device.room().free_bytes * 2 / 3
    fitting = (s for s in _SHAPES if _flops(s) <= flops and _bytes(s, dtype) <= room_bytes)
    return next(fitting, SMALLEST)


def shallow(shape: Shape) -> Shape:
    """Small enough for plain training with any attention kernel, and with random numbers in it."""
    return replace(shape, layers=3, clip=(1, *shape.clip[1:]), lora_dropout=0.1)


def heavy(shape: Shape) -> Shape:
    """The shape with a clip so short that the weights take most of a step's memory."""
    shape = replace(shape, layers=max(shape.layers, 12), ffn_width=max(shape.ffn_width, 4096))
    tokens = shape.layers * shape.block_weights // (8 * _states_of_a_token(shape))
    side = 2 * math.isqrt(tokens)
    return replace(shape, clip=(1, side, side), text_tokens=min(shape.text_tokens, tokens))


def fully_trained(shape: Shape) -> Shape:
    """A `heavy` shape that any GPU can hold with its gradients and AdamW's state."""
    heads, ffn_width = min(shape.heads, 6), min(shape.ffn_width, 4096)
    return heavy(replace(shape, layers=1, heads=heads, ffn_width=ffn_width, lora_rank=0))


def _flops(shape: Shape) -> float:
    """The FLOPs of a step under full checkpointing."""
    attention = 4 * shape.tokens**2 * shape.width
    return shape.layers * (4.5 * attention + 3 * 2 * shape.tokens * shape.block_weights)


def _states_of_a_token(shape: Shape) -> int:
    """Activation elements per token under full checkpointing: all inputs, one block's backward."""
    return (shape.layers + 36) * shape.width + 4 * shape.ffn_width


def _bytes(shape: Shape, dtype: torch.dtype) -> int:
    states = shape.tokens * _states_of_a_token(shape)
    return (shape.layers * shape.block_weights + states) * dtype.itemsize


def _flops_per_second(device: Device, dtype: torch.dtype, side: int) -> float:
    matrix = torch.randn(side, side, device=device.device, dtype=dtype)
    seconds = []
    for _ in range(10):
        device.synchronize()
        began = time.perf_counter()
        matrix @ matrix
        device.synchronize()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)
