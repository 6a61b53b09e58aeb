"""One device's slots for streamed weights, which all models on it share."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable

import torch

from .. import _engine
from .._devices.device import Device
from .._pytorch import private, storages
from .homes import turns


class _Slot:
    def __init__(self, device: Device, count: int) -> None:
        self.bytes = count
        padding = mmap.PAGESIZE if device.is_host else 0
        self._memory = torch.empty(count + padding, dtype=torch.uint8, device=device.device)
        if device.is_host:
            self._memory.zero_()  # Only then is it resident, and counted as held.
        start = storages.address(self._memory)
        self.address = start + (-start % mmap.PAGESIZE if padding else 0)


class _Slots:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.slots: dict[int, _Slot] = {}
        self.bytes = 0

    def claim(self, number: int, count: int) -> int:
        slot = self.slots.get(number)
        if slot is None or slot.bytes < count:
            # A fetch may be running on a stream that the caching allocator does not know of.
            self._device.synchronize()
            self.slots.pop(number, None)
            del slot
            slot = self.slots[number] = _Slot(self._device, max(count, self.bytes))
        return slot.address


class Window:
    def __init__(self, device: Device) -> None:
        self.device = device
        #: Held for every use of `native`, because backward has a thread of its own.
        self.lock = turns
        self._slots = _Slots(device)
        self.native = _engine.Window(device.ordinal, self._slots.claim)
        self._needs: weakref.WeakKeyDictionary[object, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._process = os.getpid()
        #: How many forward passes have begun, of any model.
        self.passes = 0
        #: The slots that blocks have taken, one list for each.
        self._takers: list[weakref.ref[Taken]] = []
        self._in_backward: Callable[[], None] | None = None
        self._backward: object = None
        #: The block whose turn has ended last, and what reads its checksums and frees its slot.
        #: That waits for the device, so it is put off until the next block's kernels are queued.
        self.unsettled: tuple[object, Callable[[], None]] | None = None

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    @property
    def held_bytes(self) -> int:
        return sum(slot.bytes for slot in self._slots.slots.values())

    def new_taken(self) -> Taken:
        taken = Taken()
        self._takers = [ref for ref in self._takers if ref() is not None] + [weakref.ref(taken)]
        return taken

    def give_back(self, taken: Taken, uses: int, stream: int) -> None:
        """Releases all but `uses` of a block's uses of its slot, after the work on `stream`."""
        while len(taken) > uses:
            self.native.give_back(taken, stream)

    def settle(self) -> None:
        with self.lock:
            if self.unsettled is not None:
                self.unsettled[1]()
                self.unsettled = None

    def settle_for(self, block: object) -> None:
        """Settles the last turn now if that turn was `block`'s own, or if no slot is free."""
        is_full = sum(bool(ref()) for ref in self._takers) >= len(self._slots.slots)
        if self.unsettled is not None and (is_full or self.unsettled[0] is block):
            self.settle()

    def end_pass(self) -> None:
        with self.lock:
            self.settle()
            self.native.end_pass()

    def set_need(self, model: object, count: int, room_bytes: int) -> None:
        """Allocates the slots now, so that a step finds them among what is held at its start."""
        self._needs[model] = (count, room_bytes)
        count = max(need[0] for need in self._needs.values())
        slots = self._slots
        slots.bytes = max(need[1] for need in self._needs.values())
        self.native.set_slots(max(count, 1))
        is_right = len(slots.slots) == count and self.held_bytes == count * slots.bytes
        if is_right or any(ref() for ref in self._takers):
            return
        self.native.clear()
        slots.slots = {
            n: slot for n, slot in slots.slots.items() if n < count and slot.bytes == slots.bytes
        }
        for number in range(count):
            slots.claim(number, slots.bytes)

    def address_of(self, slot: int) -> int:
        return self._slots.slots[slot].address

    def turn_backward_to(self, leave: Callable[[], None] | None) -> None:
        """One block at a time is in its backward. `leave` is called when the next one's begins."""
        earlier, self._in_backward = self._in_backward, None
        if earlier is not None:
            earlier()
        self._in_backward = leave
        if self._backward is None:
            self._backward = token = object()
            end = _Ending(self, token)
            private.after_backward(end)

    def end_backward(self, token: object = None) -> None:
        with self.lock:
            if self._backward is None or token not in (None, self._backward):
                return
            self.turn_backward_to(None)
            self._backward = None
            self.end_pass()

    def stop_fetching(self, token: object) -> None:
        with self.lock:
            if token is self._backward:
                self.native.end_pass()


class Taken(list[int]):
    """The slot of one block, once for each use of it that is under way."""


class _Ending:
    """Ends a backward. Autograd calls this callback on success, and only frees it on failure."""

    def __init__(self, window: Window, token: object) -> None:
        self._window, self._token = window, token

    def __call__(self) -> None:
        self._window.end_backward(self._token)

    def __del__(self) -> None:
        # A GPU's autograd thread frees this object while the program goes on using the weights. So
        # on a GPU the last block stays in its slot until the next pass.
        if self._window.device.is_host:
            self()
        else:
            self._window.stop_fetching(self._token)


_windows: weakref.WeakValueDictionary[Device, Window] = weakref.WeakValueDictionary()


def window_on(device: Device) -> Window:
    window = _windows.get(device)
    if window is None or window.is_inherited:
        window = _windows[device] = Window(device)
    return window
