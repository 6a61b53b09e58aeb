"""Randomness."""

from __future__ import annotations

import random

import torch

from .. import devices
from .parts import (
    Net,
    noisy,
    standard,
)
from .registry import Case, case


@case
def dropout() -> Case:
    return standard(Net(noisy))


@case
def explicit_generator() -> Case:
    generator = torch.Generator(devices.current()).manual_seed(7)
    net = Net(lambda b, x: x + b.mlp(x * torch.rand(x.shape, generator=generator, device=x.device)))
    inner = standard(net)
    return Case(net, lambda m, i: {**inner.step(m, i), "state": generator.get_state()})


@case
def python_random() -> Case:
    return standard(Net(lambda b, x: x + b.mlp(x + x.sin() * random.random())))
