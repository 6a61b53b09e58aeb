"""How much an estimate costs, what it says of common jobs, and how close it comes to measurements.

python bench/estimate.py cost        each preset at its standard clip: time and resident memory
python bench/estimate.py targets     six jobs on small GPUs, against their simulated times' targets
python bench/estimate.py table       presets by GPU, in Markdown: with LoRA, and then in full
python bench/estimate.py published   against what others have measured on GPUs
python bench/estimate.py accuracy    the reference workload on this CPU, at three clip sizes
python bench/estimate.py weights     at its usual size, with streamed weights and quantized ones
                                     (needs bitsandbytes and torchao)
"""

import argparse
import contextlib
import gc
import io
import json
import os
import subprocess
import sys
import tempfile
import time

import meter

MOST_SECONDS, MOST_RESIDENT_BYTES = 60, 2 * 2**30
GIB = 2**30
TOLERANCE = 0.05
#: Frames and side of the latent clip: 512, 1,024 and 2,048 tokens.
CLIPS = ((2, 32), (4, 32), (8, 32))
#: With LoRA of rank 32, and the most time against plain training.
TARGETS = {
    "wan-14b --size 720p --gpu 4090 --host-budget 96GiB": 1.15,
    "wan-14b --size 480p --gpu 3060 --host-budget 48GiB": 1.25,
    "wan-14b --size 480p --gpu 4090 --quantize nf4": 1.25,
    "wan-2.2-5b --gpu 4090": 1.20,
    "hunyuan-video-1.5 --size 480x848 --gpu 4090": 1.25,
    "ltx-2 --gpu 4090 --quantize fp8": 1.40,
}
#: The README's table: its rows, by the names that bench/simulated.py takes, and its columns.
TABLE_MODELS = {
    "wan-1.3b": "wan-1.3b",
    "wan-2.2-5b": "wan-2.2-5b",
    "wan-14b-480p": "wan-14b --size 480p",
    "wan-14b-720p": "wan-14b",
    "hunyuan-video-1.5": "hunyuan-video-1.5 --size 480x848",
    "ltx-2": "ltx-2",
    "minimax-h3": "minimax-h3 --size 480p",
}
TABLE_RAM = {"3060": "64GiB", "4090": "64GiB", "h100": "128GiB"}
#: Its rows for full fine-tuning: the job, its optimizer in words, and the RAM with any GPU.
TRAINED_ROWS = (
    ("wan-1.3b", "AdamW", 64),
    ("wan-2.2-5b", "AdamW", 64),
    ("wan-14b --size 480p", "AdamW", 128),
    ("wan-14b --size 480p --optimizer adafactor", "Adafactor", 96),
    ("wan-14b --size 480p --optimizer adafactor --step-in-backward", "Adafactor in backward", 64),
)
#: Measured with checkpointing, in GiB. docs/estimating.md has the sources.
PUBLISHED = (
    ("cogvideox-5b", 52.9),
    ("ltx-video --frames 49 --size 512x768", 20.4),
    ("hunyuan-video --frames 49 --size 512x768 --lora 128", 42.4),
    ("mochi --frames 37 --lora 16", 50),
    ("mochi --frames 61 --lora 16", 64),
    ("mochi --frames 85 --lora 16", 80),
    ("qwen-image --lora 16 --lora-targets all-linear --optimizer adamw_8bit", 42),
    ("qwen-image --lora 16 --lora-targets all-linear --optimizer adamw_8bit --quantize fp8", 30),
)


def estimated(job: str) -> dict:
    from recoup import cli

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["estimate", "--no-longest", "--json", "--model", *job.split()])
    if status:
        sys.exit(status)
    return json.loads(output.getvalue())


def targets() -> bool:
    print(f"{'':<52}{'peak GiB':>9}{'RAM GiB':>9}{'time':>7}{'target':>8}{'full':>6}")
    passed = True
    for job, most in TARGETS.items():
        policies = estimated(f"{job} --lora 32")["policies"]
        auto = policies["auto"]
        passed &= auto["fits"] and auto["relative_time"] <= most
        print(
            f"{job:<52}{auto['peak_bytes'] / GIB:>9.1f}{auto['host_bytes'] / GIB:>9.1f}"
            f"{auto['relative_time']:>7.2f}{most:>8.2f}{policies['full']['relative_time']:>6.2f}"
            f"{'' if auto['fits'] else '  does not fit'}",
            flush=True,
        )
    return passed


