"""Before a step, has the planner choose which blocks' weights stay on the device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _engine
from .._pytorch import moving, private, trees
from .._weights import survey, touch
from .._weights.drive import Rates
from .._weights.homes import Kind
from .._weights.model import DEFAULT_SLOTS, ModelWeights
from ..settings import Budget
from .client import BUDGET_KINDS, Client, Needs
from .trained import TrainedPlacement

#: PCIe 3.0 with 16 lanes, for pinned weights where no host tier measures the link.
_PINNED_LINK = (10e9, 20e-6, 0.0)
#: A SATA drive, until a fetch has been measured.
_FILE_LINK = (400e6, 200e-6, 0.1e-9)
_LINK_KEYS = ("in_bytes_per_second", "latency_seconds", "compute_seconds_per_byte")


class Traffic(NamedTuple):
    bytes: int = 0
    stall_seconds: float = 0.0


class Placement:
    def __init__(self, weights: ModelWeights) -> None:
        self.weights = weights
        self.trained = TrainedPlacement(weights)
        weights.must_leave = self._must_leave
        weights.before_training, weights.after_move = self._before_training, self.review
        #: The gradients and optimizer state that lay off the device when the last step ended, and
        #: the bytes that an update writes to the drive.
        self.state_bytes = self.updated_bytes = 0
        self._read_peak: Callable[[], int] = int
        #: Of the last finished step.
        self.traffic = Traffic()
        self._traffic_at_start = Traffic()
        self.budget = weights.settings.budget
        self._block_bytes: list[int] = []
        self._has_homes = False
        self._told: object = None
        self._replanning = _engine.Replanning()
        #: The device's count of out-of-memory errors when a step began, until it finishes.
        self._failures: int | None = None
        #: The count of out-of-memory errors when the last step finished, until the next begins.
        self._failures_at_end: int | None = None
        #: A cap on the weights that stay on the device, set when work between steps needs memory.
        self._most_staying_bytes: int | None = None
        #: Known once weights have been split between RAM and a drive.
        self._rates: Rates | None = None
        _placements.add(self)
        weakref.finalize(self, _watch_between_steps).atexit = False

    def set_budget(self, budget: Budget) -> None:
        self.budget, self._replanning.is_due, self._most_staying_bytes = budget, True, None
        self.trained.set_budget(budget)
        if self.weights.mode == "stream":
            self.weights.choose(self.weights.choice)  # The last budget may have allowed one slot.

    def close(self) -> None:
        _placements.discard(self)
        if self.weights.device is not None:
            self.weights.device.listeners.pop(self, None)
        self.trained.close()
        _watch_between_steps()

    def review(self) -> None:
        self.trained.review()
        _watch_between_steps()

    def _before_training(self, has_changed: bool) -> None:
        weights = self.weights
        did_leave = weights.trained_leave
        self.trained.before_pass(self._frozen_bytes, has_changed=has_changed)
        if weights.trained_leave != did_leave:
            self._measure_anew()

    def _frozen_bytes(self) -> int:
        """What the device holds of the frozen weights that could leave."""
        weights = self.weights
        if weights.mode == "keep" or weights.trained_leave or not self.trained.counts_weights:
            return 0
        self._measure()
        return self._staying_bytes() * self._has_homes

    def _measure_anew(self) -> None:
        """Steps take other memory once gradients leave the device, or stay again."""
        self._replanning.steps = self._replanning.planned_steps = 0
        self._failures = self._failures_at_end = None

    @property
    def kind(self) -> str:
        """The setting of `weights=` that is in force."""
        return self.weights.mode if self.weights else "keep"

    @property
    def held_bytes(self) -> int:
        """What the device holds of the weights that could be streamed, with the slots."""
        window = self.weights.window
        return self._staying_bytes() + (0 if window is None else window.held_bytes)

    def link(self) -> tuple[float, float, float]:
        """The weights' link: bytes per second, latency, and compute seconds per byte."""
        window = self.weights.window
        if self.are_pinned():
            return _PINNED_LINK
        if window is None:
            return _FILE_LINK
        with window.lock:
            about = window.native.describe()
        rate, latency, compute = (about[key] for key in _LINK_KEYS)
        ram_rate = self._rates.ram if self._rates else _PINNED_LINK[0]
        return Rates(ram_rate, rate).mixed(self._share_of(Kind.PINNED)), latency, compute

    def are_pinned(self) -> bool:
        weights = self.weights
        on_gpu = weights.device is not None and not weights.device.is_host
        return on_gpu and self._share_of(Kind.PINNED, otherwise=1) == 1

    def _share_of(self, kind: Kind, otherwise: float = 0) -> float:
        """The share of the streamed bytes whose homes are of that kind."""
        homes = [home for block in self.weights.blocks for home in block.homes]
        count = sum(home.bytes for home in homes if home.kind is kind)
        return count / sum(home.bytes for home in homes) if homes else otherwise

    # --- Around a step ---

    def before_step(self, client: Client, needs: Needs) -> None:
        if client.device is not self.weights.device or self.weights.swapper:
            return
        native = client.native
        self._read_peak = lambda: (native.stats() or {}).get("peak_bytes", 0)
        self._replanning.input_bytes = needs.input_bytes
        failures, self._failures = self._failures, client.device.out_of_memory_count()
        if self._failures_at_end not in (None, self._failures):
            self._leave_room()
        self._failures_at_end = None
        if failures not in (None, self._failures):
            self._replanning.is_due = True
            if sum(placement._give_way(needed=True) for placement in (self, *self._others())):
                client.device.note_eviction()
        elif not self._replanning.steps:
            self._measure()
            for other in self._others() if self.weights else ():
                other._give_way(needed=False)  # Nothing is known of this model's steps yet.
        elif self._wants_plan(client):
            self._measure()
            self._split(client)
            if self._is_free_to_choose():
                self._plan(client, needs)
        if self._wants_least() and self.weights and not self.weights.is_watched:
            self.weights.choose([True] * len(self.weights.blocks), 1)
            self.weights.arrange()
        self._tell(client)
        _watch_between_steps()
        self._traffic_at_start = self._count_traffic()
        client.device.listeners[self] = weakref.WeakMethod(self._after_step)

    def make_room(self, client: Client) -> bool:
        """Frees memory for a refused step. Returns whether anything has left the device."""
        weights, before = self.weights, self.held_bytes
        if client.device is not weights.device or not self.trained.counts_weights:
            return False
        moved = [other._give_way(needed=True) for other in self._others()]
        is_allowed = weights.mode != "keep" and not weights.swapper
        if not any(moved) and self._has_homes and is_allowed:
            weights.choose([True] * len(weights.blocks), 1)
            weights.arrange()
            self._tell(client)
        if any(moved) or self.held_bytes < before:
            return True
        did_leave, found = weights.trained_leave, client.shortfall()
        missing_bytes = found.floor_bytes - found.budget_bytes
        has_room = self.trained.make_room(missing_bytes, self._frozen_bytes)
        if weights.trained_leave != did_leave:
            self._measure_anew()
            self._measure()
            self._tell(client)
        return has_room

    @property
    def is_unmeasured(self) -> bool:
        """Whether gradients have begun to leave, so that earlier steps say nothing of the floor."""
        return self.weights.trained_leave and not self._replanning.steps

    def _way_to_stream(self) -> str | None:
        """What the user would have to do for streaming to lower the floor."""
        weights = self.weights
        if weights.swapper or not self._staying_bytes() or not self.trained.counts_weights:
            return None
        needs_disk = not self._has_homes and weights.settings.offload_dir is None
        if weights.mode == "keep":
            return "pass weights='auto' and offload_dir=" if needs_disk else "pass weights='auto'"
        return "pass offload_dir=" if weights.settings.offload_dir is None else "raise disk_budget="

    def _after_step(self) -> None:
        weights = self.weights
        if weights.device is not None:
            weights.device.listeners.pop(self, None)
            self._failures_at_end = weights.device.out_of_memory_count()
            # The card was too small for the model, so from now on the planner places its weights.
            # Bringing all of them back would leave a step at its floor.
            is_too_large = any(weights.choice) and self.budget.kind == "auto"
            weights.is_planned |= is_too_large and not weights.device.is_host
            _watch_between_steps()
        now, before = self._count_traffic(), self._traffic_at_start
        self.traffic = Traffic(
            max(now.bytes - before.bytes, 0), max(now.stall_seconds - before.stall_seconds, 0.0)
        )
        self.state_bytes, self.updated_bytes = self.trained.away_bytes, self.trained.written_bytes
        if not self._replanning.steps:
            self.trained.lean_bytes = self._read_peak()
        self._failures = None
        self._replanning.end_step()

    def _count_traffic(self) -> Traffic:
        window = self.weights.window
        fetched_bytes = sum(block.fetched_bytes for block in self.weights.blocks)
        if window is None or window.is_inherited:
            return Traffic(fetched_bytes)
        with window.lock:
            about = window.native.describe()
        # The host runs ahead of a GPU, so its waits do not measure the GPU's stalls. The plan
        # predicts those.
        return Traffic(fetched_bytes, about["stall_seconds"] * window.device.is_host)

    # --- Between steps ---

    def _fills_card(self) -> bool:
        """Whether the model is partly streamed, and a plan has filled the GPU with the rest."""
        return self._shares_room() and any(self.weights.choice) and self._staying_bytes() > 0

    def _leave_room(self, operands: Sequence[Tensor] = ()) -> bool:
        """Streams half of the blocks that are on the device, and returns whether any left.

        They stay streamed until `set_budget`, because whatever needed the memory, such as a VAE,
        sampling or a merge, will run again.
        """
        weights, before = self.weights, self._staying_bytes()
        if not (self._shares_room() and self._has_homes and before) or weights.swapper:
            return False
        sparing = weights.blocks_in_use_by(operands)
        leaving = [n for n, flag in enumerate(weights.choice) if not (flag or n in sparing)][::2]
        weights.choose(
            [flag or n in leaving for n, flag in enumerate(weights.choice)], weights.slots
        )
        weights.arrange(sparing=sparing)
        self._most_staying_bytes = _kept_bytes(self._block_bytes, weights.choice)
        return bool(leaving)

    def _make_way_for(self, operands: list[Tensor]) -> bool:
        """For an operation that has run out of memory, outside this model's own steps."""
        device = self.weights.device
        if device is None or self._failures is not None or not self._fills_card():
            return False
        if private.backward_pass() >= 0:  # A retained graph's backward needs its weights.
            return False
        self._failures_at_end = device.out_of_memory_count()
        return self._leave_room(operands)

    def _choose_within_limit(self, choice: list[bool], slots: int = DEFAULT_SLOTS) -> None:
        most_bytes = self._most_staying_bytes
        if most_bytes is not None and _kept_bytes(self._block_bytes, choice) > most_bytes:
            choice = _engine.spread(self._block_bytes, most_bytes / sum(self._block_bytes))
        self.weights.choose(choice, slots)
        self.weights.arrange()

    # --- Choosing ---

    def _wants_least(self) -> bool:
        return self.weights.settings.policy == "auto" and self.budget.kind == "min"

    def _is_free_to_choose(self) -> bool:
        weights = self.weights
        is_allowed = weights.mode == "auto" and self._has_homes
        is_allowed &= not self._wants_least()
        return is_allowed and (weights.is_planned or self.trained.counts_weights or bool(weights))

    def _shares_room(self) -> bool:
        return self.weights.is_planned and self.weights.mode == "auto"

    def _wants_plan(self, client: Client) -> bool:
        room_bytes = client.aim_bytes + self.held_bytes
        block_bytes = max(self._block_bytes, default=0)
        return self._replanning.take_turn(room_bytes, block_bytes, bool(self.weights))

    def _split(self, client: Client) -> None:
        """Divides streamed weights between RAM and the drive, if a GPU's model uses both."""
        weights, homes, window = self.weights, self.weights.homes, self.weights.window
        if homes is None or window is None or window.is_inherited:
            return
        if (homes.ram_share is None and not self._share_of(Kind.DISK)) or not (
            ram := homes.ram_link()
        ):
            return
        self._tell(client)
        forward_rate, values_bytes = _engine.weights_pace(client.native)
        with window.lock:
            drive_rate = window.native.describe()["in_bytes_per_second"]
        if self._rates and self._share_of(Kind.PAGEABLE):  # The rate above includes those homes.
            drive_rate = self._rates.drive
        self._rates = Rates(ram["in_bytes_per_second"], drive_rate)
        if not forward_rate:
            return
        streamed_bytes = sum(block.streamed_bytes for block in weights.blocks)
        own_bytes = streamed_bytes * (1 - self._share_of(Kind.DISK))
        room_bytes = ram["capacity_bytes"] + own_bytes - values_bytes * self._replanning.growth()
        share = self._rates.ram_share(forward_rate, streamed_bytes, int(room_bytes))
        tolerance = _engine.MARGINS["RAM_SHARE_TOLERANCE"]
        if homes.ram_share is None or abs(share - homes.ram_share) > tolerance:
            homes.ram_share, self._told = share, None
            weights.arrange(afresh=True)

    def _plan(self, client: Client, needs: Needs) -> None:
        weights = self.weights
        self._tell(client)
        sharers = [other for other in self._others() if other._shares_room()]
        answer = self._ask(client, needs, sum(other._staying_bytes() for other in sharers))
        # The engine keeps no measurements of a disturbed step, so ask again later.
        if answer is None:
            self._replanning.is_due = True
            return
        if not answer["fits"] and sum(other._give_way(needed=True) for other in self._others()):
            self._plan(client, needs)
            return
        choice = [bool(flag) for flag in answer["streamed"][: len(weights.blocks)]]
        if not sharers:
            self._choose_within_limit(choice, answer["slots"] or DEFAULT_SLOTS)
            return
        kept_bytes = _kept_bytes(self._block_bytes, choice)
        room_bytes = kept_bytes + answer["spare_bytes"] + answer["slots"] * max(self._block_bytes)
        self._share([self, *sharers], room_bytes)

    def _share(self, placements: list[Placement], room_bytes: int) -> None:
        """Models keep equal shares of their weights in the room that this model's step leaves."""
        for placement in placements:
            placement._measure()
        sizes = [count for placement in placements for count in placement._block_bytes]
        share = _engine.staying_share(room_bytes, sum(sizes), max(sizes))
        excess = {p: p._staying_bytes() - share * sum(p._block_bytes) for p in placements}
        for placement in sorted(placements, key=excess.__getitem__, reverse=True):
            # A model that trains gets weights back only by its own plan. A teacher has no plan.
            if placement is self or not placement._replanning.steps or excess[placement] > 0:
                placement._choose_within_limit(_engine.spread(placement._block_bytes, share))

    def _ask(self, client: Client, needs: Needs, others_bytes: int) -> dict[str, Any] | None:
        # A budget such as "+2GiB" does not count weights, so they get the device's spare memory.
        device, counts_weights = client.device, self.trained.counts_weights
        budget = client.native_budget() if counts_weights else (BUDGET_KINDS["auto"], 0)
        device.release_idle_memory()
        room, held_bytes = device.room().under(budget[1]), self.held_bytes + others_bytes
        start = needs.start(room, needs.optimizer_bytes, device.total_margin)
        room_bytes = room.spare_bytes(budget[1]) - start.reserve_bytes + held_bytes
        return _engine.plan_weights(
            client.native,
            budget,
            start._replace(cap_bytes=max(device.weights_cap_bytes(room_bytes) - held_bytes, 1)),
            held_bytes=held_bytes,
            growth=self._replanning.growth(),
            only_if_needed=not self.weights.is_planned,
        )

    def _give_way(self, *, needed: bool) -> bool:
        """Streams all weights, for any model's step. Returns whether that has freed memory."""
        weights = self.weights
        if weights.mode == "keep" or weights.swapper or not (needed or weights):
            return False
        self._measure()
        before = self._staying_bytes()
        if self._has_homes and (weights.is_planned or self.trained.counts_weights):
            weights.stream_all()
            weights.arrange()
            weights.is_planned = True  # From now on they share the room.
        return self._staying_bytes() < before

    def _must_leave(self) -> bool:
        """Before the first step: whether reading in the mapped weights would exceed the budget."""
        device, homes = self.weights.device, self.weights.homes
        if device is None or homes is None or not self.trained.counts_weights:
            return False
        self._measure()
        if not self._has_homes:
            return False
        device.release_idle_memory()
        with moving.unseen():
            tensors = _data_of(self.weights.find()) if device.is_host else []
            return sum(map(homes.unread_bytes, tensors)) >= self.trained.spare_bytes(device)

    def _measure(self) -> None:
        found, homes = self.weights.find(), self.weights.homes
        self._block_bytes = [survey.bytes_of(frozen) for frozen in found]
        with moving.unseen():
            tensors = _data_of(found)
            housed = sum(survey.span_bytes(t) for t in tensors if homes and homes.can_take(t))
        self._has_homes = 2 * housed > sum(self._block_bytes)
        if homes is not None:
            homes.finish()

    def _staying_bytes(self) -> int:
        pairs = zip(self._block_bytes, self.weights.blocks, strict=False)
        return sum(max(count - block.streamed_bytes, 0) for count, block in pairs)

    def _tell(self, client: Client) -> None:
        weights = self.weights
        pairs = zip(self._block_bytes, weights.blocks, strict=False)
        blocks = tuple((count, block.streamed_bytes > 0) for count, block in pairs)
        told = (client.native, blocks, weights.slots, self._replanning.planned_steps, self.budget)
        if told != self._told:
            self._told, client.way_to_stream = told, self._way_to_stream()
            _engine.set_weights(
                client.native, blocks, weights.slots, self.are_pinned(), self.link()
            )

    def _others(self) -> list[Placement]:
        device = self.weights.device
        return [p for p in _placements if p is not self and p.weights.device is device]


_placements: weakref.WeakSet[Placement] = weakref.WeakSet()


def _watch_between_steps() -> None:
    """Watches for operations that run out of memory, but only where recoup has filled the card.

    Watching slows every operation a little. It goes on during steps, because a thread that
    stops watching does not begin again before the next step.
    """
    is_full = any(placement._fills_card() for placement in _placements)
    is_full |= any(placement.trained.may_give_way for placement in _placements)
    touch.make_way = _make_way if is_full else None
    _engine.watch_between_steps(touch.make_way)


@private.untraced
def _make_way(*arguments: object) -> bool:
    """Frees memory for an operation that has run out, and returns whether any was freed.

    The first argument is None inside a block, where frozen weights cannot move.
    """
    operands, placements = trees.tensors_in(arguments, []), list(_placements)
    if arguments[0] is not None and any(p._make_way_for(operands) for p in placements):
        return True
    return any(placement.trained.make_way() for placement in placements)


def _kept_bytes(block_bytes: list[int], choice: list[bool]) -> int:
    return sum(count for count, flag in zip(block_bytes, choice, strict=True) if not flag)


def _data_of(found: list[list[survey.Frozen]]) -> list[Tensor]:
    return [t for frozen in found for weight in frozen for t in weight.tensors]
