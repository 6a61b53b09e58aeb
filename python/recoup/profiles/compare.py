"""Every policy on one profile, side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._weights.model import DEFAULT_SLOTS
from ..settings import OFFLOAD_POLICIES, Budget, format_bytes, round_up_as_shown
from .profile import Plan, Policy, Profile


@dataclass(frozen=True)
class Outcome:
    """What the simulator predicts for one policy."""

    #: The policy with its arguments, such as "fraction, p=0.5".
    label: str
    #: All that the device holds at the peak.
    peak_bytes: int
    #: The part of the peak that forward and backward add, including weights that are planned.
    step_bytes: int
    #: In host memory, or in whichever tiers there are, with the weights that take room there.
    host_bytes: int
    #: Weights brought to the device in one step.
    streamed_bytes: int
    #: Against plain training.
    relative_time: float
    seconds: float
    #: Within the budget, with its margin left free.
    fits: bool


def policies(profile: Profile, p: float | None = None, n_layer: int | None = None) -> list[Policy]:
    """The policies to compare.

    With `apply`'s defaults, "fraction" and "block_skip" would only repeat "full".
    """
    offloading = OFFLOAD_POLICIES if profile.links else ()
    return [
        Policy("none"),
        Policy("full"),
        Policy("ops"),
        Policy("block_skip", n_layer=n_layer or 2),
        Policy("fraction", p=0.5 if p is None else p),
        *(Policy(name, p=1 if p is None else p) for name in offloading),
        Policy("auto"),
    ]


def plan_for(
    profile: Profile, policy: Policy, budget: Budget, *, with_timeline: bool = False
) -> Plan:
    """Plans `policy` within `budget`.

    Under the budget "min", the policy "auto" aims for the floor, and every other policy is given
    all the room on the device.
    """
    limit_bytes, settled_bytes = _room_bytes(profile, budget), profile.forecast.settled_bytes
    if policy.name == "auto" and budget.kind == "min":
        limit_bytes = 0
    elif policy.name == "auto" and budget.kind != "extra" and settled_bytes:
        limit_bytes = min(limit_bytes, max(settled_bytes - profile.memory.held_bytes, 0))
    return profile.plan(policy, limit_bytes, with_timeline=with_timeline)


def outcome(profile: Profile, policy: Policy, budget: Budget, plan: Plan | None = None) -> Outcome:
    """Predicts how `policy` does. Pass `plan` if `plan_for` has made it already."""
    plan, memory = plan or plan_for(profile, policy, budget), profile.memory
    added_bytes = _highest_bytes(profile, plan)
    needed_bytes = bounded_bytes(profile, plan, budget)
    if policy.name == "auto" and profile.forecast.counts_first_step:
        needed_bytes = max(needed_bytes, _first_step_bytes(profile))
    return Outcome(
        label=str(policy),
        peak_bytes=memory.held_bytes + memory.total_reserve_bytes + added_bytes,
        step_bytes=plan.peak_bytes,
        host_bytes=sum(plan.tier_bytes),
        streamed_bytes=plan.streamed_bytes,
        relative_time=plan.relative_time,
        seconds=plan.seconds,
        fits=needed_bytes <= _room_bytes(profile, budget),
    )


def bounded_bytes(profile: Profile, plan: Plan, budget: Budget) -> int:
    """The peak that a budget has to allow. A "+" budget covers only forward and backward."""
    return plan.peak_bytes if budget.kind == "extra" else _highest_bytes(profile, plan)


def spare_bytes(profile: Profile, policy: Policy) -> int:
    """What the policy's leanest plan leaves of the profile's budget; negative if it is over."""
    return _room_bytes(profile, profile.budget) - _least_bytes(profile, policy)


def floor(profile: Profile) -> Budget:
    """The least budget that works: a "+" budget if the profile has "+" or "min", else a total."""
    return profile.memory.least_budget(profile.budget, _least_bytes(profile, Policy()))


def _least_bytes(profile: Profile, policy: Policy) -> int:
    lean_bytes = bounded_bytes(profile, profile.plan(policy), profile.budget)
    if policy.name == "auto" and profile.forecast.counts_first_step:
        return max(lean_bytes, _first_step_bytes(profile))
    return lean_bytes


def _first_step_bytes(profile: Profile) -> int:
    """The first call of each kind of block runs before anything is known of it.

    It offloads only its arguments, and its backward replays from those, which may take more than
    any plan does. Streamed weights have their usual slots, where the leanest plan may have fewer.
    """
    if not profile.links:
        return 0
    left_bytes, links = sum(profile.plan(Policy("full_offload")).tier_bytes), []
    for link in profile.links:
        links.append(dataclasses.replace(link, capacity_bytes=min(left_bytes, link.capacity_bytes)))
        left_bytes -= links[-1].capacity_bytes
    first = profile.plan(Policy(), 0, tuple(links))
    more_slots = DEFAULT_SLOTS - first.weight_slots
    if first.weight_slots and more_slots > 0 and profile.budget.kind != "min":
        return first.peak_bytes + more_slots * int(max(profile.calls["weight_bytes"]))
    return first.peak_bytes


def rows(outcomes: Mapping[str, Outcome], budget: Budget, tier: str) -> list[tuple[str, ...]]:
    """`budget` is a result of `Memory.stated`, and `tier` heads the column of offloaded bytes."""
    head: list[tuple[str, ...]] = [("policy", "peak", "of it, the step", tier, "time", "fits")]
    return head + [
        (
            each.label,
            format_bytes(each.peak_bytes),
            f"+{format_bytes(each.step_bytes)}",
            format_bytes(each.host_bytes) if each.host_bytes else "-",
            f"{each.relative_time:.2f}",
            _verdict(each, budget),
        )
        for each in outcomes.values()
    ]


def budget_warnings(profile: Profile) -> list[str]:
    memory = profile.memory
    budget = memory.stated(profile.budget)
    total_bytes = budget.bytes + (memory.held_bytes if budget.kind == "extra" else 0)
    if budget.kind == "min" or total_bytes <= memory.device_bytes:
        return []
    return [
        f"A budget of {budget} allows more than the device's "
        f"{format_bytes(memory.device_bytes)}, so what fits the budget may not fit the device."
    ]


def describe_gain(seconds: float, other_seconds: float) -> str:
    """A phrase such as "12% less time than", to be followed by the other policy's name."""
    gain = round(100 * (1 - seconds / other_seconds)) if other_seconds > 0 else 0
    return f"{abs(gain)}% {'less' if gain > 0 else 'more'} time than" if gain else "the time of"


def format_floor(floor: Budget) -> str:
    return str(Budget(floor.kind, round_up_as_shown(floor.bytes)))


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def _highest_bytes(profile: Profile, plan: Plan) -> int:
    """The higher of the plan's peak and the peak after backward, counted from the step's start.

    The weights that the plan leaves on the device, and its slots, are still there after backward.
    """
    after_bytes = profile.forecast.after_step_bytes + plan.staying_bytes + plan.slot_bytes
    return max(plan.peak_bytes, after_bytes)


def _verdict(each: Outcome, budget: Budget) -> str:
    counted_bytes = each.step_bytes if budget.kind == "extra" else each.peak_bytes
    return "yes" if each.fits else "no margin" if counted_bytes <= budget.bytes else "no"


def _room_bytes(profile: Profile, budget: Budget) -> int:
    return profile.memory.limit_bytes(Budget("auto") if budget.kind == "min" else budget)
