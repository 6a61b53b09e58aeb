"""Records an `autograd.Function` as one operation, whose replay calls its `forward` again.

Quantised layers and Triton kernels come in this form, and write through pointers that no tape sees.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import checkpointing, private, subclasses, trees
from .._pytorch.operators import Description, Kind, Trait, describe
from .._pytorch.storages import is_strided
from . import random_state
from .argument_writes import ArgumentWrites
from .arguments import with_tensors, without_tensors
from .call import Call, current
from .global_state import GlobalState
from .module_state import ModuleState

#: Their Functions manage the graph, weights or compiled code, and compute nothing themselves.
_FRAMEWORKS = ("torch.", "recoup.", "deepspeed.")
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size, slice)
_MOST_WATCHED_CALLS = 64
#: What a Function returned, and what it saved.
_Outputs = tuple[list[Tensor], list[Tensor]]


@private.eager
def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `apply` in the base class of all Functions."""
    call = current.call
    if call is None:
        return private.apply_function(cls, *args, **kwargs)
    recording = _prepare(call, cls, (args, kwargs))
    result = recording() if recording else private.apply_function(cls, *args, **kwargs)
    _count_ctx_bytes(call, result)
    return result


@private.untraced
def _count_ctx_bytes(call: Call, result: Any) -> None:
    node = next((t.grad_fn for t in trees.tensors_in(result, []) if t.grad_fn is not None), None)
    if (attributes := getattr(node, "__dict__", None)) and call.takes_operations():
        kept = {tensor.untyped_storage() for tensor in _strided_tensors_in(attributes)}
        kept -= {tensor.untyped_storage() for tensor in filter(is_strided, call.inputs)}
        current.ctx_bytes += sum(storage.nbytes() for storage in kept if call.owns(storage))


class _Verdict(NamedTuple):
    description: Description
    #: FLOPs per element of the result, divided by `_width`.
    flops: float


def _width(kind: int, arguments: trees.Arguments) -> int:
    """A matmul's input width, or 1. One Function serves linear layers of every width."""
    tensors = trees.tensors_in(arguments, []) if kind == Kind.MATMUL else []
    return next(
        (t.shape[-1] or 1 for t in tensors if t.ndim and not isinstance(t, nn.Parameter)), 1
    )


@private.untraced
def _prepare(call: Call, cls: type, arguments: trees.Arguments) -> Callable[[], Any] | None:
    if (
        not (call.takes_operations() and private.outside_function())
        or cls.__module__.startswith(_FRAMEWORKS)
        or not call.device.has_data
        or not checkpointing.packs_with(call.pack)  # The block may have hooks of its own.
        or private.dispatch_mode_count()
        or private.has_function_modes()
        or private.has_tangents()
        or private.is_transformed()
        or (signature := _signature(arguments)) is None
    ):
        return None
    verdicts = call.audits.functions.setdefault(cls, {})
    verdict: _Verdict | int | None = verdicts.get(signature, _MOST_WATCHED_CALLS)
    if isinstance(verdict, int):

        @private.eager
        def watch() -> Any:
            drawn = random_state.RandomState(random_state.python_sources())
            result, found = _FirstCall(call, arguments).run(cls)
            # A replay leaves `random` and numpy alone. Another thread may have been the one to
            # draw, so the Function is watched again.
            is_unsure = found is not None and drawn.has_moved()
            verdicts[signature] = (verdict - 1 or None) if is_unsure else found
            return result

        return watch
    if verdict is None:
        return None
    runner = _Runner(call, cls, arguments)

    def record() -> Any:
        outcome: list[Any] = []
        saves: list[_Save] = []
        written: list[Tensor] = []

        def forward() -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
            saves.clear()  # It is called again if it runs out of memory.
            with runner.writes.watching():
                outcome.append(_apply_collecting(cls, arguments, saves))
            results, saved = _outputs(outcome[0], saves)
            written.extend(runner.finish(results))
            return results, saved, written

        flops = verdict.flops * _width(verdict.description.kind, arguments)
        call.record_function(verdict.description, forward, runner, runner.writes.tensors, flops)
        if written:
            verdicts[signature] = None
        for save in saves:  # Only now does the tape know where these come from.
            save.hand_to(call)
        return outcome[0]

    return record


