"""Checksums of a GPU's memory, made of PyTorch's own kernels so that the host need not wait.

The bytes are read once, as rows of 64-bit words, and each column is summed. A row's length is a
prime that divides no dimension of the tensor, so a word that moves lands in another column.
That takes one kernel. `checksum` uses two more to shrink the sums to one word, to save memory.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from .. import _engine
from . import private
from .storages import bytes_of

_WORD_BYTES = 8
#: Words in a row. A small tensor gets short rows, whose sums fit the least allocation.
_SHORT_ROWS, _LONG_ROWS, _LONG_FROM_BYTES = range(29, 62), range(1009, 1300), 2**20
#: The least that the caching allocator hands out. So few bytes serve as their own checksum.
_LEAST_ALLOCATION_BYTES = 512


@functools.cache
def multipliers(device: torch.device) -> Tensor:
    """Fixed random odd multipliers, enough for both 32-bit halves of each column's sum."""
    generator = torch.Generator().manual_seed(0)
    with private.no_dispatch(), torch.inference_mode(False):
        drawn = torch.empty(4 * _LONG_ROWS.stop, dtype=torch.int64, device="cpu")
        return drawn.random_(-(2**63), None, generator=generator).bitwise_or_(1).to(device)


@functools.lru_cache(maxsize=4096)
def rows_of(word_count: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A size and a stride. Rows overlap a little, so that the last ends with the last word.

    The number of rows is odd if it can be. Otherwise flipping the top bit of every word, as
    negating float64 does, would cancel in each column.
    """
    lengths = _SHORT_ROWS if word_count * _WORD_BYTES < _LONG_FROM_BYTES else _LONG_ROWS
    primes = [n for n in lengths if all(n % d for d in range(2, math.isqrt(n) + 1))]
    length = min(
        primes, key=lambda n: (word_count % n == 0, word_count // n % 2 == 0, n + word_count % n)
    )
    return (word_count // length, length + word_count % length), (length, 1)


def column_sums(storage: torch.UntypedStorage, start: int, end: int) -> Tensor:
    """A checksum of these bytes, as a tensor of up to 20 KiB on their device."""
    with private.no_dispatch():
        if end - start <= _LEAST_ALLOCATION_BYTES:
            return bytes_of(storage)[start:end].clone()
        if start % _WORD_BYTES:
            return column_sums(
                bytes_of(storage)[start:end].clone().untyped_storage(), 0, end - start
            )
        word_count, odd_bytes = divmod(end - start, _WORD_BYTES)
        words = torch.empty(0, dtype=torch.int64, device=storage.device)
        sums = words.set_(storage, start // _WORD_BYTES, *rows_of(word_count)).sum(0)
        if odd_bytes:
            sums.view(torch.uint8)[:odd_bytes].add_(bytes_of(storage)[end - odd_bytes : end])
        return sums


def checksum(storage: torch.UntypedStorage, start: int, end: int) -> Tensor:
    """A checksum of at most 512 bytes. Longer column sums are hashed into one word."""
    sums = column_sums(storage, start, end)
    if sums.nbytes <= _LEAST_ALLOCATION_BYTES:
        return sums
    with private.no_dispatch():
        halves = sums.view(torch.int32)
        return (halves * multipliers(sums.device)[: len(halves)]).sum(0, keepdim=True)


def fingerprint(tensor: Tensor) -> int:
    """The checksum of its whole storage, as a number. On a GPU this waits."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        return _engine.checksum(private.storage_pointer(storage), storage.nbytes())
    if tensor.is_meta:
        return 0
    return hash(tuple(checksum(storage, 0, storage.nbytes()).tolist()))
