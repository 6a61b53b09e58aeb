"""One call of a checkpointing function, whichever library's it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from .._pytorch import checkpointing, private
from .._pytorch.trees import Arguments

Function = Callable[..., Any]
Context = AbstractContextManager[Any]
ContextFunction = Callable[[], tuple[Context, Context]]


@dataclass
class Request:
    function: Function
    arguments: Arguments
    #: Has the library checkpoint a function on these arguments. None for `recoup.checkpoint`.
    fall_back: Callable[[Function], Any] | None
    is_reentrant: bool = False
    context_fn: ContextFunction | None = None
    #: Whether what the library saved would leave the device.
    offloads: bool = False
    #: Whether the library would run the function again in backward.
    reruns: bool = True


class Contexts:
    """What a `context_fn` asks for: one context around forward, and one around a re-run."""

    def __init__(self, context_fn: ContextFunction | None) -> None:
        self._context_fn = context_fn
        self._pair = None if context_fn is None else context_fn()
        # Selective checkpointing's contexts would cache tensors outside the budget, so drop them.
        if self._pair is not None and checkpointing.is_selective(self._pair[0]):
            self._context_fn = self._pair = None
        self._unused = [] if self._pair is None else [self._pair[1]]

    def in_forward(self, function: Function) -> Function:
        pair = self._pair
        return function if pair is None else functools.partial(_call_in, lambda: pair[0], function)

    def in_rerun(self, function: Function) -> Function:
        if self._pair is None:
            return function
        return functools.partial(_call_in, self._next_for_rerun, function)

    def _next_for_rerun(self) -> Context:
        """Most contexts can be entered only once."""
        assert self._context_fn is not None
        return self._unused.pop() if self._unused else self._context_fn()[1]


@private.eager
def _call_in(
    context: Callable[[], Context], function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    with context():
        return function(*args, **kwargs)
