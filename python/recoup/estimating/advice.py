"""An estimate's answer in words."""

from __future__ import annotations

from collections.abc import Mapping

from ..profiles import compare
from ..profiles.compare import Outcome
from ..settings import Budget, format_bytes
from .machines import ram_bytes_of
from .traced import Away, Training


def answer(
    policies: Mapping[str, Outcome],
    training: Training,
    budget: Budget,
    disk_bytes: int,
    away: Away | None,
) -> str:
    """The answer for a job that fits. In `budget`, "auto" or a share has become bytes."""
    auto, full = policies["auto"], policies["full"]
    cost = compare.describe_gain(auto.seconds, full.seconds)
    unless = " with streamed weights" if full.streamed_bytes else ""
    unless += "" if full.fits else ", which does not fit"
    on_disk = f" and {format_bytes(disk_bytes)} of the drive" if disk_bytes else ""
    step = "a step" if away is None else "a step with its update"
    return (
        f"It fits {_place(training, budget)}{_host_use(auto, training)}{on_disk}, and {step} takes "
        f"{cost} full checkpointing{unless}.\n{_homes(away)}{_how(auto, training, disk_bytes)}"
    )


def refusal(
    auto: Outcome, training: Training, budget: Budget, floor: Budget, unmet_ram_bytes: int
) -> str:
    needed = format_bytes(auto.peak_bytes) if budget.kind == "min" else compare.format_floor(floor)
    verdict = f"It does not fit {_place(training, budget)}"
    verdict += "." if unmet_ram_bytes and training.trained == "stream" else f": it needs {needed}."
    if not unmet_ram_bytes:
        return verdict
    return (
        f"{verdict} The trained weights, with any gradients and optimizer state, need "
        f"{format_bytes(unmet_ram_bytes)} of RAM to leave the GPU, and may take only "
        f"{format_bytes(training.home_room_bytes)}."
    )


def _place(training: Training, budget: Budget) -> str:
    name = training.machine.name
    place = name if name.startswith("this ") else f"the {name}"
    return place if training.budget.kind in ("auto", "min") else f"{budget} of {place}"


def _homes(away: Away | None) -> str:
    names = ("trained weights", "gradients", "optimizer state")
    parts = [
        f"{format_bytes(n)} of {name}" for name, n in zip(names, away or (), strict=False) if n
    ]
    return f"In RAM: {', '.join(parts)}.\n" if parts else ""


def _host_use(auto: Outcome, training: Training) -> str:
    if not training.machine.is_gpu:
        return f" with {format_bytes(auto.host_bytes)} of disk" if auto.host_bytes else ""
    if not auto.host_bytes:
        return " with nothing offloaded to RAM"
    if training.host_budget is not None:
        return f" with {format_bytes(auto.host_bytes)} of RAM"
    ram_bytes = ram_bytes_of(training.machine)
    return f" with {format_bytes(auto.host_bytes)} of the {format_bytes(ram_bytes)} of RAM"


def _how(auto: Outcome, training: Training, disk_bytes: int) -> str:
    options, is_gpu = {}, training.machine.is_gpu
    if auto.streamed_bytes and is_gpu:
        options["device"] = "cuda"
    if training.weights != "auto":
        options["weights"] = training.weights
    if training.trained != "auto":
        options["trained"] = training.trained
    if training.budget.kind != "auto":
        options["budget"] = _typed(training.budget)
    if training.host_budget is not None:
        options["host_budget" if is_gpu else "disk_budget"] = _size(training.host_budget)
    if disk_bytes or (auto.host_bytes and not is_gpu):
        options["offload_dir"] = "scratch"
    if disk_bytes:
        options["disk_budget"] = _size(training.disk_bytes)
    arguments = "".join(f', {name}="{value}"' for name, value in options.items())
    before = "Leave the model on the host, and add" if "device" in options else "Add"
    return f"{before}: recoup.apply(model{arguments})"


def _typed(budget: Budget) -> str:
    if budget.kind in ("total", "extra"):
        return "+" * (budget.kind == "extra") + _size(budget.bytes)
    return str(budget)


def _size(count: int) -> str:
    """Exact, so that a budget at the floor stays above it."""
    for unit, unit_bytes in (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20)):
        amount = round(count / unit_bytes, 2)
        if abs(amount * unit_bytes - count) < 1:
            return f"{amount:g}{unit}"
    return f"{count}B"
