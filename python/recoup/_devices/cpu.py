"""The CPU as a device. Tensors are counted at the allocator, and room by resident memory."""

from __future__ import annotations

import torch

from .. import _engine
from .._pytorch import names
from .._ranks import ranks
from .device import CPU_ORDINAL, Device, Room, around_collections

#: Only tensors are counted, but autograd's nodes and the tape take memory too. This is the most
#: that the heap grew for each operation and ticket of small diffusers models.
RECORD_BYTES = 1750


class Cpu(Device):
    extra_margin, total_margin = _engine.MARGINS["USUAL_MARGIN"], _engine.MARGINS["RESIDENT_MARGIN"]
    is_host = True

    def __init__(self, device: torch.device) -> None:
        count_cpu_tensors()
        nothing = torch.empty(0, device=device)
        super().__init__(device, _engine.Ledger(nothing, CPU_ORDINAL, record_bytes=RECORD_BYTES))
        around_collections(_engine.heap_collecting)

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def release_idle_memory(self) -> None:
        _engine.trim_heap()

    def room(self) -> Room:
        free_bytes = _engine.free_ram_bytes() // ranks.ranks_on_node()
        return Room(_engine.resident_bytes(), free_bytes)

    def allocated_bytes(self) -> int:
        return _engine.heap_read()[0]

    def total_bytes(self) -> int:
        return _engine.total_ram_bytes()


def count_cpu_tensors() -> bool:
    """Starts counting CPU tensors. Returns False if it can only sample the heap."""
    return _engine.heap_install(names.C10_LIBRARY, *names.ALLOCATOR_SYMBOLS)
