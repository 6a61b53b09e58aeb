"""What happened in a step."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from .settings import format_bytes

_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class BlockStats:
    """What became of the values that one block saved, over all its calls in the step."""

    name: str
    kept_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int


@dataclass(frozen=True)
class Stats:
    """One finished step. Both peaks count from what was held when it began."""

    peak_bytes: int
    predicted_peak_bytes: int
    kept_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int
    replay_seconds: float
    stall_seconds: float
    plan_seconds: float
    blocks: tuple[BlockStats, ...]
    #: From the start of forward to the end of backward, by the host's clock.
    step_seconds: float
    #: Counts only matrix products, attention and convolutions.
    replay_flops: float
    #: Calls of blocks whose Python was run again in backward.
    rerun_calls: int
    #: How many steps have finished, this one included.
    steps: int
    #: How many of those steps were measured to exceed the budget.
    steps_over_budget: int = 0
    #: Weights that were brought to the device.
    streamed_bytes: int = 0
    #: Gradients and optimizer state that lay in RAM or on the drive when backward ended.
    offloaded_state_bytes: int = 0

    def to_dict(self) -> dict[str, float]:
        """Every field but `blocks`: flat numbers, for a logger."""
        return {
            each.name: getattr(self, each.name) for each in fields(self) if each.name != "blocks"
        }


def combine(reports: list[dict[str, Any]], names: list[str]) -> Stats:
    """One report for each device that the model is on. Peaks are those of the fullest."""
    blocks = tuple(
        BlockStats(name, *(sum(r["blocks"][number][fate] for r in reports) for fate in range(3)))
        for number, name in enumerate(names)
    )
    total = _total(blocks)
    largest = ("peak_bytes", "predicted_peak_bytes", "step_seconds", "steps", "steps_over_budget")
    summed = ("replay_seconds", "stall_seconds", "plan_seconds", "replay_flops", "rerun_calls")
    return Stats(
        kept_bytes=total.kept_bytes,
        recomputed_bytes=total.recomputed_bytes,
        offloaded_bytes=total.offloaded_bytes,
        blocks=blocks,
        **{name: max(report[name] for report in reports) for name in largest},
        **{name: sum(report[name] for report in reports) for name in summed},
    )


def describe_fates(stats: Stats) -> str:
    saved_bytes = stats.kept_bytes + stats.recomputed_bytes + stats.offloaded_bytes
    streamed = f", and streamed {format_bytes(stats.streamed_bytes)} of weights"
    state = f"; {format_bytes(stats.offloaded_state_bytes)} of gradients and optimizer state left"
    return (
        f"of {format_bytes(saved_bytes)} it kept {format_bytes(stats.kept_bytes)}, recomputed "
        f"{format_bytes(stats.recomputed_bytes)} and offloaded "
        f"{format_bytes(stats.offloaded_bytes)}{streamed if stats.streamed_bytes else ''}"
        f"{state + ' the device' if stats.offloaded_state_bytes else ''}"
    )


def tabulate_blocks(blocks: tuple[BlockStats, ...]) -> list[str]:
    rows = [("block", "kept", "recomputed", "offloaded")]
    for first, last in _runs(blocks):
        name = first.name if first is last else f"{first.name} to {last.name}, each"
        rows.append((name or "(the model)", *_sizes(first)))
    rows.append(("all", *_sizes(_total(blocks))))
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]


def tabulate(stats: Stats, disk_bytes: float | None) -> list[str]:
    """`disk_bytes` is what a step writes to the disk tier, if that is on."""
    lines = tabulate_blocks(stats.blocks)
    lines.append(
        f"peak +{format_bytes(stats.peak_bytes)}, predicted "
        f"+{format_bytes(stats.predicted_peak_bytes)}"
    )
    lines.append(
        f"step {stats.step_seconds:.3f} s: replay {stats.replay_seconds:.3f} s, waiting for "
        f"transfers {stats.stall_seconds:.3f} s, planning {stats.plan_seconds:.3f} s"
    )
    if stats.streamed_bytes:
        lines.append(f"weights: {format_bytes(stats.streamed_bytes)} streamed")
    if stats.offloaded_state_bytes:
        count = format_bytes(stats.offloaded_state_bytes)
        lines.append(f"gradients and optimizer state: {count} off the device")
    if stats.steps_over_budget:
        lines.append(f"{stats.steps_over_budget} of {stats.steps} steps have passed the budget")
    if stats.rerun_calls:
        lines.append(f"{stats.rerun_calls} block calls were re-run as a whole")
    if disk_bytes is not None:
        daily_bytes = disk_bytes * _SECONDS_PER_DAY / max(stats.step_seconds, 1e-6)
        lines.append(f"disk: {format_bytes(daily_bytes)} written per day at this pace")
    return lines


def _total(blocks: tuple[BlockStats, ...]) -> BlockStats:
    return BlockStats(
        "all",
        sum(block.kept_bytes for block in blocks),
        sum(block.recomputed_bytes for block in blocks),
        sum(block.offloaded_bytes for block in blocks),
    )


def _sizes(counts: BlockStats) -> tuple[str, str, str]:
    return (
        format_bytes(counts.kept_bytes),
        format_bytes(counts.recomputed_bytes),
        format_bytes(counts.offloaded_bytes),
    )


def _runs(blocks: tuple[BlockStats, ...]) -> list[tuple[BlockStats, BlockStats]]:
    runs: list[tuple[BlockStats, BlockStats]] = []
    for block in blocks:
        if runs and _sizes(runs[-1][0]) == _sizes(block):
            runs[-1] = (runs[-1][0], block)
        else:
            runs.append((block, block))
    return runs
