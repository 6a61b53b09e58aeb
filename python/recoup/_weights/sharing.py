"""Lets the threads that an operator starts use the weights that it was given.

Outside a weight's turn, an operator holds the lock `turns` while it runs. Its worker threads would
wait for that lock for ever. So they join the operator's use of the weight, which lasts until they
have finished.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Collection, Iterator

from .homes import Home

_changed = threading.Condition()
#: The homes that running operators use, each with whether a worker thread may write to it.
_offered: dict[Home, bool] = {}
_joined: collections.Counter[Home] = collections.Counter()


@contextlib.contextmanager
def offering(homes: Collection[Home], written: Collection[Home]) -> Iterator[None]:
    with _changed:
        own = {home: home in written for home in homes if home not in _offered}
        _offered.update(own)
    try:
        yield
    finally:
        with _changed:
            for home in own:
                del _offered[home]
            _changed.wait_for(lambda: not any(home in _joined for home in own))


def join(homes: Collection[Home], written: Collection[Home]) -> contextlib.ExitStack | None:
    """Joins a running operator's use of the homes, until the result is closed.

    Returns None unless every home is on offer, and is writable if it is in `written`.
    """
    with _changed:
        if not all(home in _offered and (_offered[home] or home not in written) for home in homes):
            return None
        _joined.update(iter(homes))
    stack = contextlib.ExitStack()
    stack.callback(_leave, homes)
    return stack


def _leave(homes: Collection[Home]) -> None:
    with _changed:
        for home in homes:
            _joined[home] -= 1
            if not _joined[home]:
                del _joined[home]
        _changed.notify_all()
