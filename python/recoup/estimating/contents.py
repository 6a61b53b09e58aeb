"""Contents for small meta tensors, since models branch on masks, lengths and timesteps."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _engine
from .._pytorch import private, storages, trees
from ..errors import RecoupError
from ..settings import format_bytes

#: Following contents costs real work, so larger tensors are followed only for a model that asks.
SMALL_BYTES, LARGE_BYTES = 2**22, 2**28


class NeedsContents(RecoupError):
    """An operation could not run without contents."""


class Contents:
    """Computes on the CPU each small meta tensor that depends only on real inputs and constants."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = (
            weakref.WeakKeyDictionary()
        )

    def learn(self, meta: Tensor, real: Tensor) -> None:
        storage = meta.untyped_storage()
        if not real.is_meta and storage.nbytes() <= self._most_bytes:
            self._copies[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
            # `copy_` refuses an expanded tensor, so write only index 0 where the stride is 0.
            first = tuple(slice(None) if step else slice(1) for step in meta.stride())
            self._real(meta)[first].copy_(real.detach()[first])

    def knows(self, tensors: list[Tensor]) -> bool:
        return all(not t.is_meta or t.untyped_storage() in self._copies for t in tensors)

    def forget(self, result: object) -> None:
        for tensor in _engine.flatten(result):
            self._copies.pop(tensor.untyped_storage(), None)

    def follow(self, operator: Any, args: Any, kwargs: dict[str, Any], result: object) -> None:
        """After an operation on known inputs has run on the meta device."""
        made = _engine.flatten(result)
        if any(tensor.untyped_storage().nbytes() > self._most_bytes for tensor in made):
            return
        for meta, real in zip(made, _engine.flatten(self.run(operator, args, kwargs)), strict=True):
            if meta.untyped_storage() not in self._copies and meta.shape == real.shape:
                self.learn(meta, real)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = trees.rebuild((args, kwargs), Tensor, self._real)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        return operator(*args, **kwargs)

    def without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """The positions that each mask selects: all of them, if its contents are not known."""
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                found.append(index)
                continue
            count = int(self._real(index).sum()) if self.knows([index]) else index.numel()
            found += [index.new_empty(count, dtype=torch.int64)] * index.ndim
        return found

    def _real(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        layout = (tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        view = storages.reinterpret(self._copies[tensor.untyped_storage()], *layout)
        return storages.with_bits(view, tensor.is_conj(), tensor.is_neg())


def at_most(operator: Any, args: Any, error: Exception) -> Tensor:
    """The largest result of an operation that needs contents which are not known."""
    name = private.operator_name(operator)
    if name == "aten::nonzero":
        return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)  # type: ignore[no-any-return]
    if name == "aten::masked_select":
        return args[0].new_empty(args[0].numel())  # type: ignore[no-any-return]
    cause = str(error).strip().partition("\n")[0]
    raise NeedsContents(
        f"{name} cannot run on the meta device ({cause}). If it needs the contents of a mask or a "
        f"length, pass that input as a real tensor of at most {format_bytes(LARGE_BYTES)}. A "
        "custom operator needs a fake kernel."
    ) from error
