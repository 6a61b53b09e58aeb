"""`recoup.estimate`, and what it returns."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import profiles
from ..blocks import Selector
from ..errors import ArgumentError
from ..profiles import Policy, Profile, compare
from ..profiles.compare import Outcome
from ..profiles.profile import WEIGHTS
from ..settings import (
    Budget,
    format_bytes,
    parse_budget,
    parse_capacity,
    parse_choice,
    parse_n_layer,
    parse_share,
)
from . import advice, allocator, machines
from .probe import this_cpu
from .quantized import FORMAT_ALIASES, FORMATS
from .traced import Away, Trace, Training, links_of
from .weights import OPTIMIZER_ALIASES, OPTIMIZERS

_MOST_RANKS = 2**20
#: Streaming is advised only if it makes the step faster by this factor.
_WORTH_STREAMING = 1.01


@dataclass(frozen=True)
class Estimate:
    """One training step on one device. Times are simulated."""

    gpu: str
    #: Of one sample, or None if the blocks are not given sequences.
    tokens: int | None
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    #: What the blocks save for backward in plain training.
    activations_bytes: int
    #: The inputs, the driver's share of the device, and what FSDP has gathered.
    other_bytes: int
    #: The budget, and the least one that works. For a "+" budget both count only the step.
    budget_bytes: int
    floor_bytes: int
    #: What "auto" takes of a GPU's drive. A policy's `host_bytes` are then those in RAM.
    disk_bytes: int
    #: What "auto" holds in RAM of the trained weights, their gradients and their optimizer state.
    trained_in_ram: dict[str, int]
    #: What clipping and the optimizer add to a step of "auto". 0 if nothing leaves the device.
    update_seconds: float
    policies: dict[str, Outcome]
    #: The profile with the lowest floor, with gradients and optimizer state where "auto" has them.
    _profile: Profile = field(repr=False, compare=False)
    _training: Training = field(repr=False, compare=False)
    #: The RAM that trained weights, gradients and state need, if the host has too little. Else 0.
    _unmet_ram_bytes: int = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """As `recoup estimate --json` prints it."""
        names = [each.name for each in dataclasses.fields(self) if each.repr]
        head = {"simulated": True, "answer": self._answer()}
        return {**head, **{name: getattr(self, name) for name in names}} | {
            "policies": {name: dataclasses.asdict(each) for name, each in self.policies.items()},
            "warnings": self._warnings(),
        }

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """For `recoup plan` and `recoup report`."""
        profiles.save(self._profile, path)

    def _answer(self) -> str:
        training, budget, auto = self._training, self._budget(), self.policies["auto"]
        if not auto.fits:
            return advice.refusal(auto, training, budget, self._floor(), self._unmet_ram_bytes)
        away = Away(**self.trained_in_ram) if self.update_seconds else None
        return advice.answer(self.policies, training, budget, self.disk_bytes, away)

    def _warnings(self) -> list[str]:
        return [*compare.budget_warnings(self._profile), *self._training.gaps.warnings]

    def _budget(self) -> Budget:
        return self._profile.memory.stated(self._profile.budget)

    def _floor(self) -> Budget:
        kind = self._profile.budget.kind
        return Budget("extra" if kind in ("extra", "min") else "total", self.floor_bytes)

    def __str__(self) -> str:
        return f"{self._answer()}\n\n{self._tables()}"

    def _tables(self) -> str:
        parts = [
            ("weights", self.weights_bytes),
            ("gradients", self.gradients_bytes),
            ("optimizer state", self.optimizer_bytes),
            ("activations, if all are kept", self.activations_bytes),
            ("inputs and overhead", self.other_bytes),
        ]
        profile, budget, floor = self._profile, self._budget(), self._floor()
        seconds = self.policies["none"].seconds
        links = _links_by_name(self._training, has_homes=bool(self.update_seconds))
        tier = next(iter(links), "offloaded")
        room = " and ".join(f"{format_bytes(count)} of {name}" for name, count in links.items())
        offloading = f"up to {room}" if links else "no offloading"
        work = "the update" if self._training.step_in_backward else "clipping and the update"
        update = f"They include {work}: {self.update_seconds:.2g} s under auto."
        return "\n".join(
            [
                f"{self.gpu}, {format_bytes(profile.memory.device_bytes)}: budget {budget}, "
                f"{offloading}",
                "",
                *compare.align([(name, format_bytes(count)) for name, count in parts]),
                "",
                *compare.align(compare.rows(self.policies, budget, tier)),
                "",
                f"Times are simulated, and relative to plain training's "
                f"{float(f'{seconds:.3g}'):,g} s a step.",
                *([update] if self.update_seconds else []),
                f"The floor, the least budget that works, is {compare.format_floor(floor)}.",
                *self._warnings(),
            ]
        )


def _links_by_name(training: Training, *, has_homes: bool) -> dict[str, int]:
    names = {"host": "host memory", "disk": "disk"}
    links = {names[link.name]: link.capacity_bytes for link in links_of(training)}
    return links | {names["host"]: training.home_room_bytes} if has_homes else links


def estimate(
    model: nn.Module,
    inputs: Any,
    *,
    gpu: str | os.PathLike[str] = "h100",
    budget: str | int = "auto",
    host_budget: str | int = "auto",
    ram: str | int | None = None,
    weights: str = "auto",
    trained: str = "auto",
    quantize: str | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    autocast: torch.dtype | None = None,
    optimizer: str = "adamw",
    ranks: int = 1,
    accumulate: bool = False,
    step_in_backward: bool = False,
    blocks: Selector | None = None,
    p: float | str | None = None,
    n_layer: int | None = None,
) -> Estimate:
    """Predicts the memory and time of a training step under every policy, without running one.

    A copy of the model runs on the meta device, so this needs no GPU and little memory.

    Args:
        model: On any device, the meta device too. It is left as it was.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Meta tensors will
            do, unless the model reads the contents, as of a mask.
        gpu: A name such as "h100" or "rtx-4090", a file that `recoup probe` wrote, or "cpu".
        budget: As for `apply`.
        host_budget: A cap on pinned host memory; 0 for no offloading.
        ram: The host's memory, of which offloading takes its default share.
        weights: As for `apply`, with the model still on the host.
        trained: As for `apply`. The estimate moves them off the device only for a GPU.
        quantize: "fp8", "int8" or "nf4", for the frozen linear layers of the blocks.
        loss: Takes what the model returns. By default its own loss, or else a squared error.
        autocast: The dtype of the `torch.autocast` that training runs under, if any.
        optimizer: "adamw", "adamw_fused", "adamw_8bit", "adafactor", "sgd_momentum" or "sgd".
        ranks: How many GPUs FSDP shards the weights over. The figures are those of one.
        accumulate: Whether gradients are accumulated, and so exist when a step begins.
        step_in_backward: Whether each parameter is updated as soon as it has its gradient.
        blocks: As for `apply`.
        p: For "fraction" (1/2 by default) and the offload policies (1).
        n_layer: For "block_skip" (2 by default).
    """
    from .trace import trace  # It loads parts of PyTorch that training does not need.

    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ArgumentError(f"autocast={autocast!r} must be torch.bfloat16, torch.float16 or None.")
    if loss is not None and not callable(loss):
        raise ArgumentError(f"loss={loss!r} must be a function of what the model returns.")
    share = None if p is None else parse_share(p)
    stride = None if n_layer is None else parse_n_layer(n_layer)
    machine = find_machine(gpu, ram)
    training = Training(
        machine=machine,
        budget=parse_budget(budget),
        host_budget=parse_capacity("host_budget", host_budget),
        weights=parse_choice("weights", weights, WEIGHTS),
        trained=parse_choice("trained", trained, WEIGHTS),
        quantize=parse_quantize(quantize),
        optimizer=parse_optimizer(optimizer),
        ranks=parse_ranks(ranks),
        accumulate=bool(accumulate),
        step_in_backward=bool(step_in_backward),
        autocast=autocast,
        loss=loss,
        blocks=blocks,
        gaps=allocator.gaps_on(machine),
    )
    return summarise(trace(model, inputs, training), share, stride)


def find_machine(gpu: str | os.PathLike[str], ram: object) -> machines.Machine:
    ram_bytes = None if ram is None else parse_capacity("ram", ram)
    is_here = isinstance(gpu, str) and gpu.strip().lower() == "cpu"
    machine = this_cpu() if is_here else machines.find(gpu)
    return machine if ram_bytes is None else machines.with_ram(machine, ram_bytes)


def parse_quantize(name: object) -> str | None:
    name = FORMAT_ALIASES.get(name.lower(), name) if isinstance(name, str) else name
    return None if name is None else parse_choice("quantize", name, FORMATS)


def parse_optimizer(name: object) -> str:
    name = OPTIMIZER_ALIASES.get(name.lower(), name) if isinstance(name, str) else name
    return parse_choice("optimizer", name, tuple(OPTIMIZERS))


def parse_ranks(ranks: object) -> int:
    if isinstance(ranks, bool) or not isinstance(ranks, int) or not 1 <= ranks <= _MOST_RANKS:
        raise ArgumentError(f"ranks={ranks!r} must be a whole number from 1 to {_MOST_RANKS}.")
    return ranks


def summarise(traced: Trace, p: float | None, n_layer: int | None) -> Estimate:
    training, held, kept = traced.training, traced.footprint, traced.kept
    budget = kept.memory.stated(kept.budget)
    policies = {
        policy.name: _outcome(traced, traced.profiles_for(policy)[0], policy)
        for policy in compare.policies(kept, p, n_layer)
        if policy.name != "auto"
    }
    floor, lowest = min(
        ((_leanest(each)[0], each) for each in traced.placements or [traced]),
        key=lambda pair: pair[0].bytes,
    )
    # With one placement there is nothing to choose.
    placed = (traced.placed() if len(traced.placements) > 1 else None) or lowest
    profile, auto = _fastest(placed)
    auto, away, update_seconds = placed.with_checks(auto), placed.away_under(profile), 0.0
    policies["auto"] = auto if traced.placements else dataclasses.replace(auto, fits=False)
    if placed.away is not None:
        update_seconds = traced.update_seconds(away, auto.seconds)
        policies = _with_updates(policies, traced.update_seconds(Away(), 0), update_seconds)
    homes_bytes = training.experts * sum(traced.everything or ())
    return Estimate(
        gpu=training.machine.name,
        tokens=traced.tokens,
        weights_bytes=training.experts * held.weights_bytes,
        gradients_bytes=held.gradients_bytes * (training.experts if training.accumulate else 1),
        optimizer_bytes=training.experts * held.optimizer_bytes,
        activations_bytes=kept.plan(Policy("none")).kept_bytes,
        other_bytes=kept.memory.held_bytes - training.experts * traced.model_bytes,
        budget_bytes=floor.bytes if budget.kind == "min" else budget.bytes,
        floor_bytes=floor.bytes,
        disk_bytes=placed.ram_and_disk_bytes(profile, Policy())[1] if training.disk_bytes else 0,
        trained_in_ram={name: training.experts * n for name, n in away._asdict().items()},
        update_seconds=update_seconds,
        policies=policies,
        _profile=_leanest(placed)[1],
        _training=training,
        _unmet_ram_bytes=homes_bytes if homes_bytes > training.home_room_bytes else 0,
    )


def _outcome(traced: Trace, profile: Profile, policy: Policy) -> Outcome:
    training, kept = traced.training, traced.kept
    found = compare.outcome(profile, policy, kept.memory.stated(kept.budget))
    if not training.disk_bytes and training.experts == 1 and traced.away is None:
        return found
    ram_bytes, disk_bytes = traced.ram_and_disk_bytes(profile, policy)
    return dataclasses.replace(
        found, host_bytes=ram_bytes if training.machine.is_gpu else disk_bytes
    )


def _leanest(traced: Trace) -> tuple[Budget, Profile]:
    floors = ((compare.floor(each), each) for each in traced.settled_profiles)
    return min(floors, key=lambda pair: pair[0].bytes)


def _fastest(traced: Trace) -> tuple[Profile, Outcome]:
    (profile, auto), *others = (
        (each, _outcome(traced, each, Policy())) for each in traced.settled_profiles
    )
    is_gpu = traced.training.machine.is_gpu
    for other, planned in others:
        # On a CPU, weights are streamed only if nothing else meets the budget.
        is_faster = is_gpu and _WORTH_STREAMING * planned.seconds < auto.seconds
        if not auto.fits or (planned.fits and is_faster):
            profile, auto = other, planned
    return profile, auto


def _with_updates(
    policies: dict[str, Outcome], usual_seconds: float, auto_seconds: float
) -> dict[str, Outcome]:
    """The fixed policies update on the device, as if it had the memory."""
    plain, longer = policies["none"], {}
    plain_seconds = plain.seconds / plain.relative_time + usual_seconds
    for name, each in policies.items():
        seconds = each.seconds + (auto_seconds if name == "auto" else usual_seconds)
        longer[name] = dataclasses.replace(
            each, seconds=seconds, relative_time=seconds / plain_seconds
        )
    return longer
