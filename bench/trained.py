"""Fine-tunes all weights of a model on the CPU, with them, their gradients and state on a disk.

The model is Wan 1.3B's blocks at their real width, in fp32, with AdamW and clipping. Each way of
training has a process of its own, and they take turns step by step. A step includes its update,
and the first is left out of every figure.

resident  the kernel's count at its peak, above that of the process before it had a model
cached    the part of its files that is in the page cache after a step, which `resident` leaves out
dirty     the part of that which is not yet on the disk
flush     the time that writing it takes. It is in no step, so that it does not slow the next way

ZeRO-Infinity takes part if DeepSpeed is installed. It needs libaio's headers, g++ and ninja.

Exits 1 if recoup passes its budget by over 5%, takes over 1.10 of full checkpointing's time, or
ends with other weights.
"""

import argparse
import ctypes
import functools
import hashlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import recoup
import resident
from resident import FULL, MIB, RECOUP

BUDGET_BYTES, MOST_EXCESS, MOST_TIME = 1600 * MIB, 1.05, 1.10
LEARNING_RATE, MOST_NORM = 1e-4, 1.0
ZERO = "ZeRO-Infinity"
_CACHESTAT = 451  # The system call's number on every architecture, since Linux 6.5.

#: Makes one step on so many tokens, with its update.
Trainer = Callable[[int], None]


@dataclass(frozen=True)
class Step:
    seconds: float
    peak_bytes: int
    #: None where the kernel does not tell.
    cached_bytes: int | None
    dirty_bytes: int | None
    flush_seconds: float
    #: A digest, after the last step only.
    weights: str | None


def plain_loop(model: Any) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)

    def step(tokens: int) -> None:
        resident.loss_of(model, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_full_checkpointing(model: Any, folder: str, bare_bytes: int) -> Trainer:
    model.enable_gradient_checkpointing()
    return plain_loop(model)


def with_recoup(model: Any, folder: str, bare_bytes: int) -> Trainer:
    recoup.apply(model, budget=bare_bytes + BUDGET_BYTES, offload_dir=folder)
    return plain_loop(model)


def with_zero_infinity(model: Any, folder: str, bare_bytes: int) -> Trainer:
    """Its buffers are cut to the model's size. By default they alone would take gigabytes."""
    model.enable_gradient_checkpointing()
    largest = max(parameter.numel() for parameter in model.parameters())
    on_disk = {"device": "nvme", "nvme_path": folder}
    config = {
        "train_batch_size": 1,
        "gradient_clipping": MOST_NORM,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": on_disk | {"buffer_size": largest + 1024, "max_in_cpu": 0},
            "offload_optimizer": on_disk,
            "sub_group_size": largest,
            "reduce_bucket_size": largest,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    deepspeed = importlib.import_module("deepspeed")
    # Left to `initialize`, this would hold the weights in 16 bits.
    deepspeed.zero.Init(module=model, remote_device="nvme", config_dict_or_path=config)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: int) -> None:
        engine.backward(resident.loss_of(engine, tokens))
        engine.step()

    return step


def start_deepspeed(folder: str) -> None:
    """As part of the bare process, so that its code does not count against it."""
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # For ninja.
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    # On the CPU it pins nothing, and then asserts that its buffers are pinned.
    pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    accelerator.pin_memory = lambda tensor, **_: pinned.add(tensor.untyped_storage()) or tensor
    accelerator.is_pinned = lambda tensor: tensor.untyped_storage() in pinned
    store = f"file://{folder}/group"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)


WAYS: dict[str, Callable[[Any, str, int], Trainer]] = {
    RECOUP: with_recoup,
    FULL: with_full_checkpointing,
    ZERO: with_zero_infinity,
}


def files_in(folder: str) -> list[Path]:
    """With those that are open but have no name."""
    opened = [p for p in Path("/proc/self/fd").iterdir() if p.resolve().is_relative_to(folder)]
    files = [path for path in (*opened, *Path(folder).rglob("*")) if path.is_file()]
    return list({path.stat().st_ino: path for path in files}.values())


def flush(folder: str) -> tuple[int | None, int | None, float]:
    """Returns the bytes that were cached, the bytes that were dirty, and the time."""
    cached_pages = dirty_pages = 0
    is_known, began = True, time.perf_counter()
    whole, pages = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    for path in files_in(folder):
        with path.open("rb") as file:
            is_known &= not ctypes.CDLL(None).syscall(_CACHESTAT, file.fileno(), whole, pages, 0)
            cached_pages += pages[0]
            dirty_pages += pages[1] + pages[2]  # With those that are being written.
            os.fdatasync(file)
    page_bytes, seconds = os.sysconf("SC_PAGE_SIZE"), time.perf_counter() - began
    if not is_known:
        return None, None, seconds
    return cached_pages * page_bytes, dirty_pages * page_bytes, seconds