def table() -> bool:
    """A cell is the time against full checkpointing, in bold if that does not fit."""
    from recoup.estimating.machines import find

    gc.disable()  # Traces make millions of objects and little garbage.
    names = " | ".join(find(gpu).name for gpu in TABLE_RAM)
    print(f"| model | clip | {names} |\n{'|---' * (2 + len(TABLE_RAM))}|")
    for flags in TABLE_MODELS.values():
        print_row(f"{flags} --lora 32", TABLE_RAM)
    print(f"\n| model | clip | optimizer | RAM | {names} |\n{'|---' * (4 + len(TABLE_RAM))}|")
    for flags, optimizer, gib in TRAINED_ROWS:
        print_row(flags, dict.fromkeys(TABLE_RAM, f"{gib}GiB"), optimizer, f"{gib} GiB")
    return True


def print_row(flags: str, rams: dict[str, str], *labels: str) -> None:
    from recoup import cli
    from recoup.commands.estimate import asked_clip, build_model, training_of
    from recoup.estimating.estimate import summarise

    lines = [f"estimate --model {flags} --gpu {gpu} --ram {ram}" for gpu, ram in rams.items()]
    jobs = [cli.build_parser().parse_args(line.split()) for line in lines]
    model = build_model(jobs[0], jobs[0].lora)
    latent = model.latent_of(asked_clip(jobs[0], model))
    cells = [f"`{model.name}`", "{} x {}x{}".format(*model.clip_of(latent)), *labels]
    for job in jobs:
        policies = summarise(model.trace(latent, 1, training_of(job)), None, None).policies
        auto, full = policies["auto"], policies["full"]
        ratio = f"{auto.seconds / full.seconds:.2f}"
        cells.append("no" if not auto.fits else ratio if full.fits else f"**{ratio}**")
    print(f"| {' | '.join(cells)} |", flush=True)


def published() -> bool:
    print(f"{'measured GiB':>12}{'estimated':>11}{'H100 s':>8}")
    for job, measured_gib in PUBLISHED:
        outcome = estimated(job)["policies"]["full"]
        estimated_gib = outcome["peak_bytes"] / GIB
        print(f"{measured_gib:>12.1f}{estimated_gib:>11.1f}{outcome['seconds']:>8.2f}  {job}")
    return True


def cost(presets: list[str]) -> bool:
    from recoup.estimating.families import PRESETS

    print(f"{'preset':<15}{'tokens':>9}{'CPU s':>8}{'wall s':>8}{'MiB':>7}   longest clip")
    passed = True
    for name in presets or PRESETS:
        command = [sys.executable, "-m", "recoup", "estimate", "--model", name, "--lora", "32"]
        began = time.perf_counter()
        with tempfile.TemporaryFile() as output:
            child = subprocess.Popen([*command, "--json"], stdout=output)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            if child.returncode:
                return False
            output.seek(0)
            result = json.load(output)
        cpu_seconds, resident_bytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
        passed &= cpu_seconds < MOST_SECONDS and resident_bytes < MOST_RESIDENT_BYTES
        print(
            f"{name:<15}{result['tokens']:>9,}{cpu_seconds:>8.1f}"
            f"{time.perf_counter() - began:>8.1f}{resident_bytes / meter.MIB:>7.0f}   "
            f"{result['longest_frames']}",
            flush=True,
        )
    return passed


