"""The trials of `recoup check`, and what counts as a fault in each."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._devices.device import Device
from ..errors import RecoupWarning
from ..handle import Handle, apply
from ..settings import format_bytes
from .reference import Agreement, Reference
from .sizes import shallow
from .training import Cost, Training
from .wan import Shape

FULL = "full checkpointing"
_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_WAYS: dict[str, dict[str, Any]] = {
    "recomputed": {"policy": "full"},
    "offloaded": {"policy": "offload"},
    "planned": {"budget": "min"},
}
#: A different clip in each step, or memory left over from the last would hide a missed copy.
_SEEDS = (1, 2, 3)


@dataclass
class Trial:
    name: str
    #: Why PyTorch itself cannot run it here.
    skipped: str | None = None
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    agreement: Agreement | None = None
    cost: Cost | None = None
    budget_bytes: int | None = None
    #: In the last step.
    recomputed_bytes: int = 0
    offloaded_bytes: int = 0
    streamed_bytes: int = 0

    def note(self, agreement: Agreement, what: str = "gradient") -> None:
        if not agreement.holds:
            self.faults.append(
                f"a {what} is off by {agreement.error:.1e}, where PyTorch's own runs differ by "
                f"{agreement.noise:.1e}"
            )
        if self.agreement is None or agreement.error > self.agreement.error:
            self.agreement = agreement

    def held_to_its_budget(self) -> Trial:
        if self.cost and self.budget_bytes and self.cost.peak_bytes > self.budget_bytes:
            self.faults.append(
                f"a step took {format_bytes(self.cost.peak_bytes)}, with a budget of "
                f"{format_bytes(self.budget_bytes)}"
            )
        return self

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Whatever is raised is a fault, and the other trials go on."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")  # PyTorch explains each kernel that it passes over.
            warnings.simplefilter("always", RecoupWarning)
            try:
                yield
            except Exception as error:
                self.faults.append(_one_line(error))
        self.warnings += [str(warning.message) for warning in caught]

    @contextlib.contextmanager
    def applied(self, training: Training, **settings: Any) -> Iterator[Handle]:
        handle = apply(training.model, **settings)
        try:
            yield handle
        finally:
            handle.remove()
        if (stats := handle.stats()) is not None:
            self.recomputed_bytes += stats.recomputed_bytes
            self.offloaded_bytes += stats.offloaded_bytes
            self.streamed_bytes += stats.streamed_bytes


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def attention_trials(
    shape: Shape, dtype: torch.dtype, device: Device, folder: str | None
) -> Iterator[Trial]:
    """With each kernel, every restored tensor is verified, and gradients are plain training's."""
    training = Training(shallow(shape), dtype, device)
    for name, kernel in _KERNELS.items():
        trial = Trial(f"{name} attention")
        with trial.watching(), sdpa_kernel(kernel):
            _try_kernel(trial, training, folder)
        yield trial


def _try_kernel(trial: Trial, training: Training, folder: str | None) -> None:
    try:
        references = [Reference(functools.partial(training.outcome, seed)) for seed in _SEEDS]
    except RuntimeError as error:
        trial.skipped = _one_line(error)
        return
    for settings in _WAYS.values():
        with trial.applied(training, verify="always", offload_dir=folder, **settings):
            outcomes = [training.outcome(seed) for seed in _SEEDS]
        for reference, outcome in zip(references, outcomes, strict=True):
            trial.note(reference.judge(outcome))
    if not trial.recomputed_bytes:
        trial.faults.append("nothing was recomputed")
    if not trial.offloaded_bytes and (folder is not None or training.device.has_host_tier):
        trial.faults.append("nothing was offloaded")


def _checkpointed_outcome(training: Training) -> list[torch.Tensor]:
    with training.checkpointing():
        return training.outcome(0)


def _try_full_checkpointing(trial: Trial, training: Training) -> Reference | None:
    with trial.watching():
        reference = Reference(functools.partial(_checkpointed_outcome, training))
        with training.checkpointing():
            trial.cost = training.fine_tune(steps=3, timed_steps=2)
        return reference
    return None


