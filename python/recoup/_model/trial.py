"""Leaves a reentrant checkpoint to its library until both of its passes have been seen.

Its first pass runs without gradients, and a program can count on that. A layer swapper tells
forward from backward by the gradient mode, and a Function's `ctx.x` is freed only where no graph is
built. So a kind of call is taken over only once its second pass has done what its first did.

Meanwhile the library's checkpoint runs inside a block, whose plan can offload its inputs.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._pytorch import checkpointing, private, trees
from .._pytorch.trees import Arguments
from .._tape.audits import Audits
from .._tape.call import current
from .._tape.module_state import OwnState, TensorState, small_buffers
from .callee import Callee
from .passes import Pass, Seen, objection_to_hiding
from .request import Function, Request

_Wrap = Callable[[Request], Function]


class _Nested(threading.local):
    wrap: _Wrap | None = None


_nested = _Nested()


def nested_function(request: Request) -> Function:
    """What a library is to run, for a checkpoint inside another that was left to it."""
    return request.function if _nested.wrap is None else _nested.wrap(request)


@contextlib.contextmanager
def _wrapping_nested(wrap: _Wrap) -> Iterator[None]:
    outer, _nested.wrap = _nested.wrap, wrap
    try:
        yield
    finally:
        _nested.wrap = outer


def with_effects_once(request: Request) -> Function:
    """Wraps the function so that re-running it in backward leaves small buffers unchanged."""
    function = request.function
    modules = Callee(function, request.arguments[0]).modules

    @private.eager
    def call(*args: Any, **kwargs: Any) -> Any:
        buffers = TensorState(small_buffers(*modules) if private.backward_pass() >= 0 else ())
        with _wrapping_nested(with_effects_once), buffers.imposed():
            return function(*args, **kwargs)

    return call


class Trials:
    """One model's trials, one for each kind of call."""

    def __init__(self, audits: Audits) -> None:
        self.audits = audits
        #: Whether effects of second passes have been undone, so that later ones must be too.
        self.undoes_effects = False
        self._trials: dict[object, Trial] = {}
        self._was_open = False
        self._backward_pass = -1
        self._users: dict[int, Trial] = {}
        #: What the second passes of this backward have changed, as it was before each.
        self._effects: list[tuple[Trial, OwnState]] = []

    def of(self, callee: Callee) -> Trial:
        kind = callee.key, *map(type, callee.modules)
        trial = self._trials.get(kind) or self._trials.setdefault(kind, Trial(callee.name, self))
        self._was_open |= not (trial.is_passed or trial.has_failed)
        return trial

    def begin_step(self) -> bool:
        """Returns whether the last step left a checkpoint to its library that may be taken over."""
        was_open, self._was_open = self._was_open, False
        return was_open and not all(trial.has_failed for trial in self._trials.values())

    def begin_backward(self) -> None:
        if self._backward_pass != private.backward_pass():
            self._backward_pass, self._users, self._effects = private.backward_pass(), {}, []
            private.after_backward(self._end_backward)

    def note_weights(self, trial: Trial, nodes: list[Any]) -> None:
        """`nodes` accumulate the gradients of the weights that one second pass has used.

        Each reentrant checkpoint accumulates into a shared weight's gradient separately, while a
        single graph accumulates once. That rounds differently, and DDP's `static_graph` relies on
        the number of accumulations.
        """
        for node in nodes:
            earlier = self._users.get(id(node.variable))
            self._users[id(node.variable)] = trial
            if earlier is not None or private.is_in_this_backward(node):
                for sharer in (trial, earlier or trial):
                    sharer.fail("a step uses one of its trained weights elsewhere too")

    def note_effects(self, trial: Trial, before: OwnState) -> None:
        if before.forget_unchanged():
            self._effects.append((trial, before))

    def _end_backward(self) -> None:
        """Undoes the buffer updates of all second passes or of none, so that buffers agree."""
        effects, self._effects = self._effects, []
        is_left = any(trial.has_failed for trial in self._trials.values())
        for trial, before in reversed(effects):
            if is_left and not self.undoes_effects:
                trial.fail("it changes its buffers twice, as does another that is not taken over")
            else:
                self.undoes_effects = True
                before.put_back()


