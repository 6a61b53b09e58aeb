"""Gives a tensor other memory without anything noticing, and the private names that this takes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..errors import RecoupError
from . import private

_C: Any = torch._C

#: What `to`, `cuda`, `half` and the like call on each module.
APPLY = "_apply"
#: What `load_state_dict` calls on each module, before its children.
LOAD = "_load_from_state_dict"
#: What DistributedDataParallel copies rank 0's parameters with.
BROADCAST = "_broadcast_coalesced"

#: A `c10::DataPtr` begins with the address, the owner of the memory, and the owner's deleter.
_DataPtr = ctypes.c_size_t * 3
_SEARCHED_WORDS = 8

#: Of a storage on the host: the device that `torch.save` records for it.
_LOCATION = "_recoup_location"
#: `torch.save` asks its taggers in order, and the CPU's is at 10. No two may have the same place.
_BEFORE_CPU = 7


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """No mode, transform or subclass sees what is done here, and it makes ordinary tensors."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        private.no_torch_function(),
        private.no_dispatch(),
        _C._DisableFuncTorch(),
    ):
        yield


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has no memory of its own, but tensors inside it."""
    if not private.has_own_dispatch(type(tensor)):
        return False
    try:
        return not private.storage_pointer(tensor.untyped_storage())
    except RuntimeError:
        return True


@functools.cache
def _data_ptr_offset() -> int:
    probe = torch.UntypedStorage(1, device="cpu")
    words = list((ctypes.c_size_t * _SEARCHED_WORDS).from_address(probe._cdata))
    # The CPU's allocator makes the memory its own owner, so the address is there twice.
    offsets = [i for i, word in enumerate(words) if word == private.storage_pointer(probe)]
    if len(offsets) != 2 or offsets[1] - offsets[0] > 2:
        raise RecoupError(
            f"weights cannot be streamed with PyTorch {torch.__version__}, whose storages are laid "
            "out in an unknown way. Pass weights='keep'."
        )
    return offsets[0] * ctypes.sizeof(ctypes.c_size_t)


def _data_ptr(storage: torch.UntypedStorage) -> Any:
    return _DataPtr.from_address(storage._cdata + _data_ptr_offset())


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Each storage keeps its size and its device, and all tensors that view it follow."""
    for storage in (a, b):
        private.storage_pointer(storage)  # Ends any sharing by copy-on-write.
    first, second = _data_ptr(a), _data_ptr(b)
    first[:], second[:] = second[:], first[:]


def point(storage: torch.UntypedStorage, address: int) -> None:
    """For a storage whose owner does not free memory by its address."""
    _data_ptr(storage)[0] = address


def has_storage(tensor: Tensor) -> bool:
    """The tensors of a transform such as `vmap` have none."""
    return bool(_C._has_storage(tensor)) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def with_inner_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Under `jvp` or `vmap`, backward's nodes are those of the tangents and of what is wrapped."""
    found = list(tensors)
    for tensor in found:
        if _C._functorch.is_functorch_wrapped_tensor(tensor):
            found.append(_C._functorch.get_unwrapped(tensor))
        is_batched = _C._functorch.is_batchedtensor(tensor)
        if not is_batched and (tangent := forward_ad.unpack_dual(tensor).tangent) is not None:
            found.append(tangent)
    return found


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def viewer_count(storage: torch.UntypedStorage) -> int:
    """How many tensors view it, in Python or in C++."""
    return private.storage_use_count(storage._cdata) - 1


def reduced_from_host(copy: Tensor, tensor: Tensor, protocol: int) -> Any:
    """Pickles `tensor` from its copy on the host. The file is as if it had been on its device."""
    _register_location()
    vars(copy.untyped_storage())[_LOCATION] = str(tensor.device)
    return copy.requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)


@functools.cache
def _register_location() -> None:
    torch.serialization.register_package(
        _BEFORE_CPU, lambda storage: getattr(storage, _LOCATION, None), lambda *_: None
    )


def fsdp_groups(module: nn.Module) -> list[Any]:
    """FSDP2's groups of the module's parameters. Older releases have one."""
    state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [getattr(state, "_fsdp_param_group", None)] if groups is None else groups
    return [group for group in groups if group is not None]


def apply_to(module: nn.Module, convert: Any) -> None:
    module._apply(convert)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base