def _try_fine_tuning(
    trial: Trial, training: Training, reference: Reference, steps: int, **settings: Any
) -> Trial:
    with trial.watching():
        with trial.applied(training, **settings):
            trial.cost = training.fine_tune(steps, timed_steps=2)
            outcome = training.outcome(0)
        trial.note(reference.judge(outcome))
    return trial.held_to_its_budget()


def fine_tuning_trials(
    shape: Shape, dtype: torch.dtype, device: Device, folder: str | None
) -> Iterator[Trial]:
    """Full checkpointing first. The others stay within their budgets, and have its gradients."""
    training, full = Training(shape, dtype, device), Trial(FULL)
    reference = _try_full_checkpointing(full, training)
    yield full
    if reference is None or full.cost is None:
        return
    peak_bytes = full.cost.peak_bytes
    same = Trial("recoup, in the same memory", budget_bytes=peak_bytes)
    yield _try_fine_tuning(
        same, training, reference, 6, budget=f"+{peak_bytes}B", offload_dir=folder
    )
    least = Trial("recoup, in the least memory", budget_bytes=peak_bytes)
    yield _try_fine_tuning(least, training, reference, 4, budget="min", offload_dir=folder)
    # The default budget takes more memory gradually, so this trial needs more steps.
    yield _try_fine_tuning(Trial("recoup, with its defaults"), training, reference, 10)


def streaming_trials(
    shape: Shape, dtype: torch.dtype, device: Device, folder: str | None
) -> Iterator[Trial]:
    """A model that is larger than its budget. Here peaks count the weights too."""
    full = Trial(FULL)
    gc.collect()
    before_bytes = device.allocated_bytes()
    resident = Training(shape, dtype, device)
    weight_bytes = device.allocated_bytes() - before_bytes
    reference = _try_full_checkpointing(full, resident)
    if full.cost is not None:
        full.cost = replace(full.cost, peak_bytes=full.cost.highest_bytes - before_bytes)
    yield full
    if reference is None:
        return

    budget_bytes = weight_bytes * 3 // 4
    trial = Trial("recoup, streaming weights", budget_bytes=budget_bytes)
    with trial.watching():
        gc.collect()
        before_bytes, held_bytes = device.allocated_bytes(), device.room().held_bytes
        # A total budget's margin for the rest of the process would dwarf a small model, so that
        # gets "min".
        budget = held_bytes + budget_bytes if weight_bytes > held_bytes / 4 else "min"
        training = Training(shape, dtype, device, on_host=True)
        settings = {"weights": "stream", "device": device.device, "offload_dir": folder}
        with trial.applied(training, budget=budget, **settings):
            if device.is_host:  # The model starts there, and leaves in its first forward.
                training.outcome(0)
            cost = training.fine_tune(steps=5, timed_steps=2)
            outcome = training.outcome(0)
        trial.cost = replace(cost, peak_bytes=cost.highest_bytes - before_bytes)
        trial.note(reference.judge(outcome))
    yield trial.held_to_its_budget()


def full_fine_tuning_trials(
    shape: Shape, dtype: torch.dtype, device: Device, folder: str | None
) -> Iterator[Trial]:
    """Trained weights, gradients and optimizer state leave the device. Peaks count all three."""

    def train(trial: Trial, **settings: Any) -> list[torch.Tensor]:
        gc.collect()
        before_bytes = device.allocated_bytes()
        # AdamW's epsilon is 0 in fp16.
        training = Training(shape, torch.float32 if dtype == torch.float16 else dtype, device)
        way = trial.applied(training, **settings) if settings else training.checkpointing()
        # AdamW would magnify a fused kernel's noise until the tolerance let any error pass.
        with way, sdpa_kernel(SDPBackend.MATH):
            cost, weights = training.train()
        trial.cost = replace(cost, peak_bytes=cost.highest_bytes - before_bytes)
        return weights

    full = Trial(FULL)
    with full.watching():
        reference = Reference(functools.partial(train, full))
    yield full
    if full.cost is None:
        return
    trial = Trial("recoup, trained='stream'", budget_bytes=full.cost.peak_bytes // 2)
    with trial.watching():
        weights = train(trial, trained="stream", budget="min", offload_dir=folder)
        trial.note(reference.judge(weights), "weight")
    yield trial.held_to_its_budget()
