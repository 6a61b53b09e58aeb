"""Where a block's values come from. The engine holds no names, so they are noted here.

Noting walks the stack for each value, so only a block's first call and the first call on each new
shape are watched.
"""

from __future__ import annotations

import math
import os
import sys
import weakref
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._pytorch import private

# With the slash, or a model in `torchtitan/` would pass for PyTorch's own code.
LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_MOST_KEYS = 4096
_MOST_SHAPES = 64  # as many steps as the engine remembers


class Origin(NamedTuple):
    """Text only, and empty where it is not known."""

    dtype: str = ""
    shape: str = ""
    operator: str = ""
    module: str = ""  # within the block
    line: str = ""


class Notes:
    """The origins of one call's values. The extension calls this object for each value."""

    def __init__(self, archive: Archive, key: int, block: nn.Module | None, autocast: str) -> None:
        self.values: dict[int, Origin] = {}
        #: How many bytes each value's first view covers, which tells input sizes apart.
        self.sizes: dict[int, int] = {}
        self.compute_dtype = _compute_dtype(block, autocast)
        self._archive = archive
        self._key = key
        self._names = {} if block is None else {id(m): name for name, m in block.named_modules()}

    @private.untraced
    def __call__(
        self, value: int, operator: Any, dtype: torch.dtype, size: tuple[int, ...]
    ) -> None:
        module, line = self._look_up(sys._getframe().f_back)
        name = "" if operator is None else private.operator_name(operator) or str(operator)
        texts = (_dtype_name(dtype), "x".join(map(str, size)), name.removeprefix("aten::"))
        self.values[value] = Origin(*map(sys.intern, (*texts, module, line)))
        self.sizes[value] = math.prod(size) * dtype.itemsize

    def file(self, structure: int) -> None:
        """Adds these notes to the archive, once the call has ended."""
        self._names = {}
        self._archive.add(self._key, structure, self)

    def _look_up(self, frame: FrameType | None) -> tuple[str, str]:
        """The innermost module of the block, and the innermost line that is the model's own."""
        module, line = None, ""
        while frame is not None and (module is None or not line):
            code = frame.f_code
            if not code.co_filename.startswith(LIBRARY_FOLDERS):
                line = line or f"{_short_path(code.co_filename)}:{frame.f_lineno}"
            elif module is None and code.co_name == private.CALL_WITH_HOOKS:
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return module or "", line


class Archive:
    """One model's notes, by the structure of the call."""

    def __init__(self) -> None:
        self.keys: set[int] = set()
        self._notes: dict[int, dict[int, Notes]] = {}

    def add(self, key: int, structure: int, notes: Notes) -> None:
        if len(self.keys) > _MOST_KEYS or len(self._notes) > _MOST_KEYS:
            self.keys.clear()
            self._notes.clear()
        self.keys.add(key)
        by_key = self._notes.setdefault(structure, {})
        by_key.setdefault(key, notes)
        if len(by_key) > _MOST_SHAPES:
            del by_key[next(iter(by_key))]

    def find(self, structure: int, value_bytes: list[int]) -> tuple[list[Origin], str]:
        """Each value's origin, and the dtype that the block computes in."""

        def agreement(notes: Notes) -> int:
            return sum(notes.sizes.get(value) == n for value, n in enumerate(value_bytes))

        notes = max(self._notes.get(structure, {}).values(), key=agreement, default=None)
        if notes is None:
            return [Origin()] * len(value_bytes), ""
        origins = [notes.values.get(value, Origin()) for value in range(len(value_bytes))]
        # A noted shape that does not match the value's size is left out: it belongs to a view of
        # the value, or to a call on inputs of another size.
        return [
            origin if notes.sizes.get(value) == count else origin._replace(shape="")
            for value, (origin, count) in enumerate(zip(origins, value_bytes, strict=True))
        ], notes.compute_dtype


_archives: weakref.WeakKeyDictionary[object, Archive] = weakref.WeakKeyDictionary()


def archive_of(audits: object) -> Archive:
    archive = _archives.get(audits)
    if archive is None:
        archive = _archives[audits] = Archive()
    return archive


def notes_for(
    audits: object, block: nn.Module | None, key: int, is_new: bool, autocast: str
) -> Notes | None:
    """None if calls like this one have been noted. `autocast` is the device type to ask about."""
    archive = archive_of(audits)
    return Notes(archive, key, block, autocast) if is_new or key not in archive.keys else None


def _compute_dtype(block: nn.Module | None, autocast: str) -> str:
    if torch.is_autocast_enabled(autocast):
        return _dtype_name(torch.get_autocast_dtype(autocast))
    weights = [] if block is None else [p for p in block.parameters() if p.is_floating_point()]
    weights = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
    return _dtype_name(max(weights, key=torch.numel).dtype) if weights else ""


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _short_path(path: str) -> str:
    """A profile goes into bug reports, so it should not say whose folders these are."""
    path = path.replace(os.sep, "/")
    _, found, rest = path.rpartition("-packages/")
    return rest if found else path.rpartition("/")[2]
