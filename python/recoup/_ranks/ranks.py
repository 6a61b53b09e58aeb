"""The other ranks. recoup speaks to them through the process group's store, with no collective."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._pytorch import private
from ..errors import RecoupWarning

#: As torchrun and accelerate, DeepSpeed, Open MPI and MPICH set it.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0005, 0.05


def is_initialized() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def world_size() -> int:
    return torch.distributed.get_world_size() if is_initialized() else 1


def ranks_on_node() -> int:
    """Where the launcher does not say, all ranks are taken to be here."""
    names = list(_LOCAL_RANK_COUNTS)
    if os.environ.get("SLURM_NTASKS") == str(world_size()):  # Or else a task spawns its ranks.
        names.append("SLURM_NTASKS_PER_NODE")
    stated = next((text for name in names if (text := os.environ.get(name, "")).isdecimal()), None)
    return world_size() if stated is None else max(int(stated), 1)


class Store:
    """recoup's keys in a process group's store. If the store dies, acts as a lone rank."""

    def __init__(self, store: Any) -> None:
        self.rank = torch.distributed.get_rank()
        self.size = world_size()
        #: This rank's own counts, by which it finds the same keys as the others.
        self.turns: Counter[str] = Counter()
        self._native = store
        self._prefix = f"recoup/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        # A launcher's store outlives the group, and still has the previous group's keys.
        self._prefix += f"{self.add(f'groups/{self.rank}', 1)}/"

    def add(self, key: str, amount: int) -> int:
        """Returns the counter's new value."""
        return int(self._ask(lambda store: store.add(self._prefix + key, amount), amount))

    def claim(self, key: str, text: str, replacing: str = "") -> str:
        """Writes `text` unless another rank was first. Returns what stands there now."""
        found = self._ask(
            lambda store: store.compare_set(self._prefix + key, replacing, text), None
        )
        return text if found is None else str(found.decode())

    def has(self, key: str) -> bool:
        return bool(self._ask(lambda store: store.check([self._prefix + key]), False))

    def erase(self, key: str) -> None:
        self._ask(lambda store: store.delete_key(self._prefix + key), None)

    def wait_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Polls, since the store's own wait logs its timeouts and does not heed Ctrl-C."""
        deadline, pause = time.monotonic() + seconds, _SHORTEST_PAUSE_SECONDS
        while self._native is not None and not is_done() and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def _ask(self, request: Callable[[Any], Any], otherwise: Any) -> Any:
        if self._native is not None:
            try:
                return request(self._native)
            except RuntimeError:  # Its host has exited, or it is a fake.
                self._native = None
        return otherwise


_stores: weakref.WeakKeyDictionary[Any, Store] = weakref.WeakKeyDictionary()


def group_store() -> Store | None:
    """None if there is no other rank."""
    if world_size() == 1:
        return None
    group = torch.distributed.group.WORLD
    if group not in _stores:
        _stores[group] = Store(private.default_store())
    return _stores[group]


def warn_once(topic: str, message: str) -> None:
    """The first rank that has something to say on a topic says it for all."""
    if (notes := group_store()) is not None:
        key = f"warned/{topic}"
        notes.turns[key] += 1
        if notes.add(f"{key}/{notes.turns[key]}", 1) > 1:
            return
        message = f"rank {notes.rank}: {message}"
    warnings.warn(message, RecoupWarning, stacklevel=2)
