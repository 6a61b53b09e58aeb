"""The memory that goes with a model's weights: their gradients, optimizer state, and sharding."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from .._pytorch import subclasses


def _factored_bytes(parameter: Tensor) -> int:
    if parameter.ndim < 2:
        return parameter.nbytes
    return sum(parameter.nbytes // max(extent, 1) for extent in parameter.shape[-2:])


class Optimizer(NamedTuple):
    state_bytes: Callable[[Tensor], int]
    #: How often its step reads or writes a tensor of a parameter's size.
    passes: int
    #: torch.optim's default `foreach` kernels make a temporary for all parameters at once.
    has_temporaries: bool = False


OPTIMIZERS = {
    "adamw": Optimizer(lambda p: 2 * p.nbytes, 20, has_temporaries=True),
    "adamw_fused": Optimizer(lambda p: 2 * p.nbytes, 7),
    "adamw_8bit": Optimizer(lambda p: 2 * p.numel(), 5),
    "adafactor": Optimizer(_factored_bytes, 15),
    "sgd_momentum": Optimizer(lambda p: p.nbytes, 8),
    "sgd": Optimizer(lambda p: 0, 3),
}
OPTIMIZER_ALIASES = {"adam": "adamw", "adamw8bit": "adamw_8bit", "adam8bit": "adamw_8bit"}
#: FSDP has gathered the block that is running, and the next.
_GATHERED_BLOCKS = 2


@dataclass(frozen=True)
class Footprint:
    """On one rank."""

    weights_bytes: int
    #: The size of all weights that get a gradient, and of the largest such weight.
    trained_bytes: int
    largest_bytes: int
    #: The gradients that exist when backward ends.
    gradients_bytes: int
    optimizer_bytes: int
    optimizer_step_bytes: int
    #: What FSDP holds unsharded: weights in use, and gradients on their way to being reduced.
    gathered_bytes: int


def footprint(
    model: nn.Module,
    blocks: list[nn.Module],
    more: list[nn.Module],
    trained: list[Tensor],
    optimizer: str,
    ranks: int,
    *,
    step_in_backward: bool,
) -> Footprint:
    """`trained` are the parameters that got a gradient. The blocks in `more` count once more."""
    parameters = [p for module in (model, *more) for p in module.parameters()]
    buffers = [buffer for module in (model, *more) for buffer in module.buffers()]
    has_gradient = set(map(id, trained))
    trained = [parameter for parameter in parameters if id(parameter) in has_gradient]
    kind, trained_bytes = OPTIMIZERS[optimizer], total_bytes(trained) // ranks
    gradients_bytes = 0 if step_in_backward else trained_bytes
    return Footprint(
        weights_bytes=total_bytes(parameters) // ranks + total_bytes(buffers),
        trained_bytes=trained_bytes,
        largest_bytes=max((parameter.nbytes for parameter in trained), default=0),
        gradients_bytes=gradients_bytes,
        optimizer_bytes=sum(map(kind.state_bytes, trained)) // ranks,
        optimizer_step_bytes=gradients_bytes * kind.has_temporaries,
        gathered_bytes=_gathered_bytes(model, blocks) if ranks > 1 else 0,
    )


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(leaf.nbytes for tensor in tensors for leaf in subclasses.plain_leaves(tensor))


def _gathered_bytes(model: nn.Module, blocks: list[nn.Module]) -> int:
    def with_gradients(parameters: Iterable[Tensor]) -> int:
        return sum(p.nbytes * (1 + p.requires_grad) for p in parameters)

    in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
    outside_bytes = with_gradients(p for p in model.parameters() if id(p) not in in_blocks)
    return outside_bytes + _GATHERED_BLOCKS * max(with_gradients(b.parameters()) for b in blocks)
