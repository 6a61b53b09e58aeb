"""A small model with frozen weights and adapters, and the places where it can be streamed."""

import contextlib
import functools
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import recoup
from recoup._weights.homes import home_of

from . import devices
from .training import train

DIM, TOKENS, DEPTH = 128, 16, 6
BLOCK_BYTES = 2 * 4 * DIM * DIM * 4
#: By the kind of home that the weights get.
GPU_PLACES = ("pinned", "pageable", "disk")


class Block(nn.Module):
    def __init__(self, dim=DIM):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(dim, 2, bias=False), nn.Linear(2, dim, bias=False))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x)))) + self.adapter(x)


class Net(nn.Module):
    def __init__(self, block=Block, depth=DEPTH, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def unmanaged(make=Net, *args, **kwargs):
    """A model on the current device, without recoup."""
    return make(*args, **kwargs).to(devices.current())


def inputs(seed=0, tokens=TOKENS):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, DIM, generator=generator).to(devices.current()).requires_grad_()


def loss_of(model, seed=0, tokens=TOKENS):
    return model(inputs(seed, tokens)).square().mean()


def record_of(model, steps=3, tokens=TOKENS, peaks=None):
    return train(model, functools.partial(loss_of, model, tokens=tokens), steps, peaks)


class Place:
    """A device, and settings that give streamed weights one kind of home."""

    def __init__(self, device, settings):
        self.device, self.settings = device, {"device": str(device)} | settings
        self._handles = []

    def apply(self, model, weights="stream", **settings):
        self._handles.append(recoup.apply(model, weights=weights, **self.settings | settings))
        return self._handles[-1]

    def close(self):
        while self._handles:
            self._handles.pop().remove()


@contextlib.contextmanager
def place_named(name):
    device = "cpu" if name == "cpu" else "cuda"
    with tempfile.TemporaryDirectory() as folder, devices.using(device):
        settings = {
            "pageable": {"offload": False},
            "disk": {"host_budget": 0, "offload_dir": folder},
        }
        place = Place(devices.current(), settings.get(name, {}))
        try:
            yield place
        finally:
            place.close()


def is_resident(tensor):
    """Whether it has memory of its own on the current device."""
    return tensor.device == devices.current() and home_of(tensor.untyped_storage()) is None


def homes_of(model):
    """The kind of home that each streamed weight has."""
    blocks = recoup.handle_of(model)._installed.weights.weights.blocks
    return [weight.home.kind.name for block in blocks for weight in block._weights]
