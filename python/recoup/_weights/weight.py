"""One streamed tensor. It shows its home, or while its block runs a copy of that in a slot."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._devices.device import Device
from .._pytorch import checksums, moving, private, storages
from .homes import Home, Homes, is_on_host, view_like
from .survey import Frozen, address

#: On the CPU, a weight up to this size is compared before and after every call of its block.
_ALWAYS_CHECKED_BYTES = 1 << 20


class _View(NamedTuple):
    tensor: weakref.ref[Tensor]
    offset_bytes: int


class Weight:
    """All methods expect `moving.unseen()`."""

    def __init__(self, tensor: Tensor, home: Home, at_home: Tensor, views: list[Tensor]) -> None:
        """Sends it home. `at_home` shows that, and has the tensor's contents already."""
        self.tensor = tensor
        self.home = home
        self._at_home = at_home
        self._in_slot: Tensor | None = None
        self._version = private.version(tensor)
        self._fingerprint: int | None = None
        #: On a GPU, in place of the fingerprint, which would wait.
        self._checksum: Tensor | None = None
        self._views: list[_View] = []
        #: Its block writes to it, so it is state, which has to stay on the device.
        self.is_written = False
        for view in views:
            self._views.append(_View(weakref.ref(view), address(view) - address(tensor)))
        self._point_to(at_home)

    @property
    def is_at_home(self) -> bool:
        return _shows(self.tensor, self._at_home)

    @property
    def is_in_slot(self) -> bool:
        return self._in_slot is not None

    def was_written_at_home(self) -> bool:
        """Since this was last asked, as far as PyTorch counts writes."""
        earlier, self._version = self._version, private.version(self.tensor)
        return earlier != self._version

    def show(self, span: Tensor, device: Device, *, checks: bool) -> None:
        """A write through `.data` shows only in the bytes, which `checks` compares."""
        in_slot = view_like(span, self._at_home)
        checks |= device.is_host and self.home.bytes <= _ALWAYS_CHECKED_BYTES
        self._fingerprint = checksums.fingerprint(in_slot) if checks and device.is_host else None
        self._checksum = _checksum(in_slot) if checks and not device.is_host else None
        self._in_slot = in_slot
        self._point_to(in_slot)

    def compare(self) -> Tensor | None:
        """Whether its bytes in a GPU's slot have changed, as a flag there. None if unchecked."""
        if self._checksum is None or self._in_slot is None:
            return None
        return (_checksum(self._in_slot) != self._checksum).any()

    def hide(self) -> weakref.ref[torch.UntypedStorage] | None:
        """Shows its home again, unless it has changed. Returns the memory that it had."""
        in_slot = self._in_slot
        if in_slot is None:
            return None
        tensor = self.tensor
        storage = in_slot.untyped_storage()
        if self._has_changed(in_slot):
            self.is_written = True
            if tensor.untyped_storage() is storage:
                self._point_to(storages.view_like(tensor, storages.copy_storage(tensor)))
        else:
            self._point_to(self._at_home)
        self._in_slot = self._checksum = None
        return weakref.ref(storage)

    def follow(self, view: Tensor) -> None:
        """From now on `view`, which was made of the slot's memory, moves along."""
        offset_bytes = int(view.storage_offset()) * view.itemsize
        self._views.append(_View(weakref.ref(view), offset_bytes))
        self._point_views_to(self.tensor)

    def leave_home(self, data: Tensor) -> None:
        """`data` is a copy of the home, which takes its place."""
        self._point_to(data)

    def copy_on(self, device: Device) -> Tensor:
        if not device.has_data:
            return device.to_device(self._at_home)
        span = storages.storage_bytes(self._at_home)
        copy = view_like(span.clone() if device.is_host else device.to_device(span), self._at_home)
        self.home.release_pages()
        return copy

    def _has_changed(self, in_slot: Tensor) -> bool:
        tensor = self.tensor
        if _shows(tensor, self._at_home):  # Ctrl-C came before it was shown.
            return False
        if self.is_written or private.version(tensor) != self._version:
            return True
        if _shows(tensor, in_slot):
            before = self._fingerprint
            return before is not None and checksums.fingerprint(in_slot) != before
        # Layerwise casting turns a weight into the compute dtype and back, with the same result.
        is_alike = _layout(tensor) == _layout(in_slot)
        if not is_alike or tensor.untyped_storage().nbytes() != self.home.bytes:
            return True
        before = self._fingerprint or checksums.fingerprint(in_slot)
        return checksums.fingerprint(tensor) != before

    def _point_to(self, data: Tensor) -> None:
        self.tensor.data = data
        self._point_views_to(data)

    def _point_views_to(self, data: Tensor) -> None:
        self._views = [view for view in self._views if view.tensor() is not None]
        for reference, offset_bytes in self._views:
            if (view := reference()) is not None:
                offset = (
                    int(data.storage_offset()) * data.itemsize + offset_bytes
                ) // view.itemsize
                view.data = storages.reinterpret(
                    data, view.dtype, view.shape, view.stride(), offset
                )


def note_writes(weights: list[Weight]) -> None:
    """Before they are hidden. Waits for the GPU once, and only if any is being checked."""
    flags = {weight: flag for weight in weights if (flag := weight.compare()) is not None}
    if flags:
        for weight, differs in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True):
            weight.is_written |= differs


def _checksum(data: Tensor) -> Tensor:
    storage = data.untyped_storage()
    return checksums.checksum(storage, 0, storage.nbytes())


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device


def _shows(tensor: Tensor, data: Tensor) -> bool:
    return tensor.untyped_storage() is data.untyped_storage() and _layout(tensor) == _layout(data)


def send_home(
    parameter: Frozen, earlier: dict[int, Weight], weights: dict[int, Weight], homes: Homes
) -> bool:
    """All of its tensors, or none. Adds them to `weights`."""
    new = [t for t in parameter.tensors if id(t) not in earlier and id(t) not in weights]
    made = []
    for tensor in new:
        if (home := homes.make(private.make_alias(Tensor, tensor))) is None:
            return False
        made.append(home)
    for tensor, (home_made, at_home) in zip(new, made, strict=True):
        views = [view for view, base in parameter.views if base is tensor]
        weights[id(tensor)] = Weight(tensor, home_made, at_home, views)
    weights.update({id(t): earlier[id(t)] for t in parameter.tensors if id(t) in earlier})
    return True


def bring_to(parts: list[Tensor], device: Device) -> None:
    """An adapter, for one, is made on the device of its layer's weight, which shows the host."""
    moved: dict[object, tuple[Tensor, Tensor]] = {}
    for part in () if device.is_host else parts:
        if moving.is_wrapper(part):
            moving.relabel(part, device.device)
        elif part.layout == torch.strided and is_on_host(part, device):
            data = private.make_alias(Tensor, part)
            key = (id(data.untyped_storage()), data.storage_offset(), data.shape, data.stride())
            if key not in moved:
                moved[key] = (data, device.to_device(data))
            part.data = moved[key][1]
            if part.requires_grad and part.is_leaf and part.grad is not None:
                part.grad.data = device.to_device(part.grad.data)
