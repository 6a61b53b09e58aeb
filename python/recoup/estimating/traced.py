"""A step as it was traced, and its profile on the machine that an estimate is for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._devices.headroom import ceiling_bytes
from .._weights.drive import Rates
from ..blocks import Selector
from ..profiles import Link, Policy, Profile, compare
from ..profiles.compare import Outcome
from ..profiles.profile import MOST_BYTES, USUAL_DISK_RATE, Forecast
from ..settings import Budget
from .allocator import NO_GAPS, Gaps
from .machines import Machine
from .weights import Footprint

#: For a pinned copy. The engine's own first guess.
_LATENCY_SECONDS = 20e-6
_ROUNDING_BYTES = 2**10
#: Of a drive's rate, what values get however busy the weights keep the drive.
_LEAST_IDLE_SHARE = 0.1


@dataclass(frozen=True)
class Training:
    """All that is not the model or its inputs."""

    machine: Machine
    budget: Budget
    #: In place of the machine's default.
    host_budget: int | None = None
    #: The room on a GPU's drive, and its bytes per second.
    disk_bytes: int = 0
    disk_rate: float = USUAL_DISK_RATE
    weights: str = "auto"
    quantize: str | None = None
    optimizer: str = "adamw"
    ranks: int = 1
    accumulate: bool = False
    #: How many models of these sizes take turns to train, as Wan 2.2's two do.
    experts: int = 1
    autocast: torch.dtype | None = None
    loss: Callable[[Any], Tensor] | None = None
    blocks: Selector | None = None
    gaps: Gaps = NO_GAPS


@dataclass(frozen=True)
class Trace:
    """Its sizes hold for any machine, budget and `weights` in `training`; its times do not."""

    step: Profile
    training: Training
    footprint: Footprint
    #: At the step's start, with all weights on the device.
    held_bytes: int
    #: Above the step's start: the gradients, and what the optimizer's step takes.
    after_step_bytes: int
    #: Of one sample, as the blocks see them, if that can be told.
    tokens: int | None

    def profiles_for(self, policy: Policy) -> list[Profile]:
        """With the weights kept, and then with them planned if "auto" may do that.

        Unless all weights are streamed, the fixed policies stand for training without recoup.
        """
        training, kept = self.training, self.kept
        if training.weights == "keep" or not kept.weight_bytes:
            return [kept]
        if training.weights == "stream":
            return [self._streaming("stream")]
        is_planned = policy.name == "auto" and training.budget.kind not in ("extra", "min")
        has_home = kept.links or kept.home
        return [kept, self._streaming("auto")] if is_planned and has_home else [kept]

    def _streaming(self, weights: str, streamed_bytes: int | None = None) -> Profile:
        """As in training, weights go to a drive unless they fit in the ample part of the RAM."""
        profile = self.kept.with_weights(weights)
        training, own_bytes = self.training, profile.weight_bytes
        all_bytes, idle_bytes = training.experts * own_bytes, (training.experts - 1) * own_bytes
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
        """Of all calls. Full checkpointing keeps these, so no plan needs more room in tiers."""
        return sum(self.kept.plan(Policy("full_offload")).tier_bytes)

    @cached_property
    def _forward_rate(self) -> float:
        """The bytes of weights that forward goes through in a second."""
        calls, graphs = self.step.calls, self.step.graphs
        seconds = sum(sum(graphs[graph]["ops"]["seconds"]) for graph in calls["graph"])
        return float(sum(calls["weight_bytes"]) / max(seconds, _LATENCY_SECONDS))

    def ram_and_disk_bytes(self, profile: Profile, policy: Policy) -> tuple[int, int]:
        """What a plan takes of each, with the weights that were given room there beforehand."""
        plan = compare.plan_for(profile, policy, profile.memory.stated(profile.budget))
        taken = {link.name: link.capacity_bytes for link in self.kept.links}
        for link, count in zip(profile.links, plan.tier_bytes, strict=False):
            taken[link.name] += count - link.capacity_bytes
        return taken.get("host", 0), taken.get("disk", 0)

    def spare_bytes(self, policy: Policy) -> int:
        """What the policy's leanest plan leaves of the budget; negative if it is over."""
        return max(compare.spare_bytes(each, policy) for each in self.profiles_for(policy))

    @property
    def fits(self) -> bool:
        return self.spare_bytes(Policy()) >= 0

    def settled(self, profile: Profile) -> Profile:
        """As "auto" settles on a GPU. Blocks that stay leave their share of the RAM to the rest."""
        if not self.training.machine.is_gpu:
            return profile
        memory = profile.memory
        lean_bytes = compare.bounded_bytes(profile, profile.plan(Policy()), Budget("auto"))
        lost_bytes = int(self.training.gaps.settled_share * memory.free_bytes)
        most_bytes = ceiling_bytes(memory.free_bytes, lean_bytes, lost_bytes)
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
        links = links_of(self.training)
        usable_share = (1 - step.memory.total_margin) * (1 - self.training.gaps.lean_share)
        idle_bytes = (self.training.experts - 1) * self.model_bytes
        held_bytes = min(self.held_bytes + idle_bytes + machine.overhead_bytes, MOST_BYTES)
        return dataclasses.replace(
            step,
            about=dataclasses.replace(
                step.about, device=machine.name, simulated=True, peak_bytes=0, step_seconds=0
            ),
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


def _with_idle_away(profile: Profile, idle_bytes: int) -> Profile:
    """The blocks of an expert whose turn it is not take their room in the first tier."""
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


def links_of(training: Training) -> tuple[Link, ...]:
    machine, stated_bytes = training.machine, training.host_budget
    capacity_bytes = machine.offload_capacity_bytes if stated_bytes is None else stated_bytes
    link = _link(
        "host" if machine.is_gpu else "disk", capacity_bytes, machine.offload_bytes_per_second
    )
    if stated_bytes is None and machine.is_gpu:
        # As in training, RAM that nobody offered is taken only where it pays.
        link = dataclasses.replace(link, frugal=True, scarce_bytes=capacity_bytes // 3)
    drive = _link("disk", training.disk_bytes, _rates_of(training).drive)
    return tuple(each for each in (link, drive) if each.capacity_bytes)
