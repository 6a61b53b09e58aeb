"""Watches what the training loop does to a model's trained weights, outside its blocks.

Operations give correct results on a tensor at home, watched or not. Watching only keeps the
device's memory low: it finds the state that an optimizer makes, whatever its class, and splits
operations on whole models into parts.
"""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _engine
from .._pytorch import moving, operators, patches, private, trees
from .._tape import drawing
from .._weights import survey
from .._weights.homes import Kind
from . import parts
from .gradients import Gradients
from .holdings import Holdings, writable_home

#: These operators treat each index of their tensor lists, a "row", independently, so they can be
#: split. They return nothing, or one result for each row.
_BY_ROWS = re.compile(r"aten::(_foreach_\w+|_fused_(adamw?|sgd|adagrad)_|_amp_foreach_\w+_)")
_UPDATE_FUNCTIONS = re.compile(r"_(single_tensor|multi_tensor|fused)_(?!doc)[a-z]+")

Kwargs = dict[str, Any] | None


class _Operator(NamedTuple):
    #: Bit i is set if the operator writes to its argument i.
    written: int
    is_collective: bool
    goes_by_rows: bool


@functools.cache
def _described(operator: Any) -> _Operator:
    about, schema = operators.describe(operator), private.schema(operator)
    is_collective = about.kind in (operators.Kind.COLLECTIVE, operators.Kind.REDUCE_SCATTER)
    by_rows = schema is not None and _BY_ROWS.fullmatch(schema.name) is not None
    by_rows = by_rows and not any(a.is_out for a in schema.arguments)
    return _Operator(about.written, is_collective, by_rows)


class Model(Protocol):
    @property
    def is_at_work(self) -> bool:
        """Whether the model is in forward or being moved, when new tensors are not state."""

    def measure_room(self) -> None: ...
    def stop_fetching(self) -> None: ...


