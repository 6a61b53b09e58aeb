"""Test recoup on this machine: gradients, memory and speed against PyTorch's checkpointing.

It fine-tunes a model shaped like Wan, sized to the device, in a few minutes. It needs only torch.
The exit status is 1 if it finds a fault.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import tempfile
from collections.abc import Iterable
from typing import Any

import torch

from .. import __version__
from .._devices.device import Device
from .._devices.registry import device_for
from ..checking import sizes
from ..checking.trials import (
    Trial,
    attention_trials,
    fine_tuning_trials,
    full_fine_tuning_trials,
    streaming_trials,
)
from ..checking.wan import Shape
from ..errors import ArgumentError
from ..settings import format_bytes, parse_folder

_ROW = "{:29}{:>11}{:>10}{:>9}{:>11}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: a GPU, if there is one)")
    parser.add_argument(
        "--offload-dir",
        metavar="FOLDER",
        help="offload to this folder too (default: none on a GPU, a temporary one on the CPU)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="the smallest model; times mean little"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, as for a bug report")


def execute(args: argparse.Namespace) -> int:
    device, folder = _find_device(args.device), parse_folder(args.offload_dir)
    dtype = sizes.choose_dtype(device.device)
    shape = sizes.SMALLEST if args.quick else sizes.choose_shape(device, dtype)
    setup = _describe_setup(device, dtype, shape)

    def say(line: str) -> None:
        if not args.json:
            print(line, flush=True)

    say(f"recoup {__version__}, torch {torch.__version__}, on {device.name()}")

    def tabulate(trials: Iterable[Trial], plus: str, compared: str = "gradients") -> list[Trial]:
        say(_ROW.format("", "peak", "step", "vs full", "moved", compared))
        done = []
        for trial in trials:
            done.append(trial)
            say(_row(trial, done[0], plus))
        return done

    attention = []
    with contextlib.ExitStack() as stack:
        if folder is None and device.is_host:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        say(f"\nGradients against plain training, in {setup['dtype']}:")
        for trial in attention_trials(shape, dtype, device, folder):
            attention.append(trial)
            say(f"{trial.name:29}{_verdict(trial)}")
        say(f"\nFine-tuning {_describe(shape)}:")
        parts = {"attention": attention}
        parts["fine_tuning"] = tabulate(fine_tuning_trials(shape, dtype, device, folder), "+")
        if device.has_host_tier or device.is_host:
            heavy = sizes.heavy(shape)
            say(f"\nFine-tuning {_describe(heavy)}, in less memory than the weights take:")
            parts["streaming"] = tabulate(streaming_trials(heavy, dtype, device, folder), "")
            trained = sizes.fully_trained(shape)
            say(f"\nTraining all weights of {_describe(trained)}, with AdamW and clipping:")
            both = full_fine_tuning_trials(trained, dtype, device, folder)
            parts["full_fine_tuning"] = tabulate(both, "", "weights")

    trials = [trial for part in parts.values() for trial in part]
    faults = [f"{trial.name}: {fault}" for trial in trials for fault in dict.fromkeys(trial.faults)]
    if all(trial.skipped for trial in attention):
        faults.append(f"PyTorch could run no attention kernel: {attention[-1].skipped}")
    say("")
    for message in dict.fromkeys(message for trial in trials for message in trial.warnings):
        say(f"warning: {message}")
    say("\n".join(f"FAULT: {fault}" for fault in faults) or "No fault was found.")
    if device.is_host:
        reason = "PyTorch sees none" if not torch.cuda.is_available() else "--device names the CPU"
        say(f"NO GPU WAS TESTED, since {reason}. All of the above ran on the CPU.")
    if args.json:
        found = {name: list(map(dataclasses.asdict, part)) for name, part in parts.items()}
        print(json.dumps(setup | {"faults": faults} | found, indent=2))
    return 1 if faults else 0


def _find_device(name: str | None) -> Device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = device_for(torch.empty(0, device=name.strip().lower()).device)
    # Each backend raises a different type.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ArgumentError(f"cannot use --device {name!r}: {error}") from error
    if found is None:
        raise ArgumentError(f"cannot use --device {name!r}: it computes nothing.")
    return found


def _describe_setup(device: Device, dtype: torch.dtype, shape: Shape) -> dict[str, Any]:
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return {
        "recoup": __version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "allocator": {name: os.environ[name] for name in variables if name in os.environ},
        "device": device.name(),
        "gpu_tested": not device.is_host,
        "memory_bytes": device.total_bytes(),
        "dtype": str(dtype).removeprefix("torch."),
        "model": dataclasses.asdict(shape) | {"tokens": shape.tokens},
    }


def _describe(shape: Shape) -> str:
    return f"{shape.layers} layers of width {shape.width:,} over {shape.tokens:,} tokens"


def _verdict(trial: Trial) -> str:
    if trial.faults:
        return "FAULT"
    if trial.skipped:
        return "PyTorch cannot run it here"
    if trial.agreement is None:
        return ""
    if trial.agreement.error == 0:
        return "the same bits"
    return (
        f"within {trial.agreement.error:.0e}, as PyTorch's own vary by {trial.agreement.noise:.0e}"
    )


def _row(trial: Trial, full: Trial, plus: str) -> str:
    if trial.cost is None or full.cost is None:
        return f"{trial.name:29}{_verdict(trial)}"
    return _ROW.format(
        trial.name,
        plus + format_bytes(trial.cost.peak_bytes),
        f"{trial.cost.seconds:.3f} s",
        f"{trial.cost.seconds / full.cost.seconds:.2f}",
        format_bytes(trial.offloaded_bytes + trial.streamed_bytes),
        _verdict(trial),
    ).rstrip()
