"""The report's pictures, each as an SVG element."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..profiles import Plan, Policy, compare
from ..profiles.review import Review
from ..settings import format_bytes

_KEPT, _RECOMPUTED, _OFFLOADED, _ALARM, _QUIET = (
    "#2f6fb0",
    "#e69f00",
    "#009e73",
    "#c43c39",
    "#8a919c",
)
_STYLE = {
    "axes.edgecolor": _QUIET,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9.5,
    "grid.color": "#e8eaee",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "recoup",  # so that the same profile gives the same page
    "text.parse_math": False,  # a name may have dollar signs
    "text.usetex": False,
}
_WIDTH_INCHES = 10
_TIME_BINS = 900
_CURVE_POINTS = 12
_MOST_LABELS, _LONGEST_LABEL = 12, 28


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser sets the text, and has more fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def memory_over_step(review: Review) -> str:
    profile, axes = review.profile, _axes(3.4)
    is_total = review.floor.kind == "total"
    base_bytes = profile.memory.held_bytes + profile.memory.total_reserve_bytes if is_total else 0
    top_bytes = base_bytes + review.plan.peak_bytes
    # Plain training may need ten times as much, which would flatten the rest.
    most_bytes = base_bytes + 5 * review.plan.peak_bytes // 2
    for name, dashes in (("none", ":"), ("full", "-")):
        if name != profile.policy.name:
            other = compare.plan_for(profile, Policy(name), review.budget, with_timeline=True)
            label = f"{name} (peak {format_bytes(base_bytes + other.peak_bytes)})"
            seconds, levels = _envelope(other)
            axes.plot(seconds, base_bytes + levels, dashes, color=_QUIET, linewidth=1, label=label)
            top_bytes = max(top_bytes, min(base_bytes + other.peak_bytes, most_bytes))
    seconds, levels = _envelope(review.plan)
    label = f"{review.chosen.label} (peak {format_bytes(base_bytes + review.plan.peak_bytes)})"
    axes.plot(seconds, base_bytes + levels, color=_KEPT, linewidth=1.1, label=label)
    axes.fill_between(seconds, base_bytes, base_bytes + levels, color=_KEPT, alpha=0.18, lw=0)
    if base_bytes:
        axes.axhspan(0, base_bytes, color=_QUIET, alpha=0.2, lw=0, label="held before the step")
    if review.budget.kind != "min" and review.budget.bytes <= most_bytes:
        axes.axhline(review.budget.bytes, color=_ALARM, linestyle="--", linewidth=1, label="budget")
        top_bytes = max(top_bytes, review.budget.bytes)
    axes.set(xlabel="seconds", xlim=(0, None), ylim=(0, 1.06 * top_bytes + 1))
    axes.set_ylabel("on the device" if is_total else "added by the step")
    _in_bytes(axes.yaxis, top_bytes)
    return _svg(axes)


def time_against_budget(review: Review) -> str:
    profile, axes = review.profile, _axes(3.8)

    def place(step_bytes: int) -> int:
        return max(profile.memory.least_budget(review.budget, step_bytes).bytes, 1)

    curves = [("auto", profile, _KEPT)]
    if profile.links:
        # Streamed weights keep their home.
        bare = dataclasses.replace(profile, links=(), home=profile.home or profile.links[0])
        curves = [("auto", profile, _OFFLOADED), ("auto, no offloading", bare, _KEPT)]
    plain_bytes = review.outcomes["none"].step_bytes
    for label, planned, colour in curves:
        floor_bytes = max(planned.plan(Policy()).peak_bytes, 1)
        spaced = numpy.geomspace(floor_bytes, max(plain_bytes, floor_bytes), _CURVE_POINTS)
        limits = sorted({round(limit) for limit in spaced})
        times = [planned.plan(Policy(), limit).relative_time for limit in limits]
        axes.plot([*map(place, limits)], times, ".-", color=colour, label=label)
    fixed = [each for name, each in review.outcomes.items() if name != "auto"]
    for each, marker in zip(fixed, "os^D+vP", strict=False):
        style = {"color": "#30343b", "fillstyle": "none", "markersize": 7, "label": each.label}
        axes.plot(place(each.step_bytes), each.relative_time, marker, **style)
    low, high = axes.dataLim.intervalx
    if review.budget.kind != "min" and low / 2 <= review.budget.bytes <= 2 * high:
        axes.axvline(review.budget.bytes, color=_ALARM, linestyle="--", linewidth=1, label="budget")
    if high > 4 * low:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=12))
        axes.xaxis.set_major_formatter(FuncFormatter(_byte_label))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        _in_bytes(axes.xaxis, high)
    axes.set_xlabel("budget" if review.floor.kind == "total" else "budget for what the step adds")
    axes.set_ylabel("step time, against plain training")
    return _svg(axes)


def block_fates(review: Review) -> str:
    axes, blocks = _axes(3.4), review.blocks
    below = numpy.zeros(len(blocks))
    for fate, colour in (("kept", _KEPT), ("offloaded", _OFFLOADED), ("recomputed", _RECOMPUTED)):
        sizes = numpy.array([getattr(block, f"{fate}_bytes") for block in blocks], dtype=float)
        label = f"{fate} ({format_bytes(sizes.sum())})"
        axes.bar(range(len(blocks)), sizes, 0.85, bottom=below, color=colour, label=label)
        below = below + sizes
    if streamed := [n for n, block in enumerate(blocks) if block.name in review.streamed_blocks]:
        style = {"color": "#30343b", "markersize": 4, "clip_on": False, "label": "weights streamed"}
        axes.plot(streamed, [0] * len(streamed), "^", **style)
    places = range(0, len(blocks), -(len(blocks) // -_MOST_LABELS))
    axes.set_xticks(places, [_shortened(blocks[place].name) for place in places])
    axes.tick_params("x", labelrotation=25, labelsize=8.5)
    for label in axes.get_xticklabels():
        label.set(horizontalalignment="right", rotation_mode="anchor")
    axes.set(ylabel="held or rebuilt for backward", xlim=(-0.7, len(blocks) - 0.3))
    axes.grid(axis="x", visible=False)
    _in_bytes(axes.yaxis, below.max())
    return _svg(axes)


def transfers_and_stalls(review: Review) -> str:
    plan, transfers, points = review.plan, review.plan.transfers, review.plan.points
    rows: list[tuple[str, str, Iterable[tuple[float, float]]]] = []
    for tier, link in enumerate(review.profile.links):
        for way, word in (("out", "to"), ("in", "from")):
            columns = (transfers[f"{way}_from_seconds"], transfers[f"{way}_until_seconds"])
            spans = [
                span
                for *span, used in zip(*columns, transfers["tier"], strict=True)
                if used == tier
            ]
            rows.append((f"{word} {_shortened(link.name)}", _OFFLOADED, [(a, b) for a, b in spans]))
    if plan.streamed_bytes:
        loads = zip(plan.loads["from_seconds"], plan.loads["until_seconds"], strict=True)
        rows.append(("weights", _KEPT, loads))
    waits = zip(points["from_seconds"], points["stall_seconds"], strict=True)
    rows.append(("compute waits", _ALARM, [(start, start + wait) for start, wait in waits]))
    axes = _axes(0.8 + 0.4 * len(rows))
    for place, (_, colour, row) in enumerate(rows):
        axes.broken_barh(_merged(row, plan.seconds), (place - 0.3, 0.6), color=colour, lw=0.3)
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.set(xlabel="seconds", xlim=(0, plan.seconds or 1), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    return _svg(axes)


def _axes(height_inches: float) -> Any:
    return Figure((_WIDTH_INCHES, height_inches), layout="constrained").add_subplot()


def _svg(axes: Any) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside upper left", ncols=5, columnspacing=1.4)
    text = io.StringIO()
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", metadata=unsigned)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _envelope(plan: Plan) -> tuple[Any, Any]:
    """The peak in each slice of the step's time, since a plan has more points than pixels."""
    starts, levels = numpy.array(plan.points["from_seconds"]), numpy.array(plan.points["bytes"])
    edges = numpy.linspace(0, plan.seconds, _TIME_BINS)
    highest = levels[numpy.maximum(numpy.searchsorted(starts, edges, "right") - 1, 0)]
    slices = numpy.clip(numpy.searchsorted(edges, starts, "right") - 1, 0, _TIME_BINS - 1)
    numpy.maximum.at(highest, slices, levels)
    return edges, highest


def _merged(spans: Iterable[Sequence[float]], seconds: float) -> list[tuple[float, float]]:
    """Each span as a start and a length, merged across gaps too narrow to see."""
    merged: list[list[float]] = []
    for start, end in sorted(span for span in map(tuple, spans) if span[1] > span[0]):
        if merged and start - merged[-1][1] < seconds / (4 * _TIME_BINS):
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return [(start, end - start) for start, end in merged]


def _in_bytes(axis: Any, top_bytes: float) -> None:
    """Ticks at round numbers of a binary unit."""
    unit = 1024 ** (max(int(top_bytes).bit_length() - 2, 0) // 10)
    low, high = (bound / unit for bound in axis.get_view_interval())
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
    axis.set_ticks([tick * unit for tick in ticks if low <= tick <= high])
    axis.set_major_formatter(FuncFormatter(_byte_label))


def _byte_label(count: float, _: object) -> str:
    return format_bytes(count).replace(".0 ", " ") if count else "0"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "\u2026" + name[1 - _LONGEST_LABEL :]
