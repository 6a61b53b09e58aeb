"""Notices when a block hands a tensor's memory to code that the dispatcher cannot see.

Triton takes `data_ptr()` and numpy takes `numpy()`. Neither is an operator, and a torch function
mode would slow every other call, so such methods are wrapped while any tape is alive. So is the
`apply` of `autograd.Function`, inside which most of that happens.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import Tensor, UntypedStorage

from .._pytorch import keys, patches, private, storages
from . import functions
from .call import current

_METHODS = ("Tensor.data_ptr", "Tensor.numpy", "Tensor.__dlpack__", "UntypedStorage.data_ptr")


@patches.shared
def watch(changes: patches.Patches) -> None:
    for name in _METHODS:
        changes.wrap(f"torch.{name}", _Exposing)
    changes.wrap(
        "torch.autograd.Function.apply",
        lambda _: classmethod(functions.apply),
        private.FUNCTION_BASE,
    )
    changes.wrap("torch.library.Library.impl", keys.following)


class _Exposing:
    """Stands in for a method, but only inside a block. All other code gets the method itself.

    A subclass's `__torch_function__` may look the method up in a table, so the two compare equal.
    """

    def __init__(self, method: Any) -> None:
        # `method` may be weight streaming's descriptor, whose `__get__` gives PyTorch's method.
        self._method, self._plain = method, method.__get__(None, Tensor)
        functools.update_wrapper(self, self._plain)

    @private.untraced
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if current.watcher is None and current.call is None:
            return self._method.__get__(instance, owner)
        return self if instance is None else types.MethodType(self, instance)

    @private.untraced
    def __call__(self, memory: Tensor | UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        listener = current.watcher or current.call
        if listener is not None and isinstance(memory, UntypedStorage):
            listener.expose(storages.bytes_of(memory))
        elif (
            listener is not None
            and isinstance(memory, Tensor)
            and not private.has_own_dispatch(type(memory))
        ):
            listener.expose(memory)
        return self._method.__get__(memory, type(memory))(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._plain

    def __hash__(self) -> int:
        return hash(self._plain)
