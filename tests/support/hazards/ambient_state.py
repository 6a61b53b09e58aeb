"""Ambient state that has changed by backward."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .. import devices
from .parts import (
    DIM,
    Block,
    Net,
    attend,
    finish,
    loss_of,
    sample,
    standard,
)
from .registry import Case, Observed, case

_timestep: float | None = None
_GAIN: contextvars.ContextVar[float] = contextvars.ContextVar("gain")


@contextmanager
def timestep(value: float) -> Iterator[None]:
    global _timestep
    previous, _timestep = _timestep, value
    try:
        yield
    finally:
        _timestep = previous


@contextmanager
def gain(value: float) -> Iterator[None]:
    token = _GAIN.set(value)
    try:
        yield
    finally:
        _GAIN.reset(token)


def reads_timestep(b: Block, x: Tensor) -> Tensor:
    if _timestep is None:
        raise LookupError("no forward context")
    return x + b.mlp(x + x.sin() * _timestep)


@case
def global_context_gone() -> Case:
    return standard(Net(reads_timestep), during_forward=lambda: timestep(0.7))


@case
def global_context_changed() -> Case:
    inner = global_context_gone()

    def step(model: nn.Module, i: int) -> Observed:
        with timestep(0.1):
            return inner.step(model, i)

    return Case(inner.model, step)


@case
def contextvar_gone() -> Case:
    net = Net(lambda b, x: x + b.mlp(x + x.sin() * _GAIN.get()))
    return standard(net, during_forward=lambda: gain(0.7))


def bf16() -> AbstractContextManager[Any]:
    return torch.autocast(devices.current().type, torch.bfloat16)


@case
def autocast_backward_outside() -> Case:
    """bf16 autocast with an fp32 island. Narrow, as CPU bf16 can be very slow."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.mlp(x)
        with torch.autocast(x.device.type, enabled=False):
            return x + b.mlp(h.float())

    return standard(Net(body, dim=16), (2, 256, 16), bf16)


@case
def autocast_weight_cache() -> Case:
    """The second forward reuses cast weights, so it runs fewer ops than the first."""

    def step(model: nn.Module, i: int) -> Observed:
        x, y = sample(2, 256, 16), sample(2, 256, 16)
        with bf16():
            loss = loss_of(model(x)) + loss_of(model(y))
        return finish(loss, x=x, y=y)

    return Case(Net(dim=16), step)


@case
def autocast_around_backward() -> Case:
    """``backward()`` is called inside autocast, and an fp32 island must stay fp32."""
    inner = autocast_backward_outside()

    def step(model: nn.Module, i: int) -> Observed:
        with bf16():
            return inner.step(model, i)

    return Case(inner.model, step)


@case
def attention_backend_context() -> Case:
    """The attention backend is chosen around forward only."""
    net = Net(lambda b, x: x + attend(b.mlp(x), x))
    return standard(net, during_forward=lambda: sdpa_kernel(SDPBackend.MATH))


@case
def default_dtype_context() -> Case:
    """Factory ops read the default dtype, which is not among their arguments."""

    @contextmanager
    def float64() -> Iterator[None]:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)

    net = Net(
        lambda b, x: x + b.mlp(x * torch.linspace(0, 999, DIM, device=x.device).cos().float())
    )
    return standard(net, during_forward=float64)


@case
def outer_function_mode() -> Case:
    class ApproximateGelu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.gelu:
                return func(args[0], approximate="tanh")
            return func(*args, **(kwargs or {}))

    return standard(Net(), during_forward=ApproximateGelu)


@case
def outer_dispatch_mode() -> Case:
    """A mode around forward rounds results, as precision emulators do."""

    class RoundGelu(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return out.bfloat16().float() if func is torch.ops.aten.gelu.default else out

    return standard(Net(), during_forward=RoundGelu)
