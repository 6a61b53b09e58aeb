"""Tells when an unmodified script has finished a backward pass, or an optimizer's step."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._pytorch import private


class TrainingEvents:
    def __init__(
        self, after_backward: Callable[[], None], after_update: Callable[[int], None]
    ) -> None:
        """`after_update` gets the optimizer's `id`, once for all steps inside one backward."""
        self._after_backward = after_backward
        self._after_update = after_update
        self._stepped_in_backward: int | None = None
        self._has_searched = False
        #: As of the first backward pass. A script may also update its weights by hand.
        self.has_optimizer = False

    def begin(self) -> None:
        hook = private.eager(lambda optimizer, *_: self._note_step(id(optimizer)))
        register_optimizer_step_post_hook(hook)
        torch.autograd.backward = _followed_by(torch.autograd.backward, self._note_backward)

    @private.untraced
    def _note_backward(self) -> None:
        if private.backward_pass() >= 0:  # A reentrant checkpoint's nested backward.
            return
        if not self._has_searched:
            self._has_searched = True
            for value in gc.get_objects():
                if issubclass(type(value), Optimizer):
                    self.has_optimizer = True
                    if "step" in vars(value):
                        self._follow_own_step(value)
        optimizer_id, self._stepped_in_backward = self._stepped_in_backward, None
        self._after_backward()
        if optimizer_id is not None:
            self._after_update(optimizer_id)

    def _follow_own_step(self, optimizer: Optimizer) -> None:
        """A `step` that has been replaced on the instance, as OneTrainer's is, runs no hooks."""
        step, note = vars(optimizer)["step"], functools.partial(self._note_step, id(optimizer))
        if isinstance(step, types.MethodType):  # A scheduler that comes later needs `__func__`.
            step = types.MethodType(_followed_by(step.__func__, note), step.__self__)
        else:
            step = _followed_by(step, note)
        vars(optimizer)["step"] = step

    @private.untraced
    def _note_step(self, optimizer_id: int) -> None:
        if private.backward_pass() >= 0:
            self._stepped_in_backward = optimizer_id
        else:
            self._after_update(optimizer_id)


def _followed_by(function: Callable[..., Any], note: Callable[[], None]) -> Callable[..., Any]:
    @private.eager
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note()
        return result

    return call
