"""Chooses whether a model's trained weights, gradients and optimizer state leave the device.

They leave in two stages, each only for want of room. First goes the optimizer's state, as much as
does not fit. Then go all of it and the blocks' gradients, and the planner streams their weights.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

from torch import nn

from .. import _engine
from .._devices.device import Device
from .._devices.registry import device_for
from .._pytorch import moving, private
from .._ranks.ranks import warn_once
from .._trained.holdings import Holdings
from .._trained.operations import Watcher
from .._weights import survey
from .._weights.homes import Homes, home_of
from .._weights.model import ModelWeights, can_stream_to
from .._weights.writable import WritableHomes
from ..settings import Budget
from .client import total_bytes

_MOST_BYTES_PER_BYTE = _engine.MARGINS["MOST_BYTES_PER_TRAINED_BYTE"]
_NOTABLE_SHARE, _UPDATE_SHARE = _engine.MARGINS["NOTABLE_SHARE"], _engine.MARGINS["FITTING_SHARE"]

Count = Callable[[], int]


class TrainedPlacement:
    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        self.budget = weights.settings.budget
        self._watcher: Watcher | None = None
        #: Empty unless the loop is watched, so that parameters which the user replaces are freed.
        self._parameters: list[nn.Parameter] = []
        self._trained_bytes = 0
        self._passes = 0
        #: The peak of the first step, which keeps as little as it can.
        self.lean_bytes: int | None = None
        #: `_is_short`: sending the optimizer's state home did not free enough. `_has_fitted`:
        #: nothing had to leave the device.
        self._is_short = self._has_fitted = False
        #: Whether weights and gradients alone would not fit.
        self._is_too_large = False
        #: Whether all fits, but a step of twice the size would not.
        self._is_tight = False
        self._failures: int | None = None
        self._has_warned = False

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None and self._watcher.is_on

    @property
    def may_give_way(self) -> bool:
        """Whether anything could leave the device for an operation that runs out of memory."""
        return self.is_watching or self._is_tight

    @property
    def is_at_work(self) -> bool:
        return self._weights.is_at_work

    @property
    def away_bytes(self) -> int:
        """The gradients and optimizer state that lie off the device."""
        return 0 if self._watcher is None else self._watcher.holdings.away_bytes

    @property
    def written_bytes(self) -> int:
        """What each update writes to the drive, at most."""
        watcher = self._watcher
        if watcher is None or not watcher.holdings.device.is_host:
            return 0
        homes = [home for block in self._weights.blocks for home in block.homes]
        return self.away_bytes + sum(home.bytes for home in homes if home.is_writable)

    def advice(self) -> str | None:
        """What would let the blocks' trained weights, gradients and state leave the device."""
        weights = self._weights
        device = weights.device
        if device is None or weights.swapper or not self.counts_weights:
            return None
        obstacle = WritableHomes(device, weights.settings).obstacle
        if weights.settings.trained == "keep":
            return "pass trained='auto'" + (f", and {obstacle}" if obstacle else "")
        return obstacle

    def close(self) -> None:
        self._is_tight, self._weights.after_block = False, None
        self._watch(False)

    def bring_back(self) -> None:
        """Returns gradients and state to the device, once no weight is streamed any more."""
        if self._watcher is not None:
            with moving.unseen():
                self._watcher.holdings.adopt([*chain(*self._weights.find_trained())])
                self._watcher.holdings.bring_back()
                self._watcher.holdings.homes.drop_spares()

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        self._is_short = self._has_fitted = False
        self._passes = 0
        if self._watcher is not None:
            self._watcher.update_fits = False

    # --- Looking ---

    @private.untraced
    def review(self) -> None:
        """After `apply`, or a move. An optimizer's state may be loaded before any pass."""
        if self._look(int):
            self._has_fitted = False
            self._watch(True)
        if not (self._passes and self.is_watching):
            self._forget_parameters()

    @private.untraced
    def before_pass(self, frozen_bytes: Count, *, has_changed: bool = False) -> None:
        """`frozen_bytes` counts the frozen weights that could leave the device first."""
        weights, watcher = self._weights, self._watcher
        self._passes += 1
        if watcher is not None:
            failures, self._failures = self._failures, watcher.holdings.device.out_of_memory_count()
            self._has_fitted &= failures in (None, self._failures)
        # Walking a large model takes milliseconds, and few models begin to train more.
        is_due = self._passes & (self._passes - 1) == 0 or (watcher and not self._has_fitted)
        if not (is_due or has_changed) or weights.settings.trained == "keep":
            return
        is_large = self._look(frozen_bytes)
        self._warn_if_idle()
        is_needed = sends_all = self._is_tight = False
        if is_large and (watcher := self._watcher) is not None:
            with moving.unseen():
                if is_needed := self._settle(watcher, frozen_bytes()):
                    watcher.gradients.watch(self._parameters)
            sends_all = watcher.holdings.sends_all
        self._has_fitted = not is_needed
        weights.drops_casts = sends_all and (self._is_short or self._is_too_large)
        weights.after_block = watcher.gradients.follow_call if watcher and sends_all else None
        weights.let_trained_leave(sends_all)
        self._watch(is_needed)

    def _watch(self, on: bool) -> None:
        if self._watcher is not None:
            self._watcher.switch(on)
        if not on:
            self._forget_parameters()

    def _forget_parameters(self) -> None:
        self._parameters = []
        if self._watcher is not None:
            self._watcher.holdings.parameters = ()

    def _look(self, frozen_bytes: Count) -> bool:
        """Returns whether what is trained can leave the device, and may have to."""
        weights = self._weights
        if weights.settings.trained == "keep":
            return False
        with moving.unseen():
            found = weights.find_trained()
            self._parameters = list({id(p): p for each in found for p in each}.values())
            self._trained_bytes = sum(p.nbytes for p in self._parameters)
            places = {p.device for p in self._parameters}
            device = device_for(places.pop()) if len(places) == 1 else None
            if device is None or not can_stream_to(device):
                return False
            homes = WritableHomes(device, weights.settings)
            if homes.obstacle or not self._may_not_fit(device, frozen_bytes):
                return False
            if weights.swapper or (not weights.trained_leave and weights.known_swapper()):
                return False
            holdings = self._holdings_on(device, homes)
            holdings.part_bytes = max(sum(p.nbytes + 512 for p in each) for each in found)
            own = survey.storages_of(survey.all_parts(weights.model))
            holdings.parameters = self._parameters
            holdings.weights = {moving.storage_id(s) for s in survey.storages_of(self._parameters)}
            # A cast or `p.data = new` may have turned storages that looked like state into weights.
            holdings.forget(own)
            holdings.bring_back({moving.storage_id(s) for s in own}.difference(holdings.weights))
        self.measure_room()
        return True

    def _holdings_on(self, device: Device, homes: WritableHomes) -> Holdings:
        if self._watcher is None or self._watcher.holdings.device is not device:
            if self._watcher is not None:
                self._watcher.switch(False)
            self._watcher = Watcher(Holdings(device, homes), self)
        return self._watcher.holdings

    def _may_not_fit(self, device: Device, frozen_bytes: Count) -> bool:
        if self._weights.settings.trained == "stream" or self._is_short or self.away_bytes:
            return True
        if self._weights.trained_leave:
            return True
        most_bytes = _MOST_BYTES_PER_BYTE * self._trained_bytes
        excess_bytes = most_bytes - self._room_for_trained(device)
        # Small adapters would free next to nothing by leaving.
        is_notable = excess_bytes > 0 and most_bytes > _NOTABLE_SHARE * device.allocated_bytes()
        return is_notable and excess_bytes > frozen_bytes()

    def _room_for_trained(self, device: Device) -> int:
        """What would be spare if the trained weights were not on the device yet."""
        held = [p for p in self._parameters if not home_of(p.untyped_storage())]
        held_bytes = sum(p.nbytes for p in held)
        if device.is_host:  # A weight that is mapped from its checkpoint may not be resident yet.
            held_bytes -= sum(map(Homes(device, self._weights.settings).unread_bytes, held))
        return self.spare_bytes(device) + held_bytes

    @property
    def counts_weights(self) -> bool:
        """Whether the budget counts all that the device holds, and so the weights too."""
        return self._weights.settings.policy == "auto" and self.budget.kind not in ("min", "extra")

    def spare_bytes(self, device: Device) -> int:
        """What the device and the budget have left."""
        return device.room().spare_bytes(total_bytes(self.budget, device) * self.counts_weights)

    def measure_room(self) -> None:
        if self._watcher is not None:
            holdings = self._watcher.holdings
            device = holdings.device
            holdings.unload(all_homes=True)
            device.release_idle_memory()
            ceiling_bytes = device.allocated_bytes() + self.spare_bytes(device)
            is_stated = self.counts_weights and self.budget.kind != "auto"
            is_short = holdings.sends_all or holdings.away_bytes
            # An update may fill all of a GPU until that has proved too small.
            share = _UPDATE_SHARE if is_stated or device.is_host or is_short else 1
            holdings.ceiling_bytes = int(share * ceiling_bytes)

    def stop_fetching(self) -> None:
        self._weights.stop_fetching()

    def _settle(self, watcher: Watcher, frozen_bytes: int) -> bool:
        """Makes room for the coming step. Returns whether the loop still has to be watched."""
        holdings, weights = watcher.holdings, self._weights
        watcher.begin_pass()
        device, was_sending_all = holdings.device, holdings.sends_all
        spare_bytes = self.spare_bytes(device) + frozen_bytes - (self.lean_bytes or 0)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if self.lean_bytes is not None:  # That peak includes the gradients.
            spare_bytes += sum(storage.nbytes() for storage in survey.storages_of(gradients))
        holdings.adopt(gradients)
        if not self._is_short and (self._passes == 1 or not was_sending_all):
            movable_bytes = holdings.staying_bytes + holdings.away_bytes * was_sending_all
            room_bytes = self._room_for_trained(device) + holdings.staying_bytes + frozen_bytes
            # A hook is most likely an optimizer that steps in backward, and frees its gradient.
            kept_bytes = sum(p.nbytes for p in self._parameters if not private.has_gradient_hook(p))
            self._is_too_large = self._trained_bytes + kept_bytes > room_bytes
            holdings.sends_all = (
                weights.settings.trained == "stream"
                or self._is_too_large
                or (not was_sending_all and spare_bytes + movable_bytes < 0)
            )
        holdings.sends_all |= self._is_short
        holdings.send_rest()
        if not holdings.sends_all and spare_bytes < 0:
            holdings.send(-spare_bytes, gradients_too=False)
        elif self._passes == 1 and not holdings.sends_all and spare_bytes > 2 * holdings.away_bytes:
            holdings.bring_back()
        self._is_tight = spare_bytes <= (self.lean_bytes or 0)
        return holdings.sends_all or bool(holdings.away_bytes) or not watcher.update_fits

    def _warn_if_idle(self) -> None:
        weights = self._weights
        if weights.settings.trained != "stream" or self._has_warned:
            return
        cause = None
        if weights.swapper:
            cause = f"its weights are moved by {weights.swapper}"
        elif not self._parameters:
            cause = "no matrix in its blocks is trained"
        elif weights.device is None:
            cause = "its blocks are not all on one CPU or NVIDIA GPU"
        elif obstacle := WritableHomes(weights.device, weights.settings).obstacle:
            cause = f"they have nowhere to go: {obstacle}"
        if cause is not None:
            self._has_warned = True
            name = type(weights.model).__name__
            warn_once("idle trained", f"trained='stream' has no effect on {name}, since {cause}.")

    # --- Short of room ---

    def make_room(self, count: int, frozen_bytes: Count) -> bool:
        """For a step that has been refused. Returns whether anything has left the device."""
        if self._weights.trained_leave or not self._look(frozen_bytes) or self._watcher is None:
            return False
        holdings, self._has_fitted = self._watcher.holdings, False
        self._watch(True)
        with moving.unseen():
            if holdings.send(count, gradients_too=False):
                return True
        self._is_short = True
        self.before_pass(frozen_bytes)
        return self._weights.trained_leave

    def make_way(self) -> bool:
        """For an operation that has run out of memory. Returns whether anything has left."""
        if self._watcher is None or not self.may_give_way:
            return False
        holdings, self._has_fitted = self._watcher.holdings, False
        full_bytes = int(_UPDATE_SHARE * holdings.device.allocated_bytes())
        holdings.ceiling_bytes = min(holdings.ceiling_bytes, full_bytes)
        with moving.unseen():
            if holdings.send(holdings.part_bytes, gradients_too=False):
                return True
            self._is_short = True
            parameters = [*chain(*self._weights.find_trained())]
            if not self.is_watching:
                holdings.follow(parameter.grad for parameter in parameters)
            sent_bytes = holdings.send(holdings.part_bytes)
            # The tape looks a weight up at each use, and a kernel reaches it at home too.
            for storage in survey.storages_of(reversed(parameters)):
                if sent_bytes < holdings.part_bytes:
                    sent_bytes += holdings.send_one(storage)
        return sent_bytes > 0
