"""The settings of PyTorch's CUDA allocator, in the form of `PYTORCH_CUDA_ALLOC_CONF`."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C


def read() -> str:
    """The text that was given last, by the environment or by a call."""
    if hasattr(_C, "_accelerator_getAllocatorSettings"):
        return str(_C._accelerator_getAllocatorSettings())
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def write(settings: str) -> None:
    """The settings apply to memory that is taken from the driver from now on."""
    if hasattr(_C, "_accelerator_setAllocatorSettings"):
        _C._accelerator_setAllocatorSettings(settings)
    else:
        _C._cuda_cudaCachingAllocator_set_allocator_settings(settings)
