"""Makes each use of a streamed weight right, whenever it comes and on whichever thread.

Each tensor that views a home is *marked* with a dispatch key, which its views and aliases inherit.
In the weight's own *turn*, while its block runs, the extension runs an operator on it at once.
Any other operator comes here. It gets a copy on the device if the GPU cannot reach the home, and
no turn begins or ends while it runs. The few methods that bypass the dispatcher are wrapped too.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import finalize, ref

import torch
from torch import Tensor, UntypedStorage
from torch.library import Library

from .. import _engine
from .._pytorch import keys, moving, operators, patches, private, storages, trees
from ..errors import RecoupError
from . import sharing
from .homes import Home, home_of, turns
from .survey import storages_of

#: These launch kernels that are no operators, on the addresses of the tensors that they are given.
_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction.run",
    "torch._inductor.output_code": "CompiledFxGraph.__call__",
}
_POINT_TO_POINT = ("c10d::send", "c10d::recv")
_STORAGE_METHODS = "fill_ resize_ __getitem__ __setitem__ _write_file _set_from_file"

#: Frees memory for a copy, without moving the given tensors. Returns whether it has freed any.
make_way: Callable[[object], bool] | None = None
#: For the extension: by the id of each storage that is in a slot, its home's `turn_thread`.
in_slots: dict[int, int] = {}

T = TypeVar("T")
Function = Callable[..., Any]
_Found = dict[Home, UntypedStorage]


# --- Marks ---------------------------------------------------------------------------------------


def mark(tensors: Iterable[Tensor]) -> None:
    """Marks each of the tensors that views a weight's home, and no other."""
    for tensor in tensors:
        for storage in storages_of([tensor]):
            home = home_of(storage)
            if is_weight := home is not None and home.is_weight:
                _marked_operators()
            moving.set_mark(tensor, is_weight)


def mark_all_views(storage_ids: Collection[int]) -> list[UntypedStorage]:
    """Marks every Python tensor on these storages, such as the values of an earlier `state_dict`.

    Returns the storages that C++ views too, as autograd does with what it has saved.
    """
    if not storage_ids:
        return []
    seen: collections.Counter[UntypedStorage] = collections.Counter()
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    kinds = {kind for kind in kinds if not private.is_stand_in(kind)}
    with moving.unseen():
        for tensor in [found for found in objects if type(found) in kinds]:
            for storage in storages_of([tensor]):
                if moving.storage_id(storage) in storage_ids:
                    seen[storage] += 1
                    mark([tensor])
    return [storage for storage, count in seen.items() if moving.viewer_count(storage) > count]


def _homes_in(values: Sequence[object]) -> _Found:
    """The weights' homes behind any tensors and storages among `values`."""
    viewed = storages_of(value for value in values if isinstance(value, Tensor))
    viewed += [value for value in values if isinstance(value, UntypedStorage)]
    return {home: s for s in viewed if (home := home_of(s)) and home.is_weight}


# --- Copies on the device ------------------------------------------------------------------------


def copies_of(viewed: Iterable[UntypedStorage]) -> list[object]:
    """Device copies for views that cannot be marked. The views work while the copies live."""
    with moving.unseen():
        homes = {home: s for home, s in _homes_in(list(viewed)).items() if not home.is_reachable}
        return [home.copy() or _Copy(storage, home) for home, storage in homes.items()]


def _with_room(operands: object, work: Callable[..., T], *args: Any) -> T:
    """Retries `work` after running out of memory. The extension retries only the user's code."""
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
        self._home = home
        self._memory = home.on_host().to(storage.device, copy=True)
        home.release_pages()
        finalize(self, _end_copy, storage, home, self._memory).atexit = False
        home.copy = ref(self)
        home.show(storage, home.slot_address, storages.address(self._memory))

    @contextlib.contextmanager
    def writing_back(self, operands: object) -> Iterator[None]:
        """Copies home on exit, but only if bytes changed: a write to a mapped file takes RAM."""
        home = self._home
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


