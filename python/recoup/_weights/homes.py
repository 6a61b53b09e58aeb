"""Chooses where on the host a weight lies, within the host's and the disk's budgets.

A streamed weight keeps its storage, and with it its device and all its views. Only the storage's
memory changes: the storage owns a home, and points to that or to a copy on the device.
"""

from __future__ import annotations

import copy
import ctypes
import enum
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _engine
from .._devices.device import Device, Tier
from .._devices.folders import folder_on_disk
from .._pytorch import moving, patches, private, storages
from .._ranks import ranks
from ..errors import RecoupError
from ..settings import Settings
from .checkpoints import Checkpoints
from .survey import address, span_bytes

#: Less than this share of a block is cheaper to hold in memory than to write again.
_REWRITE_SHARE = 1 / 32
#: Windows cannot replace a mapping in place. There the paging file takes the written pages.
_CAN_REWRITE = sys.platform != "win32"
_MOST_SPARE_PINNED_BYTES = 256 << 20
_OUT_OF_REACH = (
    "recoup streams this weight from a place that the GPU cannot reach, and fetches it only for "
    "its own block and for PyTorch's operators. This code took its address directly. Give it "
    "weight.detach().clone(), or allow pinned memory through host_budget= and offload=True."
)
_SHARED_WITH_PARENT = (
    "a forked process cannot use trained weights, gradients or optimizer state that recoup keeps "
    "in a file, because its parent goes on writing to the same pages. Give it clones that were "
    "made before the fork, or use a thread."
)

#: Held to begin or end a block's turn, and by each use of a weight outside its own turn.
turns = threading.RLock()


class Kind(enum.Enum):
    PINNED = enum.auto()
    PAGEABLE = enum.auto()
    #: Only on the CPU. A GPU's model never relies on its checkpoint, which the user may overwrite.
    CHECKPOINT = enum.auto()
    DISK = enum.auto()
    #: Only on the CPU. A shared mapping of recoup's own file, so writes go to the file.
    SHARED = enum.auto()


class Home:
    """One storage's bytes on the host. The storage owns its home, which refers back only weakly."""

    def __init__(self, native: _engine.Home, kind: Kind, count: int, tier: Tier | None) -> None:
        self.native = native
        self.kind = kind
        self.bytes = count
        #: The tier whose capacity this home takes up.
        self.tier = tier
        self.address: int = native.address()
        #: What must not be freed before the home is.
        self.memory: object = None
        #: Whether the device's kernels can use `address`. A GPU reaches only pinned memory.
        self.is_reachable = True
        #: Whether it is for bytes that change in every step.
        self.is_writable = False
        #: Whether it holds a streamed weight, every use of which recoup has to intercept.
        self.is_weight = False
        #: Whether code may have written to it without a version change, since this was last reset.
        self.may_have_changed = False
        #: The thread that ran its latest forward.
        self.turn_thread = 0
        #: Set from the end of a turn until it is known whether the slot has been written to.
        self.unsettled: Callable[[], None] | None = None
        #: The changes to PyTorch and Triton that it needs, for as long as any tensor views it.
        self.patches: set[object] = set()
        #: The addresses of the weight's device copies, in a slot and outside its turn. 0 for none.
        self.slot_address = self.copy_address = 0
        self.copy: Callable[[], object] = lambda: None
        #: A dummy tensor whose version counts writes through the outside copy, or through `.data`.
        self.counter = torch.empty(0, device="cpu")
        #: Whom to tell of a write between the passes.
        self.on_write: Callable[[], Callable[[], None] | None] = lambda: None
        self.storage: Callable[[], UntypedStorage | None] = lambda: None
        self.maker: Callable[[], Homes | None] = lambda: None
        _living.add(self)

    @property
    def is_in_file(self) -> bool:
        """Whether it maps a file that never changes, so that a write takes RAM."""
        return self.kind in (Kind.CHECKPOINT, Kind.DISK)

    @property
    def shown_address(self) -> int:
        return self.slot_address or self.copy_address or self.address

    @property
    def is_own_turn(self) -> bool:
        """Whether it is in a slot for this thread's forward, or for a backward."""
        return bool(self.slot_address) and (
            self.turn_thread == threading.get_ident() or private.backward_pass() >= 0
        )

    def settle(self) -> None:
        """Finishes the last turn's check for writes. Call it before any use outside a turn."""
        if (settle := self.unsettled) is not None:
            settle()

    def release_pages(self) -> int:
        """Frees the RAM of pages that were only read. Returns the bytes that were written to."""
        self.native.unload()
        pages = self.is_in_file and _engine.count_pages(self.address, self.bytes, True)
        return pages[1] if pages else 0

    def on_host(self) -> Tensor:
        """Its bytes, as a CPU tensor that keeps the home alive."""
        memory = (ctypes.c_char * self.bytes).from_address(self.address)
        vars(memory)["home"] = self
        return torch.frombuffer(memory, dtype=torch.uint8)

    def store(self, source: Tensor) -> None:
        """Fills a writable home with these bytes from the device."""
        if self.kind is Kind.SHARED:
            self.native.store(address(source))
        else:
            self.on_host().copy_(source)

    def show(
        self, storage: UntypedStorage, slot_address: int, copy_address: int | None = None
    ) -> None:
        """Points the storage to a copy on the device, or back home if both addresses are 0."""
        is_own = home_of(storage) is self
        self.slot_address = slot_address
        self.copy_address = self.copy_address if copy_address is None else copy_address
        if is_own:
            moving.point(storage, self.shown_address)
        if is_own and self.is_weight:
            is_home = self.shown_address == self.address
            moving.hook_next_write(storage, _before_write if is_home else None)
            moving.refuse_address(
                storage, None if self.is_reachable or not is_home else _OUT_OF_REACH
            )

    def mapped_again(self) -> Tensor:
        """A copy on the CPU of a home on the disk, whose file never changes. It takes no RAM."""
        other = Home(copy.copy(self.native), self.kind, self.bytes, None)
        memory = torch.empty(self.bytes, dtype=torch.uint8, device="cpu")
        other.take_in(memory.untyped_storage())
        return memory

    def take_in(self, storage: UntypedStorage) -> None:
        """Points the storage to this home, which has its contents already, and frees its memory."""
        self.is_reachable = self.kind is Kind.PINNED or storage.device.type == "cpu"
        other = self.on_host().untyped_storage()
        _by_storage[moving.storage_id(storage)], self.storage = self, weakref.ref(storage)
        moving.swap_memory(storage, other)
        # Keeping the old mapping costs no RAM, and a numpy array may still view it.
        if self.kind is Kind.CHECKPOINT:
            self.memory = other

    def give_up(self, storage: UntypedStorage) -> None:
        """Gives the storage memory of its own again, with its current contents."""
        moving.hook_next_write(storage, None)
        is_shown = self.is_reachable or self.slot_address
        source = storages.bytes_of(storage) if is_shown else self.on_host()
        moving.swap_memory(storage, source.to(storage.device, copy=True).untyped_storage())
        self.release_pages()


