"""Gives a storage other memory, and marks its tensors so that operators on them come to recoup."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.library import fallthrough_kernel

from .. import _engine
from ..errors import RecoupError
from . import keys, private

_C: Any = torch._C

#: What `to`, `cuda`, `half` and the like call on each module.
APPLY = "_apply"
#: What `load_state_dict` calls on each module, before its children.
LOAD = "_load_from_state_dict"

#: A `c10::DataPtr` begins with the address, the owner of the memory, and the owner's deleter.
_DataPtr = ctypes.c_size_t * 3
_SEARCHED_WORDS, _STORAGE_WORDS, _TENSOR_WORDS = 8, 10, 26
_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_word_at = ctypes.c_size_t.from_address

#: PyTorch leaves this dispatch key unused. It lies right above the kernels of dense tensors, and so
#: sees what subclasses, modes and transforms finally run.
MARK_NAME = "FPGA"
_MARK = _C._dispatch_key_parse(MARK_NAME)
_MARK_SET = _C.DispatchKeySet(_MARK or _C.DispatchKey.Undefined)
_MARK_BIT: int = _MARK_SET.raw_repr()
_KERNEL_KEYS = (
    "CPU",
    "CUDA",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
#: Besides views, these operators read no tensor data. Omitting one would only cost time.
_WITHOUT_VALUES = re.compile(
    r"new_\w+|(empty|zeros|ones|full|randn?)_like|_unsafe_view|set_|record_stream|detach_|"
    r"is_set_to|is_same_size|_has_same_storage_numel"
)
#: A context in which operators on marked tensors do not come to recoup.
past_marks = functools.partial(_C._ExcludeDispatchKeyGuard, _MARK_SET)
is_past_marks = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _MARK)
_refuse = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_allow = getattr(_C, "_clear_storage_data_ptr_access_error_msg", None)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides operations from modes, transforms, subclasses and marks, with autograd off."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        private.no_torch_function(),
        private.no_dispatch(),
        past_marks(),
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
        raise _refusal("its storages are laid out in an unknown way")
    return offsets[0] * _WORD_BYTES


def _refusal(cause: str) -> RecoupError:
    return RecoupError(
        f"weights cannot be streamed with PyTorch {torch.__version__}: {cause}. Pass "
        "weights='keep'."
    )


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Swaps the memory of two storages under all their views. Sizes and devices stay."""
    for storage in (a, b):
        refuse_address(storage, None)
        private.storage_pointer(storage)  # Ends any sharing by copy-on-write.
    first, second = (_DataPtr.from_address(s._cdata + _data_ptr_offset()) for s in (a, b))
    first[:], second[:] = [*second], [*first]


def point(storage: torch.UntypedStorage, address: int) -> None:
    """Sets the storage's address. Only safe if its deleter does not free by that address."""
    _word_at(storage._cdata + _data_ptr_offset()).value = address


def address_of(storage: torch.UntypedStorage) -> int:
    """The storage's address. Unlike `data_ptr`, this never raises or calls a write hook."""
    return _word_at(storage._cdata + _data_ptr_offset()).value


def storage_at(address: int, count: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over `count` bytes at `address`, which it does not own."""
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, device, count)
    return storage


def refuse_address(storage: torch.UntypedStorage, reason: str | None) -> None:
    """Makes any kernel that asks for the storage's address raise `reason`. None undoes that."""
    if _refuse is not None and _allow is not None:
        _allow(storage._cdata) if reason is None else _refuse(storage._cdata, reason)


@functools.cache
def _hook_offsets() -> tuple[int, int] | None:
    """Where a storage holds the function to call before a write, and the flag that enables it.

    They are found by what copy-on-write changes. Older releases have no such function.
    """
    with unseen():
        probe = torch.empty(1, device="cpu")
        start = _data_ptr_offset() + ctypes.sizeof(_DataPtr)
        place = probe.untyped_storage()._cdata + start, _STORAGE_WORDS * _WORD_BYTES - start
        before, _copy, after = (
            ctypes.string_at(*place),
            probe._lazy_clone(),
            ctypes.string_at(*place),
        )
    changed = [start + i for i, byte in enumerate(after) if byte != before[i]]
    words = sorted({offset - offset % _WORD_BYTES for offset in changed[1:]})
    return (words[0], changed[0]) if len(words) == 1 and changed[0] < words[0] else None


def storage_hook(function: Callable[[int], None]) -> Any:
    """Turns a function that takes a storage's id into a `hook` for `hook_next_write`."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(function)
    return ctypes.cast(callback, ctypes.c_void_p)  # The result keeps the callback alive.


def hook_next_write(storage: torch.UntypedStorage, hook: Any) -> None:
    """PyTorch calls `hook` once, when any code next takes the address to write. None removes it."""
    if offsets := _hook_offsets():
        _word_at(storage._cdata + offsets[0]).value = 0 if hook is None else hook.value
        if hook is not None:
            ctypes.c_bool.from_address(storage._cdata + offsets[1]).value = True


@functools.cache
def _keys_offset() -> int:
    with unseen():
        probe: Any = torch.empty(1, device="cpu")
    words = list((ctypes.c_uint64 * _TENSOR_WORDS).from_address(probe._cdata))
    if (bits := _C._dispatch_keys(probe).raw_repr()) not in words:
        raise _refusal("its tensors are laid out in an unknown way")
    return words.index(bits) * ctypes.sizeof(ctypes.c_uint64)


def _keys_of(tensor: Tensor) -> ctypes.c_uint64:
    with private.no_torch_function():
        return ctypes.c_uint64.from_address(tensor._cdata + _keys_offset())


def is_marked(tensor: Tensor) -> bool:
    return bool(_keys_of(tensor).value & _MARK_BIT)


def set_mark(tensor: Tensor, on: bool) -> None:
    """Its views and aliases inherit the mark, and the results of other operators do not."""
    bits = _keys_of(tensor)
    bits.value = bits.value | _MARK_BIT if on else bits.value & ~_MARK_BIT


def mark_kernels(kernel: Callable[..., Any], in_slots: dict[int, int]) -> keys.Kernels:
    """Has `kernel(name, args, kwargs)` run operators that read a marked tensor outside its turn.

    `in_slots` maps the id of each storage that is in a slot to the thread that runs its forward.
    """
    if _MARK is None or _C._dispatch_has_backend_fallback(_MARK):
        raise _refusal(f"the dispatch key {MARK_NAME} is not free")
    _engine.connect_mark(int(_MARK), _MARK_BIT, kernel, in_slots, private.no_torch_function)

    def choose(name: str) -> dict[str, Any] | None:
        if not any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _KERNEL_KEYS):
            return None  # It reads through the operators that it is made of.
        is_idle = name.startswith("aten::") and _reads_no_values(name)
        return {MARK_NAME: fallthrough_kernel if is_idle else _engine.make_mark_kernel(name)}

    return keys.Kernels({MARK_NAME: _MARK}, choose)


def _reads_no_values(name: str) -> bool:
    packet, _, overload = name.partition(".")
    arguments = _C._dispatch_find_schema_or_throw(packet, overload).schema().arguments
    writes = [argument.alias_info.is_write for argument in arguments if argument.alias_info]
    return bool(_WITHOUT_VALUES.fullmatch(packet[6:])) or (bool(writes) and not any(writes))


def has_storage(tensor: Tensor) -> bool:
    """The tensors of a transform such as `vmap` have none."""
    return bool(_C._has_storage(tensor)) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def with_inner_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Adds tangents and wrapped tensors, which hold the autograd nodes under `jvp` or `vmap`."""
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
