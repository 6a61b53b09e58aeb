"""Tracks the gradients and the optimizer state of one model, and sends them home."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, UntypedStorage

from .._devices.device import Device
from .._pytorch import moving, patches, storages
from .._weights import survey
from .._weights.homes import Home, has_spare_ram, home_of, is_exported
from .._weights.writable import WritableHomes

_Storages = weakref.WeakValueDictionary[int, UntypedStorage]


class Holdings:
    """All methods expect `moving.unseen()`."""

    def __init__(self, device: Device, homes: WritableHomes) -> None:
        self.device, self.homes = device, homes
        #: Backward has a thread of its own.
        self.lock = threading.RLock()
        #: The most that the device's tensors may take while state is made or updated.
        self.ceiling_bytes = 0
        #: The least room below that ceiling since the latest pass began.
        self.slack_bytes = float("inf")
        #: The trained bytes of the largest block. About that much is worked on at a time.
        self.part_bytes = 0
        #: Whether all goes home, and not only what does not fit.
        self.sends_all = False
        #: The blocks' trained weights, which are streamed elsewhere, and their storages' ids.
        self.parameters: Sequence[Tensor] = ()
        self.weights: Collection[int] = ()
        #: The ids of storages that a collective may still be using.
        self.busy: set[int] = set()
        #: The storages on the device, the oldest first.
        self._staying: _Storages = weakref.WeakValueDictionary()
        self._away: _Storages = weakref.WeakValueDictionary()
        #: The homes in a file that are resident, the least recently used first.
        self._loaded: weakref.WeakKeyDictionary[Home, bool] = weakref.WeakKeyDictionary()

    @property
    def staying_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._staying.values())

    @property
    def away_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._away.values())

    def knows(self, storage: UntypedStorage) -> bool:
        key = moving.storage_id(storage)
        return key in self.weights or key in self._staying or key in self._away

    def movable_storage(self, tensor: object) -> UntypedStorage | None:
        """The tensor's storage, if the tensor is on the device, fills it and is no small vector."""
        if not (isinstance(tensor, Tensor) and survey.is_ordinary(tensor)):
            return None
        storage = tensor.untyped_storage()
        if tensor.device != self.device.device or storage.nbytes() != survey.span_bytes(tensor):
            return None
        is_vector = sum(size > 1 for size in tensor.shape) < 2
        if not tensor.numel() or (is_vector and storage.nbytes() <= survey.SMALL_VECTOR_BYTES):
            return None
        key = moving.storage_id(storage)
        return None if key in self.weights or key in self.busy or home_of(storage) else storage

    def follow(self, tensors: Iterable[object]) -> list[UntypedStorage]:
        found = [s for s in map(self.movable_storage, tensors) if s is not None]
        with self.lock:
            self._staying.update({moving.storage_id(storage): storage for storage in found})
        return found

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Follows the tensors, even if they went home under earlier settings."""
        self.follow(tensors)
        with self.lock:
            found = filter(writable_home, survey.storages_of(tensors))
            self._away.update({moving.storage_id(storage): storage for storage in found})

    def forget(self, viewed: Iterable[UntypedStorage]) -> None:
        with self.lock:
            for storage in viewed:
                self._staying.pop(moving.storage_id(storage), None)

    def staying_ids(self) -> set[int]:
        return set(self._staying)

    def forget_all_but(self, storage_ids: Collection[int]) -> None:
        self.forget([storage for key, storage in self._staying.items() if key not in storage_ids])

    # --- Moving ---

    def send(
        self, count: float, sparing: Sequence[UntypedStorage] = (), *, gradients_too: bool = True
    ) -> int:
        """Sends the oldest state home until `count` bytes have left, and returns how many have.

        Gradients go last, since they would have to go again in each step.
        """
        sent_bytes, spared = 0, set(map(moving.storage_id, sparing))
        if count <= 0 or not self._staying:
            return 0
        with self.lock:
            last = survey.storages_of(p.grad for p in self.parameters if p.grad is not None)
            gradients = set(map(moving.storage_id, last))
            for key, storage in sorted(
                self._staying.items(), key=lambda pair: pair[0] in gradients
            ):
                if (
                    sent_bytes < count
                    and key not in spared
                    and (gradients_too or key not in gradients)
                ):
                    sent_bytes += self.send_one(storage)
        return sent_bytes

    def send_rest(self) -> None:
        if self.sends_all:
            self.send(float("inf"))

    def send_one(self, storage: UntypedStorage) -> int:
        self.forget([storage])
        if home_of(storage) or is_exported(storage) or not storage.nbytes():
            return 0
        self.device.synchronize()  # Any stream may be using it.
        home = self.homes.copy_of(storages.bytes_of(storage))
        if home is not None:
            self.give(storage, home)
        return 0 if home is None else home.bytes

    def give(self, storage: UntypedStorage, home: Home) -> None:
        with self.lock, patches.uninterrupted():
            home.take_in(storage)
            self._away[moving.storage_id(storage)] = storage

    def make_room(self, sparing: Sequence[UntypedStorage]) -> None:
        """Sends state home after an operation has made `sparing`, so that as much again fits."""
        spare_bytes = sum(storage.nbytes() for storage in sparing)
        if self.device.is_host:
            spare_bytes += 2 * self.part_bytes  # For the homes that are loaded.
        slack_bytes = self.ceiling_bytes - self.device.allocated_bytes() - spare_bytes
        self.slack_bytes = min(self.slack_bytes, slack_bytes)
        self.send(-slack_bytes, sparing)

    def bring_back(self, only: Collection[int] | None = None) -> None:
        """Returns the storages that are away to the device, but only if all of them fit."""
        device = self.device
        away = {k: s for k, s in self._away.items() if only is None or k in only}
        count = sum(storage.nbytes() for storage in away.values())
        if not count or not (has_spare_ram(count) if device.is_host else count < self._half_free()):
            return
        self.unload()
        device.synchronize()
        for key, storage in away.items():
            if (home := home_of(storage)) is not None and not is_exported(storage):
                with patches.uninterrupted():
                    home.give_up(storage)
                    self._staying[key] = self._away.pop(key)

    def _half_free(self) -> int:
        return self.device.room().free_bytes // 2

    # --- Homes in a file ---

    def load(self, used: dict[Home, bool], *, keeps_others: bool) -> None:
        """Makes the homes resident. `used` says of each whether it is about to be written to.

        A drive's fault raises an error here, whereas touching the page would kill the process.
        """
        with self.lock:
            loaded = self._loaded
            was_written = {home: loaded.pop(home) for home in used if home in loaded}
            sizes = [home.bytes for home in used]
            # The operation's result must fit too, and so must the next operation's.
            free_bytes = self.ceiling_bytes - self.device.allocated_bytes() - 2 * max([0, *sizes])
            room_bytes = min(2 * self.part_bytes, free_bytes) * keeps_others - sum(sizes)
            while loaded and sum(home.bytes for home in loaded) > room_bytes:
                oldest = next(iter(loaded))
                oldest.native.unload()
                del loaded[oldest]
            for home, writes in used.items():
                loaded[home] = was_written.get(home, False)
                if home not in was_written or (writes and not was_written[home]):
                    home.native.load(writes)
                    loaded[home] = writes

    def unload(self, *, all_homes: bool = False) -> None:
        """`all_homes` includes those that were read past the dispatcher, as by `torch.save`."""
        if self._loaded:
            self.load({}, keeps_others=False)
        for storage in list(self._away.values()) if all_homes else ():
            if (home := home_of(storage)) is not None:
                home.native.unload()


def writable_home(storage: UntypedStorage) -> Home | None:
    home = home_of(storage)
    return home if home is not None and home.is_writable else None
