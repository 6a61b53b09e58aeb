"""Trains real-size models on PyTorch's own allocator, over the hollow stand-in GPU.

Each case is a run of bench/fine_tune.py, which trains with the line and the RAM that `recoup
estimate` gives. A name is one of these groups, or a case in them:

  table    every cell of the README's table, such as wan-14b-720p@4090
  longest  the longest clip that the estimate allows for six cells, such as ltx-2@3060+longest
  drive    large models with little RAM and a drive, in at most full checkpointing's time
  trained  all weights trained on a 4090, with the update, in at most full checkpointing's time
  harder   set-ups that strain the allocator, for 30 steps

Without names, all but `harder` run. Any case takes variants, as in hunyuan@h100+shapes+async:

  longest     the longest clip that the estimate allows
  shapes      four clip shapes in turn
  peak        after a text encoder has taken 20 GiB
  tight       on a card that full checkpointing just fits
  no-offload  with nothing in the host's memory
  small-host  with 32 GiB of RAM
  large-host  with 96 GiB
  all         all weights are trained, with clipping, in place of a LoRA
  adafactor   in place of AdamW
  in-backward each parameter has an optimizer, which steps in backward
  drive       with 200 GiB of a drive that reads or writes 3 GB/s
  fixed       with expandable_segments:False
  async       with backend:cudaMallocAsync

Exits 1 if a case that the estimate allows runs out of memory or RAM, or is too slow.
bench/README.md has the method.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from estimate import TABLE_MODELS, TABLE_RAM

BENCH = Path(__file__).parent
GIB = 2**30
STEPS, HARDER_STEPS, FIRST_TIMED_STEP = 12, 30, 10
#: How far the time against full checkpointing may lie above the estimate's.
RATIO_TOLERANCE = 0.05
#: The most for a harder set-up. On a tight card it only must not be slower.
HARDER_RATIO = 0.88
#: What the stand-in's context takes of a card.
CONTEXT_BYTES = GIB

MODELS = TABLE_MODELS | {
    "cogvideox-5b": "cogvideox-5b",
    "hunyuan": "hunyuan-video --frames 81 --size 480p",
}
#: They come before the job's own clip, so a run meets larger clips later.
OTHER_CLIPS = {"cogvideox-5b": "33x480x720 25x480x720 41x512x672"}
USUAL_OTHER_CLIPS = "49x480x832 33x544x720 65x512x768"
FLAGS = {
    "longest": "--longest",
    "peak": "--earlier-peak 20",
    "no-offload": "--host-budget 0",
    "small-host": "--ram 32GiB",
    "large-host": "--ram 96GiB",
    "all": "--lora 0",
    "adafactor": "--optimizer adafactor",
    "in-backward": "--step-in-backward",
    "drive": "--disk 200GiB --disk-rate 3GB",
}
RAM = TABLE_RAM | {"5060-ti": "64GiB"}
ALLOCATORS = {"fixed": "expandable_segments:False", "async": "backend:cudaMallocAsync"}
VARIANTS = (*FLAGS, "shapes", "tight", *ALLOCATORS)

LONGEST = (
    "wan-1.3b@3060",
    "wan-2.2-5b@4090",
    "wan-14b-480p@4090",
    "hunyuan-video-1.5@4090",
    "ltx-2@3060",
    "minimax-h3@h100",
)
HARDER = (
    "wan-1.3b@4090",
    "wan-1.3b@4090+small-host",
    "wan-1.3b@4090+no-offload",
    "wan-1.3b@h100+no-offload",
    "cogvideox-5b@4090",
    "wan-14b-480p@h100",
    "hunyuan@h100",
)
GROUPS = {
    "table": [f"{model}@{gpu}" for model in TABLE_MODELS for gpu in TABLE_RAM],
    "longest": [f"{name}+longest" for name in LONGEST],
    "drive": [
        "wan-14b-480p@4090+small-host+drive",
        "wan-14b-480p@3060+small-host+drive",
        "ltx-2@5060-ti+small-host+drive",
        "minimax-h3@4090+drive",
    ],
    "trained": [
        "wan-2.2-5b@4090+all",
        "wan-14b-480p@4090+all+adafactor+large-host",
        "wan-14b-480p@4090+all+adafactor+in-backward",
    ],
    "harder": [
        *(name + variant for name in HARDER for variant in ("+shapes", "+peak")),
        "wan-1.3b@4090+no-offload+tight",
    ],
}


@dataclass(frozen=True)
class Case:
    name: str
    gpu: str
    #: For bench/fine_tune.py.
    flags: tuple[str, ...]
    allocator: str = ""
    is_tight: bool = False
    steps: int = STEPS
    #: Of the time against full checkpointing, besides what the estimate promises.
    most_ratio: float = float("inf")


def parse_case(name: str) -> Case:
    cell, *variants = name.split("+")
    model, _, gpu = cell.partition("@")
    for word, known in ((model, MODELS), (gpu, RAM), *((v, VARIANTS) for v in variants)):
        if word not in known:
            raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(known)}")
    flags = [f"--model {MODELS[model]} --lora 32 --gpu {gpu} --ram {RAM[gpu]}"]
    flags += [FLAGS[variant] for variant in variants if variant in FLAGS]
    if "shapes" in variants:
        flags.append(f"--before {OTHER_CLIPS.get(model, USUAL_OTHER_CLIPS)}")
    allocator = ",".join(ALLOCATORS[variant] for variant in variants if variant in ALLOCATORS)
    words, is_tight = tuple(" ".join(flags).split()), "tight" in variants
    if name in GROUPS["harder"]:
        ratio = 1 if is_tight else HARDER_RATIO
        return Case(name, gpu, words, allocator, is_tight, HARDER_STEPS, ratio)
    if name in (*GROUPS["drive"], *GROUPS["trained"]):
        return Case(name, gpu, words, allocator, is_tight, most_ratio=1)
    return Case(name, gpu, words, allocator, is_tight)


def parse_name(name: str) -> list[Case]:
    return [parse_case(each) for each in GROUPS.get(name, [name])]


def fine_tune(case: Case, *flags: str, verbose: bool) -> dict:
    """In a process of its own, which starts with an empty allocator."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_ALLOC_CONF")}
    environment |= {"PYTHON": sys.executable, "STANDIN_CARD": case.gpu, "OMP_NUM_THREADS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1"}  # Some libraries ask the hub when they are imported.
    environment |= {"PYTORCH_CUDA_ALLOC_CONF": case.allocator} if case.allocator else {}
    command = [BENCH.parent / "tests/standin/run", "--hollow", BENCH / "fine_tune.py"]
    done = subprocess.run(
        [*command, *case.flags, *flags], env=environment, capture_output=True, text=True
    )
    steps, _, last_line = done.stdout.rstrip().rpartition("\n")
    if not last_line.startswith("{"):
        raise ChildProcessError(f"{done.stdout}{done.stderr}")
    if verbose:
        # PyTorch warns of each retry with expandable segments, and the steps count those.
        notes = [line for line in done.stderr.splitlines() if "memory mapping failed" not in line]
        print("", steps, *notes, sep="\n", flush=True)
    return json.loads(last_line)


