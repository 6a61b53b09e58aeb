"""One block: whether a call of it is recorded, and in which step."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._devices.device import Device
from .._devices.registry import device_for, device_of
from .._pytorch import checkpointing, private, subclasses, trees
from .._pytorch.trees import Arguments
from .._ranks.ranks import warn_once
from .._ranks.votes import RerunVote
from .._tape.call import current
from .._tape.recorder import Recorder
from .._weights.block import BlockWeights
from .._weights.model import ModelWeights
from .model import ManagedModel
from .request import Contexts, Function


@dataclass
class Region:
    """One call of a checkpointed function that recoup has taken over."""

    #: Whether the user's own checkpointing would have run all of it again in backward.
    reruns: bool
    #: The contexts from its `context_fn`, and from those of the regions around it.
    contexts: list[Contexts]
    #: The checkpointed function and its arguments. None if it only calls a module.
    call: tuple[Function, Arguments] | None = None
    #: The blocks that were recorded within it.
    blocks: list[Block] = field(default_factory=list)
    #: What it saved outside those blocks.
    saved_bytes: int = 0
    #: The checkpoints inside it that became part of a block.
    checkpoint_count: int = 0


class _Scope(threading.local):
    region: Region | None = None
    #: Whether the running checkpoint, with all inside it, was left to its own library.
    is_left = False


scope = _Scope()
_OWN_CHECKPOINT = (
    "an autograd.Function checkpoints it, which recoup cannot take over. Switch the trainer to "
    "torch.utils.checkpoint."
)
_warned_of_capture: weakref.WeakSet[ManagedModel] = weakref.WeakSet()


class Block:
    """A block, or a checkpointed function."""

    def __init__(
        self, managed: ManagedModel, name: str, number: int, index: int, module: nn.Module | None
    ) -> None:
        self.title = name or "the model"
        self.name, self.number, self.index = name, number, index
        self.managed = weakref.ref(managed)
        self.module: Callable[[], nn.Module | None] = (
            weakref.ref(module) if module is not None else lambda: None
        )
        vote = RerunVote(managed.ranks, name, module)
        contexts = managed.settings.contexts
        self._recorder = Recorder(self.title, module, number, index, managed.audits, vote, contexts)
        #: Whether it ends its tape when a block begins inside it.
        self.gives_way = False
        self.holds_blocks = False
        #: None unless the block is a module that was found in the model.
        self.weights: BlockWeights | None = None
        self._model_weights: ModelWeights | None = None

    def use_weights(self, weights: ModelWeights) -> None:
        self.weights, self._model_weights = weights.blocks[self.number], weights

    @private.eager
    def run(self, function: Function, arguments: Arguments, *, compiled: bool = False) -> Any:
        outer = private.set_frame_compiler(None)
        try:
            compiler = current.block_compiler if outer is None else outer
            return self.call(compiling(function, compiler), arguments, compiled or bool(compiler))
        finally:
            private.set_frame_compiler(outer)

    def call(
        self,
        body: Function,
        arguments: Arguments,
        compiled: bool,
        again: Function | None = None,
    ) -> Any:
        """`again` is what a re-run calls, if that is not `body`."""
        call = functools.partial(self._call, body, arguments, compiled, again or body)
        weights = self._model_weights
        return call() if weights is None else weights.run_block(self.number, call)

    def _call(self, body: Function, arguments: Arguments, compiled: bool, again: Function) -> Any:
        if self.holds_blocks or not is_recordable() or is_inside_block():
            return body(*arguments[0], **arguments[1])
        managed = self.managed()
        if private.backward_pass() >= 0:
            if managed is not None and private.is_in_custom_backward():
                managed.audits.warn_of_slower_way(self.title, "function", _OWN_CHECKPOINT)
            with keeping_saves(self.title):
                return body(*arguments[0], **arguments[1])
        tensors = subclasses.plain_tensors_in(arguments)
        device = device_for(device_of(tensors, self.module()))
        if managed is None or device is None:
            return body(*arguments[0], **arguments[1])
        if device.is_capturing():
            return _call_under_capture(managed, device, body, arguments)
        joins = (managed.join_step(device, tensors).native for _ in itertools.count())
        clients = itertools.chain([next(joins)], joins)
        region, enclosing = scope.region, None
        if region is not None:
            if region.call is not None and again is body:
                enclosing = calling(*region.call, arguments)
            region.blocks.append(self)
            for contexts in reversed(region.contexts):
                again = contexts.in_rerun(again)
        return self._recorder.record(
            self,
            body,
            arguments,
            tensors,
            device,
            clients,
            compiled=compiled,
            again=again,
            checkpointed=region is not None and region.reruns,
            enclosing=enclosing,
        )


@dataclass(frozen=True)
class _Place:
    """Stands for one of the tensors among a block's arguments."""

    index: int


