"""DistributedDataParallel and DeepSpeed begin by copying rank 0's weights to the other ranks.

They do so in C++, where a guarded tensor is not fetched, and write whether the weights differ or
not, which for homes in files would take RAM. So their two entry points go through `touch`.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._pytorch import moving, patches
from . import touch


@patches.shared
def watch(changes: patches.Patches) -> None:
    """All ranks must call this alike, whichever blocks each of them streams."""
    if not dist.is_available():
        return
    coalesced, single = getattr(dist, moving.BROADCAST), dist.ProcessGroup.broadcast

    def in_buckets(group: Any, tensors: list[Tensor], bucket_bytes: int, src: int = 0) -> None:
        first = count = 0
        for end, tensor in enumerate(tensors, 1):
            count += tensor.numel() * tensor.itemsize
            if count >= bucket_bytes or end == len(tensors):
                touch.call(coalesced, group, tensors[first:end], bucket_bytes, src)
                first, count = end, 0

    def broadcast(*args: Any, **kwargs: Any) -> Any:
        return touch.call(single, *args, **kwargs)

    changes.wrap(f"torch.distributed.{moving.BROADCAST}", lambda _: in_buckets)
    changes.wrap("torch.distributed.ProcessGroup.broadcast", lambda _: broadcast)
