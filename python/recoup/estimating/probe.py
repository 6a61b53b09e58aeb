"""Measures this machine, for estimates of it. The CUDA half has never run on a GPU."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch
from torch import nn

from .._devices.registry import device_for
from ..errors import RecoupError
from ..handle import apply
from ..profiles import capture
from .machines import Machine

_ROUNDS = 3
_LONG_ENOUGH_SECONDS = 0.05
_MIB = 2**20


def probe(device: torch.device, offload_dir: str | None) -> Machine:
    """A GPU's tier is pinned host memory. A CPU has one only with `offload_dir`."""
    served = device_for(device)
    if served is None:
        raise RecoupError(f"there is nothing to measure on {device}.")
    is_gpu = device.type == "cuda"
    room = served.room()
    rate, capacity_bytes = 1e9, 0
    if is_gpu or offload_dir is not None:
        rate, capacity_bytes = _measure_tier(device, None if is_gpu else offload_dir)
    return Machine(
        name=torch.cuda.get_device_name(device) if is_gpu else "this CPU",
        is_gpu=is_gpu,
        memory_bytes=room.held_bytes + room.free_bytes,
        overhead_bytes=room.held_bytes,
        half_flops_per_second=_measure_flops(device, torch.bfloat16),
        fp32_flops_per_second=_measure_flops(device, torch.float32),
        bytes_per_second=_measure_bandwidth(device),
        offload_bytes_per_second=rate,
        offload_capacity_bytes=capacity_bytes,
    )


@functools.cache
def this_cpu() -> Machine:
    """Measured once, so that two estimates can be compared."""
    return probe(torch.device("cpu"), None)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    once()
    return min(once() for _ in range(_ROUNDS))


def _measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The matrices grow until a product takes a while, since bf16 is very slow on some CPUs."""

    def seconds_for(side: int) -> float:
        matrix = torch.linspace(0, 1, side * side, device=device).view(side, side).to(dtype)
        return _best_seconds(lambda: matrix @ matrix.T, device)

    side = 128
    while (seconds := seconds_for(side)) < _LONG_ENOUGH_SECONDS and side < 8192:
        side *= 2
    return 2 * side**3 / seconds


def _measure_bandwidth(device: torch.device) -> float:
    source = torch.ones((128 if device.type == "cuda" else 32) * _MIB, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(lambda: torch.mul(source, 2, out=target), device)


def _measure_tier(device: torch.device, folder: str | None) -> tuple[float, int]:
    """A tier times its own transfers, so a few offloaded steps give its rate."""
    model = nn.Sequential(*(nn.Sigmoid() for _ in range(8)))
    handle = apply(model, policy="offload", blocks=nn.Sigmoid, offload_dir=folder)
    try:
        for _ in range(_ROUNDS):
            count = (16 if device.type == "cuda" else 2) * _MIB
            model(torch.zeros(count, device=device, requires_grad=True)).sum().backward()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        link = capture(handle._managed(), model).links[0]
    finally:
        handle.remove()
    return min(link.out_bytes_per_second, link.in_bytes_per_second), link.capacity_bytes
