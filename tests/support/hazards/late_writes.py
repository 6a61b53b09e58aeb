"""Writes between a block's forward and its backward that plain training allows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from .. import devices
from .parts import BATCH, DIM, TOKENS, Block, Net, finish, loss_of, sample, standard
from .registry import Case, Observed, case


def conditioned(b: Block, x: Tensor, shift: Tensor) -> Tensor:
    return x + b.mlp(x + shift)


def after_forward(net: Net, change: Callable[[Block], object]) -> Case:
    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        with torch.no_grad():
            for block in net.originals:
                change(block)
        return finish(loss, x=x)

    return Case(net, step)


def after_each_block(change: Callable[[Tensor], object]) -> Case:
    """`change` gets the block's input, which the block has not saved."""

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        for block in blocks:
            x, used = block(x), x
            change(used)
        return x

    return standard(Net(lambda b, x: x + b.mlp(x + 1), route))


@case
def condition_refilled_before_backward() -> Case:
    """A loader fills its one buffer with the next batch."""
    shift = torch.empty(BATCH, TOKENS, DIM, device=devices.current())

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x, shift.normal_()))
        shift.normal_()
        return finish(loss, x=x)

    return Case(Net(conditioned), step)


@case
def condition_refilled_through_numpy() -> Case:
    """Two micro-batches share one array, of which a single row changes."""
    array = np.zeros((BATCH, TOKENS, DIM), np.float32)
    on_gpu = torch.zeros(array.shape, device=devices.current())

    def step(model: nn.Module, i: int) -> Observed:
        x, losses = sample(), []
        for _ in range(2):
            losses.append(loss_of(model(x, on_gpu if x.is_cuda else torch.from_numpy(array))))
            with devices.array_of(on_gpu) if x.is_cuda else nullcontext(array) as shared:
                shared[0, 37] += 1
        return finish(sum(losses), x=x)

    return Case(Net(conditioned), step)


@case
def condition_updated_between_blocks() -> Case:
    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        shift = torch.zeros_like(x)
        for block in blocks:
            x = block(x, shift)
            shift.data[0, 37] += 1
        return x

    return standard(Net(conditioned, route))


@case
def one_row_of_input_changed_through_data() -> Case:
    return after_each_block(lambda x: x.data[0, 37].zero_())


@case
def input_rebound_after_block() -> Case:
    """Pipeline schedules free an activation in this way."""
    return after_each_block(lambda x: setattr(x, "data", x.new_empty(1)))


@case
def input_storage_freed_after_block() -> Case:
    return after_each_block(lambda x: x.untyped_storage().resize_(0))


@case
def intermediate_storage_freed() -> Case:
    def body(b: Block, x: Tensor) -> Tensor:
        h = b.mlp(x)
        out = (h + x).sin()
        h.untyped_storage().resize_(0)
        return out

    return standard(Net(body))


@case
def output_changed_in_place() -> Case:
    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        for block in blocks:
            x = block(x)[0].mul_(0.5)
        return x

    def body(b: Block, x: Tensor) -> tuple[Tensor, Tensor]:
        h = x + b.mlp(x)
        return h, (h + 1).sin()

    return standard(Net(body, route))


@case
def closed_over_tensor_changed() -> Case:
    """It is neither an argument nor a buffer."""
    table = torch.randn(TOKENS, DIM, device=devices.current())
    return after_forward(Net(lambda b, x: conditioned(b, x, table)), lambda _: table[5].add_(1))


@case
def bias_changed_after_forward() -> Case:
    return after_forward(Net(), lambda block: block.up.bias.add_(0.1))


@case
def frozen_teacher_updated_after_forward() -> Case:
    """A moving average of the weights makes targets inside the block, without a graph."""

    def body(b: Block, x: Tensor) -> Tensor:
        with torch.no_grad():
            target = b.teacher(x)
        return x + b.mlp(x - target)

    net = Net(body, teacher=lambda: nn.Linear(DIM, DIM).requires_grad_(False))
    return after_forward(net, lambda b: b.teacher.weight.lerp_(b.up.weight[:DIM], 0.1))


@case
def weights_clipped_through_data() -> Case:
    """As in a Wasserstein critic. Few elements change, and autograd does not notice."""
    return after_forward(Net(), lambda block: block.up.weight.data.clamp_(-0.123, 0.123))


@case
def parameter_replaced_after_forward() -> Case:
    def replace(block: Block) -> None:
        block.up.bias = nn.Parameter(block.up.bias + 1)

    return after_forward(Net(), replace)


@case
def optimizer_in_backward() -> Case:
    """Each weight is stepped as soon as its gradient is there."""

    @torch.no_grad()
    def update(parameter: Tensor) -> None:
        parameter.sub_(parameter.grad, alpha=0.1)

    def body(b: Block, x: Tensor) -> Tensor:
        gate = b.mlp(x.detach())
        return x + b.mlp(x * gate.detach()) + gate

    net = Net(body)
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    return standard(net)


@case
def saved_tensor_changed_through_data() -> Case:
    """Backward sees the change, and what was computed before it does not."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.mlp(x)
        out = (h.sin() + 1).square()
        h.data[0, 37] = 0
        return x + out

    return standard(Net(body))
