"""Leaves a reentrant checkpoint to its library until both of its passes have been seen.

Its first pass runs without gradients, and a program can count on that. A layer swapper tells
forward from backward by the gradient mode, and a Function's `ctx.x` is freed only where no graph is
built. So a kind of call is taken over only once its second pass has done what its first did.

Meanwhile the library's checkpoint runs inside a block, whose plan can offload its inputs.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import checksums, operators, private, storages, subclasses
from .._pytorch.trees import Arguments
from .._ranks import sharding
from .._tape.audits import Audits
from .._tape.call import current
from .._tape.executed import Executed
from .._tape.module_state import OwnState, TensorState
from .._tape.repeat import results_in
from .callee import Callee
from .request import Function

#: They read the gradient mode only to choose what to save, or whether to checkpoint.
_HARMLESS_READERS = frozenset(
    {"bitsandbytes", "deepspeed", "diffusers", "flash_attn", "peft", "transformers", "xformers"}
)
#: Each block would hold what is kept on `ctx`. This share of its inputs is no matter.
_HIDDEN_SHARE = 1 / 64


class _Watching(threading.local):
    #: In a second pass: wraps the function of a reentrant checkpoint that is nested in it.
    wrap_nested: Callable[[Function], Function] | None = None


_watching = _Watching()


def watch_if_nested(function: Function) -> Function:
    """A nested checkpoint hides its graph from the outer trial, until its own second pass."""
    return function if _watching.wrap_nested is None else _watching.wrap_nested(function)


class Trials:
    """Those of one model, by the kind of call."""

    def __init__(self, audits: Audits) -> None:
        self.audits = audits
        self._trials: dict[object, Trial] = {}
        self._was_open = False
        self._backward_pass = -1
        self._users: dict[int, Trial] = {}

    def of(self, callee: Callee) -> Trial | None:
        """None if the call can be taken over."""
        kind = callee.key, *map(type, callee.modules)
        trial = self._trials.get(kind) or self._trials.setdefault(kind, Trial(callee.name, self))
        self._was_open |= not (trial.is_passed or trial.has_failed)
        return None if trial.is_passed else trial

    def begin_step(self) -> bool:
        """Returns whether the last step left a checkpoint to its library that may be taken over."""
        was_open, self._was_open = self._was_open, False
        return was_open and not all(trial.has_failed for trial in self._trials.values())

    def note_weights(self, trial: Trial, nodes: list[Any], backward_pass: int) -> None:
        """`nodes` accumulate the gradients of the weights that one second pass has used.

        Each such checkpoint adds to a gradient by itself, and a graph that was taken over only
        once. That rounds differently, and DDP's `static_graph` counts on the number.
        """
        if self._backward_pass != backward_pass:
            self._backward_pass, self._users = backward_pass, {}
        for node in nodes:
            earlier = self._users.get(id(node.variable))
            self._users[id(node.variable)] = trial
            if earlier is not None or private.is_in_this_backward(node):
                for sharer in (trial, earlier or trial):
                    sharer.fail("a step uses one of its trained weights elsewhere too")


class Trial:
    """Of one kind of call."""

    def __init__(self, name: str, trials: Trials) -> None:
        self._name = name
        self._trials = trials
        self._has_matched = False
        self.has_failed = False
        #: The buffers that second passes have written to in this backward, as they were before.
        self._buffers = TensorState()
        self._backward_pass = -1

    @property
    def is_passed(self) -> bool:
        return self._has_matched and not self.has_failed

    def run(self, checkpoint: Function, function: Function, module: nn.Module | None) -> Any:
        """Has the library's `checkpoint(function)` run, where no tape sees into it."""
        run = functools.partial(checkpoint, self._watched(function, module))
        call = current.call
        return run() if call is None or call.is_over else call.leave_to_library(run)

    def _watched(self, function: Function, module: nn.Module | None) -> Function:
        passes: list[tuple[list[int], bool]] = []

        @private.eager
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.has_failed:
                return function(*args, **kwargs)
            if passes:
                self._begin_backward()
                # A retained graph has further passes, which use the same weights.
                counted_in = private.backward_pass() if len(passes) == 1 else None
                result, seen = self._second_pass(function, (args, kwargs), module, counted_in)
            else:
                result, seen = _Pass(module, is_first=True).run(function, (args, kwargs))
            passes.append((seen.results, seen.is_complete))
            if seen.objection or seen.results != passes[0][0]:
                self.fail(seen.objection or "its second pass returns other values than its first")
            if len(passes) > 1 and all(is_complete for _, is_complete in passes):
                private.after_backward(lambda: setattr(self, "_has_matched", True))
            return result

        return watched

    def _watched_nested(
        self, module: nn.Module | None, counted_in: int | None, function: Function
    ) -> Function:
        @private.eager
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.has_failed or not torch.is_grad_enabled():
                return function(*args, **kwargs)
            return self._second_pass(function, (args, kwargs), module, counted_in)[0]

        return watched

    def _second_pass(
        self,
        function: Function,
        arguments: Arguments,
        module: nn.Module | None,
        counted_in: int | None,
    ) -> tuple[Any, _Seen]:
        """`counted_in` is the backward in which no other checkpoint may use its weights."""
        state, outer = None if module is None else OwnState(module), _watching.wrap_nested
        _watching.wrap_nested = functools.partial(self._watched_nested, module, counted_in)
        try:
            result, seen = _Pass(module, is_first=False).run(function, arguments)
        finally:
            _watching.wrap_nested = outer
        if seen.objection:
            self.fail(seen.objection)
        if counted_in is not None:
            self._trials.note_weights(self, seen.accumulators, counted_in)
        if state is not None and not self.has_failed:
            state.attributes.put_back()
            self._buffers.add_changed(state.buffers)
        return result, seen

    def _begin_backward(self) -> None:
        if self._backward_pass != private.backward_pass():
            self._backward_pass, self._buffers = private.backward_pass(), TensorState()
            private.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        """The verdict decides whether the run equals plain training or the library's checkpoint."""
        buffers, self._buffers = self._buffers, TensorState()
        if not self.has_failed:
            buffers.put_back()

    def fail(self, objection: str) -> None:
        if not self.has_failed:
            self.has_failed = True
            cause = f"its checkpoint is reentrant, and {objection}."
            self._trials.audits.warn_of_slower_way(self._name, f"reentrant/{objection}", cause)


