"""Whether a block may go without a tape, as it does on short steps to spare the host.

It is then run as by PyTorch's checkpoint, except that it keeps its saved tensors while there is
room. That gives plain training's results only if running it twice changes nothing. A taped call
shows that, and what it has shown holds for as long as the block's modules stay as they are.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

from torch import Tensor, nn

from .. import _engine
from .._pytorch import private, subclasses, trees
from .module_state import ModuleState
from .random_state import is_private_generator

#: A block that is found changed in this many calls in a row is not worth watching for a pause.
_MOST_CHANGES = 3


class Way(enum.IntEnum):
    """As `recoup_way` in recoup.h."""

    TAPE = 0
    KEEP = 1
    CHECKPOINT = 2


class Snapshot:
    """The attributes, hooks and weights' storages of a block's modules, as a call found them."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._tables = [vars(part) for part in modules]
        self._weights = [table for table in map(private.own_parameters, modules) if table]
        self._fingerprint = _engine.fingerprint(self._tables)
        self._weights_fingerprint = _engine.fingerprint(self._weights)
        #: The boldest way that calls in this state have shown to be right.
        self.way = Way.TAPE
        #: What a re-run starts from. It is made once a plan wants one.
        self.state: ModuleState | None = None

    def is_current(self) -> bool:
        return _engine.fingerprint(self._tables) == self._fingerprint

    def has_same_weights(self) -> bool:
        return _engine.fingerprint(self._weights) == self._weights_fingerprint

    def holds_generator(self) -> bool:
        return any(is_private_generator(v) for table in self._tables for v in table.values())

    def matrix(self, turn: int) -> Tensor | None:
        """The block's weight matrices in turn. A block swapper overwrites the frozen ones."""
        if not self._matrices:
            return None
        table, name = self._matrices[turn % len(self._matrices)]
        leaves = subclasses.plain_leaves(table[name])
        return private.make_alias(Tensor, leaves[0]) if leaves else None

    @functools.cached_property
    def _matrices(self) -> list[tuple[dict[str, Any], str]]:
        found: list[tuple[dict[str, Any], str]] = [
            (table, name)
            for table in self._weights
            for name, weight in table.items()
            if weight is not None and weight.ndim > 1
        ]
        return [(table, name) for table, name in found if not table[name].requires_grad] or found


class Steadiness:
    def __init__(self) -> None:
        #: Whether its latest taped call left no trace but its results.
        self.is_pure = False
        #: A re-run of it has given other results than forward, or would draw other numbers.
        self.is_refuted = False
        self._snapshot: Snapshot | None = None
        self._changes = 0

    def look(self, module: nn.Module) -> Snapshot | None:
        """Before a call. None if the block has to keep its tape."""
        if self._snapshot is not None and self._snapshot.is_current():
            self._changes = 0
        elif not self.is_refuted:
            self._snapshot, self._changes = Snapshot(module), self._changes + 1
            self.is_refuted = self._snapshot.holds_generator()
        return None if self.is_refuted or self._changes >= _MOST_CHANGES else self._snapshot


def are_stateless(arguments: Any) -> bool:
    """Whether none of them is an object that a block might change, such as a cache of keys."""
    return all(
        isinstance(leaf, (Tensor, enum.Enum)) or callable(leaf) or not hasattr(leaf, "__dict__")
        for leaf in trees.leaves_of(arguments)
    )
