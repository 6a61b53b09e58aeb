"""Each feature beside its peer, at a small and a larger size, in CPU time.

    python bench/wide.py [ROW ...] [--rounds 7]

The two take turns, and a figure is the median of their ratios within each round, with its
quartiles. The rows that concern a GPU run on the stand-in, in a process of their own.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from diffusers.hooks import apply_group_offloading
from torch import nn

import fine_tune
import quantized
import recoup
import reference
from recoup import cli, profiles
from recoup._pytorch.checkpointing import torchs_checkpoint

Work = Callable[[], object]
#: For each round, recoup's seconds and its peer's.
Rounds = Iterator[tuple[float, float]]

SETTLING_STEPS = 4
#: The limits of a profile, as recoup/plan.h states them.
MOST_CALLS, MOST_ELEMENTS = 2**14, 2**24
STANDIN = Path(__file__).parents[1] / "tests" / "standin" / "run"


class Size(NamedTuple):
    """Of the reference workload."""

    layers: int
    heads: int
    side: int

    def __str__(self) -> str:
        return f"{self.layers} x {64 * self.heads}, {(self.side // 2) ** 2:,} tokens"

    def build(self, device: str = "cpu") -> Any:
        with torch.device("cpu" if device == "cpu" else "meta"):
            model = reference.build(self.layers, heads=self.heads, ffn_width=256 * self.heads)
        if device != "cpu":
            fine_tune.load(model, device)
        return model

    def inputs(self, device: str, text: int = 64) -> tuple[torch.Tensor, ...]:
        shapes = (1, 16, 1, self.side, self.side), (1,), (1, text, 256)
        return tuple(torch.rand(shape, device=device) for shape in shapes)

    def loss(self, model: Any, device: str = "cpu", text: int = 64) -> torch.Tensor:
        return model(*self.inputs(device, text), return_dict=False)[0].square().mean()


ON_CPU = Size(4, 2, 16), Size(6, 4, 40)
ON_GPU = Size(4, 6, 32), Size(16, 16, 96)


def seconds_of(work: Work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def in_turns(ours: Work, theirs: Work, settling: int = SETTLING_STEPS) -> Rounds:
    for _ in range(settling):
        ours(), theirs()
    while True:  # Back and forth, so that a drift in the machine's speed favours neither.
        yield seconds_of(ours), seconds_of(theirs)
        yield (seconds_of(theirs), seconds_of(ours))[::-1]


# --- Training ------------------------------------------------------------------------------------


def against_checkpointing(
    size: Size,
    prepare: Callable[[Any], Any] = lambda _: None,
    texts: Callable[[int], list[int]] = lambda _: [64],
    device: str = "cpu",
) -> Rounds:
    """recoup's budget is twice what a step adds under full checkpointing.

    `prepare` may return a wrapper of the model. `texts(step)` has a length for each micro-batch.
    """

    def stepper(model: Any) -> Work:
        wrapped, steps = prepare(model) or model, itertools.count()

        def step() -> None:
            for text in texts(next(steps)):
                size.loss(wrapped, device, text).backward()
            model.zero_grad()

        return step

    managed, peer = size.build(device), size.build(device)
    peer.enable_gradient_checkpointing(functools.partial(torchs_checkpoint, use_reentrant=False))
    ours, theirs = stepper(managed), stepper(peer)
    theirs()
    with recoup.measure_peak(device) as peak:
        theirs()
    recoup.apply(managed, budget=f"+{2 * peak.bytes}B")
    ours(), ours()
    return in_turns(ours, theirs, SETTLING_STEPS - 2)


def quantised(size: Size) -> Rounds:
    return against_checkpointing(size, lambda model: quantized.quantize(model, "nf4"))


def compiled(size: Size) -> Rounds:
    """By `aot_eager`, since Inductor would take longer to compile than all rows take to run."""

    def prepare(model: Any) -> None:
        for block in model.blocks:
            block.compile(backend="aot_eager", dynamic=False)

    return against_checkpointing(size, prepare)


def accumulation(size: Size) -> Rounds:
    return against_checkpointing(size, texts=lambda _: [64, 64])


def ddp(size: Size) -> Rounds:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    try:
        yield from against_checkpointing(size, nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def new_shapes(size: Size, device: str = "cpu") -> Rounds:
    """The prompt gets shorter by a token in every step."""
    return against_checkpointing(size, texts=lambda step: [max(128 - step, 1)], device=device)


# --- Beside training -----------------------------------------------------------------------------


def sampler(model: Any, size: Size) -> Work:
    return torch.no_grad()(lambda: size.loss(model, "cuda").item())


def sampling(size: Size, is_peer_offloaded: bool) -> Rounds:
    managed, peer = size.build("cuda"), size.build("cuda")
    recoup.apply(managed, weights="stream")
    if is_peer_offloaded:
        apply_group_offloading(peer, torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
    return in_turns(sampler(managed, size), sampler(peer, size))


def unrelated(size: Size, trains: bool, is_settled: bool = True) -> Rounds:
    """Another model works between a managed model's forward and its backward, and then after it."""
    managed, other = size.build("cuda"), size.build("cuda")
    work = (lambda: size.loss(other, "cuda").backward()) if trains else sampler(other, size)
    handle = recoup.apply(managed)
    for _ in range(SETTLING_STEPS):
        size.loss(managed, "cuda").backward(), work()
    while True:
        if not is_settled:
            handle.remove()
            handle = recoup.apply(managed)
        loss = size.loss(managed, "cuda")
        seconds = seconds_of(work)
        loss.backward()
        yield seconds, seconds_of(work)


