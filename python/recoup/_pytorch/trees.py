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
#: Anything nested deeper is taken for a linked list, such as a history, and is not searched.
_MOST_DEPTH = 32


def tensors_in(
    tree: Any, found: list[Tensor], seen: set[int] | None = None, depth: int = 0
) -> list[Tensor]:
    """Appends the tensors to `found` in `rebuild`'s order. Each container is entered once."""
    if isinstance(tree, Tensor):
        found.append(tree)
    elif tree is not None and (items := _items_of(tree)) and depth < _MOST_DEPTH:
        seen = seen or set()
        if id(tree) not in seen:
            seen.add(id(tree))
            for item in items:
                tensors_in(item, found, seen, depth + 1)
    return found


def leaves_of(tree: Any) -> list[Any]:
    leaves, pending, seen = [], [tree], set()
    while pending:
        if (items := _items_of(node := pending.pop())) is None:
            leaves.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            pending += items
    return leaves


def rebuild(
    tree: Any,
    kind: type,
    replace: Callable[[Any], Any],
    made: dict[int, Any] | None = None,
    depth: int = 0,
) -> Any:
    """New containers of the same types, with `replace(leaf)` for each leaf of type `kind`."""
    if isinstance(tree, kind):
        return replace(tree)
    if (items := _items_of(tree)) is None or depth >= _MOST_DEPTH:
        return tree
    made = made or {}
    if id(tree) not in made:
        made[id(tree)] = tree  # In a cycle, a child's link to its parent gets the original.
        new = [rebuild(item, kind, replace, made, depth + 1) for item in items]
        made[id(tree)] = _container_with(tree, items, new)
    return made[id(tree)]


def _container_with(tree: Any, items: Any, new: list[Any]) -> Any:
    if type(tree) is dict:
        return dict(zip(tree, new, strict=True))
    if type(tree) in (list, tuple):
        return type(tree)(new)
    if not isinstance(tree, (tuple, list, dict)):
        return _record_with(tree, new)
    return tree if all(map(operator.is_, new, items)) else _subclass_with(tree, items, new)


def _items_of(tree: Any) -> Any:
    """A container's items, or None if `tree` is not a container."""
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
