"""Fine-tunes a job of `recoup estimate` as its answer says, and then under full checkpointing.

    python bench/fine_tune.py --steps 4 --model wan-14b --size 480p --lora 32 --gpu 4090 --ram 64GiB

With `--disk`, the weights are mapped from a file, and recoup offloads to the temporary folder.
Flags that are not listed here go to `recoup estimate`. The weights are random. The GPU is cut to
the memory of `--gpu`, and recoup is told that the host has the RAM of `--ram`. Full checkpointing
gets all of the GPU, and on the stand-in as much as it wants. Without `--lora`, gradients are
clipped, unless the optimizer steps in backward. A step's time includes its update.

On a real GPU times are the wall clock's. Under `tests/standin/run --hollow` they are simulated.
The last line printed is JSON. Exits 1 if the job does not train.
"""

import argparse
import ast
import collections
import contextlib
import functools
import gc
import io
import itertools
import json
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import recoup
from recoup import cli
from recoup._devices.folders import folder_on_disk
from recoup.commands import estimate
from recoup.estimating.clips import Clip
from recoup.estimating.machines import SYSTEM_BYTES, Machine, ram_bytes_of
from recoup.estimating.video_model import VideoModel

MIB, GIB = 2**20, 2**30
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw_fused": functools.partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
}
#: On the stand-in a larger tensor has no contents, and takes no RAM unless it is written to.
HOLLOW_BYTES = 2**16
#: Linux's flag, which Python names only from 3.13 on.
MAP_NORESERVE = 0x4000
#: The stand-in loads itself with PyTorch.
standin = sys.modules.get("standin")


class Step(NamedTuple):
    seconds: float
    #: The most so far. PyTorch's peaks are not reset, since recoup reads them too.
    allocated_bytes: int
    reserved_bytes: int
    #: Only the stand-in tells.
    pinned_bytes: int
    #: Of the drive, in this step.
    read_bytes: int
    written_bytes: int
    #: How often the allocator had to flush its cache, and how often even that was not enough.
    retries: int
    ooms: int

    def __str__(self) -> str:
        return (
            f"{self.seconds:8.2f} s, allocated {self.allocated_bytes / GIB:.2f}, reserved "
            f"{self.reserved_bytes / GIB:.2f}, pinned {self.pinned_bytes / GIB:.1f} GiB, "
            f"drive read {self.read_bytes / GIB:.1f}, written {self.written_bytes / GIB:.1f} GiB, "
            f"{self.retries} retries, {self.ooms} failed allocations"
        )


def standin_counters() -> collections.Counter:
    return standin.counters() if standin else collections.Counter()


def ask_estimate(flags: list[str]) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["estimate", "--json", *flags])
    if status:
        sys.exit(status)
    return json.loads(output.getvalue())


def settings_in(answer: str) -> dict:
    """The arguments of the `recoup.apply` line that ends an estimate's answer."""
    call = ast.parse(answer[answer.index("recoup.apply(") :], mode="eval").body
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def set_gpu_memory(machine: Machine | None) -> None:
    """None for as much as can be had."""
    if standin:
        standin.set_memory(machine.memory_bytes if machine else 1024 * GIB)
        return
    total_bytes = torch.cuda.mem_get_info()[1]
    usable_bytes = machine.memory_bytes - machine.overhead_bytes if machine else total_bytes
    torch.cuda.set_per_process_memory_fraction(min(usable_bytes / total_bytes, 1.0))


def random_like(tensor: torch.Tensor, deviation: float = 1.0) -> torch.Tensor:
    made = torch.empty_like(tensor, device="cuda")
    return made.normal_(0, deviation) if made.is_floating_point() else made.zero_()


def load(model: torch.nn.Module, device: str) -> None:
    """The GPU draws the weights, which is far quicker than the CPU."""
    model.to_empty(device=device)
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if not standin or tensor.nbytes <= HOLLOW_BYTES:
                tensor.copy_(random_like(tensor, 0.02))
    torch.cuda.empty_cache()