def accuracy(lora: bool) -> bool:
    import torch

    import recoup
    import reference

    model = reference.build(lora=lora)
    with torch.device("meta"):
        weightless = reference.build(lora=lora)
    print(f"{'tokens':>6}  {'policy':<22}{'estimated MiB':>14}{'measured MiB':>14}{'error':>8}")
    passed = True
    for frames, side in CLIPS:
        shapes = ((1, 16, frames, side, side), (1,), (1, 64, 256))
        inputs = tuple(torch.empty(shape, device="meta") for shape in shapes)
        fixed = recoup.estimate(weightless, inputs, gpu="cpu").policies
        budget = f"+{(fixed['none'].step_bytes + 2 * fixed['full'].step_bytes) // 3 >> 20}MiB"
        result = recoup.estimate(weightless, inputs, gpu="cpu", budget=budget)
        for policy in ("none", "auto"):
            handle = recoup.apply(model, policy=policy, budget=budget)
            step = reference.step(model, frames=frames, side=side)
            if policy == "none":  # Against plain training itself.
                handle.remove()
            warmup = 2 if policy == "auto" else 1
            measured = meter.compare({policy: step}, rounds=1, warmup=warmup)[policy].peak_bytes
            handle.remove()
            estimated = result.policies[policy].step_bytes
            error = estimated / measured - 1
            passed &= abs(error) <= TOLERANCE
            label = f"auto, {budget}" if policy == "auto" else policy
            print(
                f"{result.tokens:>6}  {label:<22}{estimated / meter.MIB:>14.1f}"
                f"{measured / meter.MIB:>14.1f}{error:>+8.1%}",
                flush=True,
            )
    return passed


def weights(kinds: list[str], is_small: bool) -> bool:
    """Peaks here count the weights in memory too."""
    import torch

    import quantized
    import recoup
    import reference

    frames, side, layers = (*CLIPS[0], 4) if is_small else (*CLIPS[-1], 12)
    shapes = ((1, 16, frames, side, side), (1,), (1, 64, 256))
    inputs = tuple(torch.empty(shape, device="meta") for shape in shapes)
    with torch.device("meta"):
        weightless = reference.build(layers)
    print(f"{'weights':<10}{'policy':<8}{'estimated MiB':>14}{'measured MiB':>14}{'error':>8}")
    passed = True
    for kind in kinds or ("stream", "fp8", "int8", "nf4"):
        name, fate = (None, "stream") if kind == "stream" else (kind, "keep")
        budgets = {"none": "auto", "full": "auto", "auto": "min"}
        # The first model loads what the libraries keep for good.
        for policy, depth in (("auto", 2), ("none", layers), ("full", layers), ("auto", layers)):
            settings = {"weights": fate, "budget": budgets[policy]}
            gc.collect()
            before_bytes = meter.live_bytes()
            model = reference.build(depth)
            if name:
                quantized.quantize(model, name)
            handle = recoup.apply(model, policy=policy, **settings)
            step = reference.step(model, frames=frames, side=side)
            for _ in range(2):  # The first step is a lean one.
                step()
            gc.collect()
            measured = meter.live_bytes() - before_bytes + meter.measure(step).peak_bytes
            handle.remove()
            del model, handle, step
            if depth == layers:
                result = recoup.estimate(
                    weightless, inputs, gpu="cpu", optimizer="sgd", quantize=name, **settings
                )
                peak_bytes = result.policies[policy].peak_bytes - result.other_bytes
                passed &= abs(peak_bytes / measured - 1) <= TOLERANCE
                print(
                    f"{kind:<10}{policy:<8}{peak_bytes / meter.MIB:>14.1f}"
                    f"{measured / meter.MIB:>14.1f}{peak_bytes / measured - 1:>+8.1%}",
                    flush=True,
                )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    runs = {
        "cost": lambda: cost(args.names),
        "targets": targets,
        "table": table,
        "published": published,
        "accuracy": lambda: accuracy(not args.all_weights),
        "weights": lambda: weights(args.names, args.small),
    }
    parser.add_argument("what", choices=runs)
    parser.add_argument(
        "names", nargs="*", help="presets for cost, kinds for weights (default: all)"
    )
    parser.add_argument("--all-weights", action="store_true", help="for accuracy: no LoRA")
    parser.add_argument("--small", action="store_true", help="for weights: 4 blocks, 512 tokens")
    args = parser.parse_args()
    if args.what in ("accuracy", "weights"):
        meter.start()
    passed = runs[args.what]()
    if args.what not in ("table", "published"):
        print("within the targets" if passed else "OUTSIDE the targets")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
