"""Predict the memory and time of fine-tuning a diffusers model, without its weights or a GPU.

Runs the real diffusers class on the meta device, and plans with the real planner. Times are
simulated.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..errors import ArgumentError
from ..estimating import allocator, machines
from ..estimating.clips import Clip
from ..estimating.estimate import (
    find_machine,
    parse_optimizer,
    parse_quantize,
    parse_ranks,
    summarise,
)
from ..estimating.families import ADAPTERS, PRESETS
from ..estimating.quantized import FORMATS
from ..estimating.traced import Training
from ..estimating.weights import OPTIMIZERS
from ..profiles.profile import USUAL_DISK_RATE, WEIGHTS
from ..settings import parse_budget, parse_capacity, parse_choice
from . import _replanning

if TYPE_CHECKING:
    from ..estimating.job import Job
    from ..estimating.video_model import VideoModel

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_MOST_COUNT = 2**16
_NAMED_SIZES = {"480p": (480, 832), "720p": (720, 1280), "1080p": (1080, 1920)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model and the clip").add_argument
    add(
        "--model",
        required=True,
        help=f"{', '.join(PRESETS)}, or a diffusers model's config.json, folder or hub id",
    )
    add("--frames", type=_count, help="default: the model's standard clip")
    add(
        "--size",
        type=_size,
        metavar="HEIGHTxWIDTH",
        help="in pixels, such as 720x1280; or 480p, 720p",
    )
    add(
        "--vae-stride", type=_stride, metavar="FxHxW", help="such as 4x16x16 (default: the class's)"
    )
    add("--text-tokens", type=_count, metavar="N", help="default: the pipeline's longest prompt")
    add("--batch-size", "--batch", type=_count, default=1, metavar="N", help="on each GPU")

    add = parser.add_argument_group("training").add_argument
    add("--lora", type=int, default=0, metavar="RANK", help="default: train all weights")
    add("--adapter", help=f"of that rank: {', '.join(ADAPTERS)} (default: lora)")
    add(
        "--lora-targets",
        metavar="A,B",
        nargs="+",
        help="or all-linear (default: to_q,to_k,to_v,to_out.0)",
    )
    add("--quantize", help=f"the frozen linear layers of the blocks: {', '.join(FORMATS)}")
    add("--weights", default="auto", help="frozen ones: auto (default), keep or stream")
    add(
        "--trained",
        default="auto",
        help="trained ones, their gradients and optimizer state: auto (default), keep or stream",
    )
    add("--dtype", default="bf16", help="of weights and autocast: bf16 (default), fp16 or fp32")
    add("--master-weights", action="store_true", help="keep all trained weights in fp32")
    add("--optimizer", default="adamw", help=f"{', '.join(OPTIMIZERS)} (default: adamw)")
    add("--ranks", "--fsdp-ranks", type=int, default=1, metavar="N", help="shard over N GPUs")
    add("--both-experts", action="store_true", help="two such models take turns, as in Wan 2.2")
    add("--accumulate", action="store_true", help="gradients are accumulated over steps")
    add(
        "--step-in-backward",
        action="store_true",
        help="each parameter is updated as soon as it has its gradient",
    )
    add("--budget", default="auto", help="such as 70GiB, +20GiB or 90%% (default: all of the GPU)")
    _replanning.add_policy_arguments(parser)

    add = parser.add_argument_group("the machine").add_argument
    add(
        "--gpu",
        default="h100",
        help=f"{', '.join(machines.GPUS)}, cpu, or a file from `recoup probe` (default: h100)",
    )
    add("--gpu-memory", metavar="SIZE", help="such as 48GiB")
    add("--tflops", type=_rate, metavar="N", help="that matrix products sustain")
    add("--memory-rate", metavar="SIZE", help="of the GPU's memory, a second, such as 900GB")
    add("--offload-rate", metavar="SIZE", help="to the host, a second, such as 12GB")
    add("--ram", metavar="SIZE", help="the host's, such as 32GiB (default: the GPU's usual)")
    add("--host-budget", default="auto", metavar="SIZE", help="of that, to offload to; 0 for none")
    add(
        "--disk",
        default="0",
        metavar="SIZE",
        help="room on an NVMe drive to offload to, such as 200GiB",
    )
    add("--disk-rate", metavar="SIZE", help="of that drive, a second (default: 3GB)")
    add(
        "--no-expandable-segments",
        action="store_true",
        help="it cannot have them, as under WSL (default: as on this machine)",
    )

    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--save-profile", metavar="FILE", help="for `recoup plan` and `report`")
    parser.add_argument("--no-longest", action="store_true", help="try no other clips or settings")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Imports and traces make millions of objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def execute(args: argparse.Namespace) -> int:
    from ..estimating.job import Job  # It loads parts of PyTorch that training does not need.

    training = training_of(args)
    policy_arguments = _replanning.policy_arguments(args)
    model = build_model(args, args.lora)
    asked = asked_clip(args, model)
    traced, job = Job(model, model.latent_of(asked), args.batch_size, training).checked()
    result = summarise(traced, *policy_arguments)
    if args.save_profile is not None:
        result.save_profile(args.save_profile)
    frames = job.longest_frames if model.family.is_video and not args.no_longest else {}
    nearest = None if result.policies["auto"].fits else _alternatives(args, job)
    if args.json:
        data = {"model": model.name, **job.clip._asdict(), "batch_size": args.batch_size}
        data |= result.to_dict() | {"longest_frames": frames, "alternatives": nearest or []}
        print(json.dumps(data | {"notes": model.notes}, indent=2))
        return 0
    answer, _, tables = str(result).partition("\n\n")
    print(answer)
    if nearest:
        print("With any one of these it does:", *(f"  {flags}" for flags in nearest), sep="\n")
    rounded = "" if job.clip == asked else f" (rounded from {asked})"
    print(f"\n{model.name}: {job.clip}{rounded}, {result.tokens:,} tokens")
    print(_describe_training(args, training), *model.notes, tables, sep="\n")
    if frames:
        print(_describe_longest(frames, job.clip))
    return 0


def asked_clip(args: argparse.Namespace, model: VideoModel) -> Clip:
    standard = model.standard_clip
    return Clip(args.frames or standard.frames, *(args.size or standard[1:]))


def _dtype(args: argparse.Namespace) -> torch.dtype:
    return _DTYPES[parse_choice("--dtype", args.dtype, tuple(_DTYPES))]


def training_of(args: argparse.Namespace) -> Training:
    if not 0 <= args.lora <= _MOST_COUNT:
        raise ArgumentError(f"--lora {args.lora} must be a rank from 1 to {_MOST_COUNT}, or 0.")
    machine = _machine(args)
    disk_bytes, disk_rate = _drive(args, machine)
    training = Training(
        machine=machine,
        budget=parse_budget(args.budget),
        host_budget=parse_capacity("--host-budget", args.host_budget),
        disk_bytes=disk_bytes,
        disk_rate=disk_rate,
        weights=parse_choice("--weights", args.weights, WEIGHTS),
        trained=parse_choice("--trained", args.trained, WEIGHTS),
        quantize=parse_quantize(args.quantize),
        optimizer=parse_optimizer(args.optimizer),
        ranks=parse_ranks(args.ranks),
        accumulate=args.accumulate,
        step_in_backward=args.step_in_backward,
        experts=1 + args.both_experts,
        autocast=None if _dtype(args) == torch.float32 else _dtype(args),
        gaps=allocator.gaps_on(machine, may_expand=not args.no_expandable_segments),
    )
    if not args.lora and (args.lora_targets or args.adapter):
        flag = "--adapter" if args.adapter else "--lora-targets"
        raise ArgumentError(f"{flag} needs a rank. Add --lora 32, say.")
    if not args.lora and (training.quantize or training.weights == "stream"):
        flag = "--quantize" if training.quantize else "--weights stream"
        other = "" if training.quantize else " For trained ones, give --trained stream."
        raise ArgumentError(f"{flag} is for frozen weights. Add --lora 32, say.{other}")
    return training


def _drive(args: argparse.Namespace, machine: machines.Machine) -> tuple[int, float]:
    count = 0 if args.disk.strip() == "0" else _replanning.parse_size("--disk", args.disk)
    if count and not machine.is_gpu:
        raise ArgumentError(
            "--disk is for a GPU. A CPU offloads to its disk already: give --host-budget and "
            "--offload-rate."
        )
    if args.disk_rate is None:
        return count, USUAL_DISK_RATE
    if not count:
        raise ArgumentError("--disk-rate needs a drive. Add --disk 200GiB, say.")
    return count, _replanning.parse_size("--disk-rate", args.disk_rate.removesuffix("/s"))


def _alternatives(args: argparse.Namespace, job: Job) -> list[str]:
    from ..estimating import alternatives

    found = list(alternatives.on_other_machines(job))
    if args.gpu_memory is not None:  # --gpu-memory would override another GPU's memory too.
        found = [flags for flags in found if not flags.startswith("--gpu ")]
    if args.no_longest:
        return found
    with_lora = None if args.lora else lambda: build_model(args, alternatives.LORA_RANK)
    return [*alternatives.with_other_steps(job, with_lora), *found]


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= _MOST_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_COUNT}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    if named := _NAMED_SIZES.get(text.strip().lower()):
        return named
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[x*,\u00d7]\s*([0-9]{1,9})\s*", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a height and a width, such as 720x1280")
    return int(match[1]), int(match[2])


def _stride(text: str) -> Clip:
    match = re.fullmatch(r"[x,]".join([r"\s*([1-9][0-9]{0,2})\s*"] * 3), text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not three strides, such as 4x8x8 or 1x8x8")
    return Clip(*map(int, match.groups()))


def _rate(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", text) or not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero, such as 150")
    return float(text)


def _machine(args: argparse.Namespace) -> machines.Machine:
    sizes = {
        "memory_bytes": ("--gpu-memory", args.gpu_memory),
        "bytes_per_second": ("--memory-rate", args.memory_rate),
        "offload_bytes_per_second": ("--offload-rate", args.offload_rate),
    }
    changes: dict[str, float] = {
        name: _replanning.parse_size(flag, text.removesuffix("/s"))
        for name, (flag, text) in sizes.items()
        if text is not None
    }
    if args.tflops is not None:
        changes["half_flops_per_second"] = changes["fp32_flops_per_second"] = args.tflops * 1e12
    machine = find_machine(args.gpu, args.ram)
    if changes:
        name = f"{machine.name} with other figures"
        return dataclasses.replace(machine, name=name, **changes)  # type: ignore[arg-type]
    return machine


def build_model(args: argparse.Namespace, rank: int) -> VideoModel:
    from ..estimating.video_model import VideoModel

    model = VideoModel(args.model, _dtype(args), args.vae_stride)
    if model.is_expert and not args.both_experts:
        model.notes.append("This is one of two experts. For both in one run, add --both-experts.")
    model.text_tokens = args.text_tokens or model.text_tokens
    if rank:
        # Also as a trainer's configuration lists them: ["to_q", "to_k"]
        targets = re.findall(r"""[^\s,"'\[\]]+""", " ".join(args.lora_targets or ()))
        model.add_lora(rank, targets, _adapter(args))
    elif args.master_weights:
        model.train_in_fp32()
    return model


def _adapter(args: argparse.Namespace) -> str:
    return parse_choice("--adapter", args.adapter or "lora", tuple(ADAPTERS))


def _describe_training(args: argparse.Namespace, training: Training) -> str:
    parts = [
        f"{ADAPTERS[_adapter(args)]} of rank {args.lora}" if args.lora else "all weights trained",
        args.dtype + " with fp32 master weights" * args.master_weights,
        training.optimizer,
        f"a batch of {args.batch_size}",
    ]
    parts += [f"frozen weights in {training.quantize}"] * (training.quantize is not None)
    parts += ["both experts"] * args.both_experts
    parts += ["accumulating gradients"] * training.accumulate
    parts += ["stepping in backward"] * training.step_in_backward
    parts += [f"each of {training.ranks} FSDP ranks"] * (training.ranks > 1)
    return ", ".join(parts)


def _describe_longest(frames: dict[str, int], clip: Clip) -> str:
    size = f"{clip.height}x{clip.width}"
    if not any(frames.values()):
        return f"Not even one frame of {size} fits."
    counts = ", ".join(f"{count} with {name}" for name, count in frames.items())
    return f"The longest clip of {size} that fits, in frames: {counts}."
