"""A step as it was traced, and its profile on the machine that an estimate is for."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _engine
from .._weights.drive import Rates
from ..blocks import Selector
from ..errors import ArgumentError
from ..profiles import Link, Policy, Profile, compare
from ..profiles.compare import Outcome
from ..profiles.profile import MOST_BYTES, USUAL_DISK_RATE, Forecast, Table
from ..settings import Budget
from .allocator import NO_GAPS, Gaps
from .machines import Machine, home_room_bytes
from .weights import OPTIMIZERS, Footprint

#: For a pinned copy. The engine's own first guess.
_LATENCY_SECONDS = 20e-6
_ROUNDING_BYTES = 2**10
#: The share of a drive's rate that offloaded values get, however much the weights use.
_LEAST_IDLE_SHARE = 0.1
#: A column of a trace's calls, beside the planner's: the trained weights that could be streamed.
TRAINED_BYTES = "trained_bytes"
#: Clipping reads the gradients for their norm, and then reads and writes them.
_CLIP_PASSES, _CLIP_CROSSINGS = 3, 2
#: An update goes by parts of a block's size: one is coming, one being updated and one leaving.
_PARTS_AT_ONCE = 3
_BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Training:
    """The settings of a training run, apart from the model and its inputs."""

    machine: Machine
    budget: Budget
    #: In place of the machine's default.
    host_budget: int | None = None
    #: The room on a GPU's drive, and its bytes per second.
    disk_bytes: int = 0
    disk_rate: float = USUAL_DISK_RATE
    weights: str = "auto"
    trained: str = "auto"
    quantize: str | None = None
    optimizer: str = "adamw"
    ranks: int = 1
    accumulate: bool = False
    step_in_backward: bool = False
    #: How many models of these sizes take turns to train, as Wan 2.2's two do.
    experts: int = 1
    autocast: torch.dtype | None = None
    loss: Callable[[Any], Tensor] | None = None
    blocks: Selector | None = None
    gaps: Gaps = NO_GAPS

    def __post_init__(self) -> None:
        if self.step_in_backward and (self.accumulate or self.ranks > 1):
            other = "accumulate them" if self.accumulate else "shard them with FSDP"
            raise ArgumentError(f"stepping in backward keeps no gradients, so it cannot {other}.")
        if self.trained == "stream" and (self.ranks > 1 or not self.machine.is_gpu):
            raise ArgumentError("trained='stream' is estimated only for one GPU, without FSDP.")

    @property
    def adds_gradients(self) -> bool:
        """Whether backward leaves gradients that were not there before it."""
        return not (self.accumulate or self.step_in_backward)

    @property
    def home_room_bytes(self) -> int:
        """The RAM that trained weights, their gradients and their optimizer state may take."""
        return home_room_bytes(self.machine) if self.host_budget is None else self.host_budget


class Away(NamedTuple):
    """What one model has in RAM of its trained weights, their gradients and their state."""

    weights_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0


@dataclass(frozen=True)
class Trace:
    """A traced step.

    Its sizes hold for any machine, budget, `weights` and `trained`, but its times do not.
    """

    step: Profile
    training: Training
    footprint: Footprint
    #: At the step's start, with all weights on the device.
    held_bytes: int
    #: Above the step's start: the gradients, and what the optimizer's step takes.
    after_step_bytes: int
    #: The tokens of one sample, as the blocks see them, or None if unknown.
    tokens: int | None
    #: What is in RAM, in a trace from `placements`. A plan may bring some of its weights back.
    away: Away | None = None

    @cached_property
    def placements(self) -> list[Trace]:
        """Variants of the step with more and more in RAM, if it fits: nothing, the state, all."""
        training, everything = self.training, self.everything
        if everything is None:
            return [self]
        room_bytes = training.home_room_bytes // training.experts
        last = [self._placing(everything)] if sum(everything) <= room_bytes else []
        if training.trained == "stream":
            return last
        state = Away(optimizer_bytes=min(everything.optimizer_bytes, room_bytes))
        return [self, *([self._placing(state)] if any(state) else []), *last]

    @cached_property
    def everything(self) -> Away | None:
        """All that may go to RAM, or None if all has to stay."""
        training, calls = self.training, self.step.calls
        count = sum(dict(zip(calls["block"], calls[TRAINED_BYTES], strict=True)).values())
        is_asked = training.trained == "auto" and training.budget.kind not in ("extra", "min")
        # The little that adapters could free is not counted on.
        is_asked &= training.machine.is_gpu and count > self.step.weight_bytes
        if not count or not (is_asked or training.trained == "stream"):
            return None
        return Away(
            count, 0 if training.step_in_backward else count, self.footprint.optimizer_bytes
        )

    def placed(self) -> Trace | None:
        """The first placement that fits, with as much state on the device as its floor allows."""
        for each in self.placements:
            if (spare_bytes := each._spare_bytes(Policy())) < 0:
                continue
            if each.away is None or each.away.weights_bytes:
                return each
            return self._placing(Away(0, 0, max(each.away.optimizer_bytes - spare_bytes, 0)))
        return None

    def _placing(self, away: Away) -> Trace:
        training, held, calls = self.training, self.footprint, dict(self.step.calls)
        held_bytes = self.held_bytes - away.optimizer_bytes
        if away.weights_bytes:
            frozen = [count * (training.weights != "keep") for count in calls["weight_bytes"]]
            calls["weight_bytes"] = list(map(operator.add, frozen, calls[TRAINED_BYTES]))
            is_streamed = "stream" in (training.trained, training.weights)
            training = dataclasses.replace(training, weights="stream" if is_streamed else "auto")
        if away.gradients_bytes:
            held_bytes += max(calls[TRAINED_BYTES])  # They leave through a buffer.
            held_bytes -= away.gradients_bytes * training.accumulate
            calls = _without_gradients(calls) if training.adds_gradients else calls
        left = dataclasses.replace(
            held,
            gradients_bytes=held.gradients_bytes - away.gradients_bytes,
            optimizer_bytes=held.optimizer_bytes - away.optimizer_bytes,
        )
        parts_bytes = _PARTS_AT_ONCE * max(calls[TRAINED_BYTES])
        after_step_bytes = left.gradients_bytes * training.adds_gradients + parts_bytes
        # So that a plan lets no weights stay where the update needs the room.
        last_bytes, *peaks = calls["after_backward_bytes"]
        calls["after_backward_bytes"] = [max(last_bytes, after_step_bytes), *peaks]
        return dataclasses.replace(
            self,
            step=dataclasses.replace(self.step, calls=calls),
            training=training,
            footprint=left,
            held_bytes=held_bytes,
            after_step_bytes=after_step_bytes,
            away=away,
        )

    def away_under(self, profile: Profile) -> Away:
        """What is in RAM under the profile's plan, which may keep some weights on the device."""
        away = self.away or Away()
        if profile.weights == "keep" or not away.weights_bytes:
            return away._replace(weights_bytes=0)
        plan = compare.plan_for(profile, Policy(), profile.memory.stated(profile.budget))
        staying_bytes = away.weights_bytes * plan.staying_bytes // profile.weight_bytes
        return away._replace(weights_bytes=away.weights_bytes - staying_bytes)

    def update_seconds(self, away: Away, step_seconds: float) -> float:
        """What clipping and the optimizer add to a step, with so much in RAM."""
        training, held = self.training, self.footprint
        card_rate = training.machine.bytes_per_second
        link_rate = training.machine.offload_bytes_per_second
        kernel_seconds = OPTIMIZERS[training.optimizer].passes * held.trained_bytes / card_rate
        if training.step_in_backward:  # Backward waits for all of this.
            return kernel_seconds + (away.weights_bytes + 2 * away.optimizer_bytes) / link_rate
        crossing_seconds = away.gradients_bytes / link_rate
        return (
            max(crossing_seconds - _BACKWARD_SHARE * step_seconds, 0)
            + _CLIP_PASSES * (held.trained_bytes - away.gradients_bytes) / card_rate
            + _CLIP_CROSSINGS * crossing_seconds
            # The parts' transfers and updates overlap, and more is copied in than out.
            + max(sum(away) / link_rate, kernel_seconds)
        )

    def profiles_for(self, policy: Policy) -> list[Profile]:
        """With the weights kept, and then with them planned if "auto" may do that.

        Unless all weights are streamed, the fixed policies stand for training without recoup.
        """
        training, kept = self.training, self.kept
        if training.weights == "keep" or not kept.weight_bytes:
            return [kept]
        if training.weights == "stream":
            return [self._streaming("stream")]
        if self.away is not None and self.away.weights_bytes:
            return [self._streaming("auto")]
        is_planned = policy.name == "auto" and training.budget.kind not in ("extra", "min")
        has_home = kept.links or kept.home
        return [kept, self._streaming("auto")] if is_planned and has_home else [kept]

    def _streaming(self, weights: str, streamed_bytes: int | None = None) -> Profile:
        """The profile with streamed weights.

        As in training, frozen weights go to a drive unless they fit in the RAM that is not scarce.
        Trained weights never go to a drive, and have their room in RAM already.
        """
        profile = self.kept.with_weights(weights)
        training, own_bytes = self.training, profile.weight_bytes
        all_bytes, idle_bytes = training.experts * own_bytes, (training.experts - 1) * own_bytes
        if self.away is not None and self.away.weights_bytes == own_bytes:
            home = _link("host", 0, training.machine.offload_bytes_per_second)
            return dataclasses.replace(
                profile, home=home, memory=profile.memory.holding(-idle_bytes)
            )
        ram = next((link for link in profile.links if link.name == "host"), None)
        ample_bytes = ram.capacity_bytes - ram.scarce_bytes if ram else 0
        if not ample_bytes < all_bytes <= training.disk_bytes:
            return _with_idle_away(profile, idle_bytes)
        rates, links, share = _rates_of(training), [], 0.0
        if ram:
            streamed_bytes = idle_bytes + (own_bytes if streamed_bytes is None else streamed_bytes)
            room_bytes = ram.capacity_bytes - self._input_bytes
            share = rates.ram_share(self._forward_rate, streamed_bytes, room_bytes)
            links.append(_shrunk(ram, int(share * streamed_bytes)))
        idle_rate = max(
            rates.drive - (1 - share) * self._forward_rate, _LEAST_IDLE_SHARE * rates.drive
        )
        drive = _link("disk", training.disk_bytes - all_bytes, idle_rate)
        links.append(dataclasses.replace(drive, frugal=True, scarce_bytes=drive.capacity_bytes))
        home = _link("weights", 0, rates.mixed(share))
        memory = profile.memory.holding(-idle_bytes)
        return dataclasses.replace(profile, links=tuple(links), home=home, memory=memory)

    @cached_property
    def _input_bytes(self) -> int:
        """The bytes of all calls' inputs.

        Full checkpointing keeps only the inputs, so no plan needs more room than this in the tiers.
        """
        return sum(self.kept.plan(Policy("full_offload")).tier_bytes)

    @cached_property
    def _forward_rate(self) -> float:
        """The bytes of weights that forward goes through in a second."""
        calls, graphs = self.step.calls, self.step.graphs
        seconds = sum(sum(graphs[graph]["ops"]["seconds"]) for graph in calls["graph"])
        return float(sum(calls["weight_bytes"]) / max(seconds, _LATENCY_SECONDS))

    def ram_and_disk_bytes(self, profile: Profile, policy: Policy) -> tuple[int, int]:
        """The RAM and the disk that a plan takes, including the room reserved for weights."""
        plan = compare.plan_for(profile, policy, profile.memory.stated(profile.budget))
        taken = {link.name: link.capacity_bytes for link in self.kept.links}
        for link, count in zip(profile.links, plan.tier_bytes, strict=False):
            taken[link.name] += count - link.capacity_bytes
        return taken.get("host", 0) + self._homes_bytes, taken.get("disk", 0)

    @property
    def _homes_bytes(self) -> int:
        return self.training.experts * sum(self.away or ())

    def spare_bytes(self, policy: Policy) -> int:
        """What the policy's leanest plan leaves of the budget; negative if it is over."""
        placements = self.placements if policy.name == "auto" else [self]
        return max((each._spare_bytes(policy) for each in placements), default=-MOST_BYTES)

    def _spare_bytes(self, policy: Policy) -> int:
        return max(compare.spare_bytes(each, policy) for each in self.profiles_for(policy))

    @property
    def fits(self) -> bool:
        return self.spare_bytes(Policy()) >= 0

    @cached_property
    def settled_profiles(self) -> list[Profile]:
        return [self._settled(each) for each in self.profiles_for(Policy())]

    def _settled(self, profile: Profile) -> Profile:
        """The profile once budget "auto" has settled on a GPU. Blocks that stay need no RAM."""
        if not self.training.machine.is_gpu:
            return profile
        memory = profile.memory
        lean_bytes = compare.bounded_bytes(profile, profile.plan(Policy()), Budget("auto"))
        lost_bytes = int(self.training.gaps.settled_share * memory.free_bytes)
        most_bytes = _engine.ceiling_bytes(memory.free_bytes, lean_bytes, lost_bytes)
        settled_bytes = memory.held_bytes + max(most_bytes, lean_bytes + _ROUNDING_BYTES)
        forecast = dataclasses.replace(
            profile.forecast, settled_bytes=min(settled_bytes, MOST_BYTES)
        )
        profile = dataclasses.replace(profile, forecast=forecast)
        if not profile.home:
            return profile
        plan = compare.plan_for(profile, Policy(), profile.budget)
        split = self._streaming(profile.weights, profile.weight_bytes - plan.staying_bytes)
        return dataclasses.replace(split, forecast=forecast)

    def with_checks(self, outcome: Outcome) -> Outcome:
        """On a GPU, a plan that replays reads the blocks' weights twice more, for checksums."""
        machine = self.training.machine
        if not machine.is_gpu or outcome.relative_time <= 1:
            return outcome
        check_seconds = 2 * sum(self.step.calls["weight_bytes"]) / machine.bytes_per_second
        seconds = outcome.seconds + check_seconds
        relative_time = outcome.relative_time * seconds / outcome.seconds
        return dataclasses.replace(outcome, seconds=seconds, relative_time=relative_time)

    @property
    def model_bytes(self) -> int:
        """What one model holds between steps."""
        held = self.footprint
        return (
            held.weights_bytes
            + held.optimizer_bytes
            + held.gradients_bytes * self.training.accumulate
        )

    @cached_property
    def kept(self) -> Profile:
        step, machine = self.step, self.training.machine
        links = links_of(self.training, self._homes_bytes)
        usable_share = (1 - step.memory.total_margin) * (1 - self.training.gaps.lean_share)
        idle_bytes = (self.training.experts - 1) * self.model_bytes
        held_bytes = min(self.held_bytes + idle_bytes + machine.overhead_bytes, MOST_BYTES)
        return dataclasses.replace(
            step,
            about=dataclasses.replace(
                step.about, device=machine.name, simulated=True, peak_bytes=0, step_seconds=0
            ),
            calls={name: column for name, column in step.calls.items() if name != TRAINED_BYTES},
            policy=Policy("auto"),
            budget=self.training.budget,
            memory=dataclasses.replace(
                step.memory,
                device_bytes=machine.memory_bytes,
                held_bytes=held_bytes,
                free_bytes=max(machine.memory_bytes - held_bytes, 0),
                total_reserve_bytes=0,
                total_margin=1 - usable_share,
            ),
            links=links,
            home=None if links or machine.is_gpu else _temporary_file(machine),
            forecast=Forecast(min(self.after_step_bytes, MOST_BYTES), machine.is_gpu),
        )


