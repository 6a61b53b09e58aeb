"""Instance attributes that can be taken back, and that copies and pickles of a module never see."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch import nn

from .._pytorch import private

_ABSENT: Any = object()
_REPLICATE, _PREPARE_SCRIPT = "_replicate_for_data_parallel", "__prepare_scriptable__"


class Patch:
    """Sets `module.name` to `value` until `undo`. It does not keep the module alive."""

    def __init__(self, module: nn.Module, name: str, value: object) -> None:
        self.name = name
        self.value = value
        self._module = weakref.ref(module)
        self._shadowed = vars(module).get(name, _ABSENT)
        self._patches = _Patches.of(module)
        self._patches.live.append(self)
        vars(module)[name] = value

    @property
    def previous(self) -> Any:
        """What lookup gives without this patch, or None.

        Read it at each use: it changes when a patch underneath is undone.
        """
        if self._shadowed is not _ABSENT:
            return self._shadowed
        # Bound anew each time, since a stored method would tie the module into a reference cycle.
        module = self._module()
        for base in type(module).__mro__:
            found = vars(base).get(self.name, _ABSENT)
            if found is not _ABSENT:
                return found.__get__(module, type(module)) if hasattr(found, "__get__") else found
        return None

    @property
    def in_place(self) -> bool:
        """Whether the attribute still is what this patch set."""
        module = self._module()
        return module is not None and vars(module).get(self.name, _ABSENT) is self.value

    def undo(self) -> None:
        """Restores the attribute, unless someone has wrapped or replaced it since."""
        module, live = self._module(), self._patches.live
        if module is None or self not in live:
            return
        above = next((p for p in live[live.index(self) + 1 :] if p.name == self.name), None)
        if above is None:
            self._lift(vars(module))
        elif above._shadowed is self.value:
            above._shadowed = self._shadowed
        live.remove(self)
        if not live:
            self._patches.uninstall(vars(module))

    def _lift(self, attributes: dict[str, Any]) -> None:
        if attributes.get(self.name, _ABSENT) is self.value:
            _restore(attributes, self.name, self._shadowed)


class _Patches:
    """A module's live patches. It stands in for the module's `__getstate__`, which hides them."""

    def __init__(self, module: nn.Module) -> None:
        self.live: list[Patch] = []
        self._module = weakref.ref(module)
        hooks: dict[str, object] = {"__getstate__": self, _REPLICATE: self._replicate}
        if not hasattr(module, _PREPARE_SCRIPT):
            hooks[_PREPARE_SCRIPT] = self._prepare_script
        if hasattr(type(module), "__deepcopy__"):
            hooks["__deepcopy__"] = self._deep_copy
        self._shadowed = {name: vars(module).get(name, _ABSENT) for name in hooks}
        vars(module).update(hooks)

    @staticmethod
    def of(module: nn.Module) -> _Patches:
        found = vars(module).get("__getstate__")
        is_own = isinstance(found, _Patches) and found._module() is module
        return found if found is not None and is_own else _Patches(module)

    def uninstall(self, attributes: dict[str, Any]) -> None:
        for name, shadowed in self._shadowed.items():
            _restore(attributes, name, shadowed)

    def __call__(self) -> object:
        module: Any = self._module()
        own = self._shadowed["__getstate__"]
        state = module.__class__.__getstate__(module) if own is _ABSENT else own()
        return self._without_patches(state) if isinstance(state, dict) else state

    def _deep_copy(self, memo: dict[int, object]) -> object:
        """A class's own `__deepcopy__`, such as a parametrized module's, reads `__dict__`."""
        module: Any = self._module()
        patched = module.__dict__
        object.__setattr__(module, "__dict__", self._without_patches(patched))
        try:
            return module.__deepcopy__(memo)
        finally:
            object.__setattr__(module, "__dict__", patched)

    def _replicate(self) -> nn.Module:
        """`nn.DataParallel` copies `__dict__`, whose patches would run the original module."""
        module: Any = self._module()
        replica: nn.Module = getattr(type(module), _REPLICATE)(module)
        object.__setattr__(replica, "__dict__", self._without_patches(vars(replica)))
        return replica

    def _prepare_script(self) -> nn.Module | None:
        """TorchScript needs the source of each `forward`, so it gets modules without patches.

        If a parent is being scripted, returns the module itself: a copy would replace the child.
        """
        return _shallow_tree(self._module()) if private.is_scripting_root() else self._module()

    def _without_patches(self, attributes: dict[str, Any]) -> dict[str, Any]:
        plain = dict(attributes)
        for patch in reversed(self.live):
            patch._lift(plain)
            if patch.name == "forward":
                # Libraries that wrap `forward` keep the one they found under another name.
                plain.update({k: patch.previous for k, v in plain.items() if v is patch.value})
        self.uninstall(plain)
        return plain


def _shallow_tree(module: nn.Module | None) -> nn.Module | None:
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    made = copy.copy(module)
    children = private.children(module)
    private.set_children(made, {name: _shallow_tree(child) for name, child in children.items()})
    return made


def _restore(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
