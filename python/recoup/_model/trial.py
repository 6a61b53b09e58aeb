"""Leaves a reentrant checkpoint to its library until both of its passes have been seen.

Its first pass runs without gradients, and a program can count on that. A layer swapper tells
forward from backward by the gradient mode, and a Function's `ctx.x` is freed only where no graph is
built. So a kind of call is taken over only once its second pass has done what its first did.

Meanwhile the library's checkpoint runs inside a block, whose plan can offload its inputs.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import checksums, operators, private, subclasses
from .._pytorch.trees import Arguments
from .._ranks import sharding
from .._tape.audits import Audits
from .._tape.call import current
from .._tape.executed import Executed
from .._tape.module_state import OwnState
from .._tape.repeat import results_in
from .request import Function

#: They read the gradient mode only to choose what to save, or whether to checkpoint.
_HARMLESS_READERS = frozenset(
    {"bitsandbytes", "deepspeed", "diffusers", "flash_attn", "peft", "transformers", "xformers"}
)
#: Each block would hold what is kept on `ctx`. This share of its inputs is no matter.
_HIDDEN_SHARE = 1 / 64


class Trial:
    """Of one kind of call."""

    def __init__(self, name: str, audits: Audits) -> None:
        self._name = name
        self._audits = audits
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

    def _watched(self, function: Function, module: nn.Module | None) -> Function:
        first: list[list[int]] = []

        @private.eager
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.has_failed:
                return function(*args, **kwargs)
            state = None if module is None or not first else OwnState(module)
            result, seen = _Pass(module, is_first=not first).run(function, (args, kwargs))
            if seen.objection or (first and first[0] != seen.results):
                self._fail(seen.objection or "its second pass returns other values than its first")
            elif not first:
                first.append(seen.results)
            else:
                if state is not None:  # As in plain training, which later steps will equal.
                    state.put_back()
                private.after_backward(lambda: setattr(self, "_has_matched", True))
            return result

        return watched

    def _fail(self, objection: str) -> None:
        self.has_failed = True
        cause = f"its checkpoint is reentrant, and {objection}."
        self._audits.warn_of_slower_way(self._name, f"reentrant/{objection}", cause)


class _Seen(NamedTuple):
    #: Their checksums.
    results: list[int]
    objection: str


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
        objection = ""
        if _reads_gradient_mode(executed):
            objection = "its code asks whether gradients are enabled"
        elif self._written:
            objection = "it writes to a tensor that outlives it"
        elif self._hidden_bytes(results, inputs) > _HIDDEN_SHARE * sum(t.nbytes for t in inputs):
            objection = "an autograd.Function in it keeps tensors as attributes of `ctx`"
        with private.no_dispatch():
            return _Seen([checksums.fingerprint(t.detach().clone()) for t in results], objection)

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

    def _hidden_bytes(self, results: list[Tensor], inputs: list[Tensor]) -> int:
        """What this pass's graph holds without having saved it, where no hook can reach it."""
        nodes, seen, kept = [tensor.grad_fn for tensor in results], set(), []
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
                kept += subclasses.plain_tensors_in(getattr(node, "__dict__", None))
        own = {*self._made, *_storages([t for t in inputs if t.requires_grad])}
        return sum(storage.nbytes() for storage in own.intersection(_storages(kept)))


def _reads_gradient_mode(executed: Executed) -> bool:
    return any(
        "is_grad_enabled" in names
        and table.get("__name__", "").partition(".")[0] not in _HARMLESS_READERS
        for names, table in executed.names()
    )


def _strided(tensors: list[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.layout == torch.strided and not t.is_nested]


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _strided(subclasses.plain_leaves_of(tensors))]
