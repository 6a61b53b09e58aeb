"""A profile planned under its own policy and budget, beside the other policies."""

from __future__ import annotations

import itertools

from ..settings import format_bytes
from ..stats import BlockStats, tabulate_blocks
from . import compare
from .profile import Profile

_FATES = ("kept_bytes", "recomputed_bytes", "offloaded_bytes")


class Review:
    def __init__(
        self,
        profile: Profile,
        p: float | None = None,
        n_layer: int | None = None,
        *,
        with_timeline: bool = False,
    ) -> None:
        """`p` and `n_layer` are for the policies that it is compared with."""
        self.profile = profile
        self.budget = profile.memory.stated(profile.budget)
        self.plan = compare.plan_for(
            profile, profile.policy, self.budget, with_timeline=with_timeline
        )
        self.floor = compare.floor(profile)
        self.floor_text = compare.format_floor(self.floor)
        policies = {policy.name: policy for policy in compare.policies(profile, p, n_layer)}
        policies[profile.policy.name] = profile.policy
        self.outcomes = {
            name: compare.outcome(
                profile, policy, self.budget, self.plan if policy is profile.policy else None
            )
            for name, policy in policies.items()
        }
        self.chosen = self.outcomes[profile.policy.name]
        self.tier_names = " and ".join(link.name for link in profile.links) or "offloaded"
        self.blocks = self._sum_blocks()
        self.plans_weights = profile.weights != "keep" and profile.weight_bytes > 0
        names, streamed = profile.calls["name"], self.plan.calls["streamed"]
        self.streamed_blocks = list(dict.fromkeys(itertools.compress(names, streamed)))

    def __str__(self) -> str:
        plan, about = self.plan, self.profile.about
        return "\n".join(
            [
                f"{about.model} on {about.device}: policy {self.chosen.label}, budget "
                f"{self.budget}. All figures are simulated.",
                "",
                *tabulate_blocks(self.blocks),
                f"peak +{format_bytes(plan.peak_bytes)}, {self.peak_place()}",
                f"step {plan.seconds:.3f} s: replay {plan.replay_seconds:.3f} s, waiting for "
                f"transfers {plan.stall_seconds:.3f} s",
                *([f"weights: {self.describe_weights()}"] if self.plans_weights else []),
                "",
                *compare.align(compare.rows(self.outcomes, self.budget, self.tier_names)),
                "",
                f"The floor, the least budget that works, is {self.floor_text}.",
                *self.warnings(),
            ]
        )

    def peak_place(self) -> str:
        if self.plan.peak_call < 0:
            return "before the first block"
        name = self.profile.calls["name"][self.plan.peak_call]
        return f"in {'backward' if self.plan.peak_in_backward else 'forward'} of {name}"

    def describe_weights(self) -> str:
        plan = self.plan
        if not self.streamed_blocks:
            return f"all {format_bytes(plan.staying_bytes)} stay on the device"
        slots = "one slot" if plan.weight_slots == 1 else f"{plan.weight_slots} slots"
        return (
            f"{len(self.streamed_blocks)} of {len(self.blocks)} blocks are streamed through "
            f"{slots} ({format_bytes(plan.slot_bytes)}), {format_bytes(plan.streamed_bytes)} a "
            f"step; {format_bytes(plan.staying_bytes)} stay on the device"
        )

    def warnings(self) -> list[str]:
        notes = compare.budget_warnings(self.profile)
        if not self.outcomes["auto"].fits and self.budget.kind != "min":
            notes.append(
                f"A budget of {self.budget} is below the floor of {self.floor_text}, so auto shows "
                "the leanest plan." + self._streaming_hint()
            )
        if untaped := self.profile.count_untaped_calls():
            notes.append(
                f"{untaped} of {len(self.profile.calls['name'])} block calls ran under a policy "
                "that records no operations, so no plan here can recompute them. For all "
                'choices, save a profile under policy "auto" or "full".'
            )
        return notes

    def _streaming_hint(self) -> str:
        if self.profile.weights != "keep" or not self.profile.weight_bytes:
            return ""
        floor = compare.floor(self.profile.with_weights("auto"))
        if floor.bytes >= self.floor.bytes:
            return ""
        return f" With --weights auto the floor is {compare.format_floor(floor)}."

    def _sum_blocks(self) -> tuple[BlockStats, ...]:
        sums: dict[str, list[int]] = {}
        for call, name in enumerate(self.profile.calls["name"]):
            counts = sums.setdefault(name, [0] * len(_FATES))
            for place, fate in enumerate(_FATES):
                counts[place] += self.plan.calls[fate][call]
        return tuple(BlockStats(name, *counts) for name, counts in sums.items())