def map_from_file(model: torch.nn.Module, folder: str) -> None:
    """Leaves the frozen weights mapped from a checkpoint, as `from_pretrained` does."""
    frozen = [p for p in model.parameters() if not p.requires_grad and p.nbytes > HOLLOW_BYTES]
    starts = [0, *itertools.accumulate(-(-p.nbytes // 64) * 64 for p in frozen)]
    path = os.path.join(folder, "checkpoint")
    with open(path, "wb") as file:
        file.truncate(starts[-1])
        for start, parameter in zip(starts, () if standin else frozen, strict=False):
            os.pwrite(file.fileno(), parameter.view(torch.uint8).numpy(), start)
    with open(path, "rb") as file:  # Without the reserve, the file may be larger than memory.
        pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_NORESERVE)
    for start, parameter in zip(starts, frozen, strict=False):
        data = torch.frombuffer(pages, dtype=parameter.dtype, count=parameter.numel(), offset=start)
        parameter.data = data.view(parameter.shape)


def encode_prompts(peak_bytes: int) -> torch.Tensor:
    """Loads and deletes a text encoder with the layers of T5-XXL in fp32. Its result stays."""
    weights, mibs = [], itertools.cycle((64, 64, 64, 64, 160, 160, 160))
    while sum(weight.nbytes for weight in weights) < peak_bytes:
        weights.append(torch.empty(next(mibs) * MIB, dtype=torch.uint8, device="cuda"))
    return torch.empty(512, 4096, device="cuda")


def updater(model: torch.nn.Module, job: argparse.Namespace) -> Callable[[], None]:
    """What follows backward."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    make = functools.partial(OPTIMIZERS[job.optimizer], lr=1e-5)

    def update(optimizer: torch.optim.Optimizer, _: object = None) -> None:
        if not (job.lora or job.step_in_backward):
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    if not job.step_in_backward:
        return functools.partial(update, make(trained))
    for parameter in trained:
        parameter.register_post_accumulate_grad_hook(functools.partial(update, make([parameter])))
    return lambda: None


def train(
    video: VideoModel,
    job: argparse.Namespace,
    clips: list[Clip],
    count_ram: Callable[[], None] = lambda: None,
) -> Iterator[Step]:
    """One step on each clip."""
    model, dtype = video.module, estimate.training_of(job).autocast
    update = updater(model, job)
    for clip in clips:
        before, began = torch.cuda.memory_stats(), time.perf_counter()
        counted = standin_counters()
        count_ram()
        batch = video.inputs(video.latent_of(clip), job.batch_size)
        batch = tree_map_only(
            torch.Tensor, lambda t: random_like(t) if t.is_meta else t.cuda(), batch
        )
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = sum(
                functional.mse_loss(prediction.float(), random_like(prediction).float())
                for prediction in tree_leaves(model(**batch))
                if torch.is_tensor(prediction) and prediction.requires_grad
            )
        count_ram()
        loss.backward()
        count_ram()
        pinned_bytes = standin_counters()["pinned_bytes"]
        update()
        loss.item()
        if not job.lora:  # The update may still be on its way to RAM.
            torch.cuda.synchronize()
        del loss, batch
        seconds, after = time.perf_counter() - began, torch.cuda.memory_stats()
        yield Step(
            seconds,
            after["allocated_bytes.all.peak"],
            after["reserved_bytes.all.peak"],
            int(max(pinned_bytes, standin_counters()["pinned_bytes"])),
            *(
                int((standin_counters() - counted)[f"drive_bytes_{way}"])
                for way in ("read", "written")
            ),
            *(after[name] - before[name] for name in ("num_alloc_retries", "num_ooms")),
        )


def report(name: str, steps: Iterator[Step]) -> dict:
    """Runs the steps, up to the first that fails."""
    done = []
    try:
        for step in steps:
            done.append(step._asdict())
            print(f"{name}, step {len(done):2}: {step}", flush=True)
    except (torch.OutOfMemoryError, recoup.RecoupError) as error:
        failure = f"step {len(done) + 1}: {type(error).__name__}: {error}"
        print(f"{name} FAILS in {failure}", flush=True)
        return {"steps": done, "failure": failure}
    return {"steps": done, "failure": None}


def under_recoup(
    video: VideoModel,
    job: argparse.Namespace,
    clips: list[Clip],
    answer: str,
    peak_bytes: int,
    folder: str,
) -> dict:
    training = estimate.training_of(job)
    model, machine, settings = video.module, training.machine, settings_in(answer)
    set_gpu_memory(machine)
    load(model, "cpu")
    prompts = encode_prompts(peak_bytes)
    if "device" not in settings:
        model.cuda()
    ram_bytes = ram_bytes_of(machine)
    taken_bytes = SYSTEM_BYTES + sum(p.nbytes for p in model.parameters() if p.is_cpu)
    if "offload_dir" in settings:
        settings["offload_dir"] = folder
        map_from_file(model, folder)
        taken_bytes = SYSTEM_BYTES
        os.environ["STANDIN_DRIVE_RATE"] = str(training.disk_rate)
        os.environ["STANDIN_DRIVE_MIB"] = str(training.disk_bytes // MIB)

    def leave_free(taken_bytes: float) -> None:
        os.environ["RECOUP_FREE_RAM_BYTES"] = str(max(ram_bytes - int(taken_bytes), 0))

    def count_ram() -> None:
        """Gradients and optimizer state take their RAM only as training goes."""
        if standin and not job.lora:
            leave_free(SYSTEM_BYTES + standin_counters()["pinned_bytes"])

    leave_free(taken_bytes)
    handle = recoup.apply(model, **settings)
    result = report("recoup", train(video, job, clips, count_ram))
    print(handle.summary(), flush=True)
    set_gpu_memory(None)
    handle.remove()
    del prompts
    return result | {"ram_bytes": ram_bytes - SYSTEM_BYTES * (not job.lora)}


def under_checkpointing(video: VideoModel, job: argparse.Namespace, clips: list[Clip]) -> dict:
    set_gpu_memory(None)
    video.module.zero_grad()
    video.module.to_empty(device="meta")  # The new parameters have no hooks.
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    load(video.module, "cuda")
    return report("full checkpointing", train(video, job, clips))


def parse_clip(text: str) -> Clip:
    return Clip(*map(int, text.split("x")))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--steps", type=int, default=12, help="under recoup (default: 12)")
    add("--longest", action="store_true", help="take the longest clip that the estimate allows")
    add("--before", nargs="+", type=parse_clip, default=[], metavar="FxHxW",
        help="clips that take turns with the job's, and come before it")  # fmt: skip
    add("--earlier-peak", type=int, default=0, metavar="GIB", help="of a deleted text encoder")
    add("--no-rival", action="store_true", help="leave out full checkpointing")
    args, flags = parser.parse_known_args()
    job = cli.build_parser().parse_args(["estimate", *flags])
    if job.quantize or job.ranks > 1 or job.accumulate or job.optimizer not in OPTIMIZERS:
        names = ", ".join(OPTIMIZERS)
        parser.error(f"it trains on one GPU with one of {names}, and cannot quantize or accumulate")
    if not torch.cuda.is_available():
        parser.error("there is no GPU. Run it under: tests/standin/run --hollow")

    if args.longest:
        flags += ["--frames", str(ask_estimate(flags)["longest_frames"]["auto"] or 1)]
    estimated = ask_estimate([*flags, "--no-longest"])
    clips = [*args.before, Clip(*(estimated[name] for name in Clip._fields))]
    print(f"{job.model}, {clips[-1]}, on {torch.cuda.get_device_name()}", flush=True)
    print(estimated["answer"], flush=True)
    result = {"estimate": estimated, "simulated": standin is not None}
    if estimated["policies"]["auto"]["fits"]:
        video = estimate.build_model(job, job.lora)
        video.module.enable_gradient_checkpointing()
        turns = list(itertools.islice(itertools.cycle(clips), args.steps))
        answer, peak_bytes = estimated["answer"], args.earlier_peak * GIB
        with tempfile.TemporaryDirectory(dir=folder_on_disk()) as folder:
            result["recoup"] = under_recoup(video, job, turns, answer, peak_bytes, folder)
        if not args.no_rival:  # Its first step warms up.
            result["rival"] = under_checkpointing(video, job, [clips[-1], *clips])
    result["problems"] = list(standin.problems()) if standin else []
    print(json.dumps(result))
    return int("recoup" not in result or result["recoup"]["failure"] is not None)


if __name__ == "__main__":
    sys.exit(main())
