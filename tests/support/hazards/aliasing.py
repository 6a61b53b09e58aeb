"""Aliasing and memory layout."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .parts import (
    BATCH,
    DIM,
    HEADS,
    TOKENS,
    Block,
    Net,
    attend,
    finish,
    loss_of,
    sample,
    standard,
)
from .registry import Case, Observed, case


@case
def aliased_saves() -> Case:
    """One storage is passed twice and saved whole, twice and as overlapping views."""

    def body(b: Block, x: Tensor, same: Tensor) -> Tensor:
        h = b.up(b.norm(x))
        a, c = h.chunk(2, dim=-1)
        return same + b.down(h * h) + a * c + a * h[..., 7 : 7 + DIM]

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, x)
        return x

    return standard(Net(body, route))


@case
def expanded_mask() -> Case:
    """Stride-0 masks: 1 KiB of storage that looks like 512 KiB."""

    def body(b: Block, x: Tensor, keep: Tensor) -> Tensor:
        bias = torch.where(keep, 0.0, -1e4)[:, None, None]
        h = attend(b.mlp(x), x, bias.expand(BATCH, HEADS, TOKENS, TOKENS))
        return x + h * keep.float()[..., None].expand_as(h)

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        return finish(loss_of(model(x, torch.rand(BATCH, TOKENS, device=x.device) > 0.3)), x=x)

    return Case(Net(body), step)


@case
def non_contiguous() -> Case:
    """Strides select the kernel and the order in which it sums."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.up(x.transpose(0, 1))[..., 1::2].transpose(0, 1)
        across = h.transpose(1, 2)
        return x + b.mlp(h) + (across * b.gain).transpose(1, 2) + F.silu(h)

    return standard(Net(body, gain=lambda: nn.Parameter(torch.rand(TOKENS))))


@case
def complex_rotation() -> Case:
    """Real and complex views of one storage, with lazy conjugate and negative bits."""

    def body(b: Block, x: Tensor) -> Tensor:
        z = torch.view_as_complex(b.mlp(x).unflatten(-1, (-1, 2)))
        turned = z.conj() * torch.polar(torch.ones_like(b.angle), b.angle)
        return x + torch.view_as_real(turned * z.conj().imag).flatten(-2)

    return standard(Net(body, angle=lambda: nn.Parameter(torch.randn(TOKENS, DIM // 2))))


@case
def conjugate_inside_op() -> Case:
    """The kernel conjugates lazily, which a dispatch mode can switch off."""

    def body(b: Block, x: Tensor) -> Tensor:
        inverse = torch.linalg.pinv(torch.view_as_complex(b.pairs))
        return x + b.mlp(x * torch.view_as_real(inverse).flatten())

    return standard(Net(body, pairs=lambda: nn.Parameter(torch.randn(8, DIM // 16, 2))))


@case
def frozen_broadcast_matmul() -> Case:
    """``matmul`` decomposes differently when a dispatch mode is merely active."""
    net = Net(lambda b, x: x + b.mlp(x @ b.mix), mix=lambda: torch.randn(1, DIM, DIM) / 8)
    return standard(net, (128, 3, DIM))


@case
def layout_seen_by_backward() -> Case:
    """Like a fused kernel, backward reuses the strides it saw in forward."""

    class Strided(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            ctx.strides = x.stride()
            return x.sin()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return grad * x.as_strided(x.shape, ctx.strides).cos()

    return standard(Net(lambda b, x: x + Strided.apply(b.mlp(x).mT).mT))
