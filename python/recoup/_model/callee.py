"""What can be told of a checkpointed function without calling it."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._pytorch.wrappers import unwrap

_CALLS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
#: How many closures, partials and lists deep a module is looked for.
_DEPTH = 4


class Callee:
    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        found = (unwrap(m) for root in (function, *args) for m in _modules_in(root, _DEPTH))
        #: The modules that the function can reach, without their wrappers.
        self.modules = list({id(module): module for module in found}.values())
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        #: Identifies the function across steps, though bound methods and closures are made anew.
        self.key: object = code or type(function)
        self.name: str = getattr(function, "__qualname__", type(function).__name__)
        #: Whether the function is known to do nothing but call its one module.
        self.only_calls = len(self.modules) == 1 and (
            isinstance(function, nn.Module)
            or (isinstance(function, types.MethodType) and _is_the_call(function))
            or (code is not None and not code.co_names and _holds_only_modules(function))
        )


def _is_the_call(method: types.MethodType) -> bool:
    """Whether `method` is the module's own call. The class's `forward` skips instance patches."""
    owner = method.__self__
    return isinstance(owner, nn.Module) and any(method == getattr(owner, n) for n in _CALLS)


def _holds_only_modules(function: Any) -> bool:
    return not any(callable(v) and not isinstance(v, nn.Module) for v in _captured(function))


def _modules_in(value: Any, depth: int) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth:
        for part in _parts(value):
            yield from _modules_in(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in _global_names(value.__code__))
        return [*_captured(value), *(found for found in named if isinstance(found, nn.Module))]
    if isinstance(value, (list, tuple)) and value and callable(value[0]):
        return list(value)
    return []


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]


def _captured(function: Any) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that has not been assigned yet.
            values.append(cell.cell_contents)
    return values
