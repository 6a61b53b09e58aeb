"""Notes which Python functions a call runs, to tell what it may do that no operator shows."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .._pytorch import private
from .origins import LIBRARY_FOLDERS


class Executed:
    """The functions that this thread has run, other than PyTorch's and recoup's own."""

    def __init__(self) -> None:
        self._globals: dict[CodeType, dict[str, Any]] = {}
        self.is_complete = True

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes nothing if another profiler is set, since that profiler could not be restored."""
        profiler = sys.getprofile()
        outer = getattr(profiler, "__self__", None)
        if profiler is not None and not isinstance(outer, Executed):
            self.is_complete = False
            yield
            return
        try:
            sys.setprofile(self._note)
            yield
        finally:
            sys.setprofile(profiler)
            if outer is not None:
                outer._globals |= self._globals

    def names(self) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
        """For each function: the globals and attributes that it names, and its globals."""
        for code, table in self._globals.items():
            if not code.co_filename.startswith(LIBRARY_FOLDERS):
                yield code.co_names, table

    @private.untraced
    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            self._globals[frame.f_code] = frame.f_globals
            if frame.f_code.co_filename.endswith(private.FRAME_COMPILER_FILE):
                sys.setprofile(None)  # Compiling would take several times as long.
                self.is_complete = False