class Watcher:
    def __init__(self, holdings: Holdings, model: Model) -> None:
        self.holdings = holdings
        self.gradients = Gradients(holdings)
        self._model = weakref.ref(model)
        #: Whether an optimizer has stepped since the latest pass began, and whether one is now.
        self.has_updated = self.is_updating = False
        #: Whether the latest update would have fitted without being split into parts.
        self.update_fits = False
        #: The bytes that list operators have made since the latest pass. Without splitting, all of
        #: them could be alive at once.
        self._listed_bytes = 0
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._before_update: set[int] = set()
        self._patches: patches.Patches | None = None
        weakref.finalize(self, _stop_if_idle).atexit = False

    @property
    def is_on(self) -> bool:
        return self._patches is not None

    def switch(self, on: bool) -> None:
        """Starts or stops the watching. Each thread is watched only once it has called this."""
        self._patches = _watch_optimizers() if on else None
        (_watchers.add if on else _watchers.discard)(self)
        _engine.handle_outside(_handle if _watchers else None, drawing.for_retry)
        if not on:
            with moving.unseen():
                self.gradients.watch([])
                self.holdings.homes.drop_spares()

    def begin_pass(self) -> None:
        holdings = self.holdings
        # A pass inside `step` is a closure, whose inputs may have been taken for state.
        if self.is_updating:
            holdings.forget_all_but(self._before_update)
        if self.has_updated:
            self.update_fits = self._listed_bytes <= holdings.slack_bytes
        self.has_updated = self.is_updating = False
        self._listed_bytes, holdings.slack_bytes = 0, float("inf")
        self.gradients.finish()
        holdings.busy.clear()
        holdings.homes.begin_pass()

    # --- Optimizers ---

    def trains_with(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._optimizers:
            trained = [
                p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]
            ]
            with private.no_torch_function():  # Master weights are known by their gradients.
                trained += [p.grad for p in trained if p.is_leaf and p.grad is not None]
            if not any(map(self.holdings.knows, survey.storages_of(trained))):
                return False
            self._optimizers.add(optimizer)
            self.follow_state(optimizer)
        return True

    def follow_state(self, optimizer: Optimizer) -> None:
        """Tracks state that was made while nothing watched, or was handed to the optimizer."""
        with moving.unseen():
            state = list(vars(optimizer).get("state", {}).values())
            self.holdings.adopt(trees.tensors_in(state, []))

    def begin_update(self) -> None:
        self.is_updating = True
        if private.backward_pass() < 0 and (model := self._model()) is not None:
            self._before_update = self.holdings.staying_ids()
            model.measure_room()
            self.switch(True)

    def end_update(self) -> None:
        self.is_updating = False
        with moving.unseen():
            self.holdings.send_rest()
            self.holdings.unload()

    # --- Operations ---

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        rows: list[slice] = []
        if _described(operator).goes_by_rows:
            with private.no_torch_function():
                rows = parts.split(args, self.holdings.part_bytes, is_operator=True)
        if len(rows) < 2:
            return self._run_whole(operator, args, kwargs)
        found = [self._run_whole(operator, tuple(parts.rows_of(args, r)), kwargs) for r in rows]
        return None if found[0] is None else [result for results in found for result in results]

    def _run_whole(self, operator: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        holdings, about = self.holdings, _described(operator)
        operands = _operands(args, kwargs)
        viewed = survey.storages_of(operands)
        written = survey.storages_of(_written(about, args, kwargs))
        for watcher in list(_watchers):  # One operation may take the gradients of several models.
            watcher._hand_over(viewed if about.is_collective else written, about.is_collective)
        if holdings.device.is_host:
            self._load(viewed, written)
        result = _engine.run_handled(operator, args, kwargs)
        if (model := self._model()) is not None and not model.is_at_work:
            made_bytes = self._follow(_engine.flatten(result), operands, viewed)
            self._listed_bytes += made_bytes * about.goes_by_rows
        return result

    def _hand_over(self, viewed: list[UntypedStorage], is_collective: bool) -> None:
        """Settles transfers of these storages before a write to them, or a collective."""
        if self.gradients.are_leaving(viewed):
            with moving.unseen():
                self.gradients.finish()
        if private.backward_pass() >= 0 and (model := self._model()) is not None:
            weights = [s for s in viewed if moving.storage_id(s) in self.holdings.weights]
            if any(home and not home.slot_address for home in map(writable_home, weights)):
                model.stop_fetching()
        if is_collective:
            self.holdings.busy.update(map(moving.storage_id, viewed))
            self.holdings.forget(viewed)

    def _load(self, viewed: list[UntypedStorage], written: list[UntypedStorage]) -> None:
        used = {
            home: any(storage is other for other in written)
            for storage in viewed
            if (home := writable_home(storage)) and home.kind is Kind.SHARED
            if not home.slot_address
        }
        if used:
            self.holdings.load(used, keeps_others=private.backward_pass() < 0)

    def _follow(
        self, results: list[Tensor], operands: list[Tensor], viewed: list[UntypedStorage]
    ) -> int:
        """Tracks the results that may be state, and returns their bytes.

        Outside an update, only a result as large as a tracked operand counts, such as an EMA.
        """
        holdings = self.holdings
        with private.no_torch_function():
            made = [t for t in results if not any(_views(t, storage) for storage in viewed)]
            if made and not self.is_updating:
                sources = [t for t in operands if any(map(holdings.knows, survey.storages_of([t])))]
                sizes = {tensor.numel() for tensor in sources}
                made = [tensor for tensor in made if tensor.numel() in sizes]
            followed = holdings.follow(made)
        if followed:
            with moving.unseen():
                holdings.make_room(followed)
        return sum(storage.nbytes() for storage in followed)


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _stop_if_idle() -> None:
    if not list(_watchers):
        _engine.handle_outside(None, drawing.for_retry)


def _stop_in_child() -> None:
    """A data loader's worker would otherwise run each of its operations through Python."""
    _watchers.clear()
    _stop_if_idle()


patches.after_fork(_stop_in_child)


def _views(tensor: Tensor, storage: UntypedStorage) -> bool:
    return any(storage is own for own in survey.storages_of([tensor]))


def _operands(args: tuple[Any, ...], kwargs: Kwargs) -> list[Tensor]:
    return _engine.flatten((*args, *kwargs.values()) if kwargs else args)


def _written(about: _Operator, args: tuple[Any, ...], kwargs: Kwargs) -> list[Tensor]:
    """A tensor that is given by keyword is nearly always `out=`."""
    return _operands(tuple(a for n, a in enumerate(args) if about.written >> n & 1), kwargs)


def _watcher_of(tensors: list[Tensor]) -> Watcher | None:
    watchers, viewed = list(_watchers), survey.storages_of(tensors)
    found = [w for w in watchers if any(map(w.holdings.knows, viewed))]
    return next(iter([w for w in watchers if w.is_updating] or found), None)


@private.untraced
def _handle(operator: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    watcher = None if private.is_in_backward_formula() else _watcher_of(_operands(args, kwargs))
    if watcher is None:
        return _engine.run_handled(operator, args, kwargs)
    return watcher.run(operator, args, kwargs)


# --- Optimizers ----------------------------------------------------------------------------------


def _watchers_of(optimizer: Optimizer) -> Iterator[Watcher]:
    return (watcher for watcher in list(_watchers) if watcher.trains_with(optimizer))


@private.untraced
def _before_step(optimizer: Optimizer, *_: object) -> None:
    for watcher in _watchers_of(optimizer):
        watcher.begin_update()


@private.untraced
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for watcher in _watchers_of(optimizer):
        watcher.has_updated = True
        if not watcher.is_updating:
            watcher.follow_state(optimizer)
        watcher.end_update()


def _loading(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def wrapper(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        watchers = list(_watchers_of(optimizer))
        try:
            for watcher in watchers:
                watcher.begin_update()
            load(optimizer, *args, **kwargs)
        finally:
            for watcher in watchers:
                watcher.follow_state(optimizer)
                watcher.end_update()

    return wrapper


def _in_parts(function: Callable[..., None]) -> Callable[..., None]:
    has_gaps = function.__name__.endswith("_adafactor")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return function(*args, **kwargs)
        watcher = _watcher_of(_engine.flatten(args))
        if watcher is None:
            return function(*args, **kwargs)
        holdings = watcher.holdings
        with moving.unseen():
            for each in list(_watchers):
                each.gradients.finish()
                each._hand_over(survey.storages_of(_engine.flatten(args[0])), is_collective=False)
            rows = parts.split(args, holdings.part_bytes, is_operator=False, has_gaps=has_gaps)
        if not rows:
            return function(*args, **kwargs)
        return parts.update(functools.partial(function, **kwargs), args, rows, holdings)

    return wrapper


@patches.shared
def _watch_optimizers(changes: patches.Patches) -> None:
    changes.add_step_hook("optimizer hooks", register_optimizer_step_pre_hook(_before_step).remove)
    changes.add_step_hook("optimizer hooks", register_optimizer_step_post_hook(_after_step).remove)
    changes.wrap("torch.optim.Optimizer.load_state_dict", _loading)
    # Adafactor's class gives "torch.optim" as its module.
    for name in {kind.__init__.__module__ for kind in Optimizer.__subclasses__()}:
        module = sys.modules.get(name) if name.startswith("torch.optim.") else None
        for function in filter(_UPDATE_FUNCTIONS.fullmatch, dir(module)):
            changes.wrap("torch.optim's update functions", _in_parts, module, function)