def _signature(value: Any) -> object:
    """What may decide what a Function does. None if an argument cannot be passed again."""
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter)
        if not is_weight and (private.has_own_dispatch(type(value)) or not is_strided(value)):
            return None
        return type(value), value.dtype, value.ndim, value.requires_grad
    if isinstance(value, (tuple, list, dict)):
        parts = tuple(map(_signature, value.values() if isinstance(value, dict) else value))
        return None if None in parts else parts
    if isinstance(value, _PLAIN_VALUES):
        return type(value), value if isinstance(value, str) else bool(value)
    # A module or a function may do anything, and has state that a replay would not bring back.
    return None if callable(value) or isinstance(value, torch.Generator) else type(value)


class _Save:
    """What autograd holds for a tensor that a Function has saved."""

    __slots__ = ("_packed", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor

    def hand_to(self, call: Call) -> None:
        assert self.tensor is not None
        self._packed, self.tensor = call.pack(self.tensor), None

    def unpack(self) -> Tensor:
        return _engine.unpack(self._packed) if self.tensor is None else self.tensor


def _apply_collecting(cls: type, arguments: trees.Arguments, saves: list[_Save]) -> Any:
    def collect(tensor: Tensor) -> _Save:
        saves.append(_Save(tensor))
        return saves[-1]

    with torch.autograd.graph.saved_tensors_hooks(collect, _engine.unpack):
        return private.apply_function(cls, *arguments[0], **arguments[1])


def _outputs(result: Any, saves: list[_Save]) -> _Outputs:
    saved = [save.tensor for save in saves if not isinstance(save.tensor, nn.Parameter)]
    return _strided_tensors_in(result), _strided_tensors_in(saved)


def _strided_tensors_in(tree: Any) -> list[Tensor]:
    return list(filter(is_strided, subclasses.plain_tensors_in(tree)))


class _Runner:
    """Calls a Function as it was called in forward, on other tensors, and leaves no trace."""

    def __init__(self, call: Call, cls: type, arguments: trees.Arguments) -> None:
        self._cls = cls
        self._arguments = without_tensors(arguments, but=nn.Parameter)
        self._drawn = random_state.RandomState(random_state.torch_sources(call.device.generator()))
        self._global_state = GlobalState(call.device, call.contexts, self._drawn)
        self._objects = ModuleState(None, self._arguments)
        self._has_grad = torch.is_grad_enabled()
        self.writes = ArgumentWrites(call, arguments)

    def rewind(self) -> None:
        """Before forward's own call is made again, after it has run out of memory."""
        if self.writes.find([], at_once=True):
            raise torch.OutOfMemoryError(
                f"{self._cls.__name__} ran out of memory after it had written to an argument."
            )
        self._drawn.rewind()

    def finish(self, results: list[Tensor]) -> list[Tensor]:
        """Call after the Function's original forward. Returns the arguments that it wrote to."""
        self._global_state.finish()
        written = self.writes.find(results, at_once=False)
        del self.writes  # Only the tape may keep the arguments alive.
        return written

    @private.untraced
    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        saves: list[_Save] = []
        with private.above_autograd(), torch.set_grad_enabled(self._has_grad):
            arguments = with_tensors(self._arguments, list(tensors), is_writable=False)
            try:
                with self._objects.imposed():
                    result = self._global_state.run(
                        lambda: _apply_collecting(self._cls, arguments, saves)
                    )
                return [
                    private.make_alias(Tensor, t) for part in _outputs(result, saves) for t in part
                ]
            finally:
                for save in saves:  # A saved result and its node hold each other.
                    save.tensor = None


class _FirstCall:
    """Watches a Function for what rules out a replay. This once, the tape records its inside.

    The real call is watched: a test call that is stopped halfway could leave state half changed.
    """

    def __init__(self, call: Call, arguments: trees.Arguments) -> None:
        self._call = call
        self._arguments = arguments
        given = _strided_tensors_in(arguments)
        self._given = {tensor.untyped_storage() for tensor in given}
        self._made: set[weakref.ref[torch.UntypedStorage]] = set()
        self._writes = ArgumentWrites(call, arguments)
        self._flops = dict.fromkeys(Kind, 0.0)
        self._is_clean = True
        for tensor in given:  # An extension can write to them with no sign at all.
            self._writes.note_bytes(tensor)

    def run(self, cls: type) -> tuple[Any, _Verdict | None]:
        args, kwargs = self._arguments
        outer, current.watcher = current.watcher, self
        try:
            result = _engine.listen(
                self._watch, lambda: private.apply_function(cls, *args, **kwargs)
            )
        finally:
            current.watcher = outer
        results = _strided_tensors_in(result)
        new = [tensor for tensor in results if tensor.untyped_storage() not in self._given]
        if not (new and self._is_clean) or self._writes.find(results, at_once=True):
            return result, None
        kind = max(self._flops, key=self._flops.__getitem__)
        description = _describe_function(f"{cls.__module__}.{cls.__qualname__}", kind)
        terms = max(new[0].numel(), 1) * _width(kind, self._arguments)
        return result, _Verdict(description, sum(self._flops.values()) / terms)

    def expose(self, tensor: Tensor) -> None:
        """Notes that a kernel got the tensor's pointer, and so may write to the tensor."""
        if is_strided(tensor) and not self._is_made(tensor):
            self._note_read(tensor)
            self._writes.note_exposed(tensor)
        self._call.expose(tensor)

    def _is_made(self, tensor: Tensor) -> bool:
        return weakref.ref(tensor.untyped_storage()) in self._made

    def _note_read(self, tensor: Tensor) -> None:
        """Rules out a replay if the Function reads a value of the block that is not an argument."""
        storage = tensor.untyped_storage()
        self._is_clean &= (
            storage in self._given or self._is_made(tensor) or not self._call.owns(storage)
        )

    @private.untraced
    def _watch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        description, kwargs = describe(operator), kwargs or {}
        names = [argument.name for argument in private.schema(operator).arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        self._is_clean &= not (
            description.kind in (Kind.COLLECTIVE, Kind.REDUCE_SCATTER)
            or description.traits & Trait.USES_ATOMICS
            or given.get("generator") is not None
        )
        inputs = set()
        for name, value in given.items():
            is_written = name in description.written_keywords or (
                description.statistics and name.startswith("running_")
            )
            for tensor in filter(is_strided, _engine.flatten(value)):
                self._note_read(tensor)
                self._is_clean &= not is_written or self._is_made(tensor)
                inputs.add(weakref.ref(tensor.untyped_storage()))
        current.watcher = None  # An operator says what it writes.
        try:
            result = self._call.dispatch(operator, args, kwargs)
        finally:
            current.watcher = self
        results = list(filter(is_strided, _engine.flatten(result)))
        self._made |= {weakref.ref(tensor.untyped_storage()) for tensor in results} - inputs
        if results and description.sized_by >= 0:
            extent = args[description.sized_by].shape[description.along]
            products = 2 if description.kind == Kind.ATTENTION else 1
            self._flops[Kind(description.kind)] += 2 * products * results[0].numel() * extent
        return result


@functools.cache
def _describe_function(name: str, kind: Kind) -> Description:
    """The extension keeps the result forever, so the result must not hold the Function's class."""
    traits = Trait.IS_REPEATABLE | Trait.IS_FUNCTION
    return Description(name, private.apply_function, zlib.crc32(name.encode()), traits, kind)