def calling(function: Function, its_arguments: Arguments, arguments: Arguments) -> Function | None:
    """Returns a function that takes a block's `arguments` and calls `function` as forward did.

    `function` encloses the block, and may set a global or fetch weights that a re-run needs.
    Returns None if `function` took activations that the block did not.
    """
    places = {id(t): _Place(index) for index, t in enumerate(trees.tensors_in(arguments, []))}
    if any(t.requires_grad and id(t) not in places for t in trees.tensors_in(its_arguments, [])):
        return None
    outline = trees.rebuild(its_arguments, Tensor, lambda tensor: places.get(id(tensor), tensor))

    @private.eager
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = trees.tensors_in((args, kwargs), [])
        args, kwargs = trees.rebuild(outline, _Place, lambda place: tensors[place.index])
        return function(*args, **kwargs)

    return call


def _call_under_capture(
    managed: ManagedModel, device: Device, body: Function, arguments: Arguments
) -> Any:
    """Runs a block unrecorded, since a CUDA graph cannot capture recoup's waits and timings."""
    stats = managed.client_on(device).native.stats()
    kept_all = stats is not None and not any(any(block[1:]) for block in stats["blocks"])
    if kept_all or managed.settings.policy == "none":
        return unrecorded(body)(*arguments[0], **arguments[1])
    if managed not in _warned_of_capture:
        _warned_of_capture.add(managed)
        warn_once(
            "capture",
            "while a CUDA graph is being captured recoup cannot plan, so blocks are checkpointed "
            "by torch.utils.checkpoint.",
        )
    function = functools.partial(unrecorded(body), **arguments[1])
    return checkpointing.torchs_checkpoint(function, *arguments[0], use_reentrant=False)


def unrecorded(function: Function) -> Function:
    """Stops recording in `function`, since a library's own checkpoint must see what is saved."""

    @private.eager
    def call(*args: Any, **kwargs: Any) -> Any:
        was_left, scope.is_left = scope.is_left, True
        try:
            return function(*args, **kwargs)
        finally:
            scope.is_left = was_left

    return call


def is_recordable() -> bool:
    return torch.is_grad_enabled() and not scope.is_left and not private.is_transformed()


def is_inside_block() -> bool:
    """Whether a block that begins now is nested. First ends an outer tape that `gives_way`."""
    outer = current.call
    if current.rerunning or outer is None or outer.is_over:
        return current.rerunning
    if not outer.owner.gives_way or not outer.give_way():
        return True
    outer.owner.holds_blocks = True
    return False


def keeping_saves(title: str, region: Region | None = None) -> AbstractContextManager[Any]:
    """Keeps saved tensors as plain training does, and hides them from outer saved-tensor hooks.

    The outer hooks may belong to a checkpoint that recoup has not taken over. When that checkpoint
    recomputes in backward, it must not see the tensors that a block hid from it in forward.
    """

    @private.untraced
    def pack(tensor: Tensor) -> object:
        if region is not None and not isinstance(tensor, nn.Parameter):
            region.saved_bytes += tensor.numel() * tensor.itemsize
        return subclasses.Held(tensor, title)

    return torch.autograd.graph.saved_tensors_hooks(pack, _engine.unpack)


def compiling(function: Function, compiler: object) -> Function:
    """Wraps `function` to run under `compiler`, the caller's `torch.compile` callback, if any."""
    return function if compiler is None else _Compiling(function, compiler)


class _Compiling:
    def __init__(self, function: Function, compiler: object) -> None:
        self._function = function
        self._compiler = compiler

    @private.eager
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = private.set_frame_compiler(self._compiler)
        try:
            return self._function(*args, **kwargs)
        finally:
            private.set_frame_compiler(outer)
