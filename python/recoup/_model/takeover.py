"""Decides which model's plan takes over a call of `checkpoint`, or leaves it to its library.

A model's flags and functions stay as the user set them, so it takes the path that it always took.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._pytorch import checkpointing, private
from .._tape.call import current
from . import reentrant
from .block import (
    Block,
    calling,
    compiling,
    is_inside_block,
    is_recordable,
    keeping_saves,
    scope,
    unrecorded,
)
from .callee import Callee
from .diversion import Diversion
from .functions import Functions, Role
from .request import Contexts, Function, Request
from .trial import Trial, nested_function, with_effects_once

Adopt = Callable[[Callee], Functions | None]


class _Forward(threading.local):
    #: The checkpointed functions of the innermost managed model that this thread is running.
    functions: Functions | None = None


forward = _Forward()


class Takeover:
    """The patches to checkpoint functions. One instance lives while anything is managed."""

    def __init__(self) -> None:
        self.diversion = Diversion(take)
        #: An ordered set, with the newest model last.
        self.models: weakref.WeakKeyDictionary[Functions, None] = weakref.WeakKeyDictionary()
        #: Finds a plan for calls that belong to no managed model.
        self.adopt: Adopt | None = None


_takeover: Callable[[], Takeover | None] = lambda: None  # noqa: E731


def take_over() -> Takeover:
    """Patches the checkpoint functions for as long as the result is referenced."""
    global _takeover
    found = _takeover()
    if found is None:
        found = Takeover()
        _takeover = weakref.ref(found)
    found.diversion.follow_imports()
    return found


def owner_of(modules: list[nn.Module]) -> Functions | None:
    if not modules:
        return forward.functions
    found = _takeover()
    models = [] if found is None else list(found.models)
    return next((model for model in reversed(models) if any(map(model.owns, modules))), None)


def _choose_plan(callee: Callee) -> Functions | None:
    owner, found = owner_of(callee.modules), _takeover()
    if owner is None and found is not None and found.adopt is not None:
        owner = found.adopt(callee)
    return owner if owner is not None and owner.wants(callee) else None


@private.eager
def take(request: Request, choose_plan: Adopt = _choose_plan) -> Any:
    compiler = private.set_frame_compiler(None)
    try:
        return _take(request, choose_plan, compiler)
    finally:
        private.set_frame_compiler(compiler)


def _take(request: Request, choose_plan: Adopt, compiler: object) -> Any:
    function, arguments = request.function, request.arguments
    if scope.is_left:
        return _leave(request, unrecorded(nested_function(request)), compiler)
    if not is_recordable() or (request.is_reentrant and not reentrant.has_gradients(arguments)):
        return _leave(request, function, compiler)
    if _joins_block():
        owner = None if current.call is None or current.rerunning else current.call.owner
        join = functools.partial(_join_block, request, compiler)
        if not (request.is_reentrant and isinstance(owner, Block) and (managed := owner.managed())):
            return join()
        trial = managed.trials.of(Callee(function, arguments[0]))
        if trial.is_passed:
            return trial.take_over(join, arguments)
        return _run_on_trial(trial, request, compiler, owner.module())
    callee = Callee(function, arguments[0])
    functions = choose_plan(callee)
    if functions is None:
        return _leave(request, function, compiler)
    if request.fall_back is not None and not functions.can_take(request, callee):
        return _leave(request, unrecorded(function), compiler)
    if request.fall_back is not None and functions.role_of(callee) is Role.LEFT:
        return _leave(request, unrecorded(with_effects_once(request)), compiler)
    if private.backward_pass() >= 0:
        with keeping_saves(callee.name):
            return _leave(request, unrecorded(function), compiler)
    compiler = compiler or current.block_compiler
    body = compiling(function, compiler)
    run = functools.partial(functions.run, request, callee, body, compiled=bool(compiler))
    if not request.is_reentrant:
        return run(arguments)
    trial = functions.managed.trials.of(callee)
    if trial.is_passed:
        return trial.take_over(functools.partial(reentrant.call, run, arguments), arguments)
    block = functions.whole_block_for(callee)
    run = functools.partial(_run_on_trial, trial, request, compiler, block.module())
    return block.call(lambda *args, **kwargs: run(), arguments, compiled=False)


def _run_on_trial(
    trial: Trial, request: Request, compiler: object, module: nn.Module | None
) -> Any:
    assert request.fall_back is not None  # `recoup.checkpoint` is never reentrant.
    return trial.run(request.fall_back, unrecorded(compiling(request.function, compiler)), module)


def _joins_block() -> bool:
    """Whether a checkpoint that is called now becomes part of the block that is running.

    A fixed policy recomputes a block all at once, so under such a policy the checkpointed function
    takes less memory as a block of its own.
    """
    if current.rerunning:
        return True
    call = current.call
    if call is None or call.is_over or not isinstance(call.owner, Block):
        return False
    managed = call.owner.managed()
    return managed is None or managed.settings.policy == "auto" or is_inside_block()


def _join_block(request: Request, compiler: object) -> Any:
    """Runs a checkpointed function as part of the enclosing block, under that block's plan."""
    call = current.call if request.reruns else None
    is_first = call is not None and call.snapshot is not None and not call.leaf_count
    if call is not None:
        call.holds_checkpoint = True
        if scope.region is not None:
            scope.region.checkpoint_count += 1
    contexts, function = Contexts(request.context_fn), compiling(request.function, compiler)
    body = contexts.in_forward(function)
    with checkpointing.without_hooks(checkpointing.is_save_on_cpu):
        if request.is_reentrant:
            result = reentrant.call(lambda given: body(*given[0], **given[1]), request.arguments)
        else:
            result = body(*request.arguments[0], **request.arguments[1])
    if call is not None and is_first:
        again = calling(contexts.in_rerun(function), request.arguments, (tuple(call.inputs), {}))
        call.inner = again, call.leaf_count
    return checkpointing.writable(result) if request.reruns else result


def _leave(request: Request, function: Function, compiler: object) -> Any:
    if request.fall_back is not None:
        return request.fall_back(function)
    body = Contexts(request.context_fn).in_forward(compiling(function, compiler))
    return body(*request.arguments[0], **request.arguments[1])
