"""What autograd holds for a saved tensor that is not one view of one plain storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _engine
from ..errors import RecoupError
from . import private, trees

_TYPICAL_TYPES = frozenset({Tensor, nn.Parameter})


class Held:
    """A saved tensor that is kept as in plain training, with the check for in-place changes."""

    def __init__(self, tensor: Tensor, owner: object) -> None:
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = private.version(self.tensor)
        self._owner = owner

    def unpack(self) -> Tensor:
        tensor, version = self.tensor, private.version(self.tensor)
        if version != self._version:
            raise written_error(self._owner, type(tensor).__name__, self._version, version)
        return tensor


class Composite:
    """A wrapper subclass such as `DTensor`, with a ticket for each tensor inside it."""

    def __init__(
        self, tensor: Tensor, names: list[str], context: Any, pack: Callable[[Tensor], object]
    ) -> None:
        self._type: Any = type(tensor)
        self._outline = (context, tensor.shape, tensor.stride())
        parts = {name: getattr(tensor, name) for name in names}
        self._tickets = {name: pack(p) for name, p in parts.items() if isinstance(p, Tensor)}
        self._others = {name: part for name, part in parts.items() if name not in self._tickets}

    def unpack(self) -> Tensor:
        parts = {name: _engine.unpack(ticket) for name, ticket in self._tickets.items()}
        tensor: Tensor = self._type.__tensor_unflatten__(parts | self._others, *self._outline)
        return tensor


def plain_leaves(tensor: Tensor) -> list[Tensor]:
    """The plain tensors inside a wrapper subclass, in packing order, or else the tensor itself."""
    if not private.has_own_dispatch(type(tensor)):
        return [tensor]
    inner = private.inner_tensors(tensor)
    parts = [getattr(tensor, name) for name in inner[0]] if inner else []
    return [leaf for part in parts if isinstance(part, Tensor) for leaf in plain_leaves(part)]


def plain_tensors_in(tree: Any) -> list[Tensor]:
    return plain_leaves_of(trees.tensors_in(tree, []))


def plain_leaves_of(tensors: list[Tensor]) -> list[Tensor]:
    """The `plain_leaves` of all the tensors. The result may be the same list, not a copy."""
    if _TYPICAL_TYPES.issuperset(map(type, tensors)):
        return tensors
    return [leaf for tensor in tensors for leaf in plain_leaves(tensor)]


def check_version(owner: object, tensor: Tensor, saved_version: int) -> None:
    if (version := private.version(tensor)) != saved_version:
        raise written_error(owner, f"{tensor.dtype} {list(tensor.shape)}", saved_version, version)


def written_error(owner: object, tensor: str, saved_version: int, version: int) -> RecoupError:
    return RecoupError(
        f"{owner}: one of the variables needed for gradient computation has been modified by an "
        f"inplace operation: {tensor} is at version {version}; expected version {saved_version}. "
        "Plain training refuses this too. Clone the tensor before writing to it."
    )
