"""What PyTorch's CUDA allocator counts. No reading waits for the device, or resets a counter."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..errors import RecoupError


class Counters(NamedTuple):
    allocated_bytes: int
    peak_bytes: int
    #: Of all allocations so far. cudaMallocAsync leaves it at 0, like all after `reserved_bytes`.
    summed_bytes: int
    reserved_bytes: int
    summed_reserved_bytes: int = 0
    #: Free, but in a segment that is partly in use. Expandable segments are not counted.
    inactive_split_bytes: int = 0
    #: Freed, but another stream may still be using it, as under FSDP.
    pending_bytes: int = 0
    #: Reserved for CUDA graphs and the like. Only new releases of PyTorch tell.
    private_bytes: int = 0
    retries: int = 0
    ooms: int = 0

    @property
    def occupied_bytes(self) -> int:
        """What could not go back to the driver now. Where PyTorch does not say, that may be all."""
        if self.inactive_split_bytes:
            return self.allocated_bytes + self.inactive_split_bytes + self.pending_bytes
        return self.reserved_bytes


def read_counters(index: int) -> Counters:
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError as error:
        raise RecoupError(
            f"cannot read the memory of cuda:{index}: {error} recoup needs an allocator that keeps "
            "statistics, as PyTorch's own does."
        ) from error
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    pools = stats.get("reserved_bytes_by_private_pools")
    return Counters(
        allocated["current"],
        allocated["peak"],
        allocated["allocated"],
        reserved["current"],
        reserved["allocated"],
        stats["inactive_split_bytes"]["all"]["current"],
        stats["active_bytes"]["all"]["current"] - allocated["current"],
        sum(pool["all"]["current"] for pool in pools.values()) if pools else 0,
        stats["num_alloc_retries"],
        stats["num_ooms"],
    )


class Meter:
    """Each call gives what is allocated, and the most and the least that the peak since the last
    call can have been. They are equal when PyTorch's own peak has risen."""

    def __init__(self, read: Callable[[], Counters]) -> None:
        self._read = read
        self._last = read()
        self._before_collection = self._collected_bytes = self._offset_bytes = 0

    def note_collection(self, begins: bool) -> None:
        """What is freed between the two calls stays in all later readings."""
        current = self._read().allocated_bytes
        if begins:
            self._before_collection = current
        else:
            self._collected_bytes += max(self._before_collection - current, 0)

    def __call__(self) -> tuple[int, int, int]:
        earlier_offset, self._offset_bytes = self._offset_bytes, self._collected_bytes
        last, self._last = self._last, self._read()
        most, least = _peak_between(last, self._last)
        now = self._last.allocated_bytes + self._offset_bytes
        return now, max(most + earlier_offset, now), max(least + earlier_offset, now)


def _peak_between(last: Counters, now: Counters) -> tuple[int, int]:
    least = max(last.allocated_bytes, now.allocated_bytes)
    if now.peak_bytes != last.peak_bytes:  # It has risen, or the user has reset it.
        least = max(least, now.peak_bytes)
    if now.peak_bytes > last.peak_bytes:
        return least, least
    grown_bytes = _added(last.summed_reserved_bytes, now.summed_reserved_bytes)
    most = min(now.peak_bytes, max(last.reserved_bytes + grown_bytes, now.reserved_bytes))
    if now.summed_bytes:
        most = min(most, last.allocated_bytes + _added(last.summed_bytes, now.summed_bytes))
    return max(most, least), least


def _added(last_sum: int, new_sum: int) -> int:
    return new_sum - last_sum if new_sum >= last_sum else new_sum  # Or the user has reset it.
