"""Trains the zoo, and compares the result with plain training bit for bit."""

import functools

import torch
from torch.utils._pytree import tree_map_only

import recoup

from . import devices, zoo
from .memory import usage_of

STEPS, LEARNING_RATE = 3, 0.01
VARIANTS = ("full", "lora", "lora_dropout")


class Training:
    """A model of the zoo on a device. Two of them, built alike, train alike."""

    def __init__(self, name, variant, device):
        self.workload = zoo.MODELS[name]()
        if variant != "full":
            zoo.add_lora(self.workload, dropout=0.2 if variant == "lora_dropout" else 0.0)
        self.device = device
        self.model = self.workload.model.to(device)
        self.peaks = []  # of each step's tensors

    def loss(self, seed=0):
        inputs = tree_map_only(
            torch.Tensor, lambda t: t.to(self.device), self.workload.inputs(seed)
        )
        return self.workload.loss(self.model, inputs)

    def train(self):
        self.peaks = []
        return train(self.model, self.loss, peaks=self.peaks)

    def usage(self):
        def step():
            self.loss().backward()
            self.model.zero_grad()

        return usage_of(step, self.device)


@functools.lru_cache(maxsize=len(zoo.MODELS))
def _built(name, variant, device):
    training = Training(name, variant, device)
    return training, [parameter.detach().clone() for parameter in training.model.parameters()]


def reused(name, variant, device):
    """As good as a new `Training` if only recoup was applied to it, and much quicker to get."""
    training, initial = _built(name, variant, device)
    if handle := recoup.handle_of(training.model):
        handle.remove()
    training.model.zero_grad()
    with torch.no_grad():
        for parameter, value in zip(training.model.parameters(), initial, strict=True):
            parameter.copy_(value)
    return training


def train(model, loss_at, steps=STEPS, peaks=None, measure=recoup.measure_peak):
    """Returns each step's loss, gradients and RNG state, by name."""
    torch.manual_seed(0)
    record = {}
    device = next(p.device for p in model.parameters() if p.requires_grad)
    for step in range(steps):
        with measure(device) as peak:
            loss = loss_at(step)
            loss.backward()
        if peaks is not None:
            peaks.append(peak.bytes)
        record[f"step {step}: loss"] = loss.detach()
        record[f"step {step}: RNG state"] = devices.rng_state(device)
        with torch.no_grad():
            for index, parameter in enumerate(model.parameters()):
                if parameter.grad is not None:
                    record[f"step {step}: gradient {index}"] = parameter.grad
                    parameter.sub_(parameter.grad, alpha=LEARNING_RATE)
        model.zero_grad()
    return record


def differences(actual, expected):
    """The names of what is not the same in two records, bit for bit."""
    return [
        name
        for name in expected | actual
        if name not in actual
        or name not in expected
        or not torch.equal(_bits(actual[name]), _bits(expected[name]))
    ]


@functools.cache
def _plain(name, variant, device):
    training = Training(name, variant, device)
    return training.train(), training.peaks[-1]


def plain_record(name, variant, device):
    return _plain(name, variant, device)[0]


def plain_peak_bytes(name, variant, device):
    return _plain(name, variant, device)[1]


def _bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).cpu()
