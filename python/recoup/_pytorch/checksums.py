"""Checksums of a GPU's memory, made of PyTorch's own kernels so that the host need not wait.

The bytes are read once, as rows of 64-bit words, and each column is summed. A row's length is a
prime, so it lines up with no dimension of a tensor, and a word that moves lands in another column.
Each half of each sum is then multiplied by a random number of its own, and the products are added.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .. import _engine
from . import private
from .storages import bytes_of

_WORD_BYTES = 8
#: Words in a row. Small tensors get short rows, so that the temporaries stay a small share of them.
_SHORT_ROW, _LONG_ROW, _LONG_FROM_BYTES = 139, 4091, 2**20
#: The least that the caching allocator hands out. So few bytes serve as their own checksum.
_LEAST_ALLOCATION_BYTES = 512


@functools.cache
def multipliers(device: torch.device) -> Tensor:
    """Enough for both halves of each column's sum."""
    generator = torch.Generator().manual_seed(0)
    with private.no_dispatch(), torch.inference_mode(False):
        drawn = torch.empty(2 * _LONG_ROW, dtype=torch.int64, device="cpu")
        return drawn.random_(-(2**63), None, generator=generator).bitwise_or_(1).to(device)


def checksum(storage: torch.UntypedStorage, start: int, end: int) -> Tensor:
    """Of these bytes, as a tensor on their device."""
    with private.no_dispatch():
        data = bytes_of(storage)[start:end]
        if len(data) <= _LEAST_ALLOCATION_BYTES:
            return data.clone()
        if start % _WORD_BYTES:
            data = data.clone()
        row = _SHORT_ROW if len(data) < _LONG_FROM_BYTES else _LONG_ROW
        row = min(row, len(data) // _WORD_BYTES)
        rest_bytes = len(data) % (row * _WORD_BYTES)
        sums = data[: len(data) - rest_bytes].view(torch.int64).view(-1, row).sum(0)
        sums.view(torch.uint8)[:rest_bytes].add_(data[len(data) - rest_bytes :])
        halves = sums.view(torch.int32)
        return (halves * multipliers(data.device)[: len(halves)]).sum()


def fingerprint(tensor: Tensor) -> int:
    """The checksum of its whole storage, as a number. On a GPU this waits."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        return _engine.checksum(private.storage_pointer(storage), storage.nbytes())
    if tensor.is_meta:
        return 0
    return hash(tuple(checksum(storage, 0, storage.nbytes()).view(-1).tolist()))
