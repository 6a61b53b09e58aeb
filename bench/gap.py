"""What separates recoup from plain training, at full checkpointing's peak.

    python bench/gap.py [wan-lora wan-full cogvideox sdxl] [--rounds 9]

The parts are timed inside each step, so they vary far less than the gap itself.
"""

# ruff: noqa: E402
import meter

meter.start()

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import peers
import recoup
from workloads import REFERENCE, WORKLOADS, Workload

WARM_UP_STEPS = 2


def transfer_cpu_seconds() -> float:
    """Of the disk tier's threads, which share the cores with compute."""
    nanoseconds = 0
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("recoup-"):
            nanoseconds += int((task / "schedstat").read_text().split()[0])
    return nanoseconds / 1e9


def stolen_seconds() -> float:
    """A hypervisor that emulates the disk takes the cores away to do so."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK")


def seconds_of_step(workload: Workload, model: torch.nn.Module) -> dict[str, float]:
    before, stolen_before = transfer_cpu_seconds(), stolen_seconds()
    seconds = {"step": meter.measure(lambda: workload.step(model)).seconds}
    if (handle := recoup.handle_of(model)) and (stats := handle.stats()):
        seconds["replays"] = stats.replay_seconds
        seconds["waits for the disk"] = stats.stall_seconds
        seconds["transfers' CPU time"] = transfer_cpu_seconds() - before
        seconds["taken by the hypervisor"] = stolen_seconds() - stolen_before
        seconds["planning"] = stats.plan_seconds
    return seconds


def full_checkpointings_peak_bytes(workload: Workload) -> int:
    model = workload.build()
    model.enable_gradient_checkpointing(peers.every_block)
    return min(meter.measure(lambda: workload.step(model)).peak_bytes for _ in range(WARM_UP_STEPS))


def profile(workload: Workload, rounds: int, folder: str) -> None:
    budget = f"+{full_checkpointings_peak_bytes(workload)}B"
    variants: dict[str, dict[str, Any]] = {"disk": {"offload_dir": folder}, "no offload": {}}
    models = {name: workload.build() for name in ("plain", *variants)}
    for name, tiers in variants.items():
        recoup.apply(models[name], budget=budget, **tiers)
    readings: dict[str, list[dict[str, float]]] = {name: [] for name in models}
    for number in range(-WARM_UP_STEPS, rounds):
        for name in list(models)[:: -1 if number % 2 else 1]:
            reading = seconds_of_step(workload, models[name])
            if number >= 0:
                readings[name].append(reading)
    plain = [reading["step"] for reading in readings.pop("plain")]
    print(f"\n{workload.title}: per cent of a plain step ({statistics.median(plain):.2f} s)")
    for name, rows in readings.items():
        shares = {
            part: [100 * row[part] / seconds for row, seconds in zip(rows, plain, strict=True)]
            for part in rows[0]
        }
        gaps = [share - 100 for share in shares.pop("step")]
        parts = {part: statistics.median(column) for part, column in shares.items()}
        parts["the rest"] = statistics.median(gaps) - sum(parts.values())
        print(f"{name}: gap {statistics.median(gaps):.1f} ({min(gaps):.1f} to {max(gaps):.1f})")
        for part, share in parts.items():
            print(f"  {part:24}{share:6.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    for name in args.workloads or [REFERENCE]:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            profile(WORKLOADS[name], args.rounds, folder)


if __name__ == "__main__":
    main()
