"""The reference workload as it varies.

python bench/scaling.py budgets    the measured peak of every step, under four budgets
python bench/scaling.py depth      120 layers against 12, at budget="min" with the disk
python bench/scaling.py shapes     20 shapes, each seen once, beside full checkpointing
python bench/scaling.py irregular  the FLOPs replayed in runs of changing shapes, on a narrower Wan
"""

# ruff: noqa: E402
import meter

meter.start()

import argparse
import functools
import gc
import itertools
import random
import statistics
import tempfile
from collections.abc import Callable

import torch

import flops
import recoup
import reference
from meter import MIB


def budgets(folder: str) -> None:
    print(f"{'budget':18}measured (predicted) MiB in each step")
    for budget, tier in (
        ("+130MiB", None),
        ("+200MiB", None),
        ("+400MiB", None),
        ("+90MiB", folder),
    ):
        model = reference.build()
        handle = recoup.apply(model, budget=budget, offload_dir=tier)
        gc.collect()  # Or an earlier model is freed during a step, and hides its peak.
        print(f"{budget + (', disk' if tier else ''):16}", end="")
        for _ in range(4):
            peak_bytes = meter.measure(reference.step(model)).peak_bytes
            predicted_bytes = handle.stats().predicted_peak_bytes
            print(f"{peak_bytes / MIB:7.1f} ({predicted_bytes / MIB:5.1f})", end="", flush=True)
        print()
        handle.remove()


def gradient_bytes(model: torch.nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if p.requires_grad)


def depth(folder: str) -> None:
    models = {layers: reference.build(layers) for layers in (12, 120)}
    for model in models.values():
        recoup.apply(model, budget="min", offload_dir=folder)
    readings: dict[int, list[meter.Reading]] = {layers: [] for layers in models}
    for layers in (12, 120, 12, 12, 12, 120, 12, 12, 120, 12, 12):
        readings[layers].append(meter.measure(reference.step(models[layers])))
    rows = []
    for layers, model in models.items():
        planned = readings[layers][1:]
        peak_bytes = max(reading.peak_bytes for reading in planned)
        net_bytes = peak_bytes - gradient_bytes(model)
        rows.append((net_bytes, statistics.mean(reading.seconds for reading in planned) / layers))
        print(
            f"{layers:3} layers: peak {peak_bytes / MIB:.1f} MiB, less gradients "
            f"{net_bytes / MIB:.1f} MiB; {rows[-1][1]:.3f} s a layer"
        )
    peak_ratio, time_ratio = (deep / shallow for shallow, deep in zip(*rows, strict=True))
    print(f"peak {peak_ratio:.2f} times (target 1.25), time a layer {time_ratio:.2f} (target 1.1)")


def shapes(folder: str) -> None:
    draw = random.Random(0)
    order = [
        {"frames": frames, "side": side, "text": draw.randrange(16, 65)}
        for frames, side in itertools.product((4, 5, 6, 7, 8), (20, 24, 28, 32))
    ]
    largest = order[-1]
    while order[0] is largest or order[-1] is largest:
        draw.shuffle(order)
    theirs, ours = reference.build(), reference.build()
    theirs.enable_gradient_checkpointing()
    budget_bytes = min(meter.measure(reference.step(theirs, **largest)).peak_bytes for _ in "12")
    handle = recoup.apply(ours, budget=f"+{budget_bytes}B", offload_dir=folder)
    print(f"The budget is full checkpointing's peak on the largest: {budget_bytes / MIB:.1f} MiB.")
    print("frames side text  peak MiB  seconds  full checkpointing's  planning")
    readings = []
    for shape in order:
        lean, full = (meter.measure(reference.step(model, **shape)) for model in (ours, theirs))
        readings.append((lean.peak_bytes, lean.seconds, full.seconds))
        print(
            "{frames:6}{side:5}{text:5}".format(**shape),
            f"{lean.peak_bytes / MIB:9.1f}{lean.seconds:9.2f}{full.seconds:22.2f}"
            f"{handle.stats().plan_seconds:10.3f}",
            flush=True,
        )
    peaks, lean_seconds, full_seconds = zip(*readings, strict=True)
    print(f"The budget {'held' if max(peaks) <= budget_bytes else 'did NOT hold'} on every step.")
    print(f"{sum(lean_seconds) / sum(full_seconds):.2f} of full checkpointing's time (target 0.90)")


def irregular(_folder: str) -> None:
    """A step is a list of clips, each of frames and a side, whose losses share one backward."""
    draw, clips = random.Random(0), list(itertools.product((1, 2, 3, 4), (20, 24, 28, 32)))
    by_size = sorted(clips, key=lambda clip: clip[0] * clip[1] ** 2)
    runs = {
        "three buckets": [[draw.choice(by_size[-3:])] for _ in clips],
        "each shape once": [[clip] for clip in draw.sample(clips, len(clips))],
        "growing": [[clip] for clip in by_size],
        "shrinking": [[clip] for clip in reversed(by_size)],
        "one or two passes": [draw.choices(by_size[-3:], k=draw.randint(1, 2)) for _ in clips],
    }
    build = functools.partial(reference.build, heads=2, ffn_width=512)
    plain, full = build(), build()
    full.enable_gradient_checkpointing()

    def step_of(model: torch.nn.Module, step: list[tuple[int, int]]) -> Callable[[], None]:
        def run() -> None:
            torch.stack([reference.loss(model, *clip) for clip in step]).sum().backward()
            model.zero_grad(set_to_none=True)

        return run

    full_flops = {
        clip: flops.count(step_of(full, [clip])) - flops.count(step_of(plain, [clip]))
        for clip in clips
    }
    print("At full checkpointing's highest peak, without offloading:")
    for name, steps in runs.items():
        largest = max(steps, key=lambda step: sum(full_flops[clip] for clip in step))
        gc.collect()
        budget_bytes = min(meter.measure(step_of(full, largest)).peak_bytes for _ in "12")
        model = build()
        handle = recoup.apply(model, budget=f"+{budget_bytes}B")
        peak_bytes, ours = 0, []
        for step in steps:
            peak_bytes = max(peak_bytes, meter.measure(step_of(model, step)).peak_bytes)
            ours.append(handle.stats().replay_flops)
        handle.remove()
        theirs = [sum(full_flops[clip] for clip in step) for step in steps]
        print(
            f"{name:18}{sum(ours) / sum(theirs):.2f} of its FLOPs "
            f"({sum(ours[1:]) / sum(theirs[1:]):.2f} after the first step), "
            f"{peak_bytes / budget_bytes:.2f} of its peak"
        )


def main() -> None:
    benchmarks: dict[str, Callable[[str], None]] = {
        f.__name__: f for f in (budgets, depth, shapes, irregular)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=benchmarks)
    what = parser.parse_args().what
    with tempfile.TemporaryDirectory(dir=".") as folder:
        benchmarks[what](folder)


if __name__ == "__main__":
    main()
