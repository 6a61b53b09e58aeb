"""Trains a model that is larger than its budget on the CPU, with its weights on a disk.

The model is Wan 1.3B's blocks at their real width, in fp32, with LoRA, on 1,024 tokens. Each way of
training has a process of its own, and they take turns step by step. Memory is the kernel's count of
what is resident, above that of the process before it had a model.

Exits 1 if recoup passes its budget by over 5% from the second step, takes over 0.85 of full
checkpointing's time, or changes a gradient.

With --checkpoint, recoup alone trains all 30 blocks from a safetensors file, and has to stay under
1.5 GiB throughout, loading included.
"""

import argparse
import functools
import hashlib
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

import recoup
import resident
from resident import FULL, MIB, RECOUP, build, reset_peak, resident_bytes

BUDGET_BYTES, MOST_EXCESS, MOST_TIME = 1000 * MIB, 1.05, 0.85
CHECKPOINT_BUDGET_BYTES, CHECKPOINT_MOST_BYTES = 1400 * MIB, 1536 * MIB
TOKENS, WARM_UP_STEPS = 1024, 2


@dataclass(frozen=True)
class Step:
    seconds: float
    peak_bytes: int
    gradients: str
    streamed_bytes: int


def add_lora(model: Any) -> None:
    torch.manual_seed(1)
    model.requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=16, target_modules=targets, init_lora_weights=False))
    model.train()


def step(model: Any, bare_bytes: int = 0) -> Step:
    began = time.perf_counter()
    resident.loss_of(model, TOKENS).backward()
    seconds, digest = time.perf_counter() - began, hashlib.sha256()
    for parameter in model.parameters():
        if parameter.grad is not None:
            digest.update(parameter.grad.numpy().tobytes())
    model.zero_grad()
    stats = handle.stats() if (handle := recoup.handle_of(model)) else None
    streamed_bytes = stats.streamed_bytes if stats else 0
    return Step(seconds, resident_bytes("VmHWM") - bare_bytes, digest.hexdigest(), streamed_bytes)


def with_full_checkpointing(model: Any, folder: str, bare_bytes: int) -> None:
    model.enable_gradient_checkpointing()


def with_recoup(model: Any, folder: str, bare_bytes: int) -> None:
    recoup.apply(model, budget=bare_bytes + BUDGET_BYTES, offload_dir=folder)


def with_group_offloading(model: Any, folder: str, bare_bytes: int) -> None:
    model.enable_gradient_checkpointing()
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=folder)


def with_ramtorch(model: Any, folder: str, bare_bytes: int) -> None:
    if importlib.util.find_spec("ramtorch") is None:
        raise RuntimeError("it is not installed")
    model.enable_gradient_checkpointing()
    importlib.import_module("ramtorch.helpers").replace_linear_with_ramtorch(model.blocks, "cpu")


WAYS: dict[str, Callable[[Any, str, int], None]] = {
    RECOUP: with_recoup,
    FULL: with_full_checkpointing,
    "diffusers' group offloading": with_group_offloading,
    "RamTorch": with_ramtorch,
}


def warm_up(model: Any) -> None:
    add_lora(model)
    step(model)


def train(layers: int, folder: str, name: str) -> Iterator[Step]:
    bare_bytes = resident.bare_process_bytes(warm_up)
    add_lora(model := build(layers))
    WAYS[name](model, folder, bare_bytes)
    while True:
        reset_peak()
        yield step(model, bare_bytes)


def compare(names: list[str], layers: int, steps: int, folder: str) -> bool:
    results, failures = resident.take_turns(functools.partial(train, layers, folder), names, steps)
    print(f"{'':30}{'resident':>12}{'streamed':>12}{'step':>10}{'of full':>9}  gradients")
    verdict = not failures.keys() & {FULL, RECOUP}
    for name in names:
        if name in failures:
            print(f"{name:30}cannot train here: {failures[name]}")
            continue
        own = results[name]
        peak_bytes = max(result.peak_bytes for result in own[1:])
        seconds = statistics.median(result.seconds for result in own[WARM_UP_STEPS:])
        line = f"{name:30}{peak_bytes / MIB:8.0f} MiB{own[-1].streamed_bytes / MIB:8.0f} MiB"
        line += f"{seconds:8.2f} s"
        is_met = peak_bytes <= MOST_EXCESS * BUDGET_BYTES
        if FULL in results:
            pairs = list(zip(own, results[FULL], strict=True))
            ratio = statistics.median(a.seconds / b.seconds for a, b in pairs[WARM_UP_STEPS:])
            is_exact = all(a.gradients == b.gradients for a, b in pairs)
            line += f"{ratio:9.2f}  {'identical' if is_exact else 'DIFFER'}"
            is_met &= is_exact and ratio <= MOST_TIME
        print(line)
        verdict &= is_met or name != RECOUP
    return verdict


def save_checkpoint(layers: int, folder: str) -> None:
    build(layers).save_pretrained(folder)


def train_from_checkpoint(layers: int, steps: int, folder: str) -> bool:
    saver = multiprocessing.get_context("spawn").Process(
        target=save_checkpoint, args=(layers, folder)
    )
    saver.start()
    saver.join()
    file_bytes = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    bare_bytes = resident.bare_process_bytes(warm_up)
    reset_peak()
    model = WanTransformer3DModel.from_pretrained(folder)
    add_lora(model)
    recoup.apply(model, budget=bare_bytes + CHECKPOINT_BUDGET_BYTES, offload_dir=folder)
    loaded_bytes = resident_bytes("VmHWM") - bare_bytes
    print(f"{layers} blocks, {file_bytes / MIB:.0f} MiB: loaded in {loaded_bytes / MIB:.0f} MiB")
    for number in range(steps):
        result = step(model, bare_bytes)
        print(
            f"step {number + 1}: {result.seconds:.1f} s, {result.streamed_bytes / MIB:.0f} MiB "
            f"streamed, {result.peak_bytes / MIB:.0f} MiB resident at most so far",
            flush=True,
        )
    return resident_bytes("VmHWM") - bare_bytes < CHECKPOINT_MOST_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--checkpoint", action="store_true")
    parser.add_argument("--layers", type=int, help="default: 10, or 30 with --checkpoint")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument(
        "--ways", type=int, default=len(WAYS), help="1: recoup alone, 2: with full checkpointing"
    )
    parser.add_argument("--offload-dir", help="on a disk (default: the temporary folder)")
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be over {WARM_UP_STEPS}")
    resident.restart_with_a_lean_heap()
    with tempfile.TemporaryDirectory(prefix="recoup-bench-", dir=args.offload_dir) as folder:
        if args.checkpoint:
            return not train_from_checkpoint(args.layers or 30, args.steps, folder)
        names = list(WAYS)[: max(args.ways, 1)]
        return not compare(names, args.layers or 10, args.steps, folder)


if __name__ == "__main__":
    sys.exit(main())
