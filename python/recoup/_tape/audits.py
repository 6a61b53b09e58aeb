"""Audits replay each new operation on trial. Their verdicts are kept for each model."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _engine
from .._pytorch import operators, private, storages
from .._ranks import ranks

#: With `verify="sometimes"`, one block is checked in one step out of this many.
_VERIFY_PERIOD = 32
_MOST_VERDICTS = 200_000


class Audits:
    def __init__(self, verify: str) -> None:
        self.verify = verify
        self.verdicts: dict[Any, Any] = {}
        #: For each `autograd.Function` and its arguments: None if it cannot be replayed, or a
        #: number while that many more calls may be watched.
        self.functions: weakref.WeakKeyDictionary[type, dict[object, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self.steps = 0
        #: Whether the optimizer may step in backward, before a late check could stop it.
        self.updates_in_backward = False
        self._wary_until = -1
        self._warned: set[str] = set()
        self._block_count = 1

    def begin_step(self) -> None:
        self.steps += 1
        if len(self.verdicts) > _MOST_VERDICTS:
            self.verdicts.clear()

    def be_wary(self) -> None:
        """The model has done something new, so this step and the next put off no checks."""
        self._wary_until = self.steps + 1

    @property
    def is_wary(self) -> bool:
        return self.steps <= self._wary_until or self.updates_in_backward

    def warn_of_slower_way(self, title: str, topic: str, cause: str) -> None:
        """Warns once for each topic, since what holds for one block mostly holds for the others."""
        if topic not in self._warned:
            self._warned.add(topic)
            ranks.warn_once(
                f"slower/{topic}",
                f"{title} is run again in backward from now on, as by PyTorch's checkpoint and no "
                f"faster, and so is any block like it. The cause: {cause}",
            )

    def verifies(self, block: int, is_new: bool) -> bool:
        self._block_count = max(self._block_count, block + 1)
        if self.verify != "sometimes":
            return self.verify == "always"
        turn, phase = divmod(self.steps, _VERIFY_PERIOD)
        return is_new or (phase == 0 and block == turn % self._block_count)


def replay_on_trial(
    call: _engine.Call,
    traits: int,
    runner: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any] | None,
    written: Tensor | None,
    *,
    hides_from_modes: bool,
) -> list[object]:
    """The checksums of what the operation wrote to, and then of its results. Empty if it fails."""
    unseen = private.no_dispatch() if hides_from_modes else contextlib.nullcontext()
    with unseen, private.no_autocast():
        if traits & operators.Trait.IS_FUNCTION:  # It may write to any of its arguments.
            args = list(map(storages.copy_view, args))
        if written is not None:
            copy = storages.copy_storage(written)
            args = [_moved(argument, written, copy) for argument in args]
        try:
            results = runner(*args, **(kwargs or {}))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return []
        first = None if written is None else call.storage_checksum(copy)
        results = _engine.flatten(results)
        found = [first, *map(call.storage_checksum, results)]
        if traits & operators.Trait.IS_FOREIGN:
            storages.scramble_after_freeing(results)
        return found


def _moved(argument: Any, written: Tensor, copy: Tensor) -> Any:
    """The argument, or the same view of `copy` if it shares memory with `written`."""
    if isinstance(argument, (list, tuple)):
        return [_moved(item, written, copy) for item in argument]
    if (
        not isinstance(argument, Tensor)
        or argument.untyped_storage() is not written.untyped_storage()
    ):
        return argument
    return storages.view_like(argument, copy)
