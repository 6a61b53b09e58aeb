"""For a job that does not fit, the nearest ones that do. Each is checked by planning it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ArgumentError
from ..profiles.profile import MOST_BYTES
from ..settings import Budget
from . import machines
from .clips import Clip
from .job import Job
from .video_model import VideoModel

LORA_RANK = 32
_RAM_GIB = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_DISK_GIB = (100, 200, 500, 1000)
#: Factors for height and width. Two thirds takes 720p to 480p.
_SCALES = (3 / 4, 2 / 3, 1 / 2, 1 / 3)
_RANKS = 8
_LEAN_OPTIMIZERS = ("adamw_8bit", "adafactor")


def on_other_machines(job: Job) -> Iterator[str]:
    """Flags for a machine or setting that fits. The step is the same, so its trace is reused."""
    training = job.training

    def fits(**changes: Any) -> bool:
        return dataclasses.replace(job.traced, training=_changed(job, **changes).training).fits

    if training.weights != "auto" and fits(weights="auto"):
        yield "--weights auto"
    if training.trained != "auto" and fits(trained="auto"):
        yield "--trained auto"
    if training.budget.kind != "auto" and fits(budget=Budget("auto")):
        yield "--budget auto"
    if not training.machine.is_gpu:
        return
    if fits(host_budget=MOST_BYTES):
        for gib in _RAM_GIB:
            if fits(machine=machines.with_ram(training.machine, gib * 2**30), host_budget=None):
                yield "--host-budget auto " * (training.host_budget is not None) + f"--ram {gib}GiB"
                break
    if fits(disk_bytes=MOST_BYTES):
        sizes = (gib for gib in _DISK_GIB if fits(disk_bytes=gib * 2**30))
        yield from (f"--disk {gib}GiB" for gib in itertools.islice(sizes, 1))
    here, tried_bytes = training.machine, training.machine.memory_bytes
    for name, gpu in sorted(machines.GPUS.items(), key=lambda item: item[1].memory_bytes):
        if gpu.memory_bytes > 1.1 * tried_bytes:
            tried_bytes = gpu.memory_bytes
            # The RAM may be the user's, or else the other GPU's default.
            capacity_bytes = min(gpu.offload_capacity_bytes, here.offload_capacity_bytes)
            if fits(machine=dataclasses.replace(gpu, offload_capacity_bytes=capacity_bytes)):
                yield f"--gpu {name}"
                break


def with_other_steps(job: Job, with_lora: Callable[[], VideoModel] | None) -> Iterator[str]:
    """Flags for a changed step that fits. `with_lora` is given if the job trains all weights."""
    smaller = list(_smaller(job))
    yield from smaller
    if with_lora is None:
        yield from _quantized(job)
        return
    yield from _leaner_updates(job)
    may_shard = not job.training.step_in_backward and job.training.trained != "stream"
    if may_shard and job.training.ranks < _RANKS and _fits(job, ranks=_RANKS):
        yield f"--ranks {_RANKS}"
    try:
        adapted = dataclasses.replace(job, model=with_lora())
    except ArgumentError:  # It has none of the usual targets.
        return
    if adapted.traced.fits:
        yield f"--lora {LORA_RANK}"
    elif not smaller:
        yield from (f"--lora {LORA_RANK} {flags}" for flags in _smaller(adapted))


def _changed(job: Job, **changes: Any) -> Job:
    return dataclasses.replace(job, training=dataclasses.replace(job.training, **changes))


def _fits(job: Job, **changes: Any) -> bool:
    return _changed(job, **changes).traced.fits


def _leaner_updates(job: Job) -> Iterator[str]:
    """Stepping in backward goes with another optimizer only where neither is enough alone."""
    training = job.training
    leaner = _LEAN_OPTIMIZERS if training.optimizer.startswith("adamw") else ()
    names = [name for name in leaner if name != training.optimizer]
    enough = [name for name in names if _fits(job, optimizer=name)]
    yield from (f"--optimizer {name}" for name in enough)
    if not training.adds_gradients or training.ranks > 1:
        return
    if _fits(job, step_in_backward=True):
        yield "--step-in-backward"
        return
    for name in names:
        if name not in enough and _fits(job, optimizer=name, step_in_backward=True):
            yield f"--optimizer {name} --step-in-backward"


def _quantized(job: Job) -> Iterator[str]:
    if job.training.quantize != "nf4" and _fits(job, quantize="nf4"):
        has_enough = job.training.quantize is None and _fits(job, quantize="fp8")
        yield f"--quantize {'fp8' if has_enough else 'nf4'}"


def _smaller(job: Job) -> Iterator[str]:
    if job.batch_size > 1 and dataclasses.replace(job, batch_size=1).traced.fits:
        yield "--batch-size 1"
    model, clip = job.model, job.clip
    most_tokens = model.tokens_of(job.latent)
    if model.family.is_video and (frames := job.longest_frames["auto"]):
        yield f"--frames {frames}"
        most_tokens = model.tokens_of(model.latent_of(clip._replace(frames=frames)))
    elif model.family.is_video:
        return
    for scale in _SCALES:
        latent = model.geometry.latent_of(Clip(clip.frames, *(round(n * scale) for n in clip[1:])))
        is_likely = 0 < model.tokens_of(latent) <= most_tokens
        if is_likely and dataclasses.replace(job, latent=latent).traced.fits:
            yield f"--size {model.clip_of(latent).height}x{model.clip_of(latent).width}"
            return
