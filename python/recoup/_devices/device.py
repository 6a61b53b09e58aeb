"""One device: its ledger, its tiers, and how its memory is read."""

from __future__ import annotations

import atexit
import gc
import inspect
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import _engine
from .._pytorch import private
from .._ranks import ranks

CPU_ORDINAL = -1


@dataclass(frozen=True)
class Room:
    held_bytes: int
    free_bytes: int
    #: What other processes hold on the device.
    foreign_bytes: int = 0

    def under(self, budget_bytes: int) -> Room:
        """The room under a budget. Whatever part of it other processes occupy counts as held."""
        missing_bytes = max(budget_bytes - self.held_bytes - self.free_bytes, 0)
        taken_bytes = min(missing_bytes, self.foreign_bytes)
        return Room(
            self.held_bytes + taken_bytes, self.free_bytes, self.foreign_bytes - taken_bytes
        )

    def spare_bytes(self, budget_bytes: int) -> int:
        """The bytes that may still be allocated under a total budget. 0 means no budget."""
        left_bytes = budget_bytes - self.held_bytes if budget_bytes else self.free_bytes
        return min(self.free_bytes, left_bytes)


class Tier:
    """A tier, shared by the models on a device that ask for the same folder and capacity."""

    def __init__(self, native: _engine.Tier, folder: str | None) -> None:
        self.native = native
        self.folder = folder
        self._has_warned = False

    def end_step(self) -> None:
        if self.folder is not None:
            return
        self.native.end_step()
        if not self._has_warned and self.native.describe()["staged"]:
            self._has_warned = True
            ranks.warn_once(
                "pinning",
                "the CUDA driver pins less memory than offloading uses, as it does under WSL. The "
                "rest passes through a small pinned buffer, which is slower. Plans allow for it.",
            )


class Device:
    #: The share of a budget that plans leave unused, for `"+…"` and for the other forms.
    extra_margin = total_margin = 0.0
    #: Whether its tensors have contents, to audit and to verify.
    has_data = True
    #: Its number for the CUDA driver.
    ordinal = CPU_ORDINAL
    #: Whether its memory is the host's, which can be read at any time without waiting.
    is_host = False
    #: Whether it can offload to pinned memory.
    has_host_tier = False
    #: Whether it is a GPU that works in the host's RAM, so that moving bytes there frees nothing.
    is_integrated = False

    def __init__(self, device: torch.device, ledger: _engine.Ledger) -> None:
        self.device = device
        self.ledger = ledger
        self.autocast_type = "cuda" if device.type == "cuda" else "cpu"
        self.kernel_settings = private.kernel_settings(device.type)
        #: The storages that this step's blocks have been passed so far, with their versions.
        self.arguments: dict[object, int] = {}
        #: Copies that tapes hold of such storages, by the `id` of the original.
        self.argument_copies: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        #: How many managed models are in forward. Above 1 if a submodule has its own handle.
        self.models_in_forward = 0
        #: Called after each step.
        self.listeners: weakref.WeakKeyDictionary[
            object, weakref.WeakMethod[Callable[[], None]]
        ] = weakref.WeakKeyDictionary()
        self._tiers: weakref.WeakValueDictionary[object, Tier] = weakref.WeakValueDictionary()
        self._backward_pass = -1

    def room(self) -> Room:
        raise NotImplementedError

    def allocated_bytes(self) -> int:
        """What tensors take, without the allocator's cache."""
        raise NotImplementedError

    def total_bytes(self) -> int:
        raise NotImplementedError

    def acquire(self, client: object) -> None:
        """Before each step of `client`: sets the device's allocator up for it."""

    def release(self, client: object) -> None:
        """Undoes `acquire`, once no other client needs the allocator's setup."""

    def cap_bytes(self, budget_bytes: int, reserve_bytes: int) -> int:
        """The most that plans should add to what is held now, or 0 for no cap."""
        return 0

    def weights_cap_bytes(self, room_bytes: int) -> int:
        """How much of `room_bytes` weights and values may take together, once plans settle."""
        return room_bytes

    def note_eviction(self) -> None:
        """Weights have left the device for a step that ran out of memory."""

    def out_of_memory_count(self) -> int:
        return 0

    def step_ended(self, peak_bytes: int | None) -> None:
        """`peak_bytes` is what the step added, or None if it has not finished its backward."""

    def name(self) -> str:
        return self.device.type

    def generator(self) -> torch.Generator | None:
        """The random generator that the device's kernels use by default."""
        return None

    def stream(self) -> int:
        """The driver's handle of this thread's current stream."""
        return 0

    def synchronize(self) -> None:
        """Waits for all the work that has been queued."""

    def is_capturing(self) -> bool:
        """Whether kernels are being recorded in a CUDA graph, where nothing may wait."""
        return False

    def tunes_convolutions(self) -> bool:
        """Whether a convolution may round differently in backward, and so cannot be replayed."""
        return False

    def release_idle_memory(self) -> None:
        """Gives back what the heap holds idle, which `room` would count as held."""

    def tier(self, folder: str | None, capacity_bytes: int | None) -> Tier:
        """Files in `folder`, or with None pinned host memory."""
        key = (folder, capacity_bytes)
        tier = self._tiers.get(key)
        if tier is None:
            native = _engine.Tier(
                self.ledger,
                self.ordinal,
                None if folder is None else os.fsencode(folder),
                -1 if capacity_bytes is None else capacity_bytes,
                ranks.ranks_on_node(),
            )
            tier = self._tiers[key] = Tier(native, folder)
        return tier

    def end_step_after_backward(self) -> None:
        number = private.backward_pass()
        if number != self._backward_pass:
            self._backward_pass = number
            private.after_backward(self._end_step)

    def _end_step(self) -> None:
        if (peak_bytes := self.ledger.end_step()) is not None:
            self.step_ended(peak_bytes)
        self.arguments.clear()
        for tier in list(self._tiers.values()):
            tier.end_step()
        for listener in list(self.listeners.values()):
            if (method := listener()) is not None:
                method()


def around_collections(note: Callable[[bool], None]) -> None:
    """Calls `note(True)` before each garbage collection, and `note(False)` after it.

    A step in which old garbage is freed, such as a deleted text encoder, would seem to need that
    much less memory, and the next step would overshoot. Collections of the youngest generation are
    skipped: they are frequent, and free only the step's own garbage. If `note` is a bound method,
    it is held weakly.
    """
    find = weakref.WeakMethod(note) if inspect.ismethod(note) else lambda: note
    process = os.getpid()  # A data loader's forked worker inherits the callback, but not CUDA.

    @private.untraced  # A collection can begin in the midst of compiled code.
    def callback(phase: str, details: dict[str, int]) -> None:
        if details["generation"] > 0 and os.getpid() == process and (found := find()):
            found(phase == "start")

    gc.callbacks.append(callback)
    atexit.register(gc.callbacks.remove, callback)
