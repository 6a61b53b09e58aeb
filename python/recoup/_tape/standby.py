"""The last resort: runs a block again on whatever is there now, as PyTorch's checkpoint does.

Trainers count on that. Their hooks bring weights back only for a forward, and their causal models
fill a cache again that later calls have overwritten. A replay does neither.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _engine
from .._pytorch import private, subclasses
from .arguments import with_tensors
from .global_state import GlobalState
from .module_state import ModuleState, OwnState
from .repeat import Repetition, repeat


class _Returned(Exception):
    """Ends a module's call before its hooks take the weights away again."""


class Standby:
    def __init__(
        self,
        title: str,
        function: Callable[..., Any],
        arguments: Any,
        module: nn.Module | None,
        global_state: GlobalState,
        enclosing: Callable[..., Any] | None,
    ) -> None:
        """`arguments` are without their tensors.

        `enclosing` takes them too, and calls the checkpointed function that called the module.
        """
        self._title = title
        #: What to run again, each with more of the code around the block than the last.
        self.ways = [function]
        if module is not None:
            callers = (module,) if enclosing is None else (module, enclosing)
            self.ways += [functools.partial(_until_it_returns, module, c) for c in callers]
        self._arguments = arguments
        self._module = module
        self._global_state = global_state
        #: For each tensor a ticket, so that the plan can offload it; or else the tensor.
        self._sources: list[object] = []
        self._watched: list[tuple[int, Tensor, int]] = []
        #: What a re-run starts from and leaves as it was, if anything.
        self.own_state: OwnState | ModuleState | None = None

    def note_own_state(self) -> None:
        """Before a forward that may fill a cache, whose other effects a re-run must not repeat."""
        self.own_state = None if self._module is None else OwnState(self._module)

    def watch(self, call: _engine.Call, tensors: list[Tensor], own: list[Tensor]) -> None:
        """`own` are those that nothing else is likely to hold once the block has returned."""
        for place, tensor in enumerate(tensors):
            ticket = call.keep(tensor) if any(tensor is other for other in own) else None
            if ticket is not None:
                self._watched.append((place, tensor, private.version(tensor)))
            self._sources.append(_without_history(tensor) if ticket is None else ticket)

    @property
    def tickets(self) -> list[object]:
        return [source for source in self._sources if not isinstance(source, Tensor)]

    def has_written_argument(self) -> bool:
        return any(private.version(tensor) != version for _, tensor, version in self._watched)

    def finish(self, *, fills_cache: bool) -> None:
        """What the block has written to is a cache, which a re-run must find where it is."""
        if not fills_cache:  # A swapper's flags and slots must stay as the re-run leaves them.
            self.own_state = None
        watched, self._watched = self._watched, []
        for place, tensor, version in watched:
            if private.version(tensor) != version:
                self._sources[place] = _without_history(tensor)

    def run(self, function: Callable[..., Any], leaf_count: int) -> tuple[Repetition, None]:
        tensors = [s if isinstance(s, Tensor) else _engine.unpack(s) for s in self._sources]
        args, kwargs = with_tensors(self._arguments, tensors, is_writable=True)

        def run() -> Any:
            with self.own_state.imposed() if self.own_state else contextlib.nullcontext():
                return function(*args, **kwargs)

        repetition = repeat(self._title, self._global_state, run, leaf_count)
        for tensor, version in zip(repetition.saved, repetition.versions, strict=True):
            if (now := private.version(tensor)) != version:
                described = f"{tensor.dtype} {list(tensor.shape)}"
                raise subclasses.written_error(self._title, described, version, now)
        return repetition, None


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


def _without_history(tensor: Tensor) -> Tensor:
    """A Parameter stays itself, as its memory may be swapped."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
