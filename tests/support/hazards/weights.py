"""Adapters and weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import devices
from .parts import (
    DIM,
    Block,
    Net,
    finish,
    loss_of,
    sample,
    standard,
)
from .registry import Case, case


def lora_net() -> Net:
    def adapters() -> nn.ModuleList:
        return nn.ModuleList(
            nn.Sequential(nn.Linear(DIM, 8, bias=False), nn.Linear(8, DIM, bias=False))
            for _ in range(2)
        )

    net = Net(lambda b, x: x + b.mlp(x + b.lora[b.active](x)), lora=adapters, active=int)
    net.requires_grad_(False)
    for block in net.originals:
        block.lora.requires_grad_(True)
    return net


@case
def lora_frozen_input() -> Case:
    """Nothing that enters the first block requires grad; the head does."""
    net = lora_net()
    net.head = nn.Linear(DIM, DIM, device=devices.current())
    return Case(net, lambda m, i: finish(loss_of(net.head(m(sample().detach())))))


def swapping(evict: Callable[[nn.Parameter], Callable[[], None]]) -> Callable[..., Tensor]:
    """A route that evicts weights after each block and restores them for backward."""
    away: dict[nn.Module, list[Callable[[], None]]] = {}

    def fetch(block: nn.Module) -> None:
        for restore in away.pop(block, []):
            restore()

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        for block in blocks:
            fetch(block)
            x = block(x)
            if x.requires_grad:
                away[block] = [evict(p) for p in block.parameters()]
                x.register_hook(lambda grad, block=block: fetch(block))
        return x

    return route


@case
def block_swap() -> Case:
    """``param.data`` is empty between a block's forward and its backward."""

    def evict(p: nn.Parameter) -> Callable[[], None]:
        host, p.data = p.data.clone(), p.new_empty(0)
        return lambda: setattr(p, "data", host)

    return standard(Net(route=swapping(evict)))


def evict_and_recycle(p: nn.Parameter) -> Callable[[], None]:
    host = p.data.clone()
    p.data.fill_(1.0)
    p.data = p.new_empty(0)
    return lambda: setattr(p, "data", host)


@case
def block_swap_recycled() -> Case:
    """The old memory is reused, so only the Parameter itself leads to the weights."""

    def body(b: Block, x: Tensor) -> Tensor:
        return x + (b.norm(x) @ b.matrix).sin()

    route = swapping(evict_and_recycle)
    return standard(Net(body, route, matrix=lambda: nn.Parameter(torch.randn(DIM, DIM) / 8)))


@case
def block_swap_linear() -> Case:
    """``nn.Linear`` saves a view of its weight. Swapping trainers count on checkpointing
    to look the weight up again, so the result is compared with training that never swaps."""
    net = Net()
    inner = standard(net)
    return Case(net, inner.step, lambda: setattr(net, "route", swapping(evict_and_recycle)))


class Int8Weight(Tensor):
    """A quantised matrix that presents itself as fp32."""

    codes: Tensor

    @staticmethod
    def __new__(cls, codes: Tensor) -> Int8Weight:
        self = Tensor._make_wrapper_subclass(
            cls, codes.shape, strides=codes.stride(), dtype=torch.float32, device=codes.device
        )
        self.codes = codes
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(func(args[0].codes))
        args, kwargs = tree_map_only(cls, lambda w: w.codes / 1024, (args, kwargs or {}))
        return func(*args, **kwargs)


@case
def subclass_weights() -> Case:
    def weight() -> nn.Parameter:
        codes = torch.randint(-127, 128, (4 * DIM, DIM), dtype=torch.int8, device=devices.current())
        return nn.Parameter(Int8Weight(codes), requires_grad=False)

    def body(b: Block, x: Tensor) -> Tensor:
        return x + F.linear(b.mlp(x), b.packed).sin()[..., :DIM]

    return standard(Net(body, packed=weight))