class Trial:
    """Decides whether recoup may take over one kind of reentrant checkpoint call."""

    def __init__(self, name: str, trials: Trials) -> None:
        self._name = name
        self._trials = trials
        self._has_matched = False
        self.has_failed = False

    @property
    def is_passed(self) -> bool:
        return self._has_matched and not self.has_failed

    def run(self, checkpoint: Function, function: Function, module: nn.Module | None) -> Any:
        """Has the library's `checkpoint(function)` run, where no tape sees into it."""
        run = functools.partial(checkpoint, self._watched(function, module))
        call = current.call
        return run() if call is None or call.is_over else call.leave_to_library(run)

    @private.eager
    def take_over(self, run: Callable[[], Any], arguments: Arguments) -> Any:
        """Calls `run`. The trial still fails if a Function keeps large tensors on `ctx`."""
        before_bytes, result = current.ctx_bytes, run()
        if hidden_bytes := current.ctx_bytes - before_bytes:
            self.fail(objection_to_hiding(hidden_bytes, trees.tensors_in(arguments, [])))
        return result

    def _watched(self, function: Function, module: nn.Module | None) -> Function:
        passes: list[Seen] = []

        @private.eager
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self._trials.begin_backward()
                # A retained graph has further passes, which use the same weights.
                result, seen = self._second_pass(function, (args, kwargs), module, len(passes) == 1)
            else:
                with checkpointing.without_hooks(_is_of_a_call):  # `torch.func` refuses them.
                    result, seen = self._pass(Pass(module, is_first=True), function, (args, kwargs))
            if seen is not None:
                passes.append(seen)
                if seen.results != passes[0].results:
                    self.fail("its second pass returns other values than its first")
                if len(passes) > 1 and all(each.is_complete for each in passes):
                    private.after_backward(lambda: setattr(self, "_has_matched", True))
            return result

        return watched

    def _watched_nested(
        self, module: nn.Module | None, is_counted: bool, request: Request
    ) -> Function:
        """A nested checkpoint hides its graph from the outer trial, until its own second pass."""
        function = request.function

        @private.eager
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            return self._second_pass(function, (args, kwargs), module, is_counted)[0]

        return watched if request.is_reentrant else function

    def _second_pass(
        self, function: Function, arguments: Arguments, module: nn.Module | None, is_counted: bool
    ) -> tuple[Any, Seen | None]:
        """`is_counted` says that no other checkpoint of this backward may use its weights."""
        may_undo = self._trials.undoes_effects or not self.has_failed
        state = OwnState(module) if may_undo and module is not None else None
        watcher = Pass(module, is_first=False)
        with _wrapping_nested(functools.partial(self._watched_nested, module, is_counted)):
            result, seen = self._pass(watcher, function, arguments)
        if is_counted:
            self._trials.note_weights(self, watcher.accumulators)
        if state is not None:
            self._trials.note_effects(self, state)
        return result, seen

    def _pass(
        self, watcher: Pass, function: Function, arguments: Arguments
    ) -> tuple[Any, Seen | None]:
        if self.has_failed:
            return function(*arguments[0], **arguments[1]), None
        result, seen = watcher.run(function, arguments)
        self.fail(seen.objection)
        return result, seen

    def fail(self, objection: str) -> None:
        """Does nothing if there is no objection."""
        if objection and not self.has_failed:
            self.has_failed = True
            cause = f"its checkpoint is reentrant, and {objection}."
            self._trials.audits.warn_of_slower_way(self._name, f"reentrant/{objection}", cause)


def _is_of_a_call(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _engine.Call)
