"""Checksums of storages as they are now, which can be read later without waiting for later work."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import UntypedStorage

from .. import _engine
from .._pytorch import checksums, private
from .survey import address


class Fingerprints:
    """All methods expect `moving.unseen()`."""

    def __init__(self, viewed: Sequence[UntypedStorage], device: torch.device) -> None:
        self._device = device
        self._numbers: list[int] | None = None
        if device.type == "cpu" or not viewed:
            self._numbers = [
                _engine.checksum(private.storage_pointer(s), s.nbytes()) for s in viewed
            ]
        else:
            sums = [checksums.column_sums(s, 0, s.nbytes()).view(torch.uint8) for s in viewed]
            self._sums, self._sizes = torch.cat(sums), [len(part) for part in sums]
        if device.type != "cpu":
            self._summed = torch.cuda.current_stream(device).record_event()

    def read(self) -> list[int]:
        if self._numbers is None:
            with torch.cuda.stream(self._follower()):
                parts = self._sums.cpu().split(self._sizes)
            self._numbers = [_engine.checksum(address(p), len(p)) for p in parts]
        return self._numbers

    def stream(self) -> int:
        """The handle of a stream that follows the work up to the checksums, and no later work."""
        return 0 if self._device.type == "cpu" else int(self._follower().cuda_stream)

    def _follower(self) -> torch.cuda.Stream:
        stream = _side_stream(self._device)
        stream.wait_event(self._summed)
        return stream


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
