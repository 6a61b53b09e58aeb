"""Lists every process-wide patch that recoup makes, and undoes the temporary ones.

docs/pytorch.md shows the same table to users.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_MANAGED = "a model is managed, or its autograd graph is alive"
_ON_GPU = "a model is managed on a GPU"
_STREAMED = "a weight is streamed"
_TRAINED = "trained weights, gradients or optimizer state may have to leave the device"
_RUN = "the script under `recoup run` runs"
_FOR_GOOD = "the process runs; idle unless a model is managed"

#: Why each change is needed, and for how long it lasts. `Patches` makes no other.
TABLE = {
    "torch.utils.checkpoint.checkpoint": ("its calls join the plan", _MANAGED),
    "OffloadWrapper.forward": ("its calls join the plan", _MANAGED),
    "deepspeed.checkpointing": ("its calls join the plan", _MANAGED),
    "torch.Tensor.data_ptr": ("a kernel outside PyTorch may write to that memory", _MANAGED),
    "torch.UntypedStorage.data_ptr": ("the same", _MANAGED),
    "torch.Tensor.numpy": ("numpy may write to that memory", _MANAGED),
    "torch.Tensor.__dlpack__": ("another library may write to that memory", _MANAGED),
    "torch.autograd.Function.apply": ("a Function is recorded as one operation", _MANAGED),
    "torch.library.Library.impl": ("an operator may be defined while a block runs", _MANAGED),
    "optimizer step hook": (
        "budgets leave room for state until the first step, and checks are read before an update",
        _MANAGED,
    ),
    "torch._inductor.output_code.CompiledFxGraph.post_compile": (
        "CUDA graphs cannot free what they save, so training code gets none",
        _ON_GPU,
    ),
    "expandable segments": ("ordinary segments lose GiB to gaps", _ON_GPU),
    "torch.Tensor.data": ("a write through it moves no version counter", _STREAMED),
    "torch.nn.Parameter.__deepcopy__": ("the copy may not fit on the device", _STREAMED),
    "methods that take a tensor's memory": (
        "data_ptr, set_, torch.save and a storage's methods are no operators",
        _STREAMED,
    ),
    "triton.runtime.jit.JITFunction.run": ("a kernel cannot reach an unpinned home", _STREAMED),
    "torch._inductor.output_code.CompiledFxGraph.__call__": ("the same", _STREAMED),
    "optimizer hooks": ("the state that an optimizer makes may not fit", _TRAINED),
    "torch.optim.Optimizer.load_state_dict": ("nor may the state that it loads", _TRAINED),
    "torch.optim's update functions": ("they run on a few weights at a time", _TRAINED),
    "torch.nn.Module._apply": ("a model may be moved before it is checkpointed", _RUN),
    "checkpointing switches": ("diffusers and transformers tell which model trains", _RUN),
    "sys.meta_path": ("recoup begins when the script imports torch", _RUN),
    "a dispatch key on streamed weights": ("operators on them come to recoup", _FOR_GOOD),
    "torch.Tensor.new": ("it cannot tell the device of a tensor with that key", _FOR_GOOD),
    "torch.Tensor.new_tensor": ("the same", _FOR_GOOD),
    "dispatch keys": ("a block's operations come to recoup on two unused ones", _FOR_GOOD),
    "CPU allocator": ("its calls are counted, since sampling misses workspaces", _FOR_GOOD),
    "gc.callbacks": ("garbage that is freed in a step must not lower its peak", _FOR_GOOD),
}

Undo = Callable[[], object]


class Patches:
    """Changes that last for as long as this object lives."""

    def __init__(self) -> None:
        self._undos: list[Undo] = []
        weakref.finalize(self, _undo_all, self._undos).atexit = False

    def add(self, name: str, undo: Undo) -> None:
        """Registers the `undo` of a change that the caller makes. It may be called twice."""
        assert name in TABLE, name
        self._undos.append(undo)

    def add_step_hook(self, name: str, remove: Undo) -> None:
        """Registers a global optimizer hook. Removal may be delayed, which must do no harm."""
        self.add(name, functools.partial(_remove_step_hook, remove))

    def wrap(
        self, name: str, wrapper: Callable[[Any], object], owner: object = None, attribute: str = ""
    ) -> None:
        """Replaces the attribute with that dotted name by `wrapper(attribute)`."""
        path, _, last = name.rpartition(".")
        attribute = attribute or last
        owner = owner or pkgutil.resolve_name(path)
        shadowed = vars(owner).get(attribute)
        value = wrapper(inspect.getattr_static(owner, attribute))

        def undo() -> None:
            _ended[id(value)] = value, shadowed
            # A wrapper that other code has wrapped in turn stays until that outer wrapper goes.
            while ended := _ended.get(id(vars(owner).get(attribute))):
                if ended[1] is None:
                    delattr(owner, attribute)
                else:
                    setattr(owner, attribute, ended[1])
                del _ended[id(ended[0])]

        _ended.pop(id(value), None)
        self.add(name, undo)
        setattr(owner, attribute, value)


#: By `id`: wrappers that are no longer needed, each with the attribute that it replaced.
_ended: dict[int, tuple[object, object]] = {}
_dead_step_hooks: list[Undo] = []


def _remove_step_hook(remove: Undo) -> None:
    """Removes a global optimizer hook, unless an optimizer is stepping.

    The garbage collector may free a model while `step` iterates over the hooks, and removing a hook
    then would raise. It is removed along with the next hook instead.
    """
    _dead_step_hooks.append(remove)
    is_in_step = any(
        frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )
    while _dead_step_hooks and not is_in_step:
        _dead_step_hooks.pop()()


def _undo_all(undos: list[Undo]) -> None:
    """The garbage collector calls this at any time, so it must finish even after Ctrl-C."""
    try:
        while undos:
            undos[-1]()
            undos.pop()
    except KeyboardInterrupt:
        _undo_all(undos)
        raise


def shared(install: Callable[[Patches], None]) -> Callable[[], Patches]:
    """Makes `install` return shared `Patches`, which last while any caller holds them."""
    latest: Callable[[], Patches | None] = type(None)

    @functools.wraps(install)
    def hold() -> Patches:
        nonlocal latest
        with _installing:
            if (found := latest()) is None:
                install(found := Patches())
                latest = weakref.ref(found)
        return found

    return hold


_installing = threading.RLock()


def after_fork(function: Callable[[], None]) -> None:
    """Has each forked child call `function`, on systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until the statement has ended, so that it leaves no change half made."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])