_living: weakref.WeakSet[Home] = weakref.WeakSet()
_by_storage: weakref.WeakValueDictionary[int, Home] = weakref.WeakValueDictionary()


@moving.storage_hook
@private.untraced
def _before_write(storage_id: int) -> None:
    if (home := _by_storage.get(storage_id)) is not None:
        home.may_have_changed = True
        home.settle()


def home_of(storage: UntypedStorage) -> Home | None:
    """The storage's home. None if it has none, or has got other memory, as by `share_memory_`."""
    home = _by_storage.get(moving.storage_id(storage))
    if home is None:
        return None
    # Another thread may be between the two steps of `Home.show`.
    if moving.address_of(storage) != home.shown_address:
        with turns:
            return home if moving.address_of(storage) == home.shown_address else None
    return home


def _begin_child() -> None:
    turns._at_fork_reinit()  # type: ignore[attr-defined]
    for home in list(_living):
        storage = home.storage() if home.kind is Kind.SHARED else None
        if storage is not None and home_of(storage) is home:
            home.is_weight = False
            moving.refuse_address(storage, _SHARED_WITH_PARENT)


patches.after_fork(_begin_child)


def is_exported(storage: UntypedStorage) -> bool:
    """Whether another process, or a numpy array that is still alive, may have its address."""
    if storage.device.type != "cpu":
        return False
    return storage.is_shared() or (not storage.resizable() and moving.viewer_count(storage) > 1)


def has_spare_ram(count: int) -> bool:
    return count < _engine.spare_ram_bytes(taken_bytes(), ranks.ranks_on_node())


def taken_bytes(tier: Tier | None = None) -> int:
    """The bytes of the homes in `tier`, or with None of all homes in RAM."""
    in_ram = (Kind.PINNED, Kind.PAGEABLE)
    return sum(h.bytes for h in list(_living) if (h.tier is tier if tier else h.kind in in_ram))


