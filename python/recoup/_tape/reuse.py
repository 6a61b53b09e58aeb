"""Hands a planned re-run the results of attention and large products, so that it skips those."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from .._pytorch import storages, trees


class _Handed:
    """Stands for a tensor in an operation's result."""


class Reusable(NamedTuple):
    """One operation of forward, whose results the tape holds."""

    #: The tape's number for the first result. The other results follow in order.
    first_value: int
    outline: Any
    #: The checksums of the operation's arguments.
    checksums: list[object]

    @staticmethod
    def of(first_value: int, result: Any, checksums: list[object]) -> Reusable:
        return Reusable(first_value, trees.rebuild(result, Tensor, lambda _: _Handed()), checksums)

    def result(self, handed: dict[int, Tensor], out: Tensor | None, *, is_compiled: bool) -> Any:
        """None if the operation has to run after all."""
        values = itertools.count(self.first_value)
        try:
            result = trees.rebuild(self.outline, _Handed, lambda _: handed[next(values)])
        except KeyError:
            return None
        if out is not None:
            return out.copy_(result)
        # Compiled code may overwrite what it is given, and a retained graph is re-run again.
        return trees.rebuild(result, Tensor, storages.copy_view if is_compiled else _alias)


def _alias(tensor: Tensor) -> Tensor:
    """A new view, since autograd sets a result's `grad_fn`, and the tape's tensor must get none."""
    return storages.view_like(tensor, tensor)
