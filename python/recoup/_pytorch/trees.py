"""Finds the tensors in arguments and results, and puts others in their place."""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: The `id` of each container around the one at hand, so that a link to a parent is not followed.
_Path = tuple[int, ...]


def tensors_in(tree: Any, found: list[Tensor], path: _Path = ()) -> list[Tensor]:
    """Appends them to `found`, in the order in which `rebuild` visits them."""
    if isinstance(tree, Tensor):
        found.append(tree)
    elif tree is not None and (items := _items_of(tree)) and id(tree) not in path:
        path = (*path, id(tree))
        for item in items:
            tensors_in(item, found, path)
    return found


def rebuild(tree: Any, kind: type, replace: Callable[[Any], Any], path: _Path = ()) -> Any:
    """New containers of the same types, with `replace(leaf)` for each leaf of type `kind`."""
    if isinstance(tree, kind):
        return replace(tree)
    if (items := _items_of(tree)) is None or id(tree) in path:
        return tree
    path = (*path, id(tree))
    new = [rebuild(item, kind, replace, path) for item in items]
    if type(tree) is dict:
        return dict(zip(tree, new, strict=True))
    if type(tree) in (list, tuple):
        return type(tree)(new)
    if not isinstance(tree, (tuple, list, dict)):
        return _record_with(tree, new)
    return tree if all(map(operator.is_, new, items)) else _subclass_with(tree, items, new)


def _items_of(tree: Any) -> Any:
    """None for what is no container."""
    if isinstance(tree, (tuple, list)):
        return tree
    if isinstance(tree, dict):
        return tree.values()
    if hasattr(type(tree), "__dataclass_fields__"):
        return [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    return None


def _record_with(tree: Any, items: list[Any]) -> Any:
    record = copy.copy(tree)
    for field, item in zip(dataclasses.fields(tree), items, strict=True):
        object.__setattr__(record, field.name, item)
    return record


def _subclass_with(tree: Any, old: Any, new: list[Any]) -> Any:
    """Calls none of the subclass's methods: it may take other arguments, or be read-only."""
    kind = type(tree)
    made: Any
    if isinstance(tree, tuple):
        is_struct = hasattr(kind, "n_sequence_fields")  # Such as the result of `torch.max`.
        made = kind(new) if is_struct else tuple.__new__(kind, new)
    elif isinstance(tree, list):
        list.extend(made := list.__new__(kind), new)
    else:
        base: Any = collections.OrderedDict if isinstance(tree, collections.OrderedDict) else dict
        made = base.__new__(kind)
        for key, item in zip(tree, new, strict=True):
            base.__setitem__(made, key, item)
        if isinstance(tree, collections.defaultdict):
            made.default_factory = tree.default_factory
    # transformers' outputs have each item as an attribute too.
    replaced = dict(zip(map(id, old), new, strict=True))
    for name, value in getattr(tree, "__dict__", {}).items():
        vars(made)[name] = replaced.get(id(value), value)
    return made
