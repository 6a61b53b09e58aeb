"""One model's part in one device's steps: its client in the C library, and what that reports."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from .. import _engine
from .._devices.device import Device, Room, Tier
from .._devices.folders import folder_on_disk
from .._pytorch import cuda_graphs
from .._ranks import ranks
from ..errors import BudgetError
from ..settings import POLICIES, Budget, Settings, format_bytes, round_up_as_shown

#: As in `recoup_budget_kind` of recoup.h.
BUDGET_KINDS = {"min": 0, "extra": 1, "total": 2, "share": 2, "auto": 3}
_TIER_FAILED = 2
_MOST_BYTES = 2**62
_NOTABLE_SHARE = _engine.MARGINS["NOTABLE_SHARE"]


class Start(NamedTuple):
    """`recoup_start` of recoup.h."""

    held_bytes: int = 0
    free_bytes: int = 0
    reserve_bytes: int = 0
    margin: float = 0.0
    callers_bytes: int = 0
    input_bytes: int = 0
    accumulating: bool = False
    cap_bytes: int = 0


class Needs(NamedTuple):
    """What a step may need beyond what the engine can measure."""

    input_bytes: int
    optimizer_bytes: int
    accumulating: bool
    #: Weights that FSDP gathered just before the step began.
    gathered_bytes: int = 0

    @property
    def callers_bytes(self) -> int:
        """The caller has made the inputs, and probably a target, just before the step."""
        return int(_engine.MARGINS["CALLERS_INPUTS"] * self.input_bytes)

    def start(self, room: Room, reserve_bytes: int, margin: float) -> Start:
        levels = room.held_bytes, room.free_bytes, reserve_bytes
        return Start(*levels, margin, self.callers_bytes, self.input_bytes, self.accumulating)


def total_bytes(budget: Budget, device: Device) -> int:
    """The bytes of a budget such as "22GiB" or "90%", and 0 for any other kind."""
    if budget.kind not in ("total", "share"):
        return 0
    count = int(budget.share * device.total_bytes()) if budget.kind == "share" else budget.bytes
    return min(max(count, 1), _MOST_BYTES)


class Client:
    def __init__(self, device: Device, settings: Settings, block_names: list[str]) -> None:
        self.device = device
        self.tiers = _tiers_for(device, settings)
        self.needs = Needs(0, 0, False)
        #: The room when the latest step began. None unless the budget counts all that is held.
        self.room: Room | None = None
        #: Whether a backward has finished since this model last began a step.
        self.has_moved_on = True
        #: Advice for an error message: how the user could let more weights be streamed.
        self.way_to_stream: str | None = None
        #: Returns the bytes held for training, by kind, and advice on moving them off the device.
        self.describe_training: Callable[[], tuple[dict[str, int], str | None]] = lambda: ({}, None)
        self._start = Start()
        self._is_admitted = self._is_overruled = self._is_in_step = False
        self._settings = settings
        self._budget = settings.budget
        self._block_names = block_names
        self.native = _engine.Client(
            device.ledger,
            (POLICIES.index(settings.policy), settings.p, min(settings.n_layer, 2**30)),
            self.native_budget(),
            len(block_names),
            tuple(tier.native for tier in self.tiers),
        )
        self._patches = cuda_graphs.leave_out() if device.device.type == "cuda" else None
        device.listeners[self] = weakref.WeakMethod(self._after_step)

    def close(self) -> None:
        self._patches = None
        self.device.listeners.pop(self, None)
        self.native.close()
        self.device.ledger.stop_watching_outside()
        self.device.release(self)

    def set_budget(self, budget: Budget) -> None:
        self._budget = budget
        self._is_admitted = self._is_overruled = False
        self.native.set_budget(self.native_budget())

    def allowances(self, counts_all: bool) -> tuple[int, float]:
        """The reserve and the margin, for a budget of all that is held or of what a step adds."""
        if counts_all:
            return self.needs.optimizer_bytes, self.device.total_margin
        return self.needs.gathered_bytes, self.device.extra_margin

    @property
    def may_refuse_next_step(self) -> bool:
        is_stated = self._budget.kind not in ("min", "auto")
        return self._settings.policy == "auto" and is_stated and not self._is_admitted

    def begin_step(self, needs: Needs) -> BudgetError | None:
        """Returns the refusal, with nothing begun, if the budget is below the floor."""
        if self._is_overruled:
            self.set_budget(self._budget)
        self.needs = needs
        if self._is_in_step and not self.native.in_step(True):
            self._is_in_step = False
            self.device.step_ended(None)
        if not self._begin():
            return BudgetError(*self._describe_shortfall())
        self._is_admitted = self.native.budget_is_met()
        self._is_in_step = True
        return None

    def begin_refused_step(self) -> None:
        """Begins a refused step under budget "min", as when other ranks have begun it already."""
        self._is_overruled = True
        self.native.set_budget((BUDGET_KINDS["min"], 0))
        self._begin()

    @property
    def aim_bytes(self) -> int:
        """What the latest step was allowed to add. 0 unless the budget counts what is held."""
        return _engine.limit_bytes(self.native_budget(), self._start) if self.room else 0

    def _begin(self) -> bool:
        device, budget = self.device, self._budget
        device.acquire(self)
        is_capped = self._settings.policy == "auto" and budget.kind != "min"
        counts_all, budget_bytes = is_capped and budget.kind != "extra", total_bytes(budget, device)
        if counts_all and budget.kind != "auto":
            device.release_idle_memory()
        self.room = device.room().under(budget_bytes) if counts_all else None
        start = self.needs.start(self.room or Room(0, 0), *self.allowances(counts_all))
        cap_bytes = device.cap_bytes(budget_bytes, start.reserve_bytes) if is_capped else 0
        self._start = start._replace(cap_bytes=cap_bytes)
        if len(device.arguments) > 2**16:
            device.arguments.clear()
        return self.native.begin_step(self._start)

    def native_budget(self) -> tuple[int, int]:
        budget = self._budget
        count = total_bytes(budget, self.device) or min(budget.bytes, _MOST_BYTES)
        return BUDGET_KINDS[budget.kind], count

    def shortfall(self) -> SimpleNamespace:
        """`recoup_shortfall` of recoup.h."""
        return SimpleNamespace(**self.native.shortfall())

    def _after_step(self) -> None:
        self.has_moved_on, self._is_in_step = True, False
        while (notice := self.native.notice()) is not None:
            kind, cause = notice
            if kind == _TIER_FAILED:
                ranks.warn_once(
                    "tier",
                    f"offloading failed: {cause}. recoup keeps or recomputes instead, which may "
                    "take more memory or time, and will try again later.",
                )
            else:
                ranks.warn_once("budget", self._describe_excess())

    def _describe_excess(self) -> str:
        found = self.shortfall()
        peak, budget = found.peak_bytes, found.budget_bytes
        plus = "+" if self._budget.kind == "extra" else ""
        asked = f"the budget of {plus}{format_bytes(budget)}"
        if self._budget.kind == "auto":
            asked = f"the {format_bytes(budget)} that the device can give"
        return (
            f"a step took {plus}{format_bytes(round_up_as_shown(peak))}, which is more than "
            f"{asked}. Steps like it now run as lean as they must. If that is not enough, "
            "stats().steps_over_budget goes on rising: raise the budget, or shorten the clip or "
            "the batch."
        )

    def _describe_shortfall(self) -> tuple[str, int]:
        found = self.shortfall()
        floor, held, block = found.floor_bytes, found.held_bytes, found.block
        lower_bytes = (1 - _NOTABLE_SHARE) * floor
        plus = "+" if self._budget.kind == "extra" else ""
        asked = f"a budget of {plus}{format_bytes(found.budget_bytes)}"
        place = "outside the blocks"
        if block >= 0:
            direction = "backward" if found.in_backward else "forward"
            place = f"in {direction} of {self._block_names[block]}"
        parts = [f"{format_bytes(held)} held before it starts"] if held else []
        state_bytes = self.needs.optimizer_bytes if self.room is not None else 0
        if state_bytes:
            parts.append(f"{format_bytes(state_bytes)} forecast for optimizer state still to come")
        parts.append(f"{format_bytes(floor - held - state_bytes)} {place}")
        remedy = "Raise the budget, or shorten the clip or the batch."
        if found.offloaded_floor_bytes < lower_bytes:
            remedy = (
                f"Raise the budget, shorten the clip, or {self._way_to_offload()} to lower the "
                f"floor to {plus}{format_bytes(round_up_as_shown(found.offloaded_floor_bytes))}."
            )
        if self.way_to_stream and self.native.stats() is not None:
            streamed_floor = _engine.streamed_floor(self.native, self._start)
            if streamed_floor < lower_bytes:
                remedy += (
                    " Streaming the frozen weights would lower it to "
                    f"{format_bytes(round_up_as_shown(streamed_floor))}: {self.way_to_stream}."
                )
        training, way_to_leave = self.describe_training() if held else ({}, None)
        if training.get("gradients", 0) > _NOTABLE_SHARE * floor:
            sizes = ", ".join(
                f"{format_bytes(count)} of {name}" for name, count in training.items()
            )
            remedy += f" The floor includes {sizes}."
            if way_to_leave:
                remedy += f" To let those of the blocks leave the device, {way_to_leave}."
        return (
            f"{asked} is below the {plus}{format_bytes(round_up_as_shown(floor))} that this step "
            f"needs at least ({', '.join(parts)}). {remedy}"
        ), floor

    def _way_to_offload(self) -> str:
        if any(tier.folder is not None for tier in self.tiers):
            return "raise disk_budget="
        return "raise host_budget= or pass offload_dir=" if self.tiers else "pass offload_dir="


def _tiers_for(device: Device, settings: Settings) -> list[Tier]:
    offloads_always = settings.policy in ("offload", "full_offload")
    if not (offloads_always or settings.policy == "auto"):
        return []
    tiers = []
    if device.has_host_tier and settings.offload and settings.host_budget != 0:
        tiers.append(device.tier(None, settings.host_budget))
    folder = settings.offload_dir
    if folder is None and offloads_always and device.is_host:
        folder = folder_on_disk() or tempfile.gettempdir()
    if folder is not None and settings.disk_budget != 0:
        tiers.append(device.tier(folder, settings.disk_budget))
    return tiers
