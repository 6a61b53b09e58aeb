"""Patches a model so that its streamed weights follow `to()` and `load_state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._devices.device import Device
from .._pytorch import moving
from .._pytorch.trees import Arguments
from .._weights.model import ModelWeights
from .._weights.moves import Moves
from ..blocks import FoundBlock
from .hooks import patch_method
from .model import ManagedModel
from .patch import Patch
from .placement import Placement


class WeightsSite:
    def __init__(self, managed: ManagedModel, model: nn.Module, blocks: list[FoundBlock]) -> None:
        self.weights = ModelWeights(managed.settings, model, [(b.name, b.module) for b in blocks])
        managed.placement = self.placement = Placement(self.weights)
        self._moves = Moves(self.weights)
        self._patches: list[Patch] = []
        if managed.settings.weights == managed.settings.trained == "keep":
            return
        for number, block in enumerate(blocks):
            move = functools.partial(self._moves.around_block, number)
            load = functools.partial(self._load, number)
            self._patches.append(patch_method(block.module, moving.APPLY, move))
            self._patches.append(patch_method(block.module, moving.LOAD, load))
        self._patches.append(patch_method(model, moving.APPLY, self._moves.around_model))

    def begin(self, device: Device | None, earlier: WeightsSite | None) -> None:
        """Takes over from an earlier `apply`, whose weights stay home if the settings allow."""
        if earlier is not None and earlier.weights and earlier.weights.device is not None:
            before, kind = earlier.weights.device, self.weights.settings.weights
            if kind == "keep" or (kind == "auto" and before.is_host):
                earlier.bring_back()
            else:
                earlier.weights.let_go(into_memory=False)
                device = device or before
        if earlier is not None and self.weights.settings.trained != "stream":
            earlier.placement.trained.bring_back()
        if device is not None:
            self._moves.to(device)
        self.placement.review()

    def remove(self) -> None:
        for patch in reversed(self._patches):
            patch.undo()
        self.weights.close()

    def bring_back(self) -> None:
        self._moves.undo()
        self.placement.trained.bring_back()

    def _load(self, number: int, load: Callable[..., Any], arguments: Arguments) -> Any:
        """Before loading a block, frees the memory that loading the previous block has taken."""
        self.weights.tidy([number - 1])
        return load(*arguments[0], **arguments[1])
