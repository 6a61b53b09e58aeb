"""An AMD GPU as a device. PyTorch calls it "cuda" too, and has the same allocator for it."""

from __future__ import annotations

import torch

from .. import _engine
from ..errors import RecoupError
from .cuda import Cuda
from .device import Tier


class Rocm(Cuda):
    """Keeps and recomputes. Tiers and the clock need NVIDIA's driver, so times are modelled."""

    has_host_tier = False

    def new_ledger(self, nothing: torch.Tensor) -> _engine.Ledger:
        return _engine.Ledger(nothing, self.ordinal, read_memory=self.memory.meter, untimed=True)

    def tier(self, folder: str | None, capacity_bytes: int | None) -> Tier:
        raise RecoupError(
            "on ROCm recoup keeps and recomputes, but cannot offload. Leave out offload_dir=."
        )

    def tunes_convolutions(self) -> bool:
        return True  # MIOpen times its algorithms whatever `cudnn.benchmark` says.