# --- Tools ---------------------------------------------------------------------------------------


def importing(statement: str) -> Rounds:
    program = f"""from time import process_time as now
began = now(); import torch; turned = now(); {statement}; print(now() - turned, turned - began)"""
    while True:
        ours, theirs = subprocess.check_output([sys.executable, "-c", program]).split()
        yield float(ours), float(theirs)


def applying(size: Size) -> Rounds:
    model = size.build()
    return in_turns(lambda: recoup.apply(model).remove(), lambda: size.build(), 1)


def planning(share: float) -> Rounds:
    """The calls of a small Wan's profile are repeated up to that share of a profile's limits."""
    size, model = ON_CPU[0], ON_CPU[0].build()
    with tempfile.TemporaryDirectory() as folder:
        path, handle = f"{folder}/profile.json", recoup.apply(model, policy="full")
        for _ in range(SETTLING_STEPS):
            size.loss(model).backward()
        handle.save_profile(path)
        profile = profiles.load(path)
        elements = max(
            len(graph["values"]["bytes"]) + len(graph["ops"]["kind"]) + len(graph["events"]["kind"])
            for graph in profile.graphs
        )
        count = int(share * min(MOST_CALLS, MOST_ELEMENTS // elements))
        calls = {
            name: column[:1] + column[1:2] * (count - 1) for name, column in profile.calls.items()
        }
        calls["block"] = calls["index"] = list(range(count))
        profiles.save(dataclasses.replace(profile, calls=calls), path)

        def command() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert cli.main(["plan", path, "--budget", "min", "--offload-rate", "20GB"]) == 0

        yield from in_turns(command, lambda: profiles.load(path).plan(profiles.Policy()), 0)


class Row(NamedTuple):
    peer: str
    rounds: Callable[[Any], Rounds]
    #: Each is given to `rounds`. In a dict, the keys are what the table shows.
    sizes: Any
    is_slow: bool = False


FULL, ALONE = "full checkpointing", "the same, with no graph alive"
FIRST_APPLY = "import recoup; layer = torch.nn.Linear(8, 8); recoup.apply(layer, blocks=[layer])"
ROWS = {
    "quantised": Row(FULL, quantised, ON_CPU),
    "compiled": Row(FULL, compiled, ON_CPU),
    "accumulation": Row(FULL, accumulation, ON_CPU),
    "ddp": Row(FULL, ddp, ON_CPU),
    "new-shapes": Row(FULL, new_shapes, ON_CPU),
    "import": Row(
        "import torch",
        importing,
        {"alone": "import recoup", "with a first apply": FIRST_APPLY},
        True,
    ),
    "apply": Row("building the model", applying, (Size(4, 2, 16), Size(40, 2, 16))),
    "plan": Row("one plan", planning, {"1/16 of the limit": 1 / 16, "the limit": 1}, True),
    "gpu-new-shapes": Row(FULL, functools.partial(new_shapes, device="cuda"), ON_GPU),
    "gpu-sampling": Row(
        "weights on the card", functools.partial(sampling, is_peer_offloaded=False), ON_GPU
    ),
    "gpu-sampling-offloaded": Row(
        "diffusers' group offloading", functools.partial(sampling, is_peer_offloaded=True), ON_GPU
    ),
    "gpu-other-samples": Row(ALONE, functools.partial(unrelated, trains=False), ON_GPU),
    "gpu-other-trains": Row(ALONE, functools.partial(unrelated, trains=True), ON_GPU),
    "gpu-other-in-step-1": Row(
        ALONE, functools.partial(unrelated, trains=True, is_settled=False), ON_GPU
    ),
}


def print_row(name: str, count: int) -> None:
    row = ROWS[name]
    sizes = row.sizes if isinstance(row.sizes, dict) else {str(size): size for size in row.sizes}
    for label, size in sizes.items():
        gc.collect()
        with contextlib.closing(row.rounds(size)) as rounds:
            pairs = list(itertools.islice(rounds, 3 if row.is_slow else count))
        low, median, high = statistics.quantiles(a / b for a, b in pairs)
        ours, theirs = (1e3 * statistics.median(column) for column in zip(*pairs, strict=True))
        print(
            f"| {name} | {label} | {ours:,.0f} | {row.peer} | {theirs:,.0f} "
            f"| {median:.2f} ({low:.2f} to {high:.2f}) |",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="\n".join(ROWS))
    parser.add_argument("--rounds", type=int, default=7, help="but 3 for import and plan")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2, for quartiles")
    torch.set_num_threads(1)
    names = args.rows or list(ROWS)
    on_gpu = [name for name in names if name.startswith("gpu-")]
    if not fine_tune.standin:
        print(
            "| row | size | recoup, ms | peer | its ms | ratio |",
            "|---" * 6 + "|",
            sep="\n",
            flush=True,
        )
    for name in names:
        if (name in on_gpu) == bool(fine_tune.standin):
            print_row(name, args.rounds)
    if fine_tune.standin or not on_gpu:
        return 0
    variables = {"PYTHON": sys.executable, "STANDIN_CARD": "h100", "STANDIN_CPU_TIME": "1"}
    command = [STANDIN, "--hollow", __file__, *on_gpu, "--rounds", str(args.rounds)]
    return subprocess.run(command, env=os.environ | variables, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
