"""A profile and its plans. Tables are dicts of columns, named as the fields in recoup/plan.h."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import _engine
from .._model.client import BUDGET_KINDS, Start
from ..settings import POLICIES, Budget

Table = dict[str, list[Any]]

#: The most that the engine counts; a larger capacity or budget is as good as unlimited.
MOST_BYTES = 2**48
#: An NVMe drive on PCIe 3.0, in bytes per second.
USUAL_DISK_RATE = 3e9
#: What may become of the blocks' frozen weights, in the order of `recoup_streaming_kind`.
WEIGHTS = ("keep", "auto", "stream")
_COMPILED = 2  # RECOUP_COMPILED


@dataclass(frozen=True)
class About:
    model: str
    device: str
    recoup: str
    torch: str
    #: Whether it comes from an estimate. Otherwise the two figures below were measured.
    simulated: bool
    peak_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Policy:
    name: str = "auto"
    p: float = 1
    n_layer: int = 1

    def __str__(self) -> str:
        if self.name == "block_skip":
            return f"{self.name}, n_layer={self.n_layer}"
        if self.name == "fraction" or ("offload" in self.name and self.p != 1):
            return f"{self.name}, p={self.p:.3g}"
        return self.name


@dataclass(frozen=True)
class Memory:
    """What turns a total budget, or a "+" budget, into a limit on the step."""

    device_bytes: int
    #: What is held and what is free at the step's start.
    held_bytes: int
    free_bytes: int
    #: What plans leave unused of a total budget, and then of a "+" budget.
    total_reserve_bytes: int
    total_margin: float
    extra_reserve_bytes: int
    extra_margin: float
    #: The inputs and the target, for which a "+" budget leaves up to 4%.
    callers_bytes: int

    def limit_bytes(self, budget: Budget) -> int:
        """How much a step may add to what is held at its start; 0 stands for the floor."""
        return _engine.limit_bytes(*self._native(budget))

    def least_budget(self, like: Budget, step_bytes: int) -> Budget:
        """The least budget that lets a step add `step_bytes`, in the terms of `like`."""
        budget = Budget("extra" if like.kind in ("extra", "min") else "total")
        least_bytes = _engine.floor_bytes(*self._native(budget), step_bytes)
        return dataclasses.replace(budget, bytes=least_bytes)

    def holding(self, added_bytes: int) -> Memory:
        """A copy with `added_bytes` more held before the step. It may be negative."""
        if not added_bytes:
            return self
        usable_bytes = min(self.held_bytes + self.free_bytes, self.device_bytes)
        held_bytes = max(self.held_bytes + added_bytes, 0)
        free_bytes = max(usable_bytes - held_bytes, 0)
        return dataclasses.replace(self, held_bytes=held_bytes, free_bytes=free_bytes)

    def stated(self, budget: Budget) -> Budget:
        """Turns "auto", or a share of the device, into a total in bytes. Other budgets stay."""
        if budget.kind == "auto":
            return Budget("total", min(self.held_bytes + self.free_bytes, self.device_bytes))
        if budget.kind == "share":
            return Budget("total", int(budget.share * self.device_bytes))
        return budget

    def _native(self, budget: Budget) -> tuple[tuple[int, int], Start]:
        budget = self.stated(budget)
        allowances = (self.extra_reserve_bytes, self.extra_margin)
        if budget.kind == "total":
            allowances = (self.total_reserve_bytes, self.total_margin)
        native = (BUDGET_KINDS[budget.kind], min(budget.bytes, MOST_BYTES))
        return native, Start(self.held_bytes, self.free_bytes, *allowances, self.callers_bytes)


@dataclass(frozen=True)
class Forecast:
    """What an estimate predicts beyond one step. A real run's measurements include it already."""

    #: Above the step's start: the gradients, and what the optimizer's step takes.
    after_step_bytes: int = 0
    #: Whether a GPU's first step, which runs without a plan, has to fit too.
    counts_first_step: bool = False
    #: All that the device holds once "auto" has left the allocator its room; 0 for no such limit.
    settled_bytes: int = 0


