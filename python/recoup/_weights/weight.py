"""One streamed storage. It points to its home, or while its block runs to a copy in a slot."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import checksums, moving, private, storages
from . import touch
from .homes import Home, Homes, home_of
from .survey import span_bytes


class Weight:
    """All methods expect `moving.unseen()`."""

    def __init__(self, tensor: Tensor, home: Home, relatives: list[Tensor]) -> None:
        """`relatives` are the parameter, its wrappers and its other views of the same storage."""
        self.tensor, self.home = tensor, home
        self.storage = tensor.untyped_storage()
        self._layout = _layout(tensor)
        self._family = list({id(t): t for t in (tensor, *relatives)}.values())
        #: Shares its version with all that the parameter's `.data` has returned.
        self.data_version = torch.empty(0, device="cpu")
        self._versions = self._count_writes()
        self._guarded_viewers = self._own_viewers = sum(
            not moving.is_wrapper(t) and t.untyped_storage() is self.storage for t in self._family
        )
        self._checksum: Tensor | None = None
        #: Such as the values of a `state_dict`, which a hook in backward might write to.
        self._program_has_views = False
        #: It is written to in its block's turn, so it is state, which has to stay on the device.
        self.is_written = False
        touch.guard(self._family)
        _wrap_parameters()
        _by_tensor[id(tensor)] = self

    @staticmethod
    def of(tensor: Tensor, relatives: list[Tensor], homes: Homes | None) -> Weight | None:
        """Sends the tensor home, unless it is there already. None if there is no room."""
        home = home_of(tensor.untyped_storage())
        if home is None and homes is not None and (home := homes.make(tensor)) is not None:
            if tensor.untyped_storage().nbytes() != home.bytes:  # A part of a checkpoint's mapping.
                tensor.data = _laid_out(home.on_host().untyped_storage(), _layout(tensor), 0)
            home.take_in(tensor.untyped_storage())
            home.maker = weakref.ref(homes)
        is_whole = home is not None and span_bytes(tensor) == home.bytes
        return Weight(tensor, home, relatives) if home is not None and is_whole else None

    def anew(self, homes: Homes | None) -> Weight | None:
        """For a tensor that has been given other data."""
        is_usable = self.tensor.device == self.storage.device and self.tensor.numel() > 0
        return Weight.of(self.tensor, self._family, homes) if is_usable else None

    @property
    def is_at_home(self) -> bool:
        return self._has_own_data() and home_of(self.storage) is self.home

    def was_written_at_home(self) -> bool:
        """Since this was last asked, as far as PyTorch counts writes."""
        earlier, self._versions = self._versions, self._count_writes()
        return earlier != self._versions

    def has_unguarded_views(self) -> bool:
        """Whether views may have been made since this was last asked that need a guard."""
        earlier, self._guarded_viewers = self._guarded_viewers, moving.viewer_count(self.storage)
        return self._guarded_viewers > earlier and not self.home.is_reachable

    def show(self, address: int, *, in_backward: bool) -> None:
        home = self.home
        if not in_backward:
            viewers = moving.viewer_count(self.storage)
            self._program_has_views = viewers > self._own_viewers
            self._guarded_viewers = min(self._guarded_viewers, viewers)
        self._point(address)
        if not home.is_reachable:
            touch.unguard(self._family)
        # A write through a pointer, or through the `.data` of a view, shows only in the bytes.
        self._checksum = self._sum() if self._program_has_views or not in_backward else None

    def compare(self) -> Tensor | None:
        """Whether it has changed in its turn, as a flag on the device. None if that is known."""
        if not self.home.slot_address or home_of(self.storage) is not self.home:
            return None
        self.is_written |= self.was_written_at_home()
        if self._has_own_data():
            return None if self._checksum is None else (self._sum() != self._checksum).any()
        # Layerwise casting turns a weight into the compute dtype and back, with the same result.
        tensor, other = self.tensor, self.tensor.untyped_storage()
        if _layout(tensor) != self._layout or other.nbytes() != self.home.bytes or home_of(other):
            self.is_written = True
            return None
        return (_words(other) != _words(self.storage)).any()

    def hide(self) -> None:
        """After `compare`. Points home again, unless it has changed."""
        home = self.home
        if home.slot_address and home_of(self.storage) is home:
            if self.is_written and self.tensor.untyped_storage() is self.storage:
                home.give_up(self.storage)
            elif not self.is_written and not self._has_own_data():
                self.tensor.data = _laid_out(self.storage, self._layout, self._layout[3])
        self._point(0)
        self._checksum = None
        if not home.is_reachable:
            touch.guard(self._family)

    def _point(self, slot_address: int) -> None:
        home = self.home
        if home_of(self.storage) is home:
            moving.point(self.storage, slot_address or home.copy_address or home.address)
        home.slot_address = slot_address

    def _has_own_data(self) -> bool:
        tensor = self.tensor
        return tensor.untyped_storage() is self.storage and _layout(tensor) == self._layout

    def _count_writes(self) -> int:
        return self.home.writes + sum(map(private.version, (self.data_version, *self._family)))

    def _sum(self) -> Tensor:
        return checksums.column_sums(self.storage, 0, self.home.bytes)


def note_writes(weights: list[Weight]) -> None:
    """Before they are hidden. Waits for the GPU once, and only if any is being compared."""
    flags = {weight: flag for weight in weights if (flag := weight.compare()) is not None}
    if flags:
        for weight, differs in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True):
            weight.is_written |= differs


def _words(storage: torch.UntypedStorage) -> Tensor:
    data = storages.bytes_of(storage)
    return data if len(data) % torch.int64.itemsize else data.view(torch.int64)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device


def _laid_out(storage: torch.UntypedStorage, layout: tuple[Any, ...], offset: int) -> Tensor:
    dtype, size, stride, *_ = layout
    return storages.reinterpret(storages.bytes_of(storage), dtype, size, stride, offset)


_by_tensor: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


@functools.cache
def _wrap_parameters() -> None:
    """The results of `.data` have versions of their own, and so hide their writes. And the deep
    copy of a model that is too large for the GPU needs homes too."""
    plain: Any = vars(torch._C.TensorBase)["data"]
    plain_copy: Any = nn.Parameter.__deepcopy__

    @private.untraced
    def get_data(parameter: Tensor) -> Tensor:
        data: Tensor = plain.__get__(parameter)
        weight = _by_tensor.get(id(parameter))
        if weight is None:
            return data
        with moving.unseen():
            alias = weight.data_version.detach()
            alias.data, alias.__class__ = data, type(data)
        vars(alias).update(vars(data))
        return alias

    @private.untraced
    def set_data(parameter: Tensor, data: Tensor) -> None:
        plain.__set__(parameter, data)
        if touch.is_guarded(data):
            touch.guard([parameter])
        weight = _by_tensor.get(id(parameter))
        if weight is not None and (listener := weight.home.on_write()) is not None:
            listener()

    nn.Parameter.data = property(get_data, set_data)  # type: ignore[assignment]

    def deep_copy(parameter: Tensor, memo: dict[int, object]) -> Tensor:
        copy: Tensor = plain_copy(parameter, memo)
        weight = _by_tensor.get(id(parameter))
        if weight is not None and (homes := weight.home.maker()) and homes.is_crowded():
            with moving.unseen():
                Weight.of(copy, [], homes)
        return copy

    nn.Parameter.__deepcopy__ = deep_copy  # type: ignore[method-assign]
