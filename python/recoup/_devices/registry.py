"""Which `Device` serves a `torch.device`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._pytorch import bridge
from ..errors import RecoupError
from .cpu import Cpu
from .cuda import Cuda
from .device import Device
from .rocm import Rocm

_devices: dict[torch.device, Device] = {}
bridge.connect()


def device_for(device: torch.device) -> Device | None:
    """None on the meta device, where there is nothing to save."""
    found = _devices.get(device)
    if found is not None or device.type == "meta":
        return found
    if device.type not in ("cpu", "cuda"):
        raise RecoupError(
            f"recoup works on the CPU, CUDA and ROCm, but this model is on {device}. Use the "
            "model's own gradient checkpointing there."
        )
    kind = Cpu if device.type == "cpu" else Cuda if torch.version.hip is None else Rocm
    return _devices.setdefault(device, kind(device))  # Another thread may have been faster.


def device_of(inputs: list[Tensor], module: nn.Module | None) -> torch.device:
    """Where a module works. A timestep or a length may be on the CPU while it works elsewhere."""
    for tensor in inputs:
        if not tensor.is_cpu:
            return tensor.device
    # Beside a batch on the CPU, a weight that is on the meta device has only been swapped out.
    parameter = None if module is None else next(module.parameters(), None)
    if parameter is None or (parameter.is_meta and inputs):
        return torch.device("cpu")
    return parameter.device


@contextlib.contextmanager
def standing_in(device: Device) -> Iterator[None]:
    """Has `device` serve its `torch.device` for a while, as an estimate does on the meta device."""
    earlier = _devices.get(device.device)
    _devices[device.device] = device
    try:
        yield
    finally:
        del _devices[device.device]
        if earlier is not None:
            _devices[device.device] = earlier
