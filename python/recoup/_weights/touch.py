"""Fetches a weight when an operator touches it, if the GPU cannot reach the weight's home.

Kernels read and write a pinned home across the link, and on the CPU every home is memory. Only a
GPU's pageable homes and homes in files need this module. Between its block's turns, each tensor
that views such a home is *guarded*: it has a subclass whose `__torch_function__` copies the weight
to the device, runs the function on the tensor's own class, and copies a write back.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from copy import copy as _shallow_copy
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, finalize, ref

import torch
from torch import Tensor, UntypedStorage, nn

from .._pytorch import moving, patches, private, storages, trees
from .._tape.call import Call, current
from .homes import Home, Kind, home_of
from .survey import OWN_CLASS, parts_of, storages_of

_TRITON = "triton.runtime.jit"
#: These read no values, so they need no copy. Leaving one out would only cost time.
_WITHOUT_VALUES = re.compile(
    "__get__|__set__|__len__|__hash__|data_ptr|detach|dim|element_size|get_device|is_complex|"
    "is_contiguous|is_floating_point|is_inference|ndimension|nelement|numel|requires_grad_|size|"
    "storage|storage_offset|stride|t|transpose|untyped_storage|view|"
    "_has_compatible_shallow_copy_type|_is_zerotensor|is_conj|is_neg"
)
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16"})

#: The copies that a replay of each tape may read.
_kept: WeakKeyDictionary[Call, set[_Copy]] = WeakKeyDictionary()
#: Frees memory for a copy, without moving the given tensors. Returns whether it has freed any.
make_way: Callable[[object], bool] | None = None
_pointing = threading.RLock()

T = TypeVar("T")


def _homes_in(tensor: Tensor) -> dict[Home, UntypedStorage]:
    """Those of the tensor and of its parts."""
    return {home: s for s in storages_of(parts_of(tensor)) if (home := home_of(s))}


def is_guarded(tensor: object) -> bool:
    return OWN_CLASS in vars(type(tensor))


def guard(tensors: Iterable[Tensor]) -> None:
    """Guards each of the tensors that has a home out of the device's reach, and no other."""
    with private.no_torch_function():
        for tensor in tensors:
            own = vars(type(tensor)).get(OWN_CLASS, type(tensor))
            away = [home for home in _homes_in(tensor) if not home.is_reachable]
            tensor.__class__ = _guarded(own) if away else own
            for home in away:
                home.patches |= {_wrap_new_parameter(), _TRITON in sys.modules and _wrap_triton()}


def unguard(tensors: Iterable[Tensor]) -> None:
    for tensor in filter(is_guarded, tensors):
        tensor.__class__ = vars(type(tensor))[OWN_CLASS]


def guard_all_views(
    storage_ids: Collection[int], *, may_be_saved: bool = False
) -> list[UntypedStorage]:
    """Also those that only the program knows of, such as the values of an earlier `state_dict`.

    Returns the storages that C++ views too, as autograd does with what it has saved. A saved
    view can have an object in Python too, so with `may_be_saved` each unguarded view counts as one.
    """
    if not storage_ids:
        return []
    seen: collections.Counter[UntypedStorage] = collections.Counter()
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    kinds = {kind for kind in kinds if not private.is_stand_in(kind)}
    with moving.unseen():
        for tensor in [found for found in objects if type(found) in kinds]:
            if any(moving.storage_id(s) in storage_ids for s in storages_of(parts_of(tensor))):
                is_known = not may_be_saved or is_guarded(tensor) or moving.base_of(tensor) is None
                seen.update(dict.fromkeys(storages_of([tensor]), int(is_known)))
                guard([tensor])
    return [storage for storage, count in seen.items() if moving.viewer_count(storage) > count]


def copies_of(viewed: Iterable[UntypedStorage]) -> list[object]:
    """For views that cannot be guarded, and that work only for as long as these copies live."""
    with moving.unseen():
        homes = {home: s for s in viewed if (home := home_of(s)) and not home.is_reachable}
        return [home.copy() or _Copy(storage, home) for home, storage in homes.items()]


def _with_room(operands: object, work: Callable[..., T], *args: Any) -> T:
    """recoup's own operations are unseen, so they are not run again as the program's are."""
    while True:
        try:
            with moving.unseen():
                return work(*args)
        except torch.OutOfMemoryError:
            if make_way is None or not make_way(operands):
                raise


class _Copy:
    """The storage points to this copy on the device for as long as the copy lives."""

    def __init__(self, storage: UntypedStorage, home: Home) -> None:
        self.home = home
        self._memory = home.on_host().to(storage.device, copy=True)
        home.release_pages()
        finalize(self, _end_copy, storage, home, self._memory).atexit = False
        with _pointing:
            home.copy = ref(self)
            _show_copy(storage, home, storages.address(self._memory))

    @contextlib.contextmanager
    def writing_back(self, operands: object) -> Iterator[None]:
        """Compares the bytes, since collectives and writes through `.data` move no version on."""
        home = self.home
        before = _with_room(operands, self._memory.clone)
        try:
            yield
        finally:
            if not _with_room(operands, torch.equal, before, self._memory):
                with moving.unseen():
                    home.on_host().copy_(self._memory)
                    torch.autograd.graph.increment_version(home.counter)
                    if (listener := home.on_write()) is not None:
                        listener()


def _show_copy(storage: UntypedStorage, home: Home, address: int) -> None:
    is_at_home = home_of(storage) is home
    home.copy_address = address
    if is_at_home:
        moving.point(storage, home.shown_address)


