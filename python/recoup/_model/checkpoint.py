"""A stand-in for `torch.utils.checkpoint.checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .._pytorch import private
from ..blocks import is_stage
from ..errors import ArgumentError
from ..settings import Settings
from . import takeover
from .block import Block
from .callee import Callee
from .functions import Functions, Role
from .model import ManagedModel
from .request import ContextFunction, Request

Result = TypeVar("Result")


class _Unowned(Functions):
    """Functions outside any budget, which keep only their inputs."""

    def __init__(self) -> None:
        super().__init__(ManagedModel(Settings.parse(policy="full"), [], None))

    def _guess_role(self, callee: Callee) -> Role:
        if not callee.only_calls or not is_stage(callee.modules[0]):
            return Role.UNKNOWN
        return Role.SHELL if takeover.owner_of(list(callee.modules[0].modules())) else Role.WHOLE

    def _may_take_in(self, callee: Callee, blocks: list[Block]) -> bool:
        ours = (self.managed, _nests().managed)
        return bool(blocks) and all(block.managed() in ours for block in blocks)


class _Nests(Functions):
    """Functions with checkpoints inside, which policy="full" would rebuild all at once."""

    def __init__(self) -> None:
        super().__init__(ManagedModel(Settings.parse(budget="min"), [], None))

    def _guess_role(self, callee: Callee) -> Role:
        return Role.WHOLE


_unowned = functools.cache(_Unowned)

_nests = functools.cache(_Nests)


def forget_roles() -> None:
    if _unowned.cache_info().currsize:
        _unowned().forget_roles()


def _choose_plan(callee: Callee) -> Functions:
    owner = takeover.owner_of(callee.modules)
    if owner is not None and owner.managed.settings.policy == "auto" and owner.wants(callee):
        return owner
    return _nests() if _unowned().role_of(callee) is Role.WHOLE else _unowned()


@private.eager
def checkpoint(
    function: Callable[..., Result],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: ContextFunction | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Result:
    """Calls `function`, keeping only its inputs for backward, with gradients exact to the bit.

    In a model that `apply` manages it joins the plan. Checkpoints inside it keep nothing. The
    second context of `context_fn` is entered only if the function has to be re-run. Torch's other
    options have nothing to change here: random state is always preserved, and replays are always
    checked.
    """
    del use_reentrant, preserve_rng_state, determinism_check, debug, early_stop
    if not callable(function):
        raise ArgumentError(f"checkpoint needs a function to call, not {type(function).__name__}.")
    request = Request(function, (args, kwargs), None, context_fn=context_fn)
    result: Result = takeover.take(request, _choose_plan)
    return result
