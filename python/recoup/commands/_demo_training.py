"""The training and the table of `recoup demo`."""

from __future__ import annotations

import gc
import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch import Tensor
from tqdm import tqdm

import recoup

from .._devices.registry import device_for
from ..errors import ArgumentError
from ..settings import format_bytes

_CHANNELS, _HEAD_SIZE, _TEXT_TOKENS, _TEXT_WIDTH = 16, 64, 64, 256
_LEARNING_RATE = 3e-3
_DEPTH_FACTOR = 5  # of the model whose weights are streamed
_WARM_UP_STEPS = 2  # recoup measures the model in these, and PyTorch fills its caches


@dataclass(frozen=True)
class _Size:
    heads: int
    side: int  # of a frame; four of its pixels make a token


_SIZES = {"cpu": _Size(heads=6, side=32), "cuda": _Size(heads=12, side=64)}


@dataclass(frozen=True)
class _Batch:
    noisy_clip: Tensor
    timestep: Tensor
    prompt: Tensor
    velocity: Tensor

    def loss_of(self, model: Any) -> Tensor:
        predicted = model(self.noisy_clip, self.timestep, self.prompt).sample
        return torch.nn.functional.mse_loss(predicted, self.velocity)


class _Run:
    """One way of training, with a model of its own."""

    def __init__(self, label: str, model: Any, device: torch.device) -> None:
        self.label = label
        self.device = device
        self.model = model
        adapters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(adapters, lr=_LEARNING_RATE)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.peak_bytes = 0

    def step(self, batch: _Batch) -> None:
        began = time.perf_counter()
        with recoup.measure_peak(self.device) as peak:
            loss = batch.loss_of(self.model)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # also waits for a GPU to finish
        self.seconds.append(time.perf_counter() - began)
        self.peak_bytes = max(self.peak_bytes, peak.bytes)

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[_WARM_UP_STEPS:])


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("--device cuda: PyTorch sees no GPU here.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.use_deterministic_algorithms(True)
    return torch.device("cuda", torch.cuda.current_device())


def compare(
    device: torch.device, offload_dir: str | None, *, steps: int, layers: int, frames: int
) -> bool:
    """Trains the three ways and prints the result. Returns whether their losses are identical."""
    size = _SIZES[device.type]
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(
        f"LoRA fine-tuning of a Wan transformer on {place}: {layers} layers of width "
        f"{size.heads * _HEAD_SIZE}, {frames * size.side**2 // 4:,} video tokens.\n"
        f"recoup may offload to {offload_dir or 'pinned host memory'}.",
        flush=True,
    )
    batch = _make_batch(frames, size.side, device)
    labels = ("plain", "full checkpointing", "recoup")
    runs = [_Run(label, _build_model(size, layers).to(device), device) for label in labels]
    _, full, lean = runs
    full.model.enable_gradient_checkpointing()
    handle = None
    # The three take turns, so that a machine whose speed drifts slows them all alike.
    with tqdm([run for _ in range(steps) for run in runs], unit="step", leave=False) as progress:
        for run in progress:
            if run is lean and handle is None:
                budget = f"+{full.peak_bytes}B"
                handle = recoup.apply(lean.model, budget=budget, offload_dir=offload_dir)
            run.step(batch)
            progress.set_postfix_str(f"{run.label}: loss {run.losses[-1]:.4f}", refresh=False)
    assert handle is not None
    print(f"\n{handle.summary()}\n")
    handle.remove()
    return _report(runs)


def stream(device: torch.device, offload_dir: str | None, *, layers: int) -> bool:
    """Trains a deeper model in half the memory of its weights. Returns whether that is exact."""
    size, layers = _SIZES[device.type], _DEPTH_FACTOR * layers
    batch = _make_batch(1, size.side // 2, device)
    plain = _Run("plain", _build_model(size, layers).to(device), device)
    weight_bytes = sum(parameter.nbytes for parameter in plain.model.parameters())
    for _ in range(_WARM_UP_STEPS + 1):
        plain.step(batch)
    expected = plain.losses
    del plain
    other_bytes = _held_bytes(device)
    model = _build_model(size, layers)
    budget_bytes = weight_bytes // 2
    handle = recoup.apply(
        model, budget=other_bytes + budget_bytes, device=device, offload_dir=offload_dir
    )
    run = _Run("recoup", model, device)
    for _ in range(_WARM_UP_STEPS + 1):
        run.peak_bytes = 0
        run.step(batch)
    used_bytes = _held_bytes(device) - other_bytes + run.peak_bytes
    stats = handle.stats()
    assert stats is not None
    print(
        f"\nA model that is larger than its budget: {layers} layers, with "
        f"{format_bytes(weight_bytes)} of weights, under {format_bytes(budget_bytes)}.\n"
        f"Weights and step took {format_bytes(used_bytes)} together, and "
        f"{format_bytes(stats.streamed_bytes)} of weights were streamed in each step.\n"
        f"Its losses {'are identical to' if run.losses == expected else 'DIFFER from'} plain "
        "training's."
    )
    return run.losses == expected


def train_all(device: torch.device, offload_dir: str | None, *, layers: int) -> bool:
    """Trains every weight, plainly and with recoup. Returns whether the results are identical."""
    size, layers = _SIZES[device.type], 2 * layers
    batch = _make_batch(1, size.side // 2, device)

    def train(*, with_recoup: bool) -> tuple[int, list[Tensor]]:
        other_bytes = _held_bytes(device)
        model = _build_model(size, layers, lora=False).to(device)
        if with_recoup:
            recoup.apply(model, trained="stream", offload_dir=offload_dir)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(_WARM_UP_STEPS + 1):
            optimizer.zero_grad()
            batch.loss_of(model).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        held_bytes = _held_bytes(device) - other_bytes
        return held_bytes, [p.detach().to("cpu", copy=True) for p in model.parameters()]

    plain_bytes, expected = train(with_recoup=False)
    lean_bytes, weights = train(with_recoup=True)
    is_identical = all(map(torch.equal, weights, expected))
    print(
        f"\nA full fine-tune, with AdamW and clipping: {layers} layers, with "
        f"{format_bytes(sum(weight.nbytes for weight in weights))} of weights.\n"
        f"With gradients and optimizer state, plain training holds {format_bytes(plain_bytes)} "
        "after a step.\n"
        f"With trained='stream' it holds {format_bytes(max(lean_bytes, 0))}, and the rest is in "
        f"{offload_dir if device.type == 'cpu' else 'pinned host memory'}.\n"
        f"Its weights {'are identical to' if is_identical else 'DIFFER from'} plain training's."
    )
    return is_identical


def _held_bytes(device: torch.device) -> int:
    """All that the process holds there, as a budget counts it."""
    gc.collect()
    found = device_for(device)
    assert found is not None
    found.release_idle_memory()
    return found.room().held_bytes


def _report(runs: list[_Run]) -> bool:
    plain, full, lean = runs
    print(f"{'':20}{'peak memory':>12}{'step time':>12}{'vs plain':>10}   loss")
    for run in runs:
        print(
            f"{run.label:20}{format_bytes(run.peak_bytes):>12}{run.step_seconds:>10.3f} s"
            f"{run.step_seconds / plain.step_seconds:>9.2f}x"
            f"   {run.losses[0]:.4f} -> {run.losses[-1]:.4f}"
        )
    print(
        f"\nrecoup took {lean.step_seconds / full.step_seconds:.0%} of full checkpointing's time, "
        f"in {lean.peak_bytes / full.peak_bytes:.0%} of its memory."
    )
    print("Loss by step:", " ".join(f"{loss:.3f}" for loss in lean.losses))
    different = [run.label for run in runs if run.losses != plain.losses]
    if different:
        print(f"The loss curves DIFFER from plain training's: {', '.join(different)}.")
    else:
        print("The three loss curves are identical, bit for bit.")
    return not different


def _build_model(size: _Size, layers: int, *, lora: bool = True) -> Any:
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_layers=layers,
        num_attention_heads=size.heads,
        attention_head_dim=_HEAD_SIZE,
        ffn_dim=4 * size.heads * _HEAD_SIZE,
        in_channels=_CHANNELS,
        out_channels=_CHANNELS,
        text_dim=_TEXT_WIDTH,
        freq_dim=64,
    )
    if lora:
        model.requires_grad_(False)
        model.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return model.train()


def _make_batch(frames: int, side: int, device: torch.device) -> _Batch:
    """Flow matching on a ball that circles the frame, halfway between the clip and one noise."""
    draw = torch.Generator().manual_seed(1)
    angle = torch.arange(frames).view(-1, 1, 1) * (2 * math.pi / frames)
    axis = torch.linspace(-1, 1, side)
    distance = (axis - angle.cos() / 2) ** 2 + (axis[:, None] - angle.sin() / 2) ** 2
    background, ball = torch.randn(2, 1, _CHANNELS, 1, 1, 1, generator=draw)
    clip = background + 2 * ball * torch.exp(-8 * distance)
    noise = torch.randn(clip.shape, generator=draw)
    prompt = torch.randn(1, _TEXT_TOKENS, _TEXT_WIDTH, generator=draw)
    tensors = ((clip + noise) / 2, torch.tensor([500]), prompt, noise - clip)
    return _Batch(*(tensor.to(device) for tensor in tensors))
