"""Finds the models of a program that has not named them. Each search walks the whole heap."""

from __future__ import annotations

import gc
import itertools

from torch import nn

from .._pytorch.checkpointing import modules_in_forward
from .._pytorch.wrappers import unwrap
from .callee import Callee

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def model_around(part: nn.Module) -> nn.Module:
    """The model whose forward `part` is about to run in, or else the owner of its list.

    A pipeline or a training harness may hold the model, with text encoders and VAEs beside it.
    Such a holder counts as the model only if the holder's own forward is running.
    """
    parents, running = _parents(), {id(unwrap(module)) for module in modules_in_forward()}
    if id(part) not in parents and id(part) not in running and isinstance(part, _LISTS):
        part = next(part.children(), part)  # A slice of a list is a new module.
    model, path = part, {id(part)}
    while True:
        is_called = model is part or id(unwrap(model)) in running
        holders = [holder for holder in parents.get(id(model), ()) if id(holder) not in path]
        holders = [holder for holder in holders if not _borrows(holder, parents)]
        holder = next((h for h in holders if is_called and id(h) in running), None)
        if holder is None:
            holder = next((h for h in holders if _belongs_to(model, h, parents)), None)
        if holder is None:
            return unwrap(model)
        if isinstance(holder, _LISTS) or unwrap(holder) is not holder:
            part = holder if is_called else part
        model = holder
        path.add(id(holder))


def modules_served_by(module: nn.Module) -> list[nn.Module]:
    """`module` itself, unless it is only a helper that calls parts of a model.

    A helper has no weights of its own. It holds a block's `forward`, as OneTrainer's do, or it
    stands outside the model and holds the block itself.
    """
    if children := list(module.children()):
        return list(map(unwrap, children)) if _borrows(module, _parents()) else [module]
    reached = [] if _has_own_weights(module) else Callee(None, tuple(vars(module).values())).modules
    return [part for part in reached if part is not module] or [module]


def owner_of_list(block: nn.Module, model: nn.Module) -> nn.Module:
    """The innermost module of `model` that holds `block`, and is neither a list nor a wrapper."""
    owners = [m for m in model.modules() if not isinstance(m, _LISTS) and unwrap(m) is m]
    holders = (
        m for m in reversed(owners) if m is not block and any(p is block for p in m.modules())
    )
    return next(holders, model)


def outermost_modules() -> list[nn.Module]:
    parents = _parents()
    return [module for module in _all_modules() if id(module) not in parents]


def _belongs_to(module: nn.Module, holder: nn.Module, parents: dict[int, list[nn.Module]]) -> bool:
    """Whether `module` is just a part of `holder`, even if `holder` is not running."""
    if isinstance(holder, _LISTS):
        return id(holder) in parents
    return isinstance(module, (nn.ModuleList, nn.ModuleDict)) or unwrap(holder) is not holder


def _borrows(module: nn.Module, parents: dict[int, list[nn.Module]]) -> bool:
    """Whether `module` has no parent or weights, and its children belong to its callers."""
    if id(module) in parents or isinstance(module, _LISTS) or _has_own_weights(module):
        return False
    running = modules_in_forward()
    if all(each is not module for each in running):  # It may be a harness around the model.
        running = [each for each in running if all(each is not part for part in module.modules())]
    callers = itertools.takewhile(lambda each: each is not module, reversed(running))
    lent = {id(part) for caller in callers for part in caller.modules()}
    return all(id(child) in lent for child in module.children())


def _has_own_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _parents() -> dict[int, list[nn.Module]]:
    parents: dict[int, list[nn.Module]] = {}
    for module in _all_modules():
        for child in module.children():
            parents.setdefault(id(child), []).append(module)
    return parents


def _all_modules() -> list[nn.Module]:
    """Every module in the process, except any whose `nn.Module.__init__` has not run yet."""
    found = (value for value in gc.get_objects() if issubclass(type(value), nn.Module))
    return [module for module in found if hasattr(module, "_modules")]