class Homes:
    """Makes the homes of one model's weights, for one device."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device = device
        self._settings = settings
        self._folder = settings.offload_dir
        #: On the CPU and on an integrated GPU, a home in RAM would free nothing.
        self._may_use_ram = device.has_host_tier and not device.is_integrated
        if self._folder is None and not self._may_use_ram and settings.weights == "stream":
            self._folder = folder_on_disk()
        self._tiers: dict[str | None, Tier] = {}
        self._checkpoints = Checkpoints()
        self._file: _engine.WeightFile | None = None
        self._may_pin = settings.offload
        self._spare: _engine.Home | None = None
        self._has_disk_failed = False
        #: Whether the weights were in RAM before they moved to the GPU, and so have room there.
        self._came_from_ram = False
        #: The bytes of a model that is about to move to the GPU. Reset once its first block has.
        self.coming_bytes = 0
        #: How much of each block lies in RAM, the rest being on the drive. None for all that fits.
        self.ram_share: float | None = None

    def note_origin(self, sources: Sequence[UntypedStorage]) -> None:
        """Notes whether a block that was just copied to the GPU came from RAM or a mapped file."""
        spans = [(private.storage_pointer(source), source.nbytes()) for source in sources]
        mapped = [span for span in spans if self._checkpoints.maps(*span)]
        for span in mapped:
            _engine.count_pages(*span, True)
        self._came_from_ram = 2 * sum(n for _, n in mapped) < sum(n for _, n in spans)
        if self._folder is None and not (self._came_from_ram and self._may_use_ram):
            self._folder = folder_on_disk()
        count, self.coming_bytes = self.coming_bytes, 0
        if count and self._folder is not None and (link := self.ram_link()):
            # Nothing is known of the step yet, whose values may need most of the RAM.
            freed_bytes = count * (self._came_from_ram and self._settings.host_budget is None)
            if count > link["capacity_bytes"] - link["scarce_bytes"] + freed_bytes // 2:
                self.ram_share = 0.0

    def ram_link(self) -> dict[str, Any] | None:
        """The host's tier as it describes itself, if homes may be in RAM."""
        is_allowed = self._may_use_ram and self._settings.host_budget != 0
        return self._tier(None).native.describe() if is_allowed else None

    def choose_for_ram(self, tensors: Sequence[Tensor]) -> set[int]:
        """The `id`s of the tensors to keep in RAM, which come nearest to `ram_share` of a block."""
        chosen, left_bytes = set(), (self.ram_share or 0) * sum(map(span_bytes, tensors))
        for tensor in sorted(tensors, key=span_bytes, reverse=True):
            if span_bytes(tensor) <= left_bytes:
                chosen.add(id(tensor))
                left_bytes -= span_bytes(tensor)
        return chosen

    def should_move(self, home: Home, data: Tensor, *, in_ram: bool) -> bool:
        """Whether the home is not where `ram_share` wants it, and there is room there."""
        if self.ram_share is None or home.is_in_file != in_ram:
            return False
        return self._take_ram(home.bytes) if in_ram else self._take_disk(home.bytes) is not None

    def begin_block(self) -> None:
        """Each block has a file of its own, whose room comes back when the block leaves it."""
        self._file = None

    def finish(self) -> None:
        """After a round of changes: the tiers get back what homes no longer take."""
        self._file, self._spare, self._checkpoints = None, None, Checkpoints()
        for tier in self._tiers.values():
            tier.native.set_aside(taken_bytes(tier))
        self._tiers = {folder: tier for folder, tier in self._tiers.items() if taken_bytes(tier)}

    def can_take(self, data: Tensor) -> bool:
        if self._folder is not None or self._may_use_ram:
            return True
        return bool(home_of(data.untyped_storage()) or self._find_checkpoint(data))

    def unread_bytes(self, data: Tensor) -> int:
        return self._checkpoints.unread_bytes(address(data), span_bytes(data))

    def is_crowded(self) -> bool:
        """Whether a copy of the streamed weights would take over half of a GPU's free memory."""
        streamed_bytes = sum(home.bytes for home in _living if home.maker() is self)
        return not self._device.is_host and 2 * streamed_bytes > self._device.room().free_bytes

    def make(self, data: Tensor, *, in_ram: bool) -> Home | None:
        """A home with the bytes of `data`, a tensor on the device; None if there is no room."""
        count = span_bytes(data)
        if checkpoint := self._find_checkpoint(data):
            _engine.count_pages(address(data), count, True)
            return Home(checkpoint[0].map(checkpoint[1], count), Kind.CHECKPOINT, count, None)
        storage = data.untyped_storage()
        # Other users of this memory would not see it move.
        if storage.nbytes() != count or is_exported(storage):
            return None
        source = storages.bytes_of(storage)
        # Copying or casting the model frees no RAM, and the user's code may have taken what was
        # freed.
        if self._folder is None and self._came_from_ram and not has_spare_ram(count):
            self._folder = folder_on_disk()
        if in_ram or self.ram_share is None:
            home = self._in_ram(source) or self._on_disk(source)
        else:
            home = self._on_disk(source) or self._in_ram(source)
        if home is None and self._may_use_ram and self._came_from_ram:
            return self._pageable(source, None)
        return home

    def write_again(self, homes: Sequence[Home]) -> None:
        """Writes modified homes to a new file, since the modified pages of a mapping take RAM."""
        filed = [home for home in homes if home.is_in_file]
        written_bytes = sum(home.release_pages() for home in homes)
        if not _CAN_REWRITE or written_bytes <= _REWRITE_SHARE * sum(h.bytes for h in filed):
            return
        self.begin_block()
        for home in filed:
            tier = self._take_disk(0 if home.kind is Kind.DISK else home.bytes)
            if tier is None:
                return
            try:
                self._open_file().rewrite(home.native)
            except RecoupError as error:
                self._give_up_disk(error)
                return
            home.kind, home.tier = Kind.DISK, tier

    def _find_checkpoint(self, data: Tensor) -> tuple[_engine.WeightFile, int] | None:
        return self._checkpoints.find(address(data), span_bytes(data)) if data.is_cpu else None

    def _tier(self, folder: str | None) -> Tier:
        if folder not in self._tiers:
            settings = self._settings
            capacity_bytes = settings.host_budget if folder is None else settings.disk_budget
            self._tiers[folder] = self._device.tier(folder, capacity_bytes)
        return self._tiers[folder]

    def _charged_tier(self) -> Tier | None:
        """The default budget is a share of free RAM, so weights from RAM are not charged."""
        is_free = self._came_from_ram and self._settings.host_budget is None
        return None if is_free and self.ram_share is None else self._tier(None)

    def _take_ram(self, count: int) -> bool:
        if not self._may_use_ram or self._settings.host_budget == 0 or not has_spare_ram(count):
            return False
        tier = self._charged_tier()
        return tier is None or tier.native.set_aside(taken_bytes(tier) + count)

    def _in_ram(self, source: Tensor) -> Home | None:
        if not self._take_ram(len(source)):
            return None
        return self._pinned(source) or self._pageable(source, self._charged_tier())

    def _pinned(self, source: Tensor) -> Home | None:
        if not self._may_pin:
            return None
        count, ordinal = len(source), self._device.ordinal
        try:
            # Held while weights are pinned and freed afterwards, so that a data loader can still
            # pin this much if the driver's limit is reached.
            spare_bytes = min(4 * count, _MOST_SPARE_PINNED_BYTES)
            self._spare = self._spare or _engine.pin_home(ordinal, spare_bytes)
            home = Home(_engine.pin_home(ordinal, count), Kind.PINNED, count, self._charged_tier())
        except RecoupError:  # As under WSL. A fetch then goes through a small pinned buffer.
            self._may_pin = False
            return None
        home.on_host().copy_(source)
        return home

    @staticmethod
    def _pageable(source: Tensor, tier: Tier | None) -> Home:
        memory, count = source.cpu(), len(source)
        home = Home(_engine.borrow_home(address(memory), count), Kind.PAGEABLE, count, tier)
        home.memory = memory
        return home

    def _take_disk(self, count: int) -> Tier | None:
        if self._folder is None or self._settings.disk_budget == 0 or self._has_disk_failed:
            return None
        tier = self._tier(self._folder)
        if tier.native.set_aside(taken_bytes(tier) + count):
            return tier
        self._give_up_disk(f"there is no more room in {self._folder!r}, within disk_budget")
        return None

    def _give_up_disk(self, cause: object) -> None:
        self._has_disk_failed = True
        ranks.warn_once(
            "weights on disk",
            f"some weights could not be moved to the disk: {cause}. They stay in memory.",
        )

    def _open_file(self) -> _engine.WeightFile:
        self._file = self._file or self._new_file()
        return self._file

    def _new_file(self) -> _engine.WeightFile:
        return _engine.WeightFile(os.fsencode(self._folder or ""))

    def _on_disk(self, source: Tensor) -> Home | None:
        count = len(source)
        tier = self._take_disk(count)
        if tier is None:
            return None
        memory = source.cpu()
        try:
            return Home(self._open_file().write(address(memory), count), Kind.DISK, count, tier)
        except RecoupError as error:
            self._give_up_disk(error)
            return None