def _end_copy(storage: UntypedStorage, home: Home, memory: Tensor) -> None:
    """Autograd's thread may drop a graph so late that the program has made the next copy."""
    with _pointing, private.no_torch_function():
        if home.copy_address == storages.address(memory):
            _show_copy(storage, home, 0)


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With a copy on the device of each weight that is out of reach, or in a file.

    A write to a home in a file takes RAM, so on the CPU too only a real change should reach it.
    """
    return _call(function, args, kwargs, needs_values=True)


def _call(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, needs_values: bool
) -> Any:
    with moving.unseen():
        tensors = [p for t in trees.tensors_in((args, kwargs), []) for p in parts_of(t)]
        homes = {home: s for t in tensors if needs_values for home, s in _homes_in(t).items()}
        copies: list[Any] = [
            home.copy() or _with_room(tensors, _Copy, storage, home)
            for home, storage in homes.items()
            if home.kind not in (Kind.PINNED, Kind.SHARED) and not home.slot_address
        ]
    guarded = list(filter(is_guarded, tensors))
    with contextlib.ExitStack() as stack:
        for copy in copies:
            stack.enter_context(copy.writing_back(tensors))
        stack.callback(guard, guarded)
        unguard(guarded)
        result = function(*args, **kwargs)
        if copies and hasattr(result, "is_completed"):  # A collective that is still under way.
            result.wait()
    copies = [copy for copy in copies if not copy.home.is_reachable]
    with private.no_torch_function():
        results = trees.tensors_in(result, [])
        guard(part for tensor in results for part in parts_of(tensor))
        nodes: list[Any] = [t.grad_fn for t in results if copies and t.grad_fn is not None]
        for node in nodes:
            node.metadata.setdefault("weights", []).extend(copies)  # Backward reads them.
    if copies and current.call is not None and not current.call.is_over:
        _kept.setdefault(current.call, set()).update(copies)
    return result


def _converted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a conversion that needs no copy on the device, or None.

    `model.to("cuda")` changes nothing. `model.cpu()` and most ways of saving copy all weights to
    the host, where there may be no RAM for those that lie on the disk.
    """
    tensor: Tensor = args[0]
    if "memory_format" in kwargs or not is_guarded(tensor):
        return None
    with moving.unseen():
        probe = torch.empty([2] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)
        result = function(probe, *args[1:], **kwargs)
        is_plain = vars(type(tensor))[OWN_CLASS] in (Tensor, nn.Parameter)
        if not (is_plain and result.is_cpu and result.dtype == tensor.dtype):
            return tensor if result is probe else None
        home = home_of(tensor.untyped_storage())
        if home is None or not home.is_in_file or home.slot_address or tensor.requires_grad:
            return None
        is_whole = tensor.is_contiguous() and tensor.nbytes == home.bytes
        return storages.view_like(tensor, home.mapped_again()) if is_whole else None


@private.untraced
@private.eager
def _torch_function(
    _: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    name, kwargs = getattr(function, "__name__", ""), kwargs or {}
    if name in _CONVERSIONS and (result := _converted(function, args, kwargs)) is not None:
        return result
    return _call(function, args, kwargs, needs_values=not _WITHOUT_VALUES.fullmatch(name))


def _with_guards(plain: Callable[..., Any], *, needs_values: bool) -> Callable[..., Any]:
    """For a function that takes tensors without asking for their `__torch_function__`."""

    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_guarded, (*args, *kwargs.values()))):
            return _call(plain, args, kwargs, needs_values=needs_values)
        return plain(*args, **kwargs)

    return wrapper


@patches.shared
def _wrap_new_parameter(changes: patches.Patches) -> None:
    changes.wrap(
        "torch.nn.Parameter.__new__",
        lambda plain: staticmethod(_with_guards(plain.__func__, needs_values=False)),
    )


@patches.shared
def _wrap_triton(changes: patches.Patches) -> None:
    changes.wrap(f"{_TRITON}.JITFunction.run", functools.partial(_with_guards, needs_values=True))


def _call_method(self: Tensor, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(method, self, *args, **kwargs)


def _reduce(self: Tensor, protocol: int) -> Any:
    """`torch.save` reads storages only at its end, so it is given the homes themselves."""
    with moving.unseen():
        is_plain = vars(type(self))[OWN_CLASS] is Tensor and not isinstance(self, nn.Parameter)
        if is_plain and (home := home_of(self.untyped_storage())):
            copy = storages.view_like(self, home.on_host())
            return moving.reduced_from_host(copy, self, protocol)
    return _call(lambda t: t.__reduce_ex__(protocol), (self,), {}, needs_values=False)


@functools.cache
def _guarded(own: type) -> type:
    """It has the name of the tensor's own class, which peft tells quantised weights by."""
    # A library's own methods may make plain views unseen, as GGUF's `as_tensor` does.
    methods = {
        name: functools.partialmethod(_call_method, method)
        for name in set(dir(own)) - set(dir(nn.Parameter))
        if inspect.isfunction(method := inspect.getattr_static(own, name)) and name[0] != "_"
    }
    members: dict[str, object] = {
        **methods,
        OWN_CLASS: own,
        "__module__": own.__module__,
        "__slots__": (),
        "__torch_function__": classmethod(_torch_function),
        "__reduce_ex__": _reduce,
        "__copy__": lambda self: _call(_shallow_copy, (self,), {}, needs_values=False),
        "as_subclass": _with_guards(Tensor.as_subclass, needs_values=False),
        "__deepcopy__": lambda self, memo: call(lambda t: t.__deepcopy__(memo), self),
    }
    guarded: type = type(own)(own.__name__, (own,), members)
    return guarded
