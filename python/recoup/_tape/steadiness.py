"""Whether a block may go without a tape, as it does on short steps to spare the host.

It is then run as by PyTorch's checkpoint, except that it keeps its saved tensors while there is
room. That gives plain training's results only if running it twice changes nothing. A taped call
shows that, and what it has shown holds for as long as the block's modules stay as they are.
"""

from __future__ import annotations

import collections
import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import private, trees
from .module_state import ModuleState
from .random_state import is_private_generator

#: A block keeps its tape once its modules have changed before each of this many calls in a row.
_MOST_CHANGES = 3
_MOST_FINDINGS = 16
_SAMPLED_ELEMENTS = 64


class Way(enum.IntEnum):
    """As `recoup_way` in recoup.h."""

    TAPE = 0
    KEEP = 1
    CHECKPOINT = 2


@dataclass
class Finding:
    """What taped calls with the same flags among their arguments have shown."""

    #: The way with the least recording that is known to give the right gradients.
    way: Way = Way.TAPE
    #: The places, among the saved tensors, of the last two activations.
    last_saves: tuple[int, int] = -1, -1
    #: The weights that backward needs, each as its module's table and its name.
    saved_weights: list[tuple[dict[str, Any], str]] | None = None


class Snapshot:
    """The attributes, hooks and weights' storages of a block's modules, as a call found them."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._tables = [vars(part) for part in modules]
        self._weights = [table for table in map(private.own_parameters, modules) if table]
        self._fingerprint = _engine.fingerprint(self._tables)
        self._weights_fingerprint = _engine.fingerprint(self._weights)
        self._findings: dict[tuple[object, ...], Finding] = {}
        #: Whether any call has written to something outside itself.
        self.has_effects = False
        #: What a re-run starts from. It is made only once a plan wants a re-run.
        self.state: ModuleState | None = None

    def is_current(self) -> bool:
        return _engine.fingerprint(self._tables) == self._fingerprint

    def has_same_weights(self) -> bool:
        return _engine.fingerprint(self._weights) == self._weights_fingerprint

    def holds_generator(self) -> bool:
        return any(is_private_generator(v) for table in self._tables for v in table.values())

    def finding_for(self, flags: tuple[object, ...]) -> Finding:
        if flags not in self._findings and len(self._findings) == _MOST_FINDINGS:
            self._findings.clear()
        return self._findings.get(flags) or self._findings.setdefault(flags, Finding())

    def find_saved_weights(self, call: _engine.Call) -> list[tuple[dict[str, Any], str]]:
        return [
            (table, name)
            for table in self._weights
            for name, weight in table.items()
            if weight is not None and call.saves_storage_of(weight) and 0 not in weight.stride()
        ]


class Steadiness:
    def __init__(self) -> None:
        #: Whether the block's latest taped call had no side effects.
        self.is_pure = False
        #: A re-run of the block has differed from forward, or would draw other random numbers.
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
        if self.is_refuted:
            self._snapshot = None
        return None if self._changes >= _MOST_CHANGES else self._snapshot


def flags_among(arguments: Any) -> tuple[object, ...] | None:
    """The arguments that may switch a block to another branch, with numbers as booleans.

    None if the block is given an object that it could change, such as a cache of keys.
    """
    flags: list[object] = []
    for leaf in trees.leaves_of(arguments):
        if leaf is None or isinstance(leaf, (str, enum.Enum)):
            flags.append(leaf)
        elif isinstance(leaf, (int, float)):  # Lengths and timesteps differ in every step.
            flags.append(bool(leaf))
        elif type(leaf) is not Tensor and not callable(leaf) and hasattr(leaf, "__dict__"):
            return None
    return tuple(flags)


def sample(weights: list[tuple[dict[str, Any], str]]) -> list[Tensor]:
    """Evenly spaced elements of each weight, as bytes. That takes one kernel for each dtype."""
    parts = collections.defaultdict(list)
    with private.no_dispatch(), private.no_autocast(), torch.no_grad():
        for table, name in weights:
            weight = table[name]
            count = min(weight.numel(), _SAMPLED_ELEMENTS)
            stride = (
                (weight.numel() - 1) // (_SAMPLED_ELEMENTS - 1) if weight.numel() > count else 1
            )
            parts[weight.dtype].append(weight.as_strided((count,), (stride,)))
        return [torch.cat(views).view(torch.uint8) for views in parts.values()]
