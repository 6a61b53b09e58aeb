"""Checksums of weights in a slot, which the host reads later without waiting for later kernels.

On a GPU one kernel sums all weights that lie side by side. Only if that sum differs from the
previous turn's is each weight summed by itself, to find which one has changed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _engine
from .._pytorch import checksums, moving
from .survey import address

#: Whole words, and enough of them for one row of `checksums.rows_of`.
_ROW_BYTES = 512
#: An address, and a number of bytes.
Span = tuple[int, int]
#: One block's latest checksums, joined and single, by the sizes of the spans.
Memo = dict[tuple[int, ...], tuple[list[int], list[int]]]
#: On the device, with the number of bytes that each span has there.
_Sums = tuple[Tensor, list[int]]


class Fingerprints:
    """The spans must not change until they have been read. All methods expect `moving.unseen()`."""

    def __init__(self, spans: Sequence[Span], device: torch.device, memo: Memo) -> None:
        self._spans, self._device, self._memo = spans, device, memo
        self._numbers: list[int] | None = None
        if device.type == "cpu" or not spans:
            self._numbers = [_engine.checksum(*span) for span in spans]
        else:
            self._sums = self._sum(_joined(spans))
        if device.type != "cpu":
            self._stream, self._follower = torch.cuda.current_stream(device), _side_stream(device)
            self._summed = self._stream.record_event()

    def read(self) -> list[int]:
        """A number for each span."""
        if self._numbers is None:
            self._follower.wait_event(self._summed)
            joined = _read(self._sums, self._follower)
            sizes = tuple(count for _, count in self._spans)
            if sizes not in self._memo or self._memo[sizes][0] != joined:
                self._memo[sizes] = joined, self._read_singly(joined)
            self._numbers = self._memo[sizes][1]
        return self._numbers

    def stream(self) -> int:
        """The handle of a stream that follows the work up to the checksums, and no later work."""
        if self._device.type == "cpu":
            return 0
        self._follower.wait_event(self._summed)
        return int(self._follower.cuda_stream)

    def _read_singly(self, joined: list[int]) -> list[int]:
        if len(joined) == len(self._spans):
            return joined
        with torch.cuda.stream(self._stream):
            return _read(self._sum(self._spans), self._stream)

    def _sum(self, spans: Sequence[Span]) -> _Sums:
        """In one tensor, so that reading them waits only once."""
        sums = [_summer(*span, self._device)() for span in spans]
        whole = sums[0] if len(sums) == 1 else torch.cat([part.view(torch.uint8) for part in sums])
        return whole, [part.nbytes for part in sums]


@functools.lru_cache(maxsize=4096)
def _summer(start: int, count: int, device: torch.device) -> Callable[[], Tensor]:
    """Slots keep their addresses, and making the view takes longer than launching the sum."""
    storage = moving.storage_at(start, count, device)
    if start % torch.int64.itemsize or count % _ROW_BYTES:
        return functools.partial(checksums.column_sums, storage, 0, count)
    words = torch.empty(0, dtype=torch.int64, device=device)
    rows = words.set_(storage, 0, *checksums.rows_of(count // words.itemsize))
    return functools.partial(rows.sum, 0)


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Padding holds whatever was in the slot before, so no span may reach across it."""
    joined: list[Span] = []
    for start, count in spans:
        if joined and sum(joined[-1]) == start:
            start, count = joined[-1][0], joined.pop()[1] + count
        joined.append((start, count))
    return joined


def _read(sums: _Sums, stream: torch.cuda.Stream) -> list[int]:
    whole, sizes = sums
    with torch.cuda.stream(stream):
        on_host = whole.cpu()
    starts = itertools.accumulate(sizes, initial=address(on_host))
    return list(map(_engine.checksum, starts, sizes))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