def digest(model: Any) -> str:
    found = hashlib.sha256()
    for parameter in model.parameters():
        found.update(parameter.detach().clone().numpy())
    return found.hexdigest()


def train(args: argparse.Namespace, parent: str, name: str) -> Iterator[Step]:
    folder = os.path.realpath(tempfile.mkdtemp(dir=parent))
    if name == ZERO:
        start_deepspeed(folder)
    bare_bytes = resident.bare_process_bytes(lambda small: plain_loop(small)(args.tokens))
    model = resident.build(args.blocks)
    step = WAYS[name](model, folder, bare_bytes)
    for number in range(1, args.steps + 1):
        resident.reset_peak()
        began = time.perf_counter()
        step(args.tokens)
        seconds = time.perf_counter() - began
        peak_bytes = resident.resident_bytes("VmHWM") - bare_bytes
        print(f"step {number}: {name}, {seconds:.2f} s, {mebibytes(peak_bytes)}", flush=True)
        # DeepSpeed updates with a kernel of its own, so its weights are not compared.
        is_compared = number == args.steps and name != ZERO
        yield Step(seconds, peak_bytes, *flush(folder), digest(model) if is_compared else None)


def mebibytes(count: int | None) -> str:
    return "?" if count is None else f"{count / MIB:.0f} MiB"


def time_ratio(own: list[Step], other: list[Step]) -> float:
    return statistics.median(a.seconds / b.seconds for a, b in zip(own, other, strict=True))


def report(results: dict[str, list[Step]]) -> bool:
    """Returns whether recoup has met its targets."""
    row = "{:20}{:>10}{:>10}{:>10}{:>9}{:>10}{:>9}  {}"
    print(row.format("", "resident", "cached", "dirty", "flush", "step", "of full", "weights"))
    full, verdict = results.get(FULL), False
    for name, own in results.items():
        last, peak_bytes = own[-1], max(step.peak_bytes for step in own)
        is_met, ratio, weights = peak_bytes <= MOST_EXCESS * BUDGET_BYTES, "", ""
        if full is not None:
            is_exact = last.weights == full[-1].weights
            is_met &= is_exact and time_ratio(own, full) <= MOST_TIME
            ratio = f"{time_ratio(own, full):.2f}"
            weights = "" if last.weights is None else "identical" if is_exact else "DIFFER"
        sizes = map(mebibytes, (peak_bytes, last.cached_bytes, last.dirty_bytes))
        flushed = f"{statistics.median(step.flush_seconds for step in own):.2f} s"
        seconds = f"{statistics.median(step.seconds for step in own):.2f} s"
        print(row.format(name, *sizes, flushed, seconds, ratio, weights).rstrip())
        verdict |= is_met and name == RECOUP
    if RECOUP in results and ZERO in results:
        print(f"recoup takes {time_ratio(results[RECOUP], results[ZERO]):.2f} of {ZERO}'s time.")
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 64")
    parser.add_argument("--steps", type=int, default=4, help="with the first")
    parser.add_argument(
        "--ways", type=int, default=len(WAYS), help="1: recoup alone, 2: with full checkpointing"
    )
    parser.add_argument("--offload-dir", help="on a disk (default: the temporary folder)")
    args = parser.parse_args()
    if args.steps < 2 or args.blocks < 1 or args.tokens < 64 or args.tokens % 64:
        parser.error("give two steps or more, a block or more, and a multiple of 64 tokens")
    resident.restart_with_a_lean_heap()
    names = list(WAYS)[: max(args.ways, 1)]
    if ZERO in names and importlib.util.find_spec("deepspeed") is None:
        print(f"{ZERO} is left out, since DeepSpeed is not installed.")
        names.remove(ZERO)
    with tempfile.TemporaryDirectory(prefix="recoup-bench-", dir=args.offload_dir) as folder:
        way = functools.partial(train, args, folder)
        results, failures = resident.take_turns(way, names, args.steps)
    print(f"\n{args.blocks} blocks, {args.tokens:,} tokens, a budget of {mebibytes(BUDGET_BYTES)}")
    is_met = report({name: steps[1:] for name, steps in results.items()})
    for name, failure in failures.items():
        print(f"{name:20}cannot train here: {failure}")
    return not is_met or FULL in failures


if __name__ == "__main__":
    sys.exit(main())
