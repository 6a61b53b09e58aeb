"""The state around a forward that a replay or a re-run needs back, and must leave as it was."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._devices.device import Device
from .._pytorch import private
from .random_state import RandomState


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
    """A snapshot of autocast's state, on the CPU and on one kind of device."""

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
        self,
        device: Device,
        contexts: Sequence[Callable[[], AbstractContextManager[Any]]],
        random_state: RandomState,
    ) -> None:
        self.device, self.random_state = device, random_state
        self._settings = KernelSettings([*device.kernel_settings, *private.ATTENTION_SETTINGS])
        self._attention_order = KernelSettings(())
        self._autocast = Autocast(device.autocast_type)
        self._default_device = private.default_device()
        self._variables = contextvars.copy_context()
        self._managers = [make() for make in contexts]

    def finish(self, drawn_from: frozenset[str] = frozenset()) -> None:
        """Forward has ended. Only now is the order known in which it tried attention's kernels."""
        self.random_state.finish(drawn_from)
        self._attention_order = KernelSettings(private.ATTENTION_ORDER)

    def run(self, function: Callable[[], Any]) -> Any:
        default_device = self._default_device or contextlib.nullcontext()
        with (
            self.random_state.imposed(),
            self._settings.imposed(),
            self._attention_order.imposed(),
            default_device,
        ):
            run = self._autocast.around(self._run_in_contexts)
            return self._variables.copy().run(run, function)

    def _run_in_contexts(self, function: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for manager in self._managers:
                stack.enter_context(_reusable(manager))
            return function()


def _reusable(manager: Any) -> AbstractContextManager[Any]:
    """A generator's context manager works once, and a retained graph re-runs the block again."""
    fresh: AbstractContextManager[Any] = getattr(manager, "_recreate_cm", lambda: manager)()
    return fresh
