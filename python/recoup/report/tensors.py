"""What a step saves, summed by where it comes from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .._tape.origins import Origin
from ..profiles import Plan, Profile

#: By `recoup_fate`.
FATES = ("recomputed", "kept", "offloaded", "recomputed")
_SHARED = 2  # RECOUP_SHARED
#: The share of a block's saved bytes above which fp32 is reported. Norm statistics are far less.
_NOTABLE_SHARE = 0.02
_HALF = ("bfloat16", "float16")


@dataclass
class Saved:
    """One tensor of a block, over all the calls that save it."""

    origin: Origin
    bytes: int
    fates: Counter[str] = field(default_factory=Counter)
    is_widened: bool = False

    @property
    def total_bytes(self) -> int:
        return self.bytes * self.fates.total()


@dataclass
class Widened:
    """The fp32 tensors of one source line, in one call of a block."""

    line: str
    module: str
    saved_bytes: int = 0
    replayed_bytes: int = 0


@dataclass(frozen=True)
class Precision:
    """The fp32 tensors of the call that saves and recomputes the most fp32."""

    block: str
    compute_dtype: str
    all_saved_bytes: int
    lines: list[Widened]

    @property
    def saved_bytes(self) -> int:
        return sum(line.saved_bytes for line in self.lines)

    @property
    def replayed_bytes(self) -> int:
        return sum(line.replayed_bytes for line in self.lines)


def list_saved(profile: Profile, plan: Plan) -> list[Saved]:
    """The largest first."""
    found: dict[tuple[Origin, int, int], Saved] = {}
    for number, fates in zip(profile.calls["graph"], plan.fates, strict=True):
        graph = profile.graphs[number]
        alike: Counter[tuple[Origin, int]] = Counter()
        for value in _saved_values(graph):
            kind = (_origin(graph, value), graph["values"]["bytes"][value])
            alike[kind] += 1
            new = Saved(*kind, is_widened=_is_widened(graph, value))
            found.setdefault((*kind, alike[kind]), new).fates[FATES[fates[value]]] += 1
    return sorted(found.values(), key=lambda saved: -saved.total_bytes)


def find_widened(profile: Profile, plan: Plan) -> Precision | None:
    """None unless a block that computes in half precision saves or recomputes much fp32."""
    calls = {
        key: call for call, key in enumerate(zip(profile.calls["graph"], plan.fates, strict=True))
    }
    found = [_precision_of(profile, plan, call) for call in calls.values()]
    worst = max(found, key=lambda each: (each.saved_bytes, each.replayed_bytes))
    most_bytes = max(worst.saved_bytes, worst.replayed_bytes)
    return worst if most_bytes > _NOTABLE_SHARE * worst.all_saved_bytes else None


def _precision_of(profile: Profile, plan: Plan, call: int) -> Precision:
    graph = profile.graphs[profile.calls["graph"][call]]
    sizes, saved = graph["values"]["bytes"], _saved_values(graph)
    lines: dict[tuple[str, str], Widened] = {}
    replayed = _replayed_values(graph, plan.fates[call])
    for value in sorted(replayed.union(saved)):
        if _is_widened(graph, value):
            origin = _origin(graph, value)
            line = lines.setdefault(
                (origin.line, origin.module), Widened(origin.line, origin.module)
            )
            line.saved_bytes += sizes[value] * (value in saved)
            line.replayed_bytes += sizes[value] * (value in replayed)
    return Precision(
        profile.calls["name"][call],
        graph["compute_dtype"],
        sum(sizes[value] for value in saved),
        sorted(lines.values(), key=lambda line: (-line.saved_bytes, -line.replayed_bytes)),
    )


def _saved_values(graph: dict[str, Any]) -> dict[int, None]:
    """In order. What something else keeps alive costs nothing, and is left out."""
    values = graph["values"]
    return dict.fromkeys(
        value
        for value in graph["saves"]["value"]
        if values["bytes"][value] and not values["flags"][value] & _SHARED
    )


def _replayed_values(graph: dict[str, Any], fates: bytes) -> set[int]:
    """The saved values that are recomputed, and all that is made on the way to them."""
    ops, replayed = graph["ops"], set()
    wanted = list(_saved_values(graph))
    while wanted:
        value = wanted.pop()
        if value in replayed or FATES[fates[value]] != "recomputed":
            continue
        replayed.add(value)
        if (maker := graph["values"]["maker"][value]) >= 0:
            first = ops["first_edge"][maker]
            wanted += graph["edges"][first : first + ops["input_count"][maker]]
    return replayed


def _origin(graph: dict[str, Any], value: int) -> Origin:
    return Origin(*(graph["values"][column][value] for column in Origin._fields))


def _is_widened(graph: dict[str, Any], value: int) -> bool:
    return graph["compute_dtype"] in _HALF and graph["values"]["dtype"][value] == "float32"
