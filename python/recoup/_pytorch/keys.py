"""Borrows two of the dispatcher's keys, on which a thread's operations come to the extension.

A dispatch mode would show them too. But while any mode is active PyTorch takes other branches in
`matmul`, `linear` and `linalg`, which round differently, and every view goes through Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from .. import _engine
from . import names, private
from .operators import aten

_C: Any = torch._C
_has_kernel = _C._dispatch_has_kernel_for_dispatch_key
#: For these keys an operator has a kernel of its own, which PyTorch runs rather than decompose it.
_KERNEL_KEYS = (
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CPU",
    "CUDA",
    "XPU",
    "QuantizedCPU",
)
#: The tape notes a view's geometry when an operation reads it, so common view operators are
#: skipped.
_VIEWS = aten(
    """view view.dtype _unsafe_view _reshape_alias t transpose.int permute expand unsqueeze squeeze
    squeeze.dim squeeze.dims select.int slice.Tensor split.Tensor split_with_sizes unbind.int alias
    detach as_strided unfold diagonal view_as_real view_as_complex"""
)
#: The operators of the compiler and the profiler.
_SKIPPED_NAMESPACES = ("prims::", "rngprims::", "debugprims::", "profiler::")
_registering = threading.RLock()


def connect() -> None:
    library = ctypes.CDLL(names.C10_LIBRARY)
    functions = [getattr(library, name) for name in names.KEY_SYMBOLS]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    _engine.connect_keys(*addresses, int(private.VIEW_KEY))


class Kernels:
    """Gives every operator a kernel on dispatch keys that PyTorch leaves unused.

    `choose(name)` returns an operator's kernels by the key's name, or None to be asked again later.
    """

    def __init__(
        self, keys: Mapping[str, Any], choose: Callable[[str], dict[str, Any] | None]
    ) -> None:
        self._choose = choose
        self._seen: set[str] = set()
        self._state: object = None
        self._library = functools.cache(lambda namespace: Library(namespace, "IMPL"))
        for name, key in keys.items():
            # A fallback that is written in Python fails under a dispatch mode.
            self._library("_").fallback(fallthrough_kernel, name)
            # Higher-order operators are dispatched in Python, and know nothing of fallbacks.
            torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
            for operator in torch._ops._higher_order_ops.values():
                operator.fallthrough(key)

    def refresh(self) -> None:
        """Registers the operators that have been defined since the last call."""
        state = (len(sys.modules), len(torch.library._defs), len(torch.ops.loaded_libraries))
        if state != self._state:
            for name in sorted(set(_C._dispatch_get_all_op_names()) - self._seen):
                self.register(name)
            self._state = state

    def register(self, name: str) -> None:
        if name not in self._seen and (kernels := self._choose(name)) is not None:
            self._seen.add(name)
            namespace, _, short_name = name.partition("::")
            for key, kernel in kernels.items():
                self._library(namespace).impl(short_name, kernel, key)


def _tape_kernels(name: str) -> dict[str, Any]:
    if _has_kernel(name, "CompositeImplicitAutograd") and not any(
        _has_kernel(name, key) for key in _KERNEL_KEYS
    ):
        return {}  # The tape records the operators that it is made of.
    operator_key, factory_key = private.TAPE_KEYS
    if name in _VIEWS or name.startswith(_SKIPPED_NAMESPACES):
        return {operator_key: fallthrough_kernel}
    # PyTorch ignores the thread's keys when it picks a factory function's backend.
    is_factory = _has_kernel(name, "BackendSelect") and private.is_factory(name)
    keys = (operator_key, factory_key) if is_factory else (operator_key,)
    return dict.fromkeys(keys, _engine.make_kernel(name))


@functools.cache
def _kernels() -> Kernels | None:
    if any(
        key is None
        or _C._dispatch_has_backend_fallback(key)
        or _C._dispatch_get_registrations_for_dispatch_key(name)
        for name, key in private.TAPE_KEYS.items()
    ):
        return None
    kernels = Kernels(private.TAPE_KEYS, _tape_kernels)
    _engine.borrow_keys(*map(int, private.TAPE_KEYS.values()))
    return kernels


@private.untraced
def borrow() -> bool:
    """Borrows both keys. False if another library has either, and blocks are then re-run."""
    with _registering:  # Or another thread would record with half of the kernels.
        kernels = _kernels()
        if kernels is not None:
            kernels.refresh()
    return kernels is not None


def following(impl: Callable[..., None], kernels: Kernels | None = None) -> Callable[..., None]:
    """Wraps `Library.impl`, so that a new operator gets its `kernels`, or the tape's, at once.

    Otherwise its default kernel would apply to our key too, and run in place of its backend's.
    """

    @functools.wraps(impl)
    @private.untraced
    def wrapper(library: Library, op_name: Any, fn: Any, dispatch_key: str = "", **kw: Any) -> None:
        impl(library, op_name, fn, dispatch_key, **kw)
        is_default = (dispatch_key or library.dispatch_key).startswith("CompositeExplicit")
        if found := kernels or (is_default and _kernels.cache_info().currsize and _kernels()):
            name = op_name if isinstance(op_name, str) else op_name.name()
            with contextlib.suppress(RuntimeError):  # The operator may not be defined yet.
                found.register(name if "::" in name else f"{library.ns}::{name}")

    return wrapper
