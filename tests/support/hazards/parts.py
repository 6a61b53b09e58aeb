"""The small network that the cases are built from."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import devices
from .registry import Case, Observed

BATCH, TOKENS, DIM, HEADS, DEPTH = 2, 128, 64, 4, 3  # one activation is 64 KiB


class Block(nn.Module):
    """A norm and a two-layer MLP; ``body(block, ...)`` says how they are used."""

    def __init__(self, body: Callable[..., Any], dim: int, extras: dict[str, Any]):
        super().__init__()
        self.body = body
        self.norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, 2 * dim)  # runs as addmm
        self.down = nn.Linear(2 * dim, dim, bias=False)  # runs as mm
        for name, make in extras.items():
            value = make()
            if type(value) is Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(self, *args, **kwargs)


def residual(block: Block, x: Tensor) -> Tensor:
    return x + block.mlp(x)


def noisy(block: Block, x: Tensor) -> Tensor:
    return x + block.mlp(F.dropout(x, 0.2, block.training))


def chain(blocks: nn.ModuleList, x: Any, *args: Any, **kwargs: Any) -> Any:
    for block in blocks:
        x = block(x, *args, **kwargs)
    return x


class Net(nn.Module):
    """Blocks driven by ``route``. Each extra is a factory for a block attribute."""

    def __init__(
        self,
        body: Callable[..., Any] = residual,
        route: Callable[..., Any] = chain,
        dim: int = DIM,
        **extras: Callable[[], Any],
    ):
        super().__init__()
        self.route = route
        self.blocks = nn.ModuleList(Block(body, dim, extras) for _ in range(DEPTH))
        self.originals: list[Any] = list(self.blocks)  # unaffected by wrapping
        self.to(devices.current())

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Cloned so that the first block, like the others, gets a non-leaf.
        return self.route(self.blocks, x.clone(), *args, **kwargs)


def sample(*shape: int) -> Tensor:
    return torch.randn(shape or (BATCH, TOKENS, DIM), device=devices.current(), requires_grad=True)


def loss_of(output: Tensor) -> Tensor:
    return output.float().square().mean()


def finish(loss: Tensor, **inputs: Tensor) -> Observed:
    loss.backward()
    return {"loss": loss, **{f"{name}.grad": x.grad for name, x in inputs.items()}}


def standard(
    net: Net,
    shape: tuple[int, ...] = (),
    during_forward: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Case:
    """One forward, optionally in a context that has ended by backward."""

    def step(model: nn.Module, i: int) -> Observed:
        x = sample(*shape)
        with during_forward():
            loss = loss_of(model(x))
        return finish(loss, x=x)

    return Case(net, step)


def heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def attend(q: Tensor, kv: Tensor, mask: Tensor | None = None) -> Tensor:
    out = F.scaled_dot_product_attention(heads(q), heads(kv), heads(kv), mask)
    return out.transpose(1, 2).flatten(2)
