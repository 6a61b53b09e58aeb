"""The state around a forward that a replay or a re-run needs back, and must leave as it was."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._devices.device import Device
from .._pytorch import checksums, private, storages

#: 624 words and a position.
_TWISTER_BYTES = 2500


class KernelSettings:
    """The values of some process-wide settings."""

    __slots__ = ("_settings", "_values")

    def __init__(self, settings: Sequence[private.Setting]) -> None:
        self._settings = settings
        self._values = [get() for get, _ in settings]

    def have_changed(self) -> bool:
        return self._values != [get() for get, _ in self._settings]

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (get, put), value in zip(self._settings, self._values, strict=True):
                if (present := get()) != value:
                    stack.callback(put, present)
                    put(value)
            yield


class Autocast:
    """As it is now, on the CPU and on one kind of device."""

    __slots__ = ("_caches_casts", "_states")

    def __init__(self, device_type: str) -> None:
        self._states = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device_type}
        ]
        self._caches_casts = torch.is_autocast_cache_enabled()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @private.eager
        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for kind, dtype, enabled in self._states:
                    stack.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
                return function(*args, **kwargs)

        return call


class GlobalState:
    """All that a block's Python is known to depend on, beyond its arguments."""

    def __init__(
        self, device: Device, contexts: Sequence[Callable[[], AbstractContextManager[Any]]]
    ) -> None:
        self._device_generator = device.generator()
        self._generators = {torch.default_generator, self._device_generator}
        self._random_states = [(put, get()) for get, put in self._random_sources()]
        self._settings = KernelSettings([*device.kernel_settings, *private.ATTENTION_SETTINGS])
        self._autocast = Autocast(device.autocast_type)
        self._default_device = private.default_device()
        self._variables = contextvars.copy_context()
        self._managers = [make() for make in contexts]

    def _random_sources(self) -> list[private.Setting]:
        sources: list[private.Setting] = [
            (lambda: _shared(random, random.getstate()), random.setstate)
        ]
        for generator in filter(None, self._generators):
            sources.append((functools.partial(_state_of, generator), generator.set_state))  # type: ignore[arg-type]
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is not None:
            sources.append((functools.partial(_numpy_state, numpy_random), numpy_random.set_state))
        return sources

    def rewind(self) -> None:
        for put, state in self._random_states:
            put(state)

    def run(self, function: Callable[[], Any]) -> tuple[Any, int]:
        """Also returns a checksum of the state in which that left the device's generator."""
        with contextlib.ExitStack() as stack:
            for get, put in self._random_sources():
                stack.callback(put, get())
            self.rewind()
            stack.enter_context(self._settings.imposed())
            if self._default_device is not None:
                stack.enter_context(self._default_device)
            run = self._autocast.around(self._run_in_contexts)
            result = self._variables.copy().run(run, function)
            generator = self._device_generator
            return result, 0 if generator is None else checksums.fingerprint(generator.get_state())

    def _run_in_contexts(self, function: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for manager in self._managers:
                stack.enter_context(_reusable(manager))
            return function()


_latest_states: dict[object, Any] = {}


def _shared(source: object, state: Any) -> Any:
    """A random state takes 5 to 24 KiB and seldom changes, so calls share one that is equal."""
    latest = _latest_states.get(source)
    if isinstance(state, Tensor) and latest is not None:
        is_same = storages.is_same_memory(latest.untyped_storage(), state.untyped_storage())
    else:
        is_same = latest is not None and state == latest
    if not is_same:
        _latest_states[source] = latest = state
    return latest


def _state_of(generator: torch.Generator) -> Any:
    return _shared(generator, generator.get_state())


def _numpy_state(numpy_random: Any) -> Any:
    """`get_state` takes as long as recording ten operations, so it is asked only after a change."""
    bits = numpy_random.mtrand._rand._bit_generator
    if not isinstance(bits, numpy_random.MT19937):
        return numpy_random.get_state(legacy=False)
    words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    latest_words, state = _latest_states.get(numpy_random, (None, None))
    # A spare normal number is handed out with no change to the words.
    if words != latest_words or state["has_gauss"]:
        state = numpy_random.get_state(legacy=False)
        _latest_states[numpy_random] = words, state
    return state


def _reusable(manager: Any) -> AbstractContextManager[Any]:
    """A generator's context manager works once, and a retained graph re-runs the block again."""
    fresh: AbstractContextManager[Any] = getattr(manager, "_recreate_cm", lambda: manager)()
    return fresh
