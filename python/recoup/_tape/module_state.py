"""The state that a block may change. A re-run starts from forward's state, and is then undone."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import private, storages, subclasses

#: The most that is copied, or kept alive, for one tensor.
MOST_STATE_BYTES = 1 << 20

_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype})
_MOST_OBJECTS = 1024
_CONTAINERS = (list, dict, set)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def is_small(tensor: Tensor, most_bytes: int) -> bool:
    return storages.is_strided(tensor) and tensor.untyped_storage().nbytes() <= most_bytes


class ModuleState:
    """The attributes of a block's modules: `training`, an adapter's scale, a counter, a cache.

    It also covers the objects among the block's arguments, such as a key-value cache.
    """

    def __init__(self, block: nn.Module | None, arguments: Any) -> None:
        modules = [] if block is None else list(block.modules())
        self._tables = [vars(module) for module in modules]
        self._tables += [buffers for buffers in map(private.own_buffers, modules) if buffers]
        self._values = [
            (table, name, value)
            for table in self._tables
            for name in table.keys() - _MODULE_INTERNALS
            if type(value := table[name]) in _SCALARS or _is_light(value)
        ]
        self._contents = [
            (container, container.copy())
            for container in self._containers()
            if not container or all(map(_is_light, _members(container)))
        ]
        self._contents += [(c, c.copy()) for c in _containers_within(arguments)]
        # By their names, so that a parameter which is replaced does not stay alive.
        self._flags = [
            (table, name, parameter.requires_grad)
            for table in map(private.own_parameters, modules)
            for name, parameter in table.items()
            if isinstance(parameter, nn.Parameter)
        ]

    def _containers(self) -> list[Any]:
        return [
            table[name]
            for table in self._tables
            for name in table.keys() - _MODULE_INTERNALS
            if type(table[name]) in _CONTAINERS
        ]

    def forget_unchanged(self) -> bool:
        """Returns whether anything has changed."""
        self._values = [(t, name, v) for t, name, v in self._values if t.get(name, t) is not v]
        self._contents = [pair for pair in self._contents if not _have_same_members(*pair)]
        return bool(self._values or self._contents)

    def put_back(self) -> None:
        for table, name, value in self._values:
            table[name] = value
        for container, contents in self._contents:
            _refill(container, contents)

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        containers = [*self._tables, *self._containers(), *(c for c, _ in self._contents)]
        present = [(c, c.copy()) for c in {id(c): c for c in containers}.values()]
        flags = [(table.get(name), flag) for table, name, flag in self._flags]
        toggled = [(p, f) for p, f in flags if isinstance(p, nn.Parameter) and p.requires_grad != f]
        try:
            self.put_back()
            for parameter, flag in toggled:
                parameter.requires_grad = flag
            yield
        finally:
            for parameter, flag in toggled:
                parameter.requires_grad = not flag
            for container, contents in present:
                _refill(container, contents)


class TensorState:
    """The bytes of small tensors, and the states of generators, before the block changed them."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._storages: dict[object, tuple[Tensor, Tensor]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        for tensor in tensors:
            self.add(tensor)

    def covers(self, tensor: Tensor) -> bool:
        return storages.is_strided(tensor) and tensor.untyped_storage() in self._storages

    def add(self, tensor: Tensor) -> None:
        if not self.covers(tensor):
            with private.no_dispatch():
                # These bytes have a version counter of their own, so autograd sees no write.
                memory = storages.storage_bytes(tensor)
                self._storages[tensor.untyped_storage()] = (memory, memory.clone())

    def forget_unchanged(self) -> bool:
        """Returns whether any tensor has been written to. This waits for a GPU."""
        with private.no_dispatch():
            changed = [pair for pair in self._pairs() if not torch.equal(*pair)]
        self._storages = {pair[0].untyped_storage(): pair for pair in changed}
        return bool(changed)

    def add_generator(self, generator: torch.Generator) -> None:
        self._generators.append((generator, generator.get_state()))

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Skips storages that have been resized since, because other code manages those."""
        return [
            pair for storage, pair in self._storages.items() if _nbytes(storage) == len(pair[1])
        ]

    def put_back(self) -> None:
        for memory, before in self._pairs():
            memory.copy_(before)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        pairs = self._pairs()
        present = [memory.clone() for memory, _ in pairs]
        states = [generator.get_state() for generator, _ in self._generators]
        try:
            self.put_back()
            yield
        finally:
            for (memory, _), after in zip(pairs, present, strict=True):
                memory.copy_(after)
            for (generator, _), state in zip(self._generators, states, strict=True):
                generator.set_state(state)


class OwnState:
    """A module's attributes and small buffers, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = ModuleState(module, None)
        self._buffers = TensorState(small_buffers(module))

    def forget_unchanged(self) -> bool:
        """Returns whether anything has changed."""
        return self._attributes.forget_unchanged() | self._buffers.forget_unchanged()

    def put_back(self) -> None:
        self._attributes.put_back()
        self._buffers.put_back()

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        with self._attributes.imposed(), self._buffers.imposed():
            yield


def small_buffers(*modules: nn.Module) -> list[Tensor]:
    buffers = subclasses.plain_leaves_of([b for module in modules for b in module.buffers()])
    return [buffer for buffer in buffers if is_small(buffer, MOST_STATE_BYTES)]


def _containers_within(arguments: Any) -> list[Any]:
    """The `__dict__`s, lists, dicts and sets that can be reached from `arguments`."""
    found: list[Any] = []
    seen: set[int] = set()
    queue = collections.deque([arguments])
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if type(value) in _SCALARS or id(value) in seen or isinstance(value, Tensor):
            continue
        seen.add(id(value))
        if isinstance(value, (tuple, *_CONTAINERS)):
            queue.extend(_members(value))
            found += [value] if type(value) in _CONTAINERS else []
        elif not callable(value) and not isinstance(value, types.ModuleType):
            queue.append(getattr(value, "__dict__", None))
    return found


def _nbytes(storage: Any) -> int:
    return int(storage.nbytes())


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_light(value: Any) -> bool:
    """Whether remembering it keeps nothing large alive."""
    kind = type(value)
    if kind is Tensor:
        return (
            storages.is_strided(value)
            and not value.requires_grad
            and 0 < value.untyped_storage().nbytes() <= MOST_STATE_BYTES
        )
    if kind is tuple or kind in _CONTAINERS:
        return all(type(member) in _SCALARS for member in _members(value))
    return kind in _SCALARS


def _have_same_members(container: Any, contents: Any) -> bool:
    if len(container) != len(contents) or not all(map(is_, container, contents)):
        return False
    return not isinstance(container, dict) or all(map(is_, container.values(), contents.values()))


def _refill(container: Any, contents: Any) -> None:
    if _have_same_members(container, contents):
        return
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container.intersection_update(contents)
        container.update(contents)
    else:
        # Never empty in between: it may be a module's `__dict__`.
        container.update(contents)
        for key in container.keys() - contents.keys():
            del container[key]
