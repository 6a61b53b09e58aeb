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
from .._weights.model import DEFAULT_SLOTS
from ..blocks import Selector
from ..profiles import Link, Policy, Profile, compare
from ..profiles.profile import MOST_BYTES, USUAL_DISK_RATE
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
        all_bytes, training = profile.weight_bytes, self.training
        ram = next((link for link in profile.links if link.name == "host"), None)
        ample_bytes = ram.capacity_bytes - ram.scarce_bytes if ram else 0
        if not ample_bytes < all_bytes <= training.disk_bytes:
            return profile
        rates, links, share = _rates_of(training), [], 0.0
        if ram:
            streamed_bytes = all_bytes if streamed_bytes is None else streamed_bytes
            room_bytes = ram.capacity_bytes - self._input_bytes
            share = rates.ram_share(self._forward_rate, streamed_bytes, room_bytes)
            left_bytes = ram.capacity_bytes - int(share * streamed_bytes)
            links.append(
                dataclasses.replace(
                    ram, capacity_bytes=left_bytes, scarce_bytes=min(ram.scarce_bytes, left_bytes)
                )
            )
        idle_rate = max(
            rates.drive - (1 - share) * self._forward_rate, _LEAST_IDLE_SHARE * rates.drive
        )
        drive = _link("disk", training.disk_bytes - all_bytes, idle_rate)
        links.append(dataclasses.replace(drive, frugal=True, scarce_bytes=drive.capacity_bytes))
        home = _link("weights", 0, rates.mixed(share))
        return dataclasses.replace(profile, links=tuple(links), home=home)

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
        """What a GPU's plan takes of each. All weights that go to the drive do so at loading."""
        plan = compare.plan_for(profile, policy, profile.memory.stated(profile.budget))
        taken = {
            link.name: count for link, count in zip(profile.links, plan.tier_bytes, strict=False)
        }
        ram_bytes, disk_bytes = taken.get("host", 0), taken.get("disk", 0)
        if profile.home is None:
            return ram_bytes, disk_bytes
        if "host" in taken:
            ram_bytes += self.kept.links[0].capacity_bytes - profile.links[0].capacity_bytes
        return ram_bytes, disk_bytes + profile.weight_bytes

    def spare_bytes(self, policy: Policy) -> int:
        """What the policy's leanest plan leaves of the budget; negative if it is over."""
        return max(self.spare_bytes_in(each, policy) for each in self.profiles_for(policy))

    def spare_bytes_in(self, profile: Profile, policy: Policy) -> int:
        spare_bytes = compare.spare_bytes(profile, policy, self.after_step_bytes)
        if policy.name != "auto":
            return spare_bytes
        return spare_bytes - (self._least_bytes(profile) - self._lean_bytes(profile))

    @property
    def fits(self) -> bool:
        return self.spare_bytes(Policy()) >= 0

    @cached_property
    def floor(self) -> Budget:
        profiles = self.profiles_for(Policy())
        floors = [
            each.memory.least_budget(each.budget, self._least_bytes(each)) for each in profiles
        ]
        return min(floors, key=lambda floor: floor.bytes)

    def _lean_bytes(self, profile: Profile) -> int:
        return compare.bounded_bytes(profile.plan(Policy()), profile.budget, self.after_step_bytes)

    def _least_bytes(self, profile: Profile) -> int:
        """For the leanest plan, and on a GPU for the first step too.

        The first call of each kind of block runs before anything is known of it, and offloads only
        its arguments. Its backward then replays from those, which may take more than any plan does.
        Streamed weights have their usual slots, where the leanest plan may have fewer.
        """
        lean_bytes = self._lean_bytes(profile)
        if not (self.training.machine.is_gpu and profile.links):
            return lean_bytes
        left_bytes = self._input_bytes
        left_bytes += profile.weight_bytes * (profile.weights != "keep" and not profile.home)
        links = []
        for link in profile.links:
            links.append(
                dataclasses.replace(link, capacity_bytes=min(left_bytes, link.capacity_bytes))
            )
            left_bytes -= links[-1].capacity_bytes
        first = profile.plan(Policy(), 0, tuple(links))
        first_bytes = first.peak_bytes
        if 0 < first.weight_slots < DEFAULT_SLOTS and profile.budget.kind != "min":
            first_bytes += (DEFAULT_SLOTS - first.weight_slots) * max(profile.calls["weight_bytes"])
        return max(lean_bytes, first_bytes)

    def settled(self, profile: Profile) -> Profile:
        """As "auto" settles on a GPU. Blocks that stay leave their share of the RAM to the rest."""
        widened = self._with_settled_margin(profile)
        if not (self.training.machine.is_gpu and profile.home):
            return widened
        plan = compare.plan_for(widened, Policy(), widened.budget)
        split = self._streaming(profile.weights, profile.weight_bytes - plan.staying_bytes)
        return dataclasses.replace(split, memory=widened.memory)

    def _with_settled_margin(self, profile: Profile) -> Profile:
        """The margin is wider on a GPU that has room to spare."""
        if not self.training.machine.is_gpu or profile.budget.kind in ("extra", "min"):
            return profile
        memory, lean_bytes = profile.memory, self._lean_bytes(profile)
        lost_bytes = int(self.training.gaps.settled_share * memory.free_bytes)
        most_bytes = ceiling_bytes(memory.free_bytes, lean_bytes, lost_bytes)
        most_bytes = max(most_bytes, lean_bytes + _ROUNDING_BYTES)
        limit_bytes = memory.limit_bytes(profile.budget)
        if limit_bytes <= most_bytes:
            return profile
        margin = 1 - (1 - memory.total_margin) * most_bytes / limit_bytes
        return dataclasses.replace(profile, memory=dataclasses.replace(memory, total_margin=margin))

    @cached_property
    def kept(self) -> Profile:
        step, machine = self.step, self.training.machine
        links = links_of(self.training)
        usable_share = (1 - step.memory.total_margin) * (1 - self.training.gaps.lean_share)
        held_bytes = min(self.held_bytes + machine.overhead_bytes, MOST_BYTES)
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
