"""One model's part in one device's steps: its client in the C library, and what that reports."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable
from typing import NamedTuple

from .. import _engine
from .._devices.device import Device, Room, Tier
from .._pytorch import cuda_graphs
from .._ranks import ranks
from ..errors import BudgetError
from ..settings import POLICIES, Budget, Settings, format_bytes, round_up_as_shown

#: As in `recoup_budget_kind` of recoup.h.
BUDGET_KINDS = {"min": 0, "extra": 1, "total": 2, "share": 2, "auto": 3}
_TIER_FAILED = 2
_MOST_BYTES = 2**62
#: Gradients that take less of a floor than this are no cause of it.
_NOTABLE_SHARE = 0.03

#: The fields of `recoup_start`.
Start = tuple[int, int, int, float, bool, int, int, int]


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
        return int(_engine.MARGINS["callers_inputs"] * self.input_bytes)


class Client:
    def __init__(self, device: Device, settings: Settings, block_names: list[str]) -> None:
        self.device = device
        self.tiers = _tiers_for(device, settings)
        self.needs = Needs(0, 0, False)
        #: At the start of the latest step, if the budget counts what was held then.
        self.room: Room | None = None
        #: Whether a backward has finished since this model last began a step.
        self.has_moved_on = True
        #: What would let more of the model's weights be streamed, if anything.
        self.way_to_stream: str | None = None
        #: The bytes that the device holds for training, and what would let them leave.
        self.describe_training: Callable[[], tuple[dict[str, int], str | None]] = lambda: ({}, None)
        self._start: Start = (0, 0, 0, 0.0, False, 0, 0, 0)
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
            self.device.step_abandoned(False)
        if not self._begin():
            return BudgetError(*self._describe_shortfall())
        self._is_admitted = self.native.budget_is_met()
        self._is_in_step = True
        return None

    def begin_refused_step(self) -> None:
        """For a step that has to run anyway, as when other ranks have begun it. It runs lean."""
        self._is_overruled = True
        self.native.set_budget((BUDGET_KINDS["min"], 0))
        self._begin()

    def start(self, needs: Needs, *, counts_all: bool) -> Start:
        """As the engine takes it."""
        device, self.needs = self.device, needs
        if counts_all and self._budget.kind != "auto":
            device.release_idle_memory()
        self.room = device.room().under(self.native_budget()[1]) if counts_all else None
        room = self.room or Room(0, 0)
        reserve_bytes, margin = self.allowances(counts_all)
        return (
            room.held_bytes,
            room.free_bytes,
            reserve_bytes,
            margin,
            needs.accumulating,
            needs.input_bytes,
            needs.callers_bytes,
            self._cap_bytes(reserve_bytes),
        )

    @property
    def aim_bytes(self) -> int:
        """Roughly what the latest step could add, under a budget of all that is held."""
        held_bytes, free_bytes, reserve_bytes, *_, cap_bytes = self._start
        if self._budget.kind in ("total", "share"):
            free_bytes = self.native_budget()[1] - held_bytes
        return int(min(free_bytes - reserve_bytes, cap_bytes or free_bytes))

    def _begin(self) -> bool:
        self.device.acquire(self)
        counts_all = self._settings.policy == "auto" and self._budget.kind not in ("min", "extra")
        self._start = self.start(self.needs, counts_all=counts_all)
        if len(self.device.arguments) > 2**16:
            self.device.arguments.clear()
        return self.native.begin_step(*self._start)

    def _cap_bytes(self, reserve_bytes: int) -> int:
        kind = self._budget.kind
        if self._settings.policy != "auto" or kind == "min":
            return 0
        total_bytes = None if kind in ("auto", "extra") else self.native_budget()[1]
        return self.device.cap_bytes(total_bytes, reserve_bytes)

    def native_budget(self) -> tuple[int, int]:
        budget = self._budget
        count = budget.bytes
        if budget.kind == "share":
            count = int(budget.share * self.device.total_bytes())
        return BUDGET_KINDS[budget.kind], min(count, _MOST_BYTES)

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
        peak, budget, *_ = self.native.shortfall()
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
        _, budget, floor, held, offloaded_floor, block, in_backward = self.native.shortfall()
        plus = "+" if self._budget.kind == "extra" else ""
        asked = f"a budget of {plus}{format_bytes(budget)}"
        place = "outside the blocks"
        if block >= 0:
            place = f"in {'backward' if in_backward else 'forward'} of {self._block_names[block]}"
        parts = [f"{format_bytes(held)} held before it starts"] if held else []
        state_bytes = self.needs.optimizer_bytes if self.room is not None else 0
        if state_bytes:
            parts.append(f"{format_bytes(state_bytes)} forecast for optimizer state still to come")
        parts.append(f"{format_bytes(floor - held - state_bytes)} {place}")
        remedy = "Raise the budget, or shorten the clip or the batch."
        if offloaded_floor < 0.97 * floor:
            remedy = (
                f"Raise the budget, shorten the clip, or {self._way_to_offload()} to lower the "
                f"floor to {plus}{format_bytes(round_up_as_shown(offloaded_floor))}."
            )
        if self.way_to_stream and self.native.stats() is not None:
            streamed_floor = _engine.streamed_floor(self.native, self._start)
            if streamed_floor < 0.97 * floor:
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
        folder = tempfile.gettempdir()
    if folder is not None and settings.disk_budget != 0:
        tiers.append(device.tier(folder, settings.disk_budget))
    return tiers
