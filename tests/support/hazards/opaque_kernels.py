"""Kernels the dispatcher cannot see into."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import devices
from .parts import (
    TOKENS,
    Block,
    Net,
    standard,
)
from .registry import Case, Observed, case


class NumpyTanh(torch.autograd.Function):
    """Fills an ``empty`` tensor from outside, as Triton and CUDA extensions do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        with devices.array_of(x) as source, devices.array_of(out) as result:
            np.tanh(source, out=result)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (out,) = ctx.saved_tensors
        return grad * (1 - out * out)


@torch.library.custom_op("hazards::unlisted_tanh", mutates_args=())
def unlisted_tanh(x: Tensor) -> Tensor:
    """Nobody has declared it repeatable, so only a re-run of its block makes it again."""
    return x.tanh()


unlisted_tanh.register_fake(torch.empty_like)
unlisted_tanh.register_autograd(
    NumpyTanh.backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


@case
def numpy_kernel() -> Case:
    return standard(Net(lambda b, x: x + b.mlp(NumpyTanh.apply(x))))


@case
def raw_write_to_intermediate() -> Case:
    """Outside any Function, numpy edits an ordinary op's result in place."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = x * 2
        with devices.array_of(h) as array:
            array.clip(-1, 1, out=array)
        return x + b.mlp(h)

    return standard(Net(body))


@torch.library.custom_op("hazards::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    with devices.array_of(x) as array:
        return torch.from_numpy(np.square(array)).to(x.device) * x


cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0].square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("hazards::jitter", mutates_args=())
def jitter(x: Tensor) -> Tensor:
    return torch.rand_like(x)


_launches = itertools.count()


@torch.library.custom_op("hazards::unordered_sum", mutates_args=())
def unordered_sum(x: Tensor) -> Tensor:
    return x.roll(next(_launches), 1).sum(1, keepdim=True)


@case
def custom_op() -> Case:
    return standard(Net(lambda b, x: x + cube(b.mlp(x))))


@case
def custom_op_random() -> Case:
    """The op draws from the global generator and carries no tag that says so."""
    return standard(Net(lambda b, x: x + b.mlp(x * jitter(x.detach()))))


@case
def unrepeatable_op() -> Case:
    """Stands in for atomics: each launch sums in another order."""
    net = Net(lambda b, x: x + b.mlp(x + unordered_sum(x.detach()) / TOKENS))
    inner = standard(net)

    def step(model: nn.Module, i: int) -> Observed:
        global _launches
        _launches = itertools.count()
        return inner.step(model, i)

    return Case(net, step)


@case
def ctx_attribute_stash() -> Case:
    """Tensors kept as ``ctx`` attributes bypass saved-tensor hooks."""

    class Stash(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.x, ctx.mask = x.detach(), torch.rand_like(x) > 0.2
            return x.sin() * ctx.mask

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad * ctx.mask * ctx.x.cos()

    return standard(Net(lambda b, x: x + Stash.apply(b.mlp(x))))


@case
def saved_tensors_cleared_early() -> Case:
    """Like compiled code, backward gives up its saved tensors before it uses them."""

    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            mask = torch.rand_like(x) > 0.2
            ctx.save_for_backward(mask)
            return x * mask

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (mask,) = ctx.saved_tensors
            ctx.maybe_clear_saved_tensors()
            return grad * mask

    return standard(Net(lambda b, x: x + Masked.apply(b.mlp(x))))


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x.cos_().mul_(grad)


@case
def backward_reuses_saved_memory() -> Case:
    """Backward overwrites its saved tensor, from which an earlier one could be derived."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.mlp(x)
        derived = (h + 1).square()
        return x + derived + Thrifty.apply(h)

    return standard(Net(body))


@case
def backward_reuses_saved_memory_unseen() -> Case:
    """As a Triton kernel does, with no change of version."""

    class Kernel(Thrifty):
        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (x,) = ctx.saved_tensors
            return x.data.cos_() * grad

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.mlp(x)
        return x + (h + 1).square() + Kernel.apply(h)

    return standard(Net(body))


@case
def backward_reuses_the_blocks_input() -> Case:
    def body(b: Block, x: Tensor) -> Tensor:
        return b.mlp(x + 1) + Thrifty.apply(x)

    return standard(Net(body))
