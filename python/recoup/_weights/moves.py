"""`device=`, `model.to(device)` and `remove()`: moving a model that may not fit.

Each block really moves to the device, so its library quantises or packs it as ever. Its frozen
weights then go home, before the next block comes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._devices.device import Device
from .._devices.registry import device_for
from .._pytorch import moving
from .._pytorch.trees import Arguments
from . import survey
from .homes import home_of
from .model import ModelWeights, can_stream_to

Convert = Callable[[Tensor], Tensor]

#: A model that takes more than this share of the free memory leaves no room for any step.
_FITTING_SHARE = _engine.MARGINS["FITTING_SHARE"]


class Moves:
    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        #: The move that is under way, which reaches one block after another.
        self._convert: Convert | None = None
        self._is_asked = self._takes_trained = False

    def to(self, device: Device) -> None:
        """For `device=`. Nothing is known of the step yet, so no block stays."""
        self._is_asked = True
        try:
            moving.apply_to(self._weights.model, lambda tensor: tensor.to(device.device))
        finally:
            self._is_asked = False

    def around_model(self, apply: Callable[..., Any], arguments: Arguments) -> Any:
        """In place of the model's `_apply`, which a move of anything around it calls too."""
        weights = self._weights
        was_moving, weights.is_moving = weights.is_moving, True
        try:
            result = apply(*arguments[0], **arguments[1])
        finally:
            weights.is_moving = was_moving
        weights.after_move()
        return result

    def around_block(self, number: int, apply: Callable[..., Any], arguments: Arguments) -> Any:
        """In place of a block's `_apply`."""
        weights = self._weights
        if not weights.is_moving:
            return self._move_alone(weights.blocks[number].module, apply, arguments)
        convert: Convert = arguments[0][0] if arguments[0] else arguments[1]["fn"]
        if convert is not self._convert or not number:
            self._begin(convert)
        self._convert = None if number == len(weights.blocks) - 1 else convert
        device, homes, module = weights.device, weights.homes, weights.blocks[number].module
        if device is None or homes is None or device.is_host or not weights.choice[number]:
            if homes is not None and self._is_asked:
                with moving.unseen():
                    trained = (part for part in survey.all_parts(module) if part.requires_grad)
                    homes.note_freed(survey.storages_of(trained))
            return apply(*arguments[0], **arguments[1])
        sources = [
            s for s in survey.storages_of(survey.all_parts(module)) if s.device.type == "cpu"
        ]
        result = apply(*arguments[0], **arguments[1])
        if sources:
            homes.note_origin(sources)
            sources.clear()
        # The next pass looks at the whole model, and brings back what is tied or trained.
        frozen = survey.survey(module, [module], trained_too=self._takes_trained)[0]
        weights.trained_wait = self._takes_trained and not weights.trained_leave
        weights.send_home(number, frozen)
        return result

    def _move_alone(self, block: nn.Module, apply: Callable[..., Any], arguments: Arguments) -> Any:
        """Moves one block without streaming it: a caller such as a swapper expects it to arrive."""
        before = [parameter.device for parameter in block.parameters()]
        result = apply(*arguments[0], **arguments[1])
        has_moved = [parameter.device for parameter in block.parameters()] != before
        if has_moved and self._weights.device is not None:
            self._weights.note_move()
        return result

    def _begin(self, convert: Convert) -> None:
        """Follows the model to its device, and chooses whether its weights go home from there."""
        weights, model = self._weights, self._weights.model
        device = _target_of(convert, model, weights.device)
        weights.use_device(device)
        if device is None or device is not weights.device or device.is_host:
            return
        if weights.swapper or weights.known_swapper():
            weights.choose([False] * len(weights.blocks))
            return
        is_frozen = any(weights.find()) or any(map(survey.awaits_quantising, model.parameters()))
        if weights.settings.weights == "keep" and is_frozen and not weights.trained_leave:
            return
        # Weights that require a gradient may yet be frozen, or else be streamed as trained ones.
        if weights.settings.trained == "keep":
            has_room = is_frozen or _fits(model, device, 1)
        else:
            has_room = _fits(model, device, _FITTING_SHARE, trained_only=is_frozen)
        self._takes_trained = weights.trained_leave or not has_room
        if (is_frozen or self._takes_trained) and _away_bytes(model, device) and not weights:
            # A model that fits moves as usual. Its budget can still send weights home later.
            is_wanted = self._is_asked and not device.is_integrated
            is_wanted |= weights.settings.weights == "stream"
            if is_wanted or not _fits(model, device, _FITTING_SHARE):
                weights.stream_all()
                weights.is_planned = True
                if weights.homes is not None:
                    frozen_bytes = sum(map(survey.bytes_of, weights.find()))
                    weights.homes.coming_bytes = frozen_bytes or _away_bytes(model, device)

    def undo(self) -> None:
        """Leaves all of the model on one device: where it trains if it fits, else on the host."""
        weights, device = self._weights, self._weights.device
        if device is None or not weights:
            return
        weights.choose([False] * len(weights.blocks))
        if not device.is_host and _fits(weights.model, device, 1):
            weights.arrange()
            if weights.window is None:
                return
        weights.let_go(into_memory=device.is_host)
        if not device.is_host:
            moving.apply_to(weights.model, Tensor.cpu)


def overfills_target(model: nn.Module, convert: Convert) -> bool:
    """Whether this `_apply` would move the model to a GPU on which it does not fit."""
    device = _target_of(convert, model, None)
    if device is None or device.is_host or not can_stream_to(device):
        return False
    away_bytes = _away_bytes(model, device) - _saved_by_cast(model, convert)
    return away_bytes > _FITTING_SHARE * device.room().free_bytes


def _saved_by_cast(model: nn.Module, convert: Convert) -> int:
    """The bytes saved if the move also casts, as `to(device, dtype)` does."""
    with moving.unseen():
        parts = {id(t): t for t in survey.all_parts(model) if t.is_cpu and t.is_floating_point()}
        dtypes = {tensor.dtype for tensor in parts.values()}
        sizes = {d: convert(torch.empty(0, dtype=d, device="cpu")).itemsize for d in dtypes}
        return sum(t.numel() * (t.itemsize - sizes[t.dtype]) for t in parts.values())


def _target_of(convert: Convert, model: nn.Module, present: Device | None) -> Device | None:
    first = next(model.parameters(), None)
    origin = present.device if present else torch.device("cpu") if first is None else first.device
    with moving.unseen():
        return device_for(convert(torch.empty(0, device=origin)).device)


def _away_bytes(model: nn.Module, device: Device, *, trained_only: bool = False) -> int:
    """The bytes of the parameters that take none of the device's memory yet."""
    with moving.unseen():
        parts = {id(t): t for t in survey.all_parts(model)}.values()
        return sum(
            tensor.nbytes
            for tensor in parts
            if tensor.requires_grad or not trained_only
            for storage in survey.storages_of([tensor])
            if tensor.is_cpu or (tensor.device == device.device and home_of(storage))
        )


def _fits(model: nn.Module, device: Device, share: float, *, trained_only: bool = False) -> bool:
    return _away_bytes(model, device, trained_only=trained_only) <= share * device.room().free_bytes
