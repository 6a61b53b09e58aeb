"""A call's arguments without their tensors, which only the tape may keep alive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import private, subclasses, trees


class _Attach(torch.autograd.Function):
    """Makes a tensor require a gradient without being a leaf, which refuses in-place writes."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, holder: list[Tensor]) -> Tensor:
        return holder.pop()


class Slot:
    """Stands for one tensor."""

    __slots__ = ("_attributes", "_outline", "_parts", "_requires_grad", "_type", "_whole")

    def __init__(self, tensor: Tensor) -> None:
        self._requires_grad = tensor.requires_grad
        self._type: Any = type(tensor)
        self._attributes = vars(tensor)
        self._whole: Tensor | None = None
        self._parts: dict[str, Any] | None = None
        if self._type is Tensor or not private.has_own_dispatch(self._type):
            return
        self._attributes = {}
        inner = private.inner_tensors(tensor)
        if inner is None:
            self._whole = tensor.detach()
        else:
            self._outline = (inner[1], tensor.shape, tensor.stride())
            self._parts = trees.rebuild({n: getattr(tensor, n) for n in inner[0]}, Tensor, Slot)

    def fill(self, take: Callable[[], Tensor], *, is_writable: bool) -> Tensor:
        tensor = self._build(take)
        if not (self._requires_grad and is_writable):
            return tensor.requires_grad_(self._requires_grad)
        attach: Callable[..., Tensor] = _Attach.apply
        with torch.enable_grad():
            return attach(torch.empty(0, requires_grad=True), [tensor])

    def _build(self, take: Callable[[], Tensor]) -> Tensor:
        if self._whole is not None:
            return self._whole.detach()
        if self._parts is None:
            tensor = private.make_alias(self._type, take())
            vars(tensor).update(self._attributes)
        else:
            parts = trees.rebuild(self._parts, Slot, lambda slot: slot._build(take))
            tensor = self._type.__tensor_unflatten__(parts, *self._outline)
        return tensor


def without_tensors(arguments: Any, but: type | tuple[()] = ()) -> Any:
    """Replaces each tensor by a `Slot`.

    A tensor that is passed twice gets one `Slot`, since code may ask whether `query is key`.
    """
    slots: dict[int, Slot] = {}

    def replace(tensor: Tensor) -> object:
        return tensor if isinstance(tensor, but) else slots.setdefault(id(tensor), Slot(tensor))

    return trees.rebuild(arguments, Tensor, replace)


def with_tensors(arguments: Any, tensors: list[Tensor], *, is_writable: bool) -> Any:
    """`tensors` are in the order of `subclasses.plain_tensors_in`."""
    take = iter(tensors).__next__
    filled: dict[Slot, Tensor] = {}
    return trees.rebuild(
        arguments, Slot, lambda s: filled.setdefault(s, s.fill(take, is_writable=is_writable))
    )


class HeldArguments:
    """The tensors among a call's arguments, held in case the call falls back to a re-run."""

    def __init__(self, call: _engine.Call, tensors: list[Tensor], own: list[Tensor]) -> None:
        """`own` are the tensors that nothing else is likely to hold once the block has returned."""
        #: For each tensor a ticket, so that the plan can offload it; or else the tensor.
        self._sources: list[object] = []
        self._watched: list[tuple[int, Tensor, int]] = []
        for place, tensor in enumerate(tensors):
            ticket = call.keep(tensor) if any(tensor is other for other in own) else None
            if ticket is not None:
                self._watched.append((place, tensor, private.version(tensor)))
            self._sources.append(_without_history(tensor) if ticket is None else ticket)
        self._versions = [(s, private.version(s)) for s in self._sources if isinstance(s, Tensor)]

    @property
    def tickets(self) -> list[object]:
        return [source for source in self._sources if not isinstance(source, Tensor)]

    def is_any_written(self) -> bool:
        return any(private.version(tensor) != version for _, tensor, version in self._watched)

    def finish(self) -> None:
        """An argument that the block has written to is a cache. A re-run must find it in place."""
        watched, self._watched = self._watched, []
        for place, tensor, version in watched:
            if private.version(tensor) != version:
                self._sources[place] = _without_history(tensor)

    def check_versions(self, title: str) -> None:
        """Raises if an argument that is held without a ticket has been written to since."""
        for tensor, version in self._versions:
            subclasses.check_version(title, tensor, version)

    def tensors(self) -> list[Tensor]:
        return [s if isinstance(s, Tensor) else _engine.unpack(s) for s in self._sources]


def _without_history(tensor: Tensor) -> Tensor:
    """A Parameter stays itself, as its memory may be swapped."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
