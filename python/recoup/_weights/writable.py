"""Homes for what changes in every step: trained weights, gradients and optimizer state.

The device's kernels can read and write these homes in place, so no optimizer has to know.
On a GPU that takes pinned memory, and on the CPU a shared mapping of a file.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, UntypedStorage

from .. import _engine
from .._devices.device import Device, Tier
from .._devices.folders import folder_on_disk
from .._pytorch import private, storages
from .._ranks import ranks
from ..errors import RecoupError
from ..settings import Settings
from .homes import Home, Homes, Kind, has_spare_ram, is_exported, taken_bytes
from .survey import address, span_bytes

_ALIGNMENT_BYTES = 64
#: How many passes an unused home is kept for reuse. Enough for gradient accumulation.
_SPARE_PASSES = 64

_Size = tuple[int, int]


class WritableHomes(Homes):
    def __init__(self, device: Device, settings: Settings) -> None:
        super().__init__(device, settings)
        if self._folder is None and device.is_host and settings.trained == "stream":
            self._folder = folder_on_disk()
        #: The `id`s of the weights that get a writable home.
        self.trained: Collection[int] = ()
        self._process = os.getpid()
        self._writable_file: _engine.WeightFile | None = None
        #: Unused homes, kept because pinning is slow, each with the pass in which its tensor died.
        self._spares: dict[_Size, list[tuple[int, Home]]] = {}
        self._passes = 0
        #: RAM freed by trained weights since the tier was sized. Homes there use no tier capacity.
        self._freed_bytes = 0
        self._has_warned = False

    @property
    def obstacle(self) -> str | None:
        """What the user would have to do before there can be any writable home."""
        settings, device = self._settings, self._device
        if device.is_host:
            if self._folder is None:
                return "pass offload_dir="
            return "raise disk_budget=" if settings.disk_budget == 0 else None
        if not self._may_use_ram:
            return "use a GPU that has memory of its own"
        if not settings.offload:
            return "leave out offload=False"
        return "raise host_budget=" if settings.host_budget == 0 else None

    def note_freed(self, sources: Sequence[UntypedStorage]) -> None:
        """Counts the RAM that these storages free, as they are about to move to the GPU."""
        spans = [
            (private.storage_pointer(s), s.nbytes()) for s in sources if s.device.type == "cpu"
        ]
        if self._settings.host_budget is None:
            self._freed_bytes += sum(
                n for start, n in spans if not self._checkpoints.maps(start, n)
            )

    def make(self, data: Tensor, *, in_ram: bool) -> Home | None:
        if id(data) not in self.trained:
            return super().make(data, in_ram=in_ram)
        storage, count = data.untyped_storage(), span_bytes(data)
        is_mapped = self._find_checkpoint(data) is not None
        if not is_mapped and (storage.nbytes() != count or is_exported(storage)):
            return None
        start = int(data.storage_offset()) * data.itemsize
        # Not `empty_like`: a weight that returns to the device stays long, so keep no spare.
        source = storages.bytes_of(storage)[start : start + count]
        home = self._filled(self._new(source), source)
        if is_mapped:
            _engine.count_pages(address(data), count, True)
        return home

    def should_move(self, home: Home, data: Tensor, *, in_ram: bool) -> bool:
        if id(data) in self.trained and not home.is_writable:
            home.is_writable = home.kind is Kind.PINNED
            return not home.is_writable
        return not home.is_writable and super().should_move(home, data, in_ram=in_ram)

    def copy_of(self, source: Tensor) -> Home | None:
        """A home with a copy of these device bytes. None, with one warning, if there is no room."""
        return self._filled(self.empty_like(source), source)

    def _filled(self, home: Home | None, source: Tensor) -> Home | None:
        if home is not None:
            try:
                home.store(source)
            except RecoupError as error:
                self._warn(error)
                return None
        return home

    def empty_like(self, source: Tensor) -> Home | None:
        """An unfilled home of the size of `source`. It is kept for reuse once its tensor dies."""
        if self._process != os.getpid():  # The spares are still the parent's.
            return None
        size = len(source), address(source) % _ALIGNMENT_BYTES * self._device.is_host
        spares = self._spares.get(size)
        home = spares.pop()[1] if spares else self._new(source)
        if home is not None:
            parts = (size, home.native, home.kind, home.tier)
            weakref.finalize(home, _keep_spare, weakref.ref(self), *parts).atexit = False
        return home

    def begin_pass(self) -> None:
        self._passes += 1
        self.drop_spares(self._passes - _SPARE_PASSES)

    def drop_spares(self, before_pass: float = float("inf")) -> None:
        old = [s for s in self._spares.values() if any(number < before_pass for number, _ in s)]
        if old:
            self._device.synchronize()  # A kernel may still be using one.
            for spares in old:
                spares[:] = [spare for spare in spares if spare[0] >= before_pass]
            self.finish()

    def _new(self, source: Tensor) -> Home | None:
        while self.obstacle is None:
            try:
                home = self._in_file(source) if self._device.is_host else self._pinned_anew(source)
            except RecoupError as error:
                if not any(self._spares.values()):
                    self._warn(error)
                    break
                self.drop_spares()
            else:
                home.is_writable, home.maker = True, weakref.ref(self)
                return home
        return None

    def _in_file(self, source: Tensor) -> Home:
        tier, count = self._tier(self._folder), len(source)
        if not tier.native.set_aside(taken_bytes(tier) + count):
            raise RecoupError(f"there is no more room in {self._folder!r}, within disk_budget")
        self._writable_file = self._writable_file or self._new_file()
        return Home(self._writable_file.reserve(address(source), count), Kind.SHARED, count, tier)

    def _has_ram_for(self, count: int) -> bool:
        """Only a stated `host_budget` binds. By default, offloaded values get what is left."""
        tier = self._tier(None)
        wanted_bytes = taken_bytes(tier) + count
        if self._settings.host_budget is None:
            link = tier.native.describe()
            tier.native.set_aside(min(wanted_bytes, link["aside_bytes"] + link["capacity_bytes"]))
        elif not tier.native.set_aside(wanted_bytes):
            return False
        return has_spare_ram(count)

    def _pinned_anew(self, source: Tensor) -> Home:
        count = len(source)
        if not self._has_ram_for(count):
            raise RecoupError("there is no more room in RAM, within host_budget")
        native = _engine.pin_home(self._device.ordinal, count)
        is_free = count <= self._freed_bytes
        self._freed_bytes -= count * is_free
        return Home(native, Kind.PINNED, count, None if is_free else self._tier(None))

    def _warn(self, cause: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            place = "in memory" if self._device.is_host else "on the GPU"
            ranks.warn_once(
                "trained",
                f"some trained weights, gradients or optimizer state stay {place}: {cause}.",
            )


def _keep_spare(
    maker: weakref.ref[WritableHomes],
    size: _Size,
    native: _engine.Home,
    kind: Kind,
    tier: Tier | None,
) -> None:
    if (homes := maker()) is not None:
        native.unload()
        with torch.inference_mode(False):
            spare = Home(native, kind, size[0], tier)
        spare.is_writable, spare.maker = True, maker
        homes._spares.setdefault(size, []).append((homes._passes, spare))
