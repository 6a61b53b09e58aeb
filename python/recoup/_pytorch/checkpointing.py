"""What recoup knows of the inside of `torch.utils.checkpoint` and `save_on_cpu`."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from . import private, trees
from .patches import Patches

#: `checkpoint` is a wrapper that calls whatever the function inside it holds under this name.
_TARGET = "__dynamo_disable"
_wrap_as_checkpoint_is: Callable[..., Any] = vars(torch)["_disable_dynamo"]
_SAVE_ON_CPU = "save_on_cpu.__init__."
#: Returns the innermost saved-tensor hooks. Always None before PyTorch 2.8.
_top_hooks: Callable[[bool], Any] = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None
)


@functools.cache
def _definition() -> Callable[..., Any]:
    names = vars(torch.utils.checkpoint)

    def is_it(value: object) -> bool:
        is_from_there = isinstance(value, types.FunctionType) and value.__globals__ is names
        return is_from_there and getattr(value, "__qualname__", None) == "checkpoint"

    found: Callable[..., Any] = inspect.unwrap(names["checkpoint"])
    # Trainers put functions of their own under its name, which call the real one.
    return found if is_it(found) else next(filter(is_it, gc.get_referrers(names)))


def can_divert() -> bool:
    def definition() -> bool:
        return False

    vars(definition)[_TARGET] = lambda: True
    return bool(_wrap_as_checkpoint_is(definition)())


def divert_checkpoint(patches: Patches, handler: Callable[..., Any]) -> None:
    """Sends all calls of `checkpoint` to `handler`.

    It stays the same object, so names that were imported earlier reach the handler too, and
    torch.compile, which knows it by identity, still traces it.
    """
    attributes = vars(_definition())
    # Without a target, the wrapper makes its own anew.
    patches.add("torch.utils.checkpoint.checkpoint", lambda: attributes.pop(_TARGET, None))
    attributes[_TARGET] = handler


#: `checkpoint` as it is when it has not been diverted.
torchs_checkpoint: Callable[..., Any] = _wrap_as_checkpoint_is(
    lambda *args, **kwargs: _definition()(*args, **kwargs)
)


def modules_in_forward() -> list[nn.Module]:
    """The modules that this thread is calling, the innermost first."""
    code, found = inspect.unwrap(nn.Module._call_impl).__code__, []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:  # Reading the variables of other frames would keep them alive.
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


def is_selective(context: object) -> bool:
    """Whether `create_selective_checkpoint_contexts` made this context for forward."""
    return type(context).__name__ == "_CachingTorchDispatchMode"


def is_save_on_cpu(hook: object) -> bool:
    return getattr(hook, "__qualname__", "").startswith(_SAVE_ON_CPU)


def saves_on_cpu() -> bool:
    hooks = _top_hooks(True)
    return hooks is not None and is_save_on_cpu(hooks[0])


@contextlib.contextmanager
def without_hooks(is_chosen: Callable[[object], bool]) -> Iterator[None]:
    """Pops the innermost saved-tensor hooks for as long as `is_chosen(pack_hook)`, until exit."""
    lifted = []
    try:
        while (hooks := _top_hooks(True)) is not None and is_chosen(hooks[0]):
            lifted.append(hooks)
            private.pop_saved_hooks()
        yield
    finally:
        for hooks in reversed(lifted):
            private.push_saved_hooks(*hooks)


def packs_with(hook: object) -> bool:
    """Whether `hook` is the innermost pack hook. Always False before PyTorch 2.8."""
    hooks = _top_hooks(True)
    return hooks is not None and bool(hooks[0] == hook)


def _saves_itself(tensor: torch.Tensor) -> bool:
    """Whether the operation that made `tensor` saves its result for backward, as `relu` does."""
    return hasattr(type(tensor.grad_fn), "_raw_saved_result")


def _is_shared(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.grad_fn is None or tensor._base is not None or tensor.is_nested:
        return _saves_itself(tensor)
    return private.tensor_count(tensor.untyped_storage()) > 1


def _cloning(result: Any, chosen: list[torch.Tensor]) -> Any:
    clones = {id(tensor): tensor.clone() for tensor in chosen}
    return trees.rebuild(result, torch.Tensor, lambda t: clones.get(id(t), t)) if clones else result


def writable(result: Any) -> Any:
    """Clones results that their operation saved, since a checkpoint's caller may write to them.

    This is for a function on a tape, whose operations must not depend on what the plan holds.
    """
    return _cloning(result, list(filter(_saves_itself, trees.tensors_in(result, []))))


def unshared(result: Any, arguments: trees.Arguments) -> Any:
    """As `writable`, but clones every result that shares its storage with another tensor.

    Arguments are not cloned, since that would change the order in which their gradients are summed.
    """
    given = set(map(id, trees.tensors_in(arguments, [])))
    made = [tensor for tensor in trees.tensors_in(result, []) if id(tensor) not in given]
    return _cloning(result, list(filter(_is_shared, made)))
