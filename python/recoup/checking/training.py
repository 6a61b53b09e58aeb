"""Fine-tunes the model on made-up clips, and measures its steps."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._devices.device import Device
from .._devices.peak import measure_peak
from .wan import CHANNELS, Shape, VideoTransformer

Around = Callable[[], contextlib.AbstractContextManager[Any]]
full_checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


@dataclass(frozen=True)
class Cost:
    #: The most that any step has added, the first included.
    peak_bytes: int
    #: The highest peak, including the tensors that were there before the step.
    highest_bytes: int
    #: The median time of the last steps, which have warmed up.
    seconds: float


class Training:
    def __init__(
        self, shape: Shape, dtype: torch.dtype, device: Device, *, on_host: bool = False
    ) -> None:
        """The same arguments give the same weights, also where they are to stay `on_host`."""
        self.shape, self.dtype, self.device = shape, dtype, device
        #: Entered around each forward.
        self.around: Around = contextlib.nullcontext
        torch.manual_seed(0)
        with device.device:
            self.model = VideoTransformer(shape, dtype)
        for parameter in self.model.parameters() if on_host else ():
            parameter.data = parameter.data.cpu()
        self._trained = [p for p in self.model.parameters() if p.requires_grad]

    def outcome(self, seed: int) -> list[Tensor]:
        """The loss and the gradients for one clip, on the host."""
        loss = self._step(self._batch(seed))
        results = [loss, *(p.grad for p in self._trained if p.grad is not None)]
        self.model.zero_grad()
        return [result.cpu() for result in results]

    def measure(
        self,
        steps: int,
        timed_steps: int,
        update: Callable[[], object] = lambda: None,
        *,
        counts_update: bool = False,
    ) -> Cost:
        self.model.zero_grad()
        gc.collect()
        peaks, levels, seconds = [], [], []
        for step in range(steps):
            batch = self._batch(1000 + step)
            start_bytes = self.device.allocated_bytes()
            self.device.synchronize()
            began = time.perf_counter()
            with measure_peak(self.device.device) as peak:
                self._step(batch)
                if counts_update:
                    update()
            self.device.synchronize()
            seconds.append(time.perf_counter() - began)
            peaks.append(peak.bytes)
            levels.append(start_bytes + peak.bytes)
            if not counts_update:
                update()
            self.model.zero_grad()
        return Cost(max(peaks), max(levels), statistics.median(seconds[-timed_steps:]))

    def fine_tune(self, steps: int, timed_steps: int) -> Cost:
        """Puts the weights back afterwards, so that outcomes can still be compared."""
        initial = [p.detach().to("cpu", copy=True) for p in self._trained]
        try:
            return self.measure(steps, timed_steps, torch.optim.AdamW(self._trained, lr=1e-4).step)
        finally:
            with torch.no_grad():
                for parameter, value in zip(self._trained, initial, strict=True):
                    parameter.copy_(value)

    def train(self) -> tuple[Cost, list[Tensor]]:
        """Trains with clipping.

        Returns the cost of the later steps with updates, and the weights.
        """
        optimizer = torch.optim.AdamW(self._trained, lr=1e-3)

        def update() -> None:
            torch.nn.utils.clip_grad_norm_(self._trained, 0.1)
            optimizer.step()

        self.measure(1, 1, update)
        cost = self.measure(3, 2, update, counts_update=True)
        return cost, [p.detach().to("cpu", copy=True) for p in self._trained]

    @contextlib.contextmanager
    def checkpointing(
        self, function: Callable[..., Any] | None = full_checkpoint
    ) -> Iterator[None]:
        self.model.checkpoint = function
        try:
            yield
        finally:
            self.model.checkpoint = None

    def _batch(self, seed: int) -> tuple[Tensor, ...]:
        torch.manual_seed(seed)
        shape = self.shape
        with self.device.device:
            clip, noise = torch.randn(2, 1, CHANNELS, *shape.clip, dtype=self.dtype)
            text = torch.randn(1, shape.text_tokens, shape.text_width, dtype=self.dtype)
            share = torch.rand(1)
        return clip.lerp(noise, share.to(self.dtype)), text, 1000 * share, noise - clip

    def _step(self, batch: tuple[Tensor, ...]) -> Tensor:
        *inputs, target = batch
        autocast: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.dtype != torch.float32:
            autocast = torch.autocast(self.device.device.type, self.dtype)
        with self.around(), autocast:
            loss = torch.nn.functional.mse_loss(self.model(*inputs).float(), target.float())
        # Small gradients would vanish in fp16.
        (loss * (1024 if self.dtype == torch.float16 else 1)).backward()
        return loss.detach()