def run(case: Case, *, verbose: bool) -> dict:
    flags = ["--steps", str(case.steps)]
    if case.is_tight:
        rival = fine_tune(case, "--steps", "0", verbose=False)["rival"]
        flags += ["--gpu-memory", str(most(rival, "reserved_bytes") + CONTEXT_BYTES)]
    return fine_tune(case, *flags, verbose=verbose)


def most(training: dict, figure: str) -> int:
    return max(step[figure] for step in training["steps"])


COLUMNS = "{:43} {:>6} {:>8} {:>8} {:>6} {:>7} {:>6} {:>7} {:>7} {:>6} {:>8}  {}"
HEADINGS = (
    ("", "", "reserved", "full's", "pinned", "", "failed", "step", "full's", "", "estimated", ""),
    ("simulated", "frames", "GiB", "GiB", "GiB", "retries", "allocs", "s", "s", "ratio", "", ""),
)


def judge(case: Case, result: dict) -> tuple[str, bool]:
    """A row of the table, and whether it passes."""
    if "recoup" not in result:
        return (
            f"{case.name:43} {result['estimate']['answer']}",
            "longest" not in case.name and case.name not in (*GROUPS["drive"], *GROUPS["trained"]),
        )
    ours, rival, policies = result["recoup"], result["rival"], result["estimate"]["policies"]
    if failure := ours["failure"] or rival["failure"] or ", ".join(result["problems"]):
        return f"{case.name:43} FAILS: {failure}", False
    turn = rival["steps"][1:]
    pairs = [(s["seconds"], turn[i % len(turn)]["seconds"]) for i, s in enumerate(ours["steps"])]
    timed = pairs[min(FIRST_TIMED_STEP, len(pairs)) - 1 :]
    seconds, rival_seconds = max(timed, key=lambda pair: pair[0] / pair[1])
    estimated_ratio = policies["auto"]["seconds"] / policies["full"]["seconds"]
    # The estimate is for the job's own clip, and says nothing of the others.
    promised_ratio = estimated_ratio + RATIO_TOLERANCE if len(turn) == 1 else float("inf")
    faults = ["TOO SLOW"] * (seconds / rival_seconds > min(promised_ratio, case.most_ratio))
    faults += ["ESTIMATED TOO SLOW"] * (case.name in GROUPS["trained"] and estimated_ratio > 1)
    faults += ["OUT OF RAM"] * (most(ours, "pinned_bytes") > ours["ram_bytes"])
    row = COLUMNS.format(
        case.name,
        result["estimate"]["frames"],
        *(f"{most(each, 'reserved_bytes') / GIB:.1f}" for each in (ours, rival)),
        f"{most(ours, 'pinned_bytes') / GIB:.1f}",
        *(sum(step[count] for step in ours["steps"]) for count in ("retries", "ooms")),
        *(f"{x:.2f}" for x in (seconds, rival_seconds, seconds / rival_seconds, estimated_ratio)),
        ", ".join(faults),
    )
    return row.rstrip(), not faults


def run_and_judge(case: Case, *, verbose: bool) -> tuple[str, bool]:
    try:
        return judge(case, run(case, verbose=verbose))
    except ChildProcessError as error:
        return f"{case.name:43} CRASHES:\n{error}", False


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", type=parse_name, metavar="NAME", help=f"models: {', '.join(MODELS)}"
    )
    parser.add_argument("--verbose", action="store_true", help="print each step")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    args = parser.parse_args()
    groups = args.names or map(parse_name, ("table", "longest", "drive", "trained"))
    cases = [case for group in groups for case in group]
    for headings in HEADINGS:
        print(COLUMNS.format(*headings).rstrip(), flush=True)
    all_pass = True
    with ThreadPoolExecutor(max(args.jobs, 1)) as pool:
        for row, passes in pool.map(functools.partial(run_and_judge, verbose=args.verbose), cases):
            print(row, flush=True)
            all_pass &= passes
    return 0 if all_pass else 1


if __name__ == "__main__":
    sys.exit(main())
