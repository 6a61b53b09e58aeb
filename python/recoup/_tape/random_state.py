"""The process's generators as a forward found them.

Rewinding a generator makes every other thread that draws from it repeat its numbers, as a data
loader's would its samples. So if there are other threads, only the generators that forward has used
are rewound.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._pytorch import storages
from .executed import Executed

#: The modules that have a global generator.
MODULES = frozenset({"random", "numpy.random"})
#: PyTorch's generators. That of the block's device is always rewound, as by PyTorch's checkpoint.
_DEVICE, _HOST = "device", "host"
#: 624 words and a position.
_TWISTER_BYTES = 2500
#: Each generator's latest state. A state takes 5 to 24 KiB and seldom changes, so calls share one
#: object until it does.
_latest: dict[object, tuple[Any, Any]] = {}


class _Source(NamedTuple):
    #: One of `MODULES`, or else `_DEVICE` or `_HOST`.
    module: str
    get: Callable[[], Any]
    put: Callable[[Any], object]


class RandomState:
    def __init__(self, sources: list[_Source]) -> None:
        self._states = [(source, source.get()) for source in sources]
        self._in_doubt: list[tuple[_Source, Any]] = []

    def has_moved(self) -> bool:
        return any(source.get() is not state for source, state in self._states)

    def finish(self, drawn_from: frozenset[str] = frozenset()) -> None:
        """Forward has ended. `drawn_from` are the modules that its code is known to use."""
        if threading.active_count() == 1:
            return
        states, self._states = self._states, []
        for source, state in states:
            # A generator that has not moved may have been drawn from, as under `fork_rng`.
            is_own = source.module in (_DEVICE, *drawn_from) or (
                source.module == _HOST and source.get() is not state
            )
            (self._states if is_own else self._in_doubt).append((source, state))

    def claim_doubtful(self) -> frozenset[str]:
        """After a re-run has differed: adds and names the generators that `finish` left out."""
        claimed, self._in_doubt = self._in_doubt, []
        self._states += claimed
        return frozenset(source.module for source, _ in claimed)

    def rewind(self) -> None:
        for source, state in self._states:
            source.put(state)

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for source, _ in self._states:
                stack.callback(source.put, source.get())
            self.rewind()
            yield


def torch_sources(device_generator: torch.Generator | None) -> list[_Source]:
    generators = {torch.default_generator: _HOST, device_generator: _DEVICE}
    return [
        _Source(name, functools.partial(_torch_state, generator), generator.set_state)
        for generator, name in generators.items()
        if generator is not None
    ]


def python_sources(modules: frozenset[str] = MODULES) -> list[_Source]:
    sources = [_Source("random", _python_state, random.setstate)] if "random" in modules else []
    if "numpy.random" in modules and (module := sys.modules.get("numpy.random")) is not None:
        get = functools.partial(_numpy_state, module)
        sources.append(_Source("numpy.random", get, module.set_state))
    return sources


def modules_used_by(executed: Executed) -> frozenset[str]:
    """The members of `MODULES` whose global generator the executed code refers to."""
    numpy, numpy_random = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    owners = {id(random): "random", id(vars(random)["_inst"]): "random"}
    if numpy_random is not None:
        owners |= dict.fromkeys(map(id, (numpy_random, numpy_random.mtrand._rand)), "numpy.random")
    used = set()
    for names, table in executed.names():
        # `random`'s own code serves private generators too, under the same names.
        if table is vars(random):
            continue
        for value in (table[name] for name in names if name in table):
            is_method = type(value) in (type(random.random), type(random.uniform))
            used.add(owners.get(id(value.__self__ if is_method else value)))
            used.add("numpy.random" if value is numpy and "random" in names else None)
    return MODULES & used


def is_private_generator(value: object) -> bool:
    """Whether it is a generator of `random` or numpy that no re-run rewinds."""
    module = sys.modules.get("numpy.random")
    if module is not None and isinstance(value, (module.Generator, module.RandomState)):
        return value is not module.mtrand._rand
    return isinstance(value, random.Random) and value is not vars(random)["_inst"]


def names_private_generator(executed: Executed) -> bool:
    named = (table.get(name) for names, table in executed.names() for name in names)
    return any(map(is_private_generator, named))


def _torch_state(generator: torch.Generator) -> Any:
    state = generator.get_state()
    memory, latest = _latest.get(generator, (None, None))
    if memory is None or not storages.is_same_memory(memory, state.untyped_storage()):
        _latest[generator] = state.untyped_storage(), (latest := state)
    return latest


def _python_state() -> Any:
    state = random.getstate()
    return _shared(random, state, state)


@functools.cache
def _is_laid_out_as_known(twister: Any) -> bool:
    probe = twister(0)
    probe.random_raw(3)
    state = probe.state["state"]
    expected: bytes = state["key"].tobytes() + bytes(ctypes.c_int(state["pos"]))
    return ctypes.string_at(probe.ctypes.state_address, _TWISTER_BYTES) == expected


def _numpy_state(module: Any) -> Any:
    """`get_state` takes as long as recording ten operations, so it is asked only after a change."""
    bits = module.mtrand._rand._bit_generator
    if not (isinstance(bits, module.MT19937) and _is_laid_out_as_known(module.MT19937)):
        state = module.get_state(legacy=False)
        return _shared(module, repr(state), state)
    words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    key, state = _latest.get(module, (None, None))
    # numpy hands out a cached Gaussian without changing the words, so that case is read anew.
    if key != (words, False):
        state = module.get_state(legacy=False)
        state = _shared(module, (words, bool(state["has_gauss"])), state)
    return state


def _shared(source: object, key: object, state: Any) -> Any:
    if _latest.get(source, (None,))[0] != key:
        _latest[source] = key, state
    return _latest[source][1]
