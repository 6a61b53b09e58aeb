"""The peak memory of a piece of code, with or without recoup."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import _engine
from ..errors import RecoupError
from .cpu import count_cpu_tensors
from .cuda import Cuda
from .registry import device_for


@dataclass
class Peak:
    #: Above what was in use at the start. Set when the `with` statement ends.
    bytes: int = 0


@contextlib.contextmanager
def measure_peak(device: torch.device | str = "cpu") -> Iterator[Peak]:
    """Measures the peak of tensor memory inside a `with` statement. Such statements do not nest.

    On CUDA it resets `torch.cuda.max_memory_allocated`, which nothing else in recoup does.
    """
    # A tensor's device has an index, and making one starts CUDA.
    found, peak = device_for(torch.empty(0, device=device).device), Peak()
    if isinstance(found, Cuda):
        torch.cuda.reset_peak_memory_stats(found.ordinal)
        before = found.allocated_bytes()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(found.ordinal) - before
    else:
        if not count_cpu_tensors():
            raise RecoupError(
                "cannot measure the peak on the CPU: this build of PyTorch gives no way to follow "
                "its allocator. The builds from PyPI and conda-forge do."
            )
        before = _engine.heap_read()[0]
        yield peak
        peak.bytes = _engine.heap_read()[1] - before
