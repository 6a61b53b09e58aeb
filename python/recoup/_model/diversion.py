"""Turns the calls of torch's and DeepSpeed's checkpointing functions into requests.

The functions stay the objects that they were, so it makes no difference when and under what name a
program has imported them.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import noop_context_fn

from .._pytorch import checkpointing, private
from .._pytorch.patches import Patches, Undo
from .request import Function, Request

Take = Callable[[Request], Any]

WRAPPERS = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
DEEPSPEED = "deepspeed.runtime.activation_checkpointing.checkpointing"

_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "early_stop")


class Diversion:
    """The calls go to `take` for as long as this object lives."""

    def __init__(self, take: Take) -> None:
        self._take = take
        self._patches = Patches()
        checkpointing.divert_checkpoint(self._patches, _from_torch(take))
        self._waiting = {
            WRAPPERS: ("OffloadWrapper", _divert_wrapper),
            DEEPSPEED: ("checkpoint", _divert_deepspeed),
        }
        self.follow_imports()

    def follow_imports(self) -> None:
        for name, (needed, divert) in self._waiting.copy().items():
            # The library may be only partly imported.
            is_ready = hasattr(sys.modules.get(name), needed)
            if is_ready and self._waiting.pop(name, None) is not None:
                divert(self._patches, sys.modules[name], self._take)


def _divert_wrapper(patches: Patches, library: Any, take: Take) -> None:
    """`checkpoint_wrapper` needs nothing, as it calls `checkpoint`."""
    undo = _redirect(library.OffloadWrapper.forward, _from_wrapper, take)
    patches.add("OffloadWrapper.forward", undo)


def _divert_deepspeed(patches: Patches, library: Any, take: Take) -> None:
    for function in (library.checkpoint, library.non_reentrant_checkpoint):
        undo = _redirect(inspect.unwrap(function), _from_deepspeed, take)
        patches.add("deepspeed.checkpointing", undo)


def _from_torch(take: Take) -> Function:
    @private.eager
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        rest = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        context_fn, debug = rest.pop("context_fn", noop_context_fn), rest.pop("debug", False)
        is_reentrant = kwargs.get("use_reentrant") is None or bool(kwargs["use_reentrant"])
        has_contexts = context_fn is not noop_context_fn
        # Torch has messages of its own for a wrong call, and for one that is being debugged.
        if not args or debug or (is_reentrant and (rest or has_contexts)):
            return checkpointing.torchs_checkpoint(*args, **kwargs)
        return take(
            Request(
                args[0],
                (args[1:], rest),
                lambda function: checkpointing.torchs_checkpoint(function, *args[1:], **kwargs),
                is_reentrant=is_reentrant,
                context_fn=context_fn if has_contexts else None,
                offloads=checkpointing.saves_on_cpu(),
            )
        )

    return checkpoint


@private.eager
def _from_wrapper(take: Take, _: Function, wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    def fall_back(function: Function) -> Any:
        with save_on_cpu(pin_memory=True):
            return function(*args, **kwargs)

    inner = next(wrapper.children())
    return take(Request(inner, (args, kwargs), fall_back, offloads=True, reruns=False))


@private.eager
def _from_deepspeed(
    take: Take, original: Function, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    settings = original.__globals__
    floats = [a for a in (*args, *kwargs.values()) if _is_floating(a)]
    # DeepSpeed would partition the inputs over the ranks, or move them to the accelerator.
    if settings["PARTITION_ACTIVATIONS"] or len({tensor.device for tensor in floats}) > 1:
        return original(function, *args, **kwargs)
    result = take(
        Request(
            function,
            (args, kwargs),
            lambda function: original(function, *args, **kwargs),
            is_reentrant=original.__name__ == "checkpoint",
            offloads=bool(settings["CPU_CHECKPOINT"]),
        )
    )
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    return outputs[0] if len(outputs) == 1 else outputs


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _redirect(function: Any, handler: Function, take: Take) -> Undo:
    """Has `function` call `handler(take, original, ...)`, and returns what undoes that."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = (defaults or {}) | {"_recoup": (handler, take, original)}
    function.__code__ = _redirected.__code__

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, defaults
        vars(function).pop("__signature__", None)

    return undo


@private.eager
def _redirected(*args: Any, _recoup: Any, **kwargs: Any) -> Any:
    """Runs with the patched function's globals, so all it needs comes in `_recoup`'s default."""
    handler, take, original = _recoup
    return handler(take, original, *args, **kwargs)
