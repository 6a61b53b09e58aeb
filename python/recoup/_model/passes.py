"""Watches both forward passes of a reentrant checkpoint, to see if one pass could replace them."""

from __future__ import annotations

import collections
import functools
import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .. import _engine
from .._pytorch import checksums, operators, private, storages, subclasses, trees
from .._pytorch.trees import Arguments
from .._ranks import sharding
from .._tape import random_state
from .._tape.executed import Executed
from .._tape.module_state import MOST_STATE_BYTES, is_small, small_buffers
from .._tape.random_state import RandomState
from .._tape.rerun import results_in
from .request import Function

#: These libraries read the grad mode only to choose what to save, or whether to checkpoint.
_HARMLESS_READERS = frozenset(
    {"bitsandbytes", "deepspeed", "diffusers", "flash_attn", "peft", "transformers", "xformers"}
)
#: Tensors kept outside autograd's saves would stay alive for every block until backward. They are
#: tolerated up to this share of the block's input bytes.
_HIDDEN_SHARE = 1 / 64
_GETS_GRADIENTS = "it stores a tensor, such as an auxiliary loss, that would begin to get gradients"

Storage = torch.UntypedStorage


class Seen(NamedTuple):
    #: The checksums of the pass's results.
    results: list[int]
    objection: str
    #: Whether all of its code could be watched.
    is_complete: bool


class Pass:
    def __init__(self, module: nn.Module | None, *, is_first: bool) -> None:
        #: The nodes of its graph that add to a weight's gradient.
        self.accumulators: list[Any] = []
        self._modules = [] if module is None else [module]
        self._is_first = is_first
        self._made: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._written: weakref.WeakSet[Storage] = weakref.WeakSet()
        #: Storages computed from an input that requires a gradient.
        self._derived: weakref.WeakSet[Storage] = weakref.WeakSet()
        #: Autocast's cached casts and FSDP's gathered weights, which outlive any pass.
        self._lasting: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._saves: weakref.WeakSet[subclasses.Held] = weakref.WeakSet()
        self._refuses_hooks = False

    @private.eager
    def run(self, function: Function, arguments: Arguments) -> tuple[Any, Seen]:
        inputs, drawn = self._begin(arguments)
        run = functools.partial(function, *arguments[0], **arguments[1])
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _engine.unpack)
        with nullcontext() if self._is_first else hooks, (executed := Executed()).noting():
            result = _engine.listen(self._run_operator, run)
        return result, self._review(executed, drawn, result, inputs)

    @private.untraced
    def _begin(self, arguments: Arguments) -> tuple[list[Tensor], RandomState]:
        given = trees.tensors_in(arguments, [])
        self._derived.update(_storages([tensor for tensor in given if tensor.requires_grad]))
        return given, RandomState(random_state.python_sources())

    @private.untraced
    def _pack(self, tensor: Tensor) -> object:
        self._saves.add(held := subclasses.Held(tensor, "a reentrant checkpoint"))
        return held

    @private.untraced
    def _run_operator(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        description, is_gathering = operators.describe(operator), sharding.is_gathering()
        self._refuses_hooks |= not private.allows_saved_hooks()
        # In the second pass, compiled code runs inside a Function, whose buffers live on.
        sees_writes = (self._is_first or private.outside_function()) and not is_gathering
        if description.written_keywords and sees_writes:
            given = operators.arguments_by_name(operator, args, kwargs)
            written = _engine.flatten([given[name] for name in description.written_keywords])
            self._written.update(s for s in _storages(written) if s not in self._made)
        result = operator(*args, **(kwargs or {}))
        operands = _storages(_engine.flatten([args, list((kwargs or {}).values())]))
        results = _engine.flatten(result)
        made = set(_storages(results)) - set(operands)
        self._made.update(made)
        if any(storage in self._derived for storage in operands):
            self._derived.update(_storages([t for t in results if t.is_floating_point()]))
        if is_gathering or (operator is private.CAST and args[0].requires_grad and args[0].is_leaf):
            self._lasting.update(made)
        return result

    @private.untraced
    def _review(
        self, executed: Executed, drawn: RandomState, result: Any, inputs: list[Tensor]
    ) -> Seen:
        results = _strided(results_in(result))
        leaves = [node for node in _graph_of(results) if hasattr(node, "variable")]
        self.accumulators = [n for n in leaves if all(n.variable is not t for t in inputs)]
        # Compiled code writes to buffers that it has allocated unseen, and may return them.
        allowed = set(_storages(results)) - set(_storages(inputs))
        allowed.update(_storages(small_buffers(*self._modules)))
        if _reads_gradient_mode(executed):
            objection = "its code asks whether gradients are enabled"
        elif set(self._written) - allowed:
            objection = "it writes to a tensor that outlives it"
        elif drawn.has_moved() and random_state.modules_used_by(executed):
            objection = "it draws from `random` or numpy in both passes"
        elif self._refuses_hooks:
            objection = "it calls torch.func.grad or the like, which refuses saved-tensor hooks"
        else:
            objection = self._objection_to(self._unsaved() - allowed, inputs)
        with private.no_dispatch():
            sums = [checksums.fingerprint(tensor.detach().clone()) for tensor in results]
        return Seen(sums, objection, executed.is_complete)

    def _unsaved(self) -> set[Storage]:
        """The storages that the pass made, and that something besides saved tensors keeps alive."""
        saved = subclasses.plain_leaves_of([held.tensor for held in self._saves])
        saves = collections.Counter(_storages(list({id(t): t for t in saved}.values())))
        return {s for s in self._made - self._lasting if private.tensor_count(s) > saves[s]}

    def _objection_to(self, kept: set[Storage], inputs: list[Tensor]) -> str:
        modules = [part for module in self._modules for part in module.modules()] if kept else []
        attributes = [
            tensor
            for tensor in trees.tensors_in(list(map(vars, modules)), [])
            if not is_lazy(tensor) and not kept.isdisjoint(_storages([tensor]))
        ]
        derived = kept.intersection(self._derived)
        # The second pass shows whether a module's attribute was detached. No pass shows that of a
        # tensor stored elsewhere, so the first pass objects to it.
        if self._is_first:
            return _GETS_GRADIENTS if derived - set(_storages(attributes)) else ""
        if derived.intersection(_storages([t for t in attributes if t.requires_grad])):
            return _GETS_GRADIENTS
        hidden = kept - set(_storages(list(filter(_is_state, attributes))))
        return objection_to_hiding(sum(storage.nbytes() for storage in hidden), inputs)


def objection_to_hiding(hidden_bytes: int, inputs: list[Tensor]) -> str:
    if hidden_bytes <= _HIDDEN_SHARE * sum(tensor.nbytes for tensor in _strided(inputs)):
        return ""
    return "it keeps tensors that autograd has not saved, such as attributes of `ctx`"


def _is_state(attribute: Tensor) -> bool:
    """Whether it is a weight, even one computed in each pass, or is small enough to restore."""
    is_weight = isinstance(attribute, nn.Parameter) or attribute.requires_grad
    return is_weight or is_small(attribute, MOST_STATE_BYTES)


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


def _storages(tensors: list[Tensor]) -> list[Storage]:
    return [tensor.untyped_storage() for tensor in _strided(subclasses.plain_leaves_of(tensors))]
