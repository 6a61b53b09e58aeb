"""Checksums of weights in a slot, which the host reads later without waiting for later kernels.

On a GPU one kernel sums the weights that lie side by side. Only if that sum differs from the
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

_WORD_BYTES = 8
#: Whole words, and enough of them for one row of `checksums.rows_of`.
_ROW_BYTES = 512
#: A range of device memory: its address, and its number of bytes.
Span = tuple[int, int]
#: By the sizes of a block's spans: the latest checksums of the joined spans, and of each span.
Memo = dict[tuple[int, ...], tuple[list[int], list[int]]]
#: Several spans' sums in one device tensor, and the bytes of that tensor that belong to each span.
_Sums = tuple[Tensor, list[int]]


class Fingerprints:
    """The spans' memory must stay as it is until `read`. All methods expect `moving.unseen()`."""

    def __init__(self, spans: Sequence[Span], device: torch.device, memo: Memo) -> None:
        self._spans, self._device, self._memo = spans, device, memo
        self._numbers: list[int] | None = None
        if device.type == "cpu" or not spans:
            self._numbers = [_engine.checksum(*span) for span in spans]
        else:
            self._sums = self._sum(_joined(tuple(spans)))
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
        """Sums each span into one shared tensor, so that reading the sums waits only once."""
        sums = [_summer(*span, self._device)() for span in spans]
        whole = sums[0] if len(sums) == 1 else torch.cat([part.view(torch.uint8) for part in sums])
        return whole, [part.nbytes for part in sums]


@functools.lru_cache(maxsize=4096)
def _summer(start: int, count: int, device: torch.device) -> Callable[[], Tensor]:
    """Slots keep their addresses, and making the view takes longer than launching the sum."""
    storage = moving.storage_at(start, count, device)
    if start % _WORD_BYTES or count % _ROW_BYTES:
        return functools.partial(checksums.column_sums, storage, 0, count)
    words = torch.empty(0, dtype=torch.int64, device=device)
    rows = words.set_(storage, 0, *checksums.rows_of(count // _WORD_BYTES))
    return functools.partial(rows.sum, 0)


@functools.lru_cache(maxsize=4096)
def _joined(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    """Padding holds whatever was in the slot before, so no span may reach across it."""
    runs: list[list[Span]] = []
    for span in spans:
        if not runs or sum(runs[-1][-1]) != span[0]:
            runs.append([])
        runs[-1].append(span)
    return tuple(span for run in runs for span in _as_one(run))


def _as_one(run: list[Span]) -> list[Span]:
    """Joins adjacent spans, unless two of their edges would fall in the same column of the sum.

    A sum does not change when words move within a column. So it would miss two rows of a weight
    that trade places, or opposite changes at the same index of two weights.
    """
    edges = list(itertools.accumulate((count for _, count in run), initial=0))
    _, (row_words, _) = checksums.rows_of(edges[-1] // _WORD_BYTES)
    columns = {edge // _WORD_BYTES % row_words for edge in edges}
    return [(run[0][0], edges[-1])] if len(columns) == len(edges) else run


def _read(sums: _Sums, stream: torch.cuda.Stream) -> list[int]:
    whole, sizes = sums
    with torch.cuda.stream(stream):
        on_host = whole.cpu()
    starts = itertools.accumulate(sizes, initial=address(on_host))
    return list(map(_engine.checksum, starts, sizes))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