def _end_copy(storage: UntypedStorage, home: Home, memory: Tensor) -> None:
    """Stops using a freed copy, unless another thread has made a newer copy by now."""
    with turns, private.no_torch_function():
        if home.copy_address == storages.address(memory):
            home.show(storage, home.slot_address, 0)


# --- Operators -----------------------------------------------------------------------------------


class _Use(NamedTuple):
    #: A bit for each positional argument that it may write to. It may write to any keyword.
    written: int = -1
    #: Whether it often writes the bytes that are there already, as DDP's first broadcast does.
    overwrites: bool = False
    is_collective: bool = False


@functools.cache
def _described(name: str) -> tuple[Any, _Use]:
    about = operators.describe(name)
    is_collective = name.startswith(("c10d::", "_c10d_functional::")) and "wait" not in name
    # A copy has to be waited for here, and gloo hangs if a send or a receive is waited for twice.
    overwrites = name == "aten::copy_" or (is_collective and not name.startswith(_POINT_TO_POINT))
    # Only aten's schemas are trusted to say which arguments are written to.
    written = about.written if name.startswith("aten::") else -1
    return about.operator, _Use(written, overwrites, is_collective)


@private.untraced
def _kernel(name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    (operator, use), kwargs = _described(name), kwargs or {}
    with private.no_torch_function():
        homes = _homes_in(_engine.flatten((*args, *kwargs.values())))
        if operator is private.CAST and (copy := _mapped_again(homes, args[0], kwargs)) is not None:
            return copy
        return _run(operator, args, kwargs, homes, use)


def _mapped_again(homes: _Found, tensor: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Serves a copy to the CPU by mapping the weight's file again, or returns None.

    `model.cpu()` and most ways of saving copy all weights to the host, which may have no RAM for
    the weights that lie on the drive.
    """
    target, home = kwargs.get("device"), next(iter(homes), None)
    if home is None or home.is_reachable or target is None or target.type != "cpu":
        return None
    is_alike = (
        kwargs.get("dtype") in (None, tensor.dtype)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and not (kwargs.get("non_blocking") or tensor.requires_grad)
    )
    with turns, moving.unseen():
        home.settle()
        is_filed = home.is_in_file and not home.slot_address and home_of(homes[home]) is home
        if is_alike and is_filed and tensor.is_contiguous() and tensor.nbytes == home.bytes:
            return storages.view_like(tensor, home.mapped_again())
    return None


def _run(function: Function, args: Any, kwargs: dict[str, Any], homes: _Found, use: _Use) -> Any:
    if all(home.is_own_turn for home in homes):
        with moving.past_marks():
            return function(*args, **kwargs)
    written = [arg for number, arg in enumerate(args) if use.written >> number & 1]
    written = [*written, *kwargs.values()]
    changed = _homes_in([*written, *trees.tensors_in(written, [])])
    operands = trees.tensors_in((args, kwargs), [])
    if not use.is_collective and (joined := sharing.join(homes, changed)):
        with joined, moving.past_marks():
            return function(*args, **kwargs)
    with contextlib.ExitStack() as ending:
        with turns:
            copies: list[Any] = []
            borrowed = set()
            for home, storage in homes.items():
                home.settle()
                if home_of(storage) is not home or home.is_own_turn:
                    continue
                home.may_have_changed |= home in changed
                spares_ram = use.overwrites and home.is_in_file and home in changed
                if home.slot_address:
                    borrowed.add(storage.device)
                elif spares_ram or not home.is_reachable:
                    copies.append(home.copy() or _with_room(operands, _Copy, storage, home))
                    if home in changed:
                        ending.enter_context(copies[-1].writing_back(operands))
            # This thread's stream knows neither when the slot is filled nor when it is refilled.
            _synchronize(borrowed)
            with sharing.offering(homes, changed), moving.past_marks():
                result = function(*args, **kwargs)
            _synchronize(borrowed)
            if not (use.is_collective and (copies or borrowed)):
                ending.close()
                copies.clear()
                return result
        # A collective goes on in a thread of its own, whose operators come here too.
        for work in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(work, torch.ScriptObject):
                work.wait()  # type: ignore[attr-defined]
            elif isinstance(work, Tensor):
                with moving.past_marks():
                    operators.describe("_c10d_functional::wait_tensor").operator(work)
        return result


def _synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


# --- Past the dispatcher -------------------------------------------------------------------------


class _Method:
    """Patches a method to call `wrapper(method, instance, ...)`.

    Lookup on the class still gives the original, since a subclass's `__torch_function__` may
    recognise it by identity.
    """

    def __init__(self, wrapper: Function, plain: Any) -> None:
        @functools.wraps(plain, updated=())
        @private.untraced
        def call(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(self._call_plain, instance, *args, **kwargs)

        self._plain, self._call = plain, call

    @private.untraced
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._plain.__get__(None, owner)
        return types.MethodType(self._call, instance)

    def _call_plain(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return self._plain.__get__(instance, type(instance))(*args, **kwargs)


def _home_behind(memory: object) -> Home | None:
    viewed = storages_of([memory]) if isinstance(memory, Tensor) else [memory]
    home = home_of(viewed[0]) if viewed and isinstance(viewed[0], UntypedStorage) else None
    is_ready = home is None or not home.is_weight or home.is_own_turn or moving.is_past_marks()
    return None if is_ready else home


def _on_host(memory: Any, home: Home) -> Any:
    """The same view of the home itself, which no turn moves."""
    with moving.unseen():
        host = home.on_host()
        return (
            storages.view_like(memory, host)
            if isinstance(memory, Tensor)
            else host.untyped_storage()
        )


#: A thread that saves in the background keeps the homes whose addresses it has been given.
_lent = threading.local()


def _lend(method: Function, memory: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a method such as `data_ptr`.

    Outside the weight's own turn it gives the home's address, since a slot will be reused.
    """
    if (home := _home_behind(memory)) is None:
        return method(memory, *args, **kwargs)
    with turns:
        home.settle()
        if _home_behind(memory) is home:
            home.may_have_changed = True
            if home.turn_thread not in (0, threading.get_ident()) and private.backward_pass() < 0:
                vars(_lent)[str(id(home))] = home.native, home.memory
            if home.slot_address or not (home.is_reachable or _is_called_for_a_kernel()):
                memory = _on_host(memory, home)
        return method(memory, *args, **kwargs)


def _is_called_for_a_kernel() -> bool:
    """Most callers only tell tensors apart by address, but ctypes and CuPy launch kernels."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith("recoup."))
    return any(
        "c_void_p" in frame.f_code.co_names or frame.f_code.co_name == "__cuda_array_interface__"
        for frame in itertools.islice(outside, 1)
    )


def _export(method: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `numpy` and `__dlpack__`.

    Their results say which device the memory is on, so only a CPU weight's home can stand in.
    """
    if (home := _home_behind(tensor)) is None or tensor.is_cpu:
        return _lend(method, tensor, *args, **kwargs)
    with turns:
        home.settle()
        if home.slot_address:
            raise RecoupError(
                "a streamed weight cannot be handed to another library while another thread runs "
                "its block. Hand over weight.detach().clone()."
            )
        return method(tensor, *args, **kwargs)


def _write_record(method: Function, writer: object, name: str, data: Any, *args: Any) -> Any:
    """Gives `torch.save` the home itself, since another thread's turn may repoint the storage."""
    if (home := _home_behind(data)) is not None:
        data = _on_host(data, home)
    return method(writer, name, data, *args)


def _use_storage(method: Function, *args: Any, **kwargs: Any) -> Any:
    # A slice of a storage keeps its address, which must not be that of a temporary copy.
    is_slice = len(args) == 2 and isinstance(args[1], slice)
    return _run(method, args, kwargs, {} if is_slice else _homes_in(args), _Use(written=1))


def _copy_storage(method: Function, target: object, src: object, *args: Any, **kw: Any) -> Any:
    """`torch.save` copies each storage to the host, and must not need room on the card for that."""
    with turns:
        if (home := _home_behind(src)) is not None:
            home.settle()
        if home and _home_behind(src) is home and not (home.is_reachable or home.slot_address):
            try:
                return _use_storage(method, target, _on_host(src, home), *args, **kw)
            finally:
                home.release_pages()
        return _use_storage(method, target, src, *args, **kw)


def _launch(launcher: Function) -> Function:
    @functools.wraps(launcher)
    @private.untraced
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensors = filter(moving.is_marked, _engine.flatten((*args, *kwargs.values())))
        homes = _homes_in(list(tensors))
        return _run(launcher, args, kwargs, homes, _Use()) if homes else launcher(*args, **kwargs)

    return wrapper


def _set(method: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `set_`, whose view would not inherit the mark.

    `set_` takes the address but reads no data, so even an unreachable home may give it.
    """
    source = args[0] if args else kwargs.get("source")
    homes = _homes_in([getattr(source, "_untyped_storage", source)])
    if not (homes or moving.is_marked(tensor)):
        return method(tensor, *args, **kwargs)
    with turns, contextlib.ExitStack() as stack:
        for home, storage in (homes | _homes_in([tensor])).items():
            stack.callback(home.show, storage, home.slot_address)
            moving.refuse_address(storage, None)
        result = method(tensor, *args, **kwargs)
        mark([tensor])
    return result


def _make_like(method: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Unmarks the tensor for `new` and `new_tensor`, which infer the device from its top key."""
    if moving.is_marked(tensor):
        with private.no_torch_function():  # A subclass's `detach` may return the tensor itself.
            moving.set_mark(tensor := Tensor.detach(tensor), False)
    return method(tensor, *args, **kwargs)


def _wrap(changes: patches.Patches, name: str, wrapper: Function, *place: Any) -> None:
    changes.wrap(name, functools.partial(_Method, wrapper), *place)


@functools.cache
def _marked_operators() -> tuple[keys.Kernels, patches.Patches]:
    """These last for good, since a marked view may outlive every model."""
    marked, changes = moving.mark_kernels(_kernel, in_slots), patches.Patches()
    marked.refresh()
    for name in ("new", "new_tensor"):
        _wrap(changes, f"torch.Tensor.{name}", _make_like)
    following = functools.partial(keys.following, kernels=marked)
    changes.wrap("a dispatch key on streamed weights", following, Library, "impl")
    return marked, changes


@patches.shared
def _wrap_methods(changes: patches.Patches) -> None:
    for owner, name, wrapper in (
        (Tensor, "data_ptr", _lend),
        (UntypedStorage, "data_ptr", _lend),
        (Tensor, "numpy", _export),
        (Tensor, "__dlpack__", _export),
        (Tensor, "set_", _set),
        (UntypedStorage, "copy_", _copy_storage),
        (torch._C.PyTorchFileWriter, "write_record", _write_record),
        *((UntypedStorage, name, _use_storage) for name in _STORAGE_METHODS.split()),
    ):
        _wrap(changes, "methods that take a tensor's memory", wrapper, owner, name)


def _wrap_launcher(module: str, changes: patches.Patches) -> None:
    changes.wrap(f"{module}.{_LAUNCHERS[module]}", _launch)


_launchers = {m: patches.shared(functools.partial(_wrap_launcher, m)) for m in _LAUNCHERS}


def patches_for(home: Home) -> set[object]:
    """What a weight with this home needs, among the libraries that have been imported so far."""
    _marked_operators()[0].refresh()
    modules = () if home.is_reachable else filter(sys.modules.get, _LAUNCHERS)
    return {_wrap_methods(), *(_launchers[module]() for module in modules)}