@dataclass(frozen=True)
class Link:
    """A tier, as `recoup_link`."""

    name: str
    capacity_bytes: int
    out_bytes_per_second: float
    in_bytes_per_second: float
    latency_seconds: float = 0
    compute_seconds_per_byte: float = 0
    frugal: bool = False
    scarce_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    """As `recoup_plan`. Bytes count from the step's start."""

    fits: bool
    peak_bytes: int
    peak_call: int
    peak_in_backward: bool
    seconds: float
    plain_seconds: float
    replay_seconds: float
    stall_seconds: float
    replay_flops: float
    kept_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int
    weight_slots: int
    staying_bytes: int
    slot_bytes: int
    streamed_bytes: int
    tier_bytes: list[int]
    #: For each call, a `recoup_fate` for each value of its graph.
    fates: list[bytes]
    calls: Table
    #: These three are the timeline, and have no rows unless that was asked for.
    transfers: Table
    loads: Table
    points: Table
    #: The processor time that making it took.
    plan_seconds: float = dataclasses.field(compare=False)

    @property
    def relative_time(self) -> float:
        return self.seconds / self.plain_seconds if self.plain_seconds > 0 else 1.0


@dataclass(frozen=True)
class Profile:
    """One step's calls and measurements, with the settings and the memory to plan it for.

    To change a profile, make another with `dataclasses.replace`: the planner keeps its own copy.
    """

    about: About
    policy: Policy
    budget: Budget
    memory: Memory
    links: tuple[Link, ...]
    lead_in_bytes: int
    #: `recoup_call`'s columns, and "name".
    calls: Table
    #: As `recoup_graph`, with "compute_dtype", and `Origin`'s columns among those of "values".
    graphs: list[dict[str, Any]]
    #: One of `WEIGHTS`. The calls' "weight_bytes" count in `memory` under "keep", else in plans.
    weights: str = "keep"
    #: The tier that holds streamed weights already. If one of `links` has the same name, weights
    #: and values share that link. Without a home, the weights take room in `links`.
    home: Link | None = None
    forecast: Forecast = Forecast()

    @property
    def weight_bytes(self) -> int:
        """All that could be streamed. A block that is called twice counts once."""
        blocks = set(zip(self.calls["block"], self.calls["weight_bytes"], strict=True))
        return sum(size for _, size in blocks)

    def with_weights(self, weights: str) -> Profile:
        """The same step with its frozen weights kept, planned or streamed."""
        added_bytes = self.weight_bytes * ((weights == "keep") - (self.weights == "keep"))
        return dataclasses.replace(self, weights=weights, memory=self.memory.holding(added_bytes))

    @cached_property
    def planner(self) -> _engine.Planner:
        """Raises `ValueError` if the graphs or the calls are not sound."""
        return _engine.Planner(
            {"lead_in_bytes": self.lead_in_bytes, "calls": self.calls, "graphs": self.graphs}
        )

    def plan(
        self,
        policy: Policy,
        limit_bytes: int = 0,
        links: tuple[Link, ...] | None = None,
        *,
        with_timeline: bool = False,
    ) -> Plan:
        """`limit_bytes` counts from the step's start; 0 asks for the floor."""
        links = self.links if links is None else links
        names = [link.name for link in links]
        if self.home and self.home.name not in names:
            links += (dataclasses.replace(self.home, capacity_bytes=0),)
            names.append(self.home.name)
        plan = self.planner.plan(
            (POLICIES.index(policy.name), policy.p, min(policy.n_layer, 2**30)),
            limit_bytes,
            tuple(dataclasses.astuple(link)[1:] for link in links),
            WEIGHTS.index(self.weights),
            names.index(self.home.name) if self.home else -1,
            self.budget.kind == "auto",
            with_timeline,
        )
        return Plan(**plan)

    def count_untaped_calls(self) -> int:
        """The calls whose operations were not recorded, as their policy never recomputes."""
        untaped = [
            bool(graph["saves"]["value"]) and not graph["edges"] and not graph["flags"] & _COMPILED
            for graph in self.graphs
        ]
        return sum(untaped[graph] for graph in self.calls["graph"])
