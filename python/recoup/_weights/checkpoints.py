"""Finds the file that a tensor was mapped from, as by safetensors or `torch.load(mmap=True)`."""

from __future__ import annotations

import bisect
import functools
import os
import stat
from typing import NamedTuple

from .. import _engine


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    #: 0 on Windows, which gives a file's current name, so that a replaced file is not mistaken.
    inode: int
    path: bytes


class Checkpoints:
    """The process's memory-mapped files at one moment."""

    def __init__(self) -> None:
        self._files: dict[tuple[bytes, int], _engine.WeightFile | None] = {}

    def find(self, address: int, count: int) -> tuple[_engine.WeightFile, int] | None:
        """The file and the offset in it that these bytes are still equal to."""
        if (mapping := self._mapping_of(address, count)) is None:
            return None
        pages = _engine.count_pages(address, count, False)
        if pages is None or pages[1]:
            return None
        key = (mapping.path, mapping.inode)
        if key not in self._files:
            self._files[key] = _open(*key)
        file = self._files[key]
        return None if file is None else (file, mapping.offset + address - mapping.start)

    def maps(self, address: int, count: int) -> bool:
        return self._mapping_of(address, count) is not None

    def unread_bytes(self, address: int, count: int) -> int:
        """What using these bytes will add to resident memory."""
        pages = self.find(address, count) and _engine.count_pages(address, count, False)
        return max(count - pages[0], 0) if pages else 0

    def _mapping_of(self, address: int, count: int) -> _Mapping | None:
        place = bisect.bisect_right(self._mappings, address, key=lambda mapping: mapping.start)
        mapping = self._mappings[place - 1] if place else None
        return mapping if mapping and address + count <= mapping.end else None

    @functools.cached_property
    def _mappings(self) -> list[_Mapping]:
        # Writes to a shared mapping are meant to reach its file, so those are not listed.
        return [_Mapping(*fields) for fields in _engine.list_mappings()]


def _open(path: bytes, inode: int) -> _engine.WeightFile | None:
    """None if the file has been deleted or replaced since it was mapped."""
    try:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            is_same = stat.S_ISREG(status.st_mode) and inode in (0, status.st_ino)
            return _engine.WeightFile(path, file.fileno()) if is_same else None
    except OSError:
        return None
