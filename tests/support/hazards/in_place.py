"""In-place operations."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor, nn

from .. import devices
from .parts import (
    BATCH,
    DIM,
    TOKENS,
    Block,
    Net,
    finish,
    loss_of,
    residual,
    sample,
    standard,
)
from .registry import Case, Observed, case


@case
def inplace_on_input() -> Case:
    return standard(Net(lambda b, x: residual(b, x.mul_(0.9))))


@case
def input_mutated_after_block() -> Case:
    """The caller adds the residual in place; the block never saved its input."""

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        for block in blocks:
            x += block(x)
        return x

    return standard(Net(lambda b, x: b.mlp(x + 1), route))


@case
def inplace_on_view() -> Case:
    """Writes through views are read through the base and through an older view."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = x + b.mlp(x)
        older = h.view(-1, DIM)
        h[..., ::2].mul_(0.5)
        h.transpose(1, 2)[:, :8] += 1
        h.detach()[:, 0].clamp_(-0.1, 0.1)
        return h.sin() + older.cos().view_as(h)

    return standard(Net(body))


@case
def inplace_on_metadata_and_constants() -> Case:
    """Shapes change in place, ``out=`` resizes, and a fresh literal is mutated."""

    def body(b: Block, x: Tensor) -> Tensor:
        factor = x.new_tensor([0.5] * DIM).add_(0.25)
        shift = x.new_empty(0)
        torch.cos(x.detach(), out=shift)
        h = x * factor + shift
        h.unsqueeze_(0).transpose_(1, 2)
        return x + b.mlp(h)[0].transpose(0, 1)

    return standard(Net(body))


@case
def slices_into_empty_like() -> Case:
    """Rotary embedding that fills an uninitialised tensor slice by slice."""

    def body(b: Block, x: Tensor) -> Tensor:
        even, odd = x[..., 0::2], x[..., 1::2]
        out = torch.empty_like(x)
        out[..., 0::2] = even * b.angle.cos() - odd * b.angle.sin()
        out[..., 1::2] = even * b.angle.sin() + odd * b.angle.cos()
        return x + b.mlp(out)

    return standard(Net(body, angle=lambda: torch.randn(TOKENS, DIM // 2)))


@case
def saved_tensor_overwritten() -> Case:
    """A user bug that autograd reports. Raising or the true gradient both pass."""

    def step(model: nn.Module, i: int) -> Observed:
        x, gate = sample(), torch.rand(BATCH, TOKENS, DIM, device=devices.current())
        scratch = gate.clone()
        loss = loss_of(model(x, gate=scratch))
        scratch.mul_(2)
        with suppress(RuntimeError):
            return finish(loss, x=x)
        model.zero_grad()
        x.grad = None
        return finish(loss_of(model(x, gate=gate)), x=x)

    return Case(Net(lambda b, x, gate: x + b.mlp(x) * gate), step)
