"""Compares checksums on a GPU in batches, before and after a backward pass, to wait less often."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._pytorch import private

_MOST_PASSES = 8
#: Forward passes that no backward follows must not pile up comparisons for ever.
_MOST_UNREAD = 1 << 14
#: One-byte flags that fill the CUDA allocator's smallest block.
_FLAGS_AT_ONCE = 512
#: At most this many comparisons hold their checksums, waiting to be made together.
_MOST_WAITING = 48


class Comparison(NamedTuple):
    expected: Tensor
    found: Tensor
    #: Called if they differ. It may raise.
    on_mismatch: Callable[[], None]


def are_equal(expected: object, found: object) -> bool:
    """Waits for the device."""
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return type(expected) is type(found) and expected == found
    with private.no_dispatch():
        return torch.equal(expected, found.to(expected.device))


class _Flags:
    """A mismatch flag on the device for each comparison, so that its checksums can be freed early.

    Checksums of the same shape and dtype are compared in batches, to launch few kernels.
    """

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._spare_flags = torch.empty(0, device="cpu")
        #: What to call if a flag is set, for each flag in use. None for a skipped comparison.
        self._handlers: list[Callable[[], None] | None] = []
        self._batches: dict[object, list[Comparison]] = collections.defaultdict(list)
        self._waiting = 0
        #: The stream on which the batches' checksums were taken.
        self._stream: torch.cuda.Stream | None = None

    def add(self, comparison: Comparison) -> None:
        expected, found, _ = comparison
        if expected.is_cuda and (
            self._stream is None
            or self._stream.cuda_stream != private.cuda_stream()(expected.get_device())
        ):
            self._compare_batches()
            earlier, self._stream = self._stream, torch.cuda.current_stream(expected.device)
            if earlier is not None:  # The user's own stream waits do not cover these comparisons.
                self._stream.wait_stream(earlier)
        self._batches[expected.shape, expected.dtype, found.device].append(comparison)
        self._waiting += 1
        if self._waiting >= _MOST_WAITING:
            with contextlib.suppress(torch.OutOfMemoryError):  # They can wait until there is room.
                self._compare_batches()

    def _compare_batches(self) -> None:
        with private.no_dispatch(), torch.cuda.stream(self._stream):
            for key in list(self._batches):
                self._compare(self._batches[key])
                del self._batches[key]
        self._waiting = 0

    def _compare(self, batch: list[Comparison]) -> None:
        expected, found, handlers = zip(*batch, strict=True)
        differences = torch.stack(expected) != torch.stack(found).to(expected[0].device)
        if len(batch) > len(self._spare_flags):
            flags = differences.new_zeros(max(_FLAGS_AT_ONCE, len(batch)))  # It may run out.
            self._handlers += [None] * len(self._spare_flags)
            self._flags.append(flags)
            self._spare_flags = flags
        torch.any(differences, 1, out=self._spare_flags[: len(batch)])
        self._spare_flags = self._spare_flags[len(batch) :]
        self._handlers += handlers

    def __len__(self) -> int:
        return len(self._handlers)

    def read(self) -> None:
        self._compare_batches()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        with private.no_dispatch():
            flags = torch.cat(self._flags).tolist() if self._flags else []
        for on_mismatch in filter(None, itertools.compress(self._handlers, flags)):
            on_mismatch()


class _Passes:
    def __init__(self) -> None:
        self._pending: dict[int, dict[torch.device, _Flags]] = {}
        self._lock = threading.Lock()  # Each device has a backward thread of its own.

    def add(self, comparison: Comparison) -> None:
        number = private.backward_pass()
        with self._lock:
            if number not in self._pending:
                if len(self._pending) > _MOST_PASSES:  # A failed pass never reads its entry.
                    del self._pending[min(self._pending)]
                self._pending[number] = collections.defaultdict(_Flags)
                private.after_backward(lambda: self._read(number))
            self._pending[number][comparison.expected.device].add(comparison)

    @private.untraced
    def read_current(self) -> None:
        self._read(private.backward_pass())

    def _read(self, number: int) -> None:
        with self._lock:
            by_device = self._pending.pop(number, {})
        for flags in by_device.values():
            flags.read()


class _Forwards:
    def __init__(self) -> None:
        self._pending: dict[torch.device, _Flags] = collections.defaultdict(_Flags)
        self._lock = threading.RLock()

    def add(self, comparison: Comparison) -> None:
        with self._lock:
            flags = self._pending[comparison.expected.device]
            flags.add(comparison)
            if len(flags) > _MOST_UNREAD:
                self.read()

    def read(self) -> None:
        with self._lock:
            for device, flags in list(self._pending.items()):
                flags.read()
                del self._pending[device]


_forwards, _passes = _Forwards(), _Passes()
#: Forward adds comparisons with `before_backward`. `read_before_backward` reads all that have been
#: added, and waits for the device if there are any.
before_backward, read_before_backward = _forwards.add, _forwards.read
#: Backward adds comparisons with `after_backward`. They are read before that pass returns, or
#: sooner by `read_in_backward`.
after_backward, read_in_backward = _passes.add, _passes.read_current