class _Seen(NamedTuple):
    #: Their checksums.
    results: list[int]
    objection: str
    #: Whether all of its code could be watched.
    is_complete: bool
    #: The nodes of its graph that add to a weight's gradient.
    accumulators: list[Any]


class _Pass:
    def __init__(self, module: nn.Module | None, *, is_first: bool) -> None:
        self._module = module
        self._is_first = is_first
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @private.eager
    def run(self, function: Function, arguments: Arguments) -> tuple[Any, _Seen]:
        run = functools.partial(function, *arguments[0], **arguments[1])
        with (executed := Executed()).noting():
            result = _engine.listen(self._run_operator, run)
        return result, self._review(executed, _strided(results_in(result)), arguments)

    @private.untraced
    def _review(self, executed: Executed, results: list[Tensor], arguments: Arguments) -> _Seen:
        inputs = _strided(subclasses.plain_tensors_in(arguments))
        # Compiled code writes to buffers that it has allocated unseen, and may return them.
        self._written -= set(_storages(results)) - set(_storages(inputs))
        if self._module is not None:
            self._written -= set(_storages(OwnState.buffers_of(self._module)))
        nodes, objection = _graph_of(results), ""
        if _reads_gradient_mode(executed):
            objection = "its code asks whether gradients are enabled"
        elif self._written:
            objection = "it writes to a tensor that outlives it"
        elif self._hidden_bytes(nodes, inputs) > _HIDDEN_SHARE * sum(t.nbytes for t in inputs):
            objection = "an autograd.Function in it keeps tensors as attributes of `ctx`"
        with private.no_dispatch():
            sums = [checksums.fingerprint(tensor.detach().clone()) for tensor in results]
        leaves = [node for node in nodes if hasattr(node, "variable")]
        weights = [node for node in leaves if all(node.variable is not t for t in inputs)]
        return _Seen(sums, objection, executed.is_complete, weights)

    @private.untraced
    def _run_operator(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        description = operators.describe(operator)
        # In the second pass, compiled code runs inside a Function, whose buffers live on.
        if description.written_keywords and (self._is_first or private.outside_function()):
            given = operators.arguments_by_name(operator, args, kwargs)
            written = _engine.flatten([given[name] for name in description.written_keywords])
            foreign = [s for s in _storages(written) if s not in self._made]
            if foreign and not sharding.is_gathering():
                self._written.update(foreign)
        result = operator(*args, **(kwargs or {}))
        inputs = _storages(_engine.flatten([args, list((kwargs or {}).values())]))
        self._made.update(set(_storages(_engine.flatten(result))) - set(inputs))
        return result

    def _hidden_bytes(self, nodes: set[Any], inputs: list[Tensor]) -> int:
        """What this pass's graph holds without having saved it, where no hook can reach it."""
        kept = subclasses.plain_tensors_in([getattr(node, "__dict__", None) for node in nodes])
        own = {*self._made, *_storages([t for t in inputs if t.requires_grad])}
        return sum(storage.nbytes() for storage in own.intersection(_storages(kept)))


def _graph_of(results: list[Tensor]) -> set[Any]:
    nodes, seen = [tensor.grad_fn for tensor in results], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return seen


def _reads_gradient_mode(executed: Executed) -> bool:
    return any(
        "is_grad_enabled" in names
        and table.get("__name__", "").partition(".")[0] not in _HARMLESS_READERS
        for names, table in executed.names()
    )


def _strided(tensors: list[Tensor]) -> list[Tensor]:
    return list(filter(storages.is_strided, tensors))


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _strided(subclasses.plain_leaves_of(tensors))]
