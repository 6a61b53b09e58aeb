"""Runs a block's Python again for the tensors that it saves. Every re-run comes through here.

A plan asks for a re-run where a block has opaque values, or where a tape would cost the host too
much. A re-run is also the last resort, when a replay cannot give what forward saved. Trainers count
on that: their hooks bring weights back only for a forward, and their causal models refill a cache
that later calls have overwritten.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .. import _engine
from .._pytorch import checksums, private, subclasses
from .._pytorch.storages import is_strided
from ..errors import RecoupError
from . import messages
from .arguments import with_tensors
from .global_state import GlobalState


class State(Protocol):
    def imposed(self) -> AbstractContextManager[None]:
        """A context that restores the state from before forward, and undoes that on exit."""


class Outcome(NamedTuple):
    saved: list[Tensor]
    #: The version that each of `saved` had when it was saved.
    versions: list[int]
    results: list[Tensor]
    #: A hash of the generator's final state. Equal for runs that drew as many random numbers.
    drawn: int


class _Returned(Exception):
    """Ends a module's call before its hooks take the weights away again."""


class _AllSaved(Exception):
    """Ends a re-run at its last saved tensor, as PyTorch's checkpoint does."""


class Rerun:
    """Made before a block runs forward. It holds none of the block's tensors."""

    def __init__(
        self,
        title: str,
        function: Callable[..., Any],
        arguments: Any,
        module: nn.Module | None,
        global_state: GlobalState,
        enclosing: Callable[..., Any] | None,
    ) -> None:
        """`arguments` have had their tensors taken out.

        `enclosing` takes the same arguments, and calls the checkpointed function around the module.
        """
        self._title = title
        self._arguments = arguments
        self.global_state = global_state
        #: The functions that a re-run may call, each with more of the code around the block.
        self.scopes = [function]
        if module is not None:
            callers = (module,) if enclosing is None else (module, enclosing)
            self.scopes += [functools.partial(_until_it_returns, module, c) for c in callers]
        #: How many tensors forward has saved.
        self.save_count = 0

    def run(
        self,
        function: Callable[..., Any],
        tensors: list[Tensor],
        state: State | None,
        *,
        stops_early: bool = False,
        is_writable: bool = True,
        inspect: Callable[[int, Tensor], None] | None = None,
    ) -> Outcome:
        """Calls one of `scopes`. `tensors` are those among the arguments.

        `inspect` sees each tensor as it is saved. A re-run that stops early has no results.
        """
        args, kwargs = with_tensors(self._arguments, tensors, is_writable=is_writable)
        saves = _Saves(self.save_count, inspect, stops_early=stops_early)

        @private.eager
        def run() -> tuple[Any, int]:
            with state.imposed() if state else contextlib.nullcontext():
                try:
                    result = function(*args, **kwargs)
                except _AllSaved:
                    return None, 0
            generator = self.global_state.device.generator()
            return result, 0 if generator is None else checksums.fingerprint(generator.get_state())

        try:
            with torch.enable_grad(), saves.collecting():
                result, drawn = self.global_state.run(run)
            saved = saves.tensors[:]
        except (RecoupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
            raise messages.rerun_error(self._title, problem) from error
        finally:
            saves.tensors.clear()  # The hooks may live on in a graph that the block has stored.
        if len(saved) != self.save_count:
            problem = f"saved {len(saved)} tensors, and forward {self.save_count}"
            raise messages.rerun_error(self._title, problem)
        return Outcome(saved, saves.versions, results_in(result), drawn)


class _Saves:
    def __init__(
        self, count: int, inspect: Callable[[int, Tensor], None] | None, *, stops_early: bool
    ) -> None:
        self._count, self._stops_early = count, stops_early
        self.tensors: list[Tensor] = []
        self.versions: list[int] = []
        self._inspect = inspect

    def collecting(self) -> AbstractContextManager[Any]:
        quickly = functools.partial(
            _engine.collect, self.tensors, self.versions, self._count, self._pack
        )
        pack = self._pack if self._inspect else quickly
        return torch.autograd.graph.saved_tensors_hooks(pack, self._unpack)

    @private.untraced
    def _pack(self, tensor: Tensor) -> int | None:
        leaves = subclasses.plain_leaves(tensor)
        for leaf in leaves:
            if self._inspect is not None:
                self._inspect(len(self.tensors), leaf)
            alias = private.make_alias(Tensor, leaf) if is_strided(leaf) else leaf.detach()
            self.tensors.append(alias)
            self.versions.append(private.version(leaf))
        if self._stops_early and len(self.tensors) >= self._count:
            raise _AllSaved
        return len(self.tensors) - 1 if len(leaves) == 1 and leaves[0] is tensor else None

    @private.untraced
    def _unpack(self, place: int | None) -> Tensor:
        """For a block that differentiates something in its own forward."""
        if place is None or place >= len(self.tensors):
            raise RecoupError("the graph of a re-run block cannot be differentiated")
        return self.tensors[place]


def results_in(result: Any) -> list[Tensor]:
    """The tensors that a block has returned, even as the attributes of an object."""
    found = subclasses.plain_tensors_in(result)
    return found or subclasses.plain_tensors_in(getattr(result, "__dict__", None))


def _until_it_returns(
    module: nn.Module, caller: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def stop(module: nn.Module, inputs: object, result: object) -> None:
        raise _Returned(result)

    with module.register_forward_hook(stop, prepend=True):
        try:
            return caller(*args, **kwargs)
        except _Returned as returned:
            return returned.args[0]
