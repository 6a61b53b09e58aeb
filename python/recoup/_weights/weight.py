"""One streamed storage. It points to its home, or while its block runs to a copy in a slot."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import moving, patches, private, storages
from ..errors import RecoupError
from . import touch
from .homes import Home, Homes, home_of
from .survey import span_bytes, storages_of


class Weight:
    """All methods expect `moving.unseen()`."""

    def __init__(self, tensor: Tensor, home: Home, relatives: list[Tensor]) -> None:
        """`relatives` are the parameter, its wrappers and its other views of the same storage."""
        self.tensor, self.home = tensor, home
        self.storage = tensor.untyped_storage()
        self._storage_id = moving.storage_id(self.storage)
        self._layout = _layout(tensor)
        self._family = list({id(t): t for t in (tensor, *relatives)}.values())
        self._versions = self._count_writes()
        own = sum(self.storage in storages_of([t]) for t in self._family)
        #: Whether other tensors viewed the storage before it went home, and are not marked yet.
        self.has_unmarked_views = moving.viewer_count(self.storage) > own
        #: The checksum from its latest turn. None before the first, and once its version has moved.
        self.checksum: int | None = None
        #: It is written to in its block's turn, so it is state, which has to stay on the device.
        self.is_written = False
        home.is_weight = True
        self._patches = _wrap_tensors()
        if not tensor.is_cpu:  # An EMA may keep the home, and swap it in when nothing is streamed.
            home.patches.add(self._patches)
        home.patches |= touch.patches_for(home)
        touch.mark(self._family)
        self._point(home.slot_address)
        _by_tensor[id(tensor)] = self

    @staticmethod
    def of(
        tensor: Tensor, relatives: list[Tensor], homes: Homes | None, *, in_ram: bool = False
    ) -> Weight | None:
        """Sends the tensor home, unless it is there already. None if there is no room."""
        home = home_of(tensor.untyped_storage())
        if (
            home is None
            and homes is not None
            and (home := homes.make(tensor, in_ram=in_ram)) is not None
        ):
            if tensor.untyped_storage().nbytes() != home.bytes:  # A part of a checkpoint's mapping.
                tensor.data = _laid_out(home.on_host().untyped_storage(), _layout(tensor), 0)
            home.take_in(tensor.untyped_storage())
            home.maker = weakref.ref(homes)
        is_whole = home is not None and span_bytes(tensor) == home.bytes
        return Weight(tensor, home, relatives) if home is not None and is_whole else None

    @property
    def is_at_home(self) -> bool:
        return self._has_own_data() and home_of(self.storage) is self.home

    def was_written_at_home(self) -> bool:
        """Whether a version counter has moved since the last call."""
        earlier, self._versions = self._versions, self._count_writes()
        if earlier != self._versions:
            self.checksum = None
        return earlier != self._versions

    def may_have_changed(self) -> bool:
        """Whether code has taken its address since the last call, and so may have written."""
        answer, self.home.may_have_changed = self.home.may_have_changed, False
        if answer:
            self._point(self.home.slot_address)
        return answer

    def show(self, address: int, *, in_backward: bool) -> None:
        if not in_backward:
            self.home.turn_thread = threading.get_ident()
        self._point(address)

    def end_turn(self) -> torch.UntypedStorage | None:
        """Returns the storage whose checksum tells if the weight has changed, unless that is known.

        A write through a pointer shows only in the bytes.
        """
        if not self.home.slot_address or home_of(self.storage) is not self.home:
            return None
        self.is_written |= self.was_written_at_home()
        storage = self.tensor.untyped_storage()
        if not self._has_own_data():
            # Layerwise casting turns a weight into the compute dtype and back, with the same bytes.
            is_alike = _layout(self.tensor) == self._layout and storage.nbytes() == self.home.bytes
            self.is_written |= not is_alike or home_of(storage) is not None
        return None if self.is_written else storage

    def keep_hidden_write(self, slot_address: int, checksum: int) -> None:
        """After `hide`: saves a write that only `checksum` reveals, while the slot still has it."""
        home = self.home
        if checksum == self.checksum or home_of(self.storage) is not home:
            return
        try:
            self._point(slot_address)
            # Otherwise the write was to the home, before this turn.
            self.is_written = not torch.equal(storages.bytes_of(self.storage).cpu(), home.on_host())
            if self.is_written:
                self._save_write()
        finally:
            self._point(0)
        home.release_pages()
        self.checksum = checksum

    def hide(self) -> None:
        """After `end_turn`: saves any write, and points the storage away from the slot."""
        home = self.home
        if home.slot_address and home_of(self.storage) is home:
            if self.is_written:
                self._save_write()
            elif not self._has_own_data():
                self.tensor.data = _laid_out(self.storage, self._layout, self._layout[3])
        self._point(0)

    def come_back(self) -> None:
        self.home.give_up(self.storage)
        touch.mark(self._family)

    def _point(self, slot_address: int) -> None:
        touch.in_slots.pop(self._storage_id, None)
        self.home.show(self.storage, slot_address)
        if slot_address:
            touch.in_slots[self._storage_id] = self.home.turn_thread

    def _save_write(self) -> None:
        """Saves a write that was made in the slot.

        A trained weight is copied home. A frozen weight stays on the device from now on.
        """
        if self.home.is_writable and self._has_own_data():
            with contextlib.suppress(RecoupError):  # After a drive's fault it stays in memory.
                self.home.store(storages.bytes_of(self.storage))
                self.is_written = False
        if self.is_written:  # Even if `.data` was replaced, since an EMA may hold the old storage.
            self.come_back()

    def _has_own_data(self) -> bool:
        tensor = self.tensor
        return tensor.untyped_storage() is self.storage and _layout(tensor) == self._layout

    def _count_writes(self) -> int:
        return sum(map(private.version, (self.home.counter, *self._family)))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device


def _laid_out(storage: torch.UntypedStorage, layout: tuple[Any, ...], offset: int) -> Tensor:
    dtype, size, stride, *_ = layout
    return storages.reinterpret(storages.bytes_of(storage), dtype, size, stride, offset)


_by_tensor: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


class _Data:
    """Replaces `Tensor.data`, whose result has its own version counter and so would hide writes."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    @private.untraced
    def __get__(self, tensor: Tensor | None, _: type | None = None) -> Any:
        if tensor is None:  # A subclass's `__torch_function__` may know PyTorch's own by identity.
            return self._plain
        data: Any = self._plain.__get__(tensor)
        if (home := _home_behind(data)) is None:
            return data
        with moving.unseen():
            alias = home.counter.detach()
            self._plain.__set__(alias, data)
        alias.__class__ = type(data)
        vars(alias).update(vars(data))
        return alias

    @private.untraced
    def __set__(self, tensor: Tensor, data: Tensor) -> None:
        self._plain.__set__(tensor, data)
        weight = _by_tensor.get(id(tensor))
        home = weight.home if weight else isinstance(tensor, nn.Parameter) and _home_behind(data)
        if home and (listener := home.on_write()) is not None:
            listener()


def _home_behind(value: object) -> Home | None:
    viewed = storages_of([value]) if isinstance(value, Tensor) else []
    return home_of(viewed[0]) if viewed else None


@patches.shared
def _wrap_tensors(changes: patches.Patches) -> None:
    """Patches `.data`, and `deepcopy` so that a copy too large for the GPU gets homes too."""
    plain_copy: Any = nn.Parameter.__deepcopy__
    changes.wrap("torch.Tensor.data", _Data)

    def deep_copy(parameter: Tensor, memo: dict[int, object]) -> Tensor:
        copy: Tensor = plain_copy(parameter, memo)
        weight = _by_tensor.get(id(parameter))
        if weight is not None and (homes := weight.home.maker()) and homes.is_crowded():
            with moving.unseen():
                Weight.of(copy, [], homes)
        return copy

    changes.wrap("torch.nn.Parameter.__deepcopy__", lambda _: deep_copy)
