"""Reads a GPU's memory counters for budget/controller.h, and empties the cache when it says so.

No reading waits for the device, or resets a counter.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .. import _engine
from ..errors import RecoupError
from . import wddm
from .device import Room, around_collections


class Counters(NamedTuple):
    """`rc_counters` of budget/counters.h."""

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    summed_bytes: int
    summed_reserved_bytes: int
    inactive_split_bytes: int
    pending_bytes: int
    private_bytes: int
    retries: int
    ooms: int


class Card(NamedTuple):
    """`rc_card` of budget/counters.h."""

    unused_bytes: int
    total_bytes: int
    allowed_share: float
    is_integrated: bool
    spills: bool
    free_ram_bytes: int
    has_grant: bool
    granted_bytes: int = 0
    used_grant_bytes: int = 0


def read_counters(index: int) -> Counters:
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError as error:
        raise RecoupError(
            f"cannot read the memory of cuda:{index}: {error} recoup needs an allocator that keeps "
            "statistics, as PyTorch's own does."
        ) from error
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    pools = stats.get("reserved_bytes_by_private_pools")  # Only new releases of PyTorch have it.
    return Counters(
        allocated_bytes=allocated["current"],
        peak_bytes=allocated["peak"],
        reserved_bytes=reserved["current"],
        summed_bytes=allocated["allocated"],
        summed_reserved_bytes=reserved["allocated"],
        inactive_split_bytes=stats["inactive_split_bytes"]["all"]["current"],
        pending_bytes=stats["active_bytes"]["all"]["current"] - allocated["current"],
        private_bytes=sum(pool["all"]["current"] for pool in pools.values()) if pools else 0,
        retries=stats["num_alloc_retries"],
        ooms=stats["num_ooms"],
    )


class CudaMemory:
    def __init__(self, index: int, *, is_integrated: bool) -> None:
        self._index, self._is_integrated = index, is_integrated
        self.controller = _engine.Controller()
        #: A step under a fixed policy gets no cap, and the driver is not asked when it ends.
        self._has_cap = False
        self.meter()  # Later readings bound the peak since this one.
        around_collections(self._note_collection)

    def meter(self) -> tuple[int, int, int]:
        """The ledger's `read_memory`."""
        # Taken first, since reading the counters may start a garbage collection.
        collected_bytes = self.controller.collected_bytes
        reading, should_flush = self.controller.meter(collected_bytes, read_counters(self._index))
        if should_flush:
            _flush()
        return reading

    def room(self) -> Room:
        return Room(**self._read().room())

    def cap_bytes(self, budget_bytes: int, reserve_bytes: int) -> int:
        if self._read().prepare():
            _flush()
            self._read()
        self._has_cap = True
        return self.controller.cap_bytes(budget_bytes, reserve_bytes)

    def end_step(self, peak_bytes: int | None) -> None:
        had_cap, self._has_cap = self._has_cap, False
        if not had_cap:
            return
        if peak_bytes is None:
            self._read().abandon_step()
        elif self._read().end_step(peak_bytes):
            _flush()

    def _read(self) -> _engine.Controller:
        """Returns the controller, once it has seen the card and the allocator's counters."""
        index, spills = self._index, wddm.is_in_use()
        grant = _engine.video_memory(index) if spills else None
        card = Card(
            *torch.cuda.mem_get_info(index),
            torch.cuda.get_per_process_memory_fraction(index),
            self._is_integrated,
            spills,
            _engine.free_ram_bytes() if self._is_integrated else 0,
            grant is not None,
            *grant or (),
        )
        self.controller.see_card(card)
        self.controller.see(read_counters(index))
        return self.controller

    def _note_collection(self, begins: bool) -> None:
        self.controller.note_collection(read_counters(self._index), begins)


def _flush() -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()
