"""Lets `recoup run` reach a model that is moved to the GPU before its checkpointing is enabled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._pytorch import moving
from .._weights.moves import overfills_target
from ..blocks import blocks_by_structure
from ..handle import handle_of

_ENABLERS = ("enable_gradient_checkpointing", "gradient_checkpointing_enable")


def before_large_moves(
    manage: Callable[[nn.Module], None], *, only_if_trained: bool = False
) -> None:
    """Calls `manage(model)` just before a model with blocks is moved to a GPU that is too small.

    A model that fits can wait, since its weights can still be sent home later. `only_if_trained`
    also skips fully frozen modules, such as a text encoder or a block that a swapper moves.
    """
    apply = getattr(nn.Module, moving.APPLY)
    depth = 0

    @functools.wraps(apply)
    def apply_later(module: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            is_wanted = depth == 1 and (not only_if_trained or _trains_on_host(module))
            if is_wanted and overfills_target(module, fn):
                model = _model_within(module)
                if handle_of(model) is None and blocks_by_structure(model):
                    manage(model)
                    if model is module:  # Call again, through the patch that `manage` has added.
                        return getattr(module, moving.APPLY)(fn, *args, **kwargs)
            return apply(module, fn, *args, **kwargs)
        finally:
            depth -= 1

    setattr(nn.Module, moving.APPLY, apply_later)


def _trains_on_host(module: nn.Module) -> bool:
    with moving.unseen():
        return any(p.requires_grad and p.is_cpu for p in module.parameters())


def _model_within(module: nn.Module) -> nn.Module:
    """The model on which the script will enable checkpointing, inside a wrapper such as peft's."""
    models = [part for part in module.modules() if any(hasattr(type(part), n) for n in _ENABLERS)]
    return max(models, key=lambda m: sum(p.numel() for p in m.parameters()), default=module)
