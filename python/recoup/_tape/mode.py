"""Records a block that runs under a dispatch mode, such as a FLOP counter or an estimate's.

The borrowed keys would see the operations that the mode runs, and not those that the block called.
Any mode changes how PyTorch rounds, so recording with a second mode changes nothing more.
"""

from __future__ import annotations

from typing import Any

from .. import _engine
from .._pytorch import private


class RecordingMode(private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, call: _engine.Call) -> None:
        self._call = call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function inside the block would run eagerly, and stay so."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's own way to skip dynamo imports it, which takes seconds."""
        return False

    @private.untraced
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        subclasses = [kind for kind in types if private.has_own_dispatch(kind)]
        if subclasses and not any(map(private.is_stand_in, subclasses)):
            # The subclass unwraps itself, and its plain operations come back here.
            return NotImplemented
        first, second, third = private.without_modes_guards(func)
        with first, second, third:
            return self._call.dispatch(func, tuple(args), kwargs or {})


def outer_modes() -> tuple[type, ...]:
    if not private.dispatch_mode_count():
        return ()
    return tuple(type(m) for m in private.dispatch_modes() if not isinstance(m, RecordingMode))
