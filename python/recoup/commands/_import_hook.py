"""Acts on a module once someone imports it, so that a script still imports in its own order."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    """Calls `action` with the module `name`: now if it is loaded, or else as soon as it is.

    If one of recoup's modules imports `name`, the action waits until that module is fully loaded.
    """
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Importing(threading.local):
    def __init__(self) -> None:
        self.is_searching = False
        #: How many of recoup's own modules are being imported.
        self.depth = 0
        self.due: list[tuple[Action, ModuleType]] = []


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}
        self._thread = _Importing()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._thread.is_searching or not (fullname in self.actions or _is_ours(fullname)):
            return None
        self._thread.is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._thread.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        thread, name = self._thread, module.__name__
        thread.depth += _is_ours(name)
        try:
            loader.exec_module(module)
        finally:
            thread.depth -= _is_ours(name)
        thread.due += [(action, module) for action in self.actions.pop(name, ())]
        while thread.due and not thread.depth:
            action, imported = thread.due.pop(0)
            action(imported)


class _Loader:
    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks and `inspect` ask a module's loader for its source.
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def _is_ours(name: str) -> bool:
    return name.startswith("recoup.")


_finder = _Finder()