def _without_gradients(calls: Table) -> Table:
    """A block's gradients are complete, and leave, in the backward of its first call."""
    levels, peaks = list(calls["backward_level_bytes"]), list(calls["after_backward_bytes"])
    gone_bytes = 0
    for call, block in reversed(list(enumerate(calls["block"]))):
        levels[call] -= gone_bytes
        gone_bytes += calls[TRAINED_BYTES][call] * (calls["block"].index(block) == call)
        peaks[call] = max(peaks[call] - gone_bytes, 0)
    return calls | {"backward_level_bytes": levels, "after_backward_bytes": peaks}


def _with_idle_away(profile: Profile, idle_bytes: int) -> Profile:
    """Moves the idle experts' blocks from the device to the first tier, as far as they fit."""
    links = list(profile.links)
    if links:
        idle_bytes = min(idle_bytes, links[0].capacity_bytes)
        links[0] = _shrunk(links[0], idle_bytes)
    return dataclasses.replace(
        profile, links=tuple(links), memory=profile.memory.holding(-idle_bytes)
    )


def _shrunk(link: Link, count: int) -> Link:
    left_bytes = link.capacity_bytes - count
    return dataclasses.replace(
        link, capacity_bytes=left_bytes, scarce_bytes=min(link.scarce_bytes, left_bytes)
    )


