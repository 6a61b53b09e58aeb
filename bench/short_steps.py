"""What a step costs the host where the GPU waits for it: LoRA on one 512x512 image.

    STANDIN_CARD=h100 STANDIN_CPU_TIME=1 tests/standin/run --hollow bench/short_steps.py

Each way trains a copy of the model, and they take turns step by step. On the stand-in a time is the
process's CPU time, which includes the stand-in's own work. On a real GPU it is the wall clock's.
Flags that are not listed here go to `recoup estimate`.
"""

import argparse
import functools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fine_tune
import recoup
from recoup import cli
from recoup._pytorch.checkpointing import torchs_checkpoint
from recoup.commands import estimate
from recoup.estimating.clips import Clip

standin = sys.modules.get("standin")
clock = time.process_time if standin else time.perf_counter

PLAIN, FULL = "plain training", "full checkpointing"
#: A budget is a multiple of what a step adds under full checkpointing.
WAYS = {
    "everything fits": {},
    "in twice checkpointing's memory": {"budget": 2},
    "at its peak, offload=False": {"budget": 1, "offload": False},
    'policy="full"': {"policy": "full"},
    'weights="stream"': {"weights": "stream"},
}
SETTLING_STEPS = 7


def trainer(job: argparse.Namespace, clip: Clip, way: str, full_bytes: int = 0) -> Iterator[object]:
    video = estimate.build_model(job, job.lora)
    fine_tune.load(video.module, "cuda")
    if way in WAYS:
        video.module.enable_gradient_checkpointing()
        settings = dict(WAYS[way])
        if "budget" in settings:
            settings["budget"] = f"+{settings['budget'] * full_bytes}B"
        recoup.apply(video.module, **settings)
    elif way == FULL:  # Past recoup, which the other copies have set to watch for checkpoints.
        checkpoint = functools.partial(torchs_checkpoint, use_reentrant=False)
        video.module.enable_gradient_checkpointing(checkpoint)
    return fine_tune.train(video, job, iter(lambda: clip, None))


def measure(steps: Iterator[object]) -> Counter:
    before, began = standin.counters() if standin else Counter(), clock()
    next(steps)
    seconds = clock() - began
    counts = standin.counters() - before if standin else Counter()
    counts["waits"] = sum(count for name, count in counts.items() if name.startswith("syncs"))
    counts["seconds"] = seconds
    return counts


def added_bytes(steps: Iterator[object]) -> int:
    """The most that the next step adds from its forward to its update, as a "+" budget counts."""
    levels = []

    def begin(*_: object) -> None:
        if not levels:
            torch.cuda.reset_peak_memory_stats()
            levels.append(torch.cuda.memory_allocated())

    with (
        register_module_forward_pre_hook(begin),
        register_optimizer_step_pre_hook(
            lambda *_: levels.append(torch.cuda.max_memory_allocated())
        ),
    ):
        next(steps)
    return levels[1] - levels[0]


def against(costs: list[Counter], others: list[Counter]) -> str:
    ratios = [a["seconds"] / b["seconds"] for a, b in zip(costs, others, strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each (default: 15)")
    parser.add_argument("--only", default="", help="the ways of recoup whose names contain this")
    args, flags = parser.parse_known_args()
    defaults = ["--model", "wan-1.3b", "--lora", "32", "--gpu", "h100"]
    job = cli.build_parser().parse_args(["estimate", *defaults, *flags])
    clip = Clip(1, 512, 512)
    fine_tune.set_gpu_memory(None)

    trainers = {way: trainer(job, clip, way) for way in (FULL, PLAIN)}
    first = {way: measure(steps) for way, steps in trainers.items()}
    full_bytes = added_bytes(trainers[FULL])
    for way in (way for way in WAYS if args.only in way):
        trainers[way] = trainer(job, clip, way, full_bytes)
        first[way], *_ = [measure(trainers[way]) for _ in range(SETTLING_STEPS)]
    rounds = [{way: measure(steps) for way, steps in trainers.items()} for _ in range(args.steps)]
    costs = {way: [each[way] for each in rounds] for way in trainers}

    row = "{:32} {:>7} {:>21} {:>21} {:>9} {:>7} {:>7} {:>12}".format
    print(f"{job.model}, {clip}, on {'the stand-in' if standin else torch.cuda.get_device_name()}")
    print(
        row("", "s", "against full", "against plain", "launches", "copies", "events", "first waits")
    )
    for way, steps in costs.items():
        seconds = statistics.median(step["seconds"] for step in steps)
        counts = [
            *(steps[-1][n] for n in ("launches", "copies", "event_records")),
            first[way]["waits"],
        ]
        ratios = (against(steps, costs[other]) for other in (FULL, PLAIN))
        print(
            row(way, f"{seconds:.3f}", *ratios, *(f"{n:,.0f}" if standin else "" for n in counts))
        )


if __name__ == "__main__":
    main()
