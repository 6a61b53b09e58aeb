"""Side effects and mutable state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .parts import (
    BATCH,
    DIM,
    TOKENS,
    Block,
    Net,
    chain,
    finish,
    loss_of,
    sample,
    standard,
)
from .registry import Case, Observed, case


@case
def batchnorm_stats() -> Case:
    """The op updates running statistics although its schema declares no write."""
    net = Net(lambda b, x: x + b.mlp(b.bn(x)), bn=lambda: nn.BatchNorm1d(TOKENS))
    return standard(net)


@case
def side_effects_once() -> Case:
    """Module hooks, tensor hooks and counters each fire once per block."""
    counts: Counter[str] = Counter(body=0, pre=0, post=0, inner=0, tensor=0)

    def body(b: Block, x: Tensor) -> Tensor:
        counts["body"] += 1
        b.seen += len(x)
        h = b.mlp(x)
        if h.requires_grad:
            h.register_hook(lambda grad: counts.update(["tensor"]))
        return x + h

    net = Net(body, seen=lambda: torch.zeros(()))
    for block in net.originals:
        block.register_forward_pre_hook(lambda *_: counts.update(["pre"]))
        block.register_forward_hook(lambda *_: counts.update(["post"]))
        block.up.register_forward_hook(lambda *_: counts.update(["inner"]))
    inner = standard(net)

    def step(model: nn.Module, i: int) -> Observed:
        observed = inner.step(model, i)
        return {**observed, **{f"{k}_calls": torch.tensor(n) for k, n in counts.items()}}

    return Case(net, step)


@case
def side_channel_loss() -> Case:
    """An intermediate leaves the block as an attribute and joins the loss."""

    def body(b: Block, x: Tensor) -> Tensor:
        b.feature = b.mlp(x).tanh()
        return x + b.feature

    net = Net(body)

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        return finish(loss + sum(loss_of(b.feature) for b in net.originals), x=x)

    return Case(net, step)


@case
def buffer_mutated_after_use() -> Case:
    """Legal, because addition saves nothing."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = x - b.average
        b.average.lerp_(x.detach(), 0.5)
        return x + b.mlp(h)

    return standard(Net(body, average=lambda: torch.randn(BATCH, TOKENS, DIM)))


@case
def buffer_mutated_through_data() -> Case:
    """After forward, ``.data`` changes a buffer and leaves its version alone."""
    net = Net(lambda b, x: x + b.mlp(x - b.average), average=lambda: torch.randn(TOKENS, DIM))

    @contextmanager
    def then_decay() -> Iterator[None]:
        yield
        for block in net.originals:
            block.average.data.mul_(0.5)

    return standard(net, during_forward=then_decay)


@case
def lazy_table() -> Case:
    """The first call builds a table that later calls only read."""

    def body(b: Block, x: Tensor) -> Tensor:
        if b.table is None:
            ramp = torch.linspace(0, 3, TOKENS, device=x.device)[:, None]
            b.table = (ramp @ ramp[:DIM].T).cos()
        return x + b.mlp(x * b.table)

    return standard(Net(body, table=lambda: None))


@case
def conv3d_feature_cache() -> Case:
    """A causal video decoder carries frames between chunks in a shared list."""

    def body(b: Block, x: Tensor, cache: list[Tensor], cursor: list[int]) -> Tensor:
        slot = cursor[0]
        cursor[0] += 1
        padded = torch.cat([cache[slot], x], dim=2)
        cache[slot] = padded[:, :, -2:].clone()
        return x + F.silu(b.conv(padded)).sin().cos().sin()

    def route(blocks: nn.ModuleList, video: Tensor) -> Tensor:
        chunks = video.chunk(2, dim=2)
        cache = [torch.zeros_like(chunks[0]) for _ in blocks]
        return torch.cat([chain(blocks, chunk, cache, [0]) for chunk in chunks], dim=2)

    net = Net(body, route, conv=lambda: nn.Conv3d(8, 8, (3, 1, 1)))
    return standard(net, (1, 8, 4, 32, 32))
