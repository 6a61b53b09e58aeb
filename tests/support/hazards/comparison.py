"""Trains a case with and without a change, and compares the two bit for bit."""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import Tensor, nn

import recoup

from .. import devices
from .registry import CASES, Apply, Observed

SEED, STEPS, LEARNING_RATE = 1234, 3, 0.05
LARGE_BATCH = 34

Snapshot = dict[str, Tensor | None]


@dataclass
class Run:
    snapshots: list[Snapshot] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)  # of each step's tensors
    error: str | None = None


def check(name: str, apply: Apply) -> list[str]:
    """Return how training differs after ``apply``; empty means bit-identical.

    An exception ends the run and is listed last, starting with ``"raised"``.
    """
    return differences_between(plain_run(name), train(name, apply))


def plain_run(name: str, large: bool = False) -> Run:
    return _plain_run(name, large, devices.current())


@functools.lru_cache(maxsize=1)
def _plain_run(name: str, large: bool, device: torch.device) -> Run:
    with enlarged() if large else contextlib.nullcontext():
        return train(name, None)


@contextlib.contextmanager
def enlarged() -> Iterator[None]:
    """Activations pass 1 MiB, below which recoup copies a block's arguments as a precaution."""
    modules = [m for name, m in sys.modules.items() if name.startswith(__package__ or "")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            if hasattr(module, "BATCH"):
                stack.enter_context(mock.patch.object(module, "BATCH", LARGE_BATCH))
        yield


def differences_between(plain: Run, run: Run) -> list[str]:
    if plain.error:
        return [f"raised without apply {plain.error}"]
    differences = []
    for i, (want, got) in enumerate(zip(plain.snapshots, run.snapshots, strict=False)):
        for key in {**want, **got}:
            if key not in want or key not in got:
                differences.append(f"step {i}: {key}: in one run only")
            elif problem := _compare(want[key], got[key]):
                differences.append(f"step {i}: {key}: {problem}")
    return differences + ([f"raised {run.error}"] if run.error else [])


def train(name: str, apply: Apply | None) -> Run:
    build = CASES[name]
    run = Run()
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    where = "during setup"
    try:
        devices.seed(SEED)
        random.seed(SEED)
        built = build()
        returned = None
        if apply:
            built.prepare()
            returned = apply(built.model)
        model = returned if isinstance(returned, nn.Module) else built.model
        for i in range(STEPS):
            where = f"in step {i}"
            model.zero_grad()
            with _without_collections(), recoup.measure_peak(devices.current()) as peak:
                observed = built.step(model, i)
            run.peaks.append(peak.bytes)
            run.snapshots.append(_snapshot(model, observed))
            with torch.no_grad():
                for p in model.parameters():
                    if p.grad is not None:
                        p.sub_(p.grad, alpha=LEARNING_RATE)
    except Exception as error:
        message = " ".join(str(error).split())[:200]
        run.error = f"{where}: {type(error).__name__}: {message}"
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
    return run


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Freeing an earlier test's garbage would lower the peak."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _snapshot(model: nn.Module, observed: Observed) -> Snapshot:
    values: Snapshot = dict(observed)
    values.update((f"grad[{n}]", p.grad) for n, p in enumerate(model.parameters()))
    values.update((f"buffer[{n}]", b) for n, b in enumerate(model.buffers()))
    values["torch_rng"] = devices.rng_state(devices.current())
    values["python_rng"] = torch.tensor(random.getstate()[1])
    return {k: None if v is None else v.detach().to("cpu", copy=True) for k, v in values.items()}


def _compare(want: Tensor | None, got: Tensor | None) -> str | None:
    if want is None or got is None:
        if want is got:
            return None
        return "is None" if got is None else "should be None"
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    # Raw bytes tell -0.0 from 0.0 and treat equal NaNs as equal.
    if torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (want, got))):
        return None
    want, got = want.double(), got.double()
    error = (want - got).abs().max() / want.abs().max().clamp_min(1e-30)
    return f"differs, relative error {error:.1e}"
