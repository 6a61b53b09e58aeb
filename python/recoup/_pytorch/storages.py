"""Small things done to tensors and their storages, whatever dtype and view they come in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _engine
from . import private

_PAGE_BYTES = 4096
_KERNEL_ALIGNMENT_BYTES = 256


def is_strided(tensor: Tensor) -> bool:
    """Whether a storage, a dtype, sizes and strides say all about it."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def reinterpret(
    tensor: Tensor, dtype: torch.dtype, size: Sequence[int], stride: Sequence[int], offset: int
) -> Tensor:
    """Any view of the tensor's storage."""
    empty = torch.empty(0, dtype=dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), offset, size, stride)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with private.no_dispatch():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storage_bytes(tensor: Tensor) -> Tensor:
    return bytes_of(tensor.untyped_storage())


def is_same_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    """For storages in host memory."""
    if a.device.type != "cpu" or b.device.type != "cpu" or a.nbytes() != b.nbytes():
        return False
    return _engine.same_bytes(private.storage_pointer(a), private.storage_pointer(b), a.nbytes())


#: An estimate counts memory in a dispatch mode, which does not see recoup's own copies.
meta_copy_watchers: list[Callable[[Tensor], None]] = []


def _announced(copy: Tensor) -> Tensor:
    for watcher in meta_copy_watchers if copy.is_meta else ():
        watcher(copy)
    return copy


@private.untraced
def copy_storage(tensor: Tensor) -> Tensor:
    with private.no_dispatch():
        return _announced(storage_bytes(tensor).clone())


@private.untraced
def copy_view(tensor: Tensor) -> Tensor:
    """The same size and stride, in a storage that holds nothing else.

    The copy keeps the alignment, by which cuBLAS and reductions choose their order of sums.
    """
    with private.no_dispatch(), torch.no_grad():
        span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        offset = int(tensor.storage_offset())
        lead = offset % (_KERNEL_ALIGNMENT_BYTES // tensor.itemsize)
        count = lead + span + 1 if tensor.numel() else 0
        flat = tensor.detach().as_strided((count,), (1,), offset - lead)
        return _announced(flat.clone()).as_strided(tensor.shape, tensor.stride(), lead)


def view_like(tensor: Tensor, memory: Tensor) -> Tensor:
    """Views the storage of `memory` as `tensor` views its own."""
    view = reinterpret(
        memory, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
    )
    return with_bits(view, tensor.is_conj(), tensor.is_neg())


def with_bits(tensor: Tensor, conjugate: bool, negative: bool) -> Tensor:
    tensor = tensor.conj() if conjugate else tensor
    return private.negative_view(tensor) if negative else tensor


@private.untraced
def allocate(like: Tensor, count: int, page_offset: int) -> Tensor:
    """`count` bytes on the device of `like`. A large CPU buffer starts at `page_offset`."""
    with private.no_dispatch():
        if not like.is_cpu or count < 64 * _PAGE_BYTES:
            return like.new_empty(count, dtype=torch.uint8)
        storage = torch.UntypedStorage(count + _PAGE_BYTES, device="cpu")
        start = (page_offset - private.storage_pointer(storage)) % _PAGE_BYTES
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage[start : start + count])


@private.untraced
def address(tensor: Tensor) -> int:
    return private.storage_pointer(tensor.untyped_storage())


_fill_bytes = itertools.cycle(range(1, 256))


def scramble_after_freeing(tensors: list[Tensor]) -> None:
    """Empties the list, and fills the memory that this frees with other bytes than it had.

    An allocator hands out first what was freed last. So a kernel that leaves a result unwritten
    would seem to give the same bytes twice. The tensors themselves may be someone else's too.
    """
    with private.no_dispatch():
        sizes = [(t.untyped_storage().nbytes(), t.device) for t in tensors if _has_storage(t)]
        tensors.clear()
        byte = next(_fill_bytes)
        tensors += [torch.full([size], byte, dtype=torch.uint8, device=d) for size, d in sizes]
        tensors.clear()


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_strided(tensor)


def clear(tensor: Tensor) -> None:
    if _has_storage(tensor):
        with private.no_dispatch():
            bytes_of(tensor.untyped_storage()).zero_()