def _temporary_file(machine: Machine) -> Link:
    """Where a CPU without a tier keeps streamed weights: a copy from the system's file cache."""
    return _link("disk", 0, machine.bytes_per_second / 2)


def _link(name: str, capacity_bytes: int, rate: float) -> Link:
    return Link(name, min(capacity_bytes, MOST_BYTES), rate, rate, _LATENCY_SECONDS)


def _rates_of(training: Training) -> Rates:
    """What a drive reads has to cross the link to the GPU too."""
    link_rate = training.machine.offload_bytes_per_second
    return Rates(link_rate, min(training.disk_rate, link_rate))


def links_of(training: Training, homes_bytes: int = 0) -> tuple[Link, ...]:
    machine, stated_bytes = training.machine, training.host_budget
    capacity_bytes = machine.offload_capacity_bytes if stated_bytes is None else stated_bytes
    link = _link(
        "host" if machine.is_gpu else "disk", capacity_bytes, machine.offload_bytes_per_second
    )
    if stated_bytes is None and machine.is_gpu:
        # As in training, RAM that nobody offered is taken only where it pays.
        link = dataclasses.replace(link, frugal=True, scarce_bytes=capacity_bytes // 3)
    link = _shrunk(link, min(homes_bytes, link.capacity_bytes))
    drive = _link("disk", training.disk_bytes, _rates_of(training).drive)
    return tuple(each for each in (link, drive) if each.capacity_bytes)
