"""An NVIDIA GPU as a device."""

from __future__ import annotations

import functools
import weakref

import torch

from .. import _engine
from .._pytorch import checksums, cudnn, private
from . import expandable_segments
from .cuda_memory import CudaMemory
from .device import Device, Room


class Cuda(Device):
    # The caching allocator rounds sizes up. What it loses in gaps is measured, by `cap_bytes`.
    extra_margin = total_margin = _engine.MARGINS["USUAL_MARGIN"]
    has_host_tier = True

    def __init__(self, device: torch.device) -> None:
        self.ordinal = device.index
        nothing = torch.empty(0, device=device)  # This starts CUDA, and with it the counters.
        checksums.multipliers(device)  # Made now, so that their memory counts against no step.
        self.is_integrated = bool(torch.cuda.get_device_properties(device).is_integrated)
        self.has_host_tier = self.has_host_tier and not self.is_integrated
        self.memory = CudaMemory(self.ordinal, is_integrated=self.is_integrated)
        self._models: weakref.WeakSet[object] = weakref.WeakSet()
        super().__init__(device, self.new_ledger(nothing))

    def new_ledger(self, nothing: torch.Tensor) -> _engine.Ledger:
        # The ledger must not refer to the device: the garbage collector would miss that cycle.
        stream = functools.partial(private.cuda_stream(), self.ordinal)
        return _engine.Ledger(nothing, self.ordinal, read_memory=self.memory.meter, stream=stream)

    def stream(self) -> int:
        return private.cuda_stream()(self.ordinal)

    def name(self) -> str:
        return torch.cuda.get_device_name(self.ordinal)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.ordinal]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.ordinal)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def room(self) -> Room:
        return self.memory.room()

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.ordinal)

    def total_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.ordinal)[1])

    def acquire(self, client: object) -> None:
        if not self.is_capturing():
            if self._models.isdisjoint(self.listeners):  # No model that has taken a step is left.
                self.memory.controller.start_afresh()
            expandable_segments.acquire(client, lambda: self.room().free_bytes)
        self._models.update(self.listeners)

    def release(self, client: object) -> None:
        expandable_segments.release(client)

    def cap_bytes(self, budget_bytes: int, reserve_bytes: int) -> int:
        return self.memory.cap_bytes(budget_bytes, reserve_bytes)

    def weights_cap_bytes(self, room_bytes: int) -> int:
        return self.memory.controller.weights_cap_bytes(room_bytes)

    def note_eviction(self) -> None:
        self.memory.controller.note_eviction()

    def out_of_memory_count(self) -> int:
        return cudnn.out_of_memory_count(self.device)

    def step_ended(self, peak_bytes: int | None) -> None:
        self.memory.end_step(peak_bytes)

    def tunes_convolutions(self) -> bool:
        # Each thread times cuDNN's algorithms for itself, and backward has a thread of its own.
        is_timed = bool(torch.backends.cudnn.benchmark and torch.backends.cudnn.enabled)
        return is_timed or self.device in cudnn.short_of_workspace
