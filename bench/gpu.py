"""Wan 1.3B at its real size on one GPU: recoup beside PyTorch's ways of saving memory.

30 layers of width 1,536 over 32,760 tokens, in bf16 with random weights, with LoRA and in full.
It needs only torch, since the model is that of `recoup check`. It fails if a gradient differs from
plain training's, if a budget does not hold, or if LoRA misses the target for time.

This script has never run on a real GPU. `tests/standin/run --hollow bench/gpu.py` runs it on the
stand-in, where times are simulated and large tensors have no values to compare.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import peers
import recoup
from recoup._devices.device import Device
from recoup._devices.registry import device_for
from recoup.checking import sizes
from recoup.checking.training import Around, Cost, Training
from recoup.checking.trials import FULL, attention_trials
from recoup.checking.wan import Shape
from recoup.settings import format_bytes

TARGET_RATIO = 0.85  # of full checkpointing's time, at its peak


def torch_ways(device: torch.device) -> Iterator[tuple[str, Callable[..., Any] | None, Around]]:
    """Each with its checkpointing function, and its context around forward."""
    full = peers.every_block
    on_cpu = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=device.type == "cuda")
    nothing = contextlib.nullcontext
    yield FULL, full, nothing
    yield "plain", None, nothing
    yield "selective, attention saved", peers.saving_attention, nothing
    yield "checkpointing in save_on_cpu", full, on_cpu
    if device.type != "cuda":
        return
    try:
        from torchtune.training import OffloadActivations
    except Exception as error:  # It pins its own dependencies, and fails in many ways without them.
        print(f"(torchtune's offloader is left out: {error})")
    else:
        offloader = OffloadActivations(use_streams=True)
        yield "checkpointing in torchtune's offloader", full, lambda: offloader


def measure(training: Training, warm_up_steps: int, steps: int) -> Cost | str:
    """The cost, or why there is none."""
    torch.cuda.empty_cache()
    try:
        return training.measure(warm_up_steps + steps, steps)
    except torch.OutOfMemoryError:
        return "does not fit"
    except recoup.BudgetError as error:
        return f"refused: the floor is {format_bytes(error.floor_bytes)}"


def show(label: str, cost: Cost | str, full: Cost | str) -> None:
    if isinstance(cost, str):
        print(f"{label:40}{cost:>12}", flush=True)
        return
    ratio = f"{cost.seconds / full.seconds:>9.2f}" if isinstance(full, Cost) else ""
    print(f"{label:40}{format_bytes(cost.peak_bytes):>12}{cost.seconds:>9.3f} s{ratio}", flush=True)


def compare(training: Training, steps: int, offload_dir: str | None) -> bool:
    """Prints a table. Returns whether recoup stayed within the peak, and met the target."""
    costs = {}
    print(f"{'':40}{'peak':>12}{'step':>11}{'vs full':>9}")
    for label, function, around in torch_ways(training.device.device):
        training.around = around
        with training.checkpointing(function):
            costs[label] = measure(training, 1, steps)
        show(label, costs[label], costs[FULL])
    training.around = contextlib.nullcontext
    full = costs[FULL]
    if isinstance(full, str):
        sys.exit("Full checkpointing does not fit on this device, so there is nothing to match.")
    # The defaults take memory by degrees, and so settle later.
    budgets = {"full checkpointing's peak": (f"+{full.peak_bytes}B", 4), "auto": ("auto", 8)}
    for label, (budget, warm_up_steps) in budgets.items():
        handle = recoup.apply(training.model, budget=budget, offload_dir=offload_dir)
        costs[label] = measure(training, warm_up_steps, steps)
        handle.remove()
        show(f"recoup, {label}", costs[label], full)
    matched, automatic = (costs[label] for label in budgets)
    if (
        isinstance(matched, str)
        or isinstance(automatic, str)
        or matched.peak_bytes > full.peak_bytes
    ):
        print("The budgets did NOT hold.")
        return False
    print("The budgets held.")
    if training.device.device.type != "cuda" or not training.shape.lora_rank:
        return True
    is_met = matched.seconds <= TARGET_RATIO * full.seconds
    print(f"The target of {TARGET_RATIO} of its time was {'met' if is_met else 'MISSED'}.")
    return is_met


def gradients_agree(shape: Shape, dtype: torch.dtype, device: Device, folder: str | None) -> bool:
    trials = [t for t in attention_trials(shape, dtype, device, folder) if not t.skipped]
    for trial in trials:
        print(f"With {trial.name}: {'; '.join(trial.faults) or 'the gradients of plain training'}")
    return bool(trials) and not any(trial.faults for trial in trials)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model, on the CPU")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each way (default: 3)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU here. --tiny runs the same code on the CPU.")
    device = device_for(torch.device("cpu") if args.tiny else torch.device("cuda", 0))
    lora, dtype = sizes.SMALLEST if args.tiny else sizes.WAN_1_3B, sizes.choose_dtype(device.device)
    place = "the CPU, where times mean nothing" if args.tiny else device.name()
    passed = True
    with tempfile.TemporaryDirectory() if args.tiny else contextlib.nullcontext() as folder:
        for name, shape in {"LoRA": lora, "Full fine-tuning": replace(lora, lora_rank=0)}.items():
            print(f"\n{name}, torch {torch.__version__}, {place}")
            passed &= gradients_agree(shape, dtype, device, folder)
            passed &= compare(Training(shape, dtype, device), args.steps, folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
