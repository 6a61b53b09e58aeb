"""A small model with activations above 1 MiB, and the ways in which trainers checkpoint theirs."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.utils.checkpoint import checkpoint as imported_early
from torch.utils.checkpoint import checkpoint_sequential, create_selective_checkpoint_contexts

from . import devices
from .training import train

TOKENS, WIDTH, DEPTH = 20_000, 16, 6
INPUT_BYTES = TOKENS * WIDTH * 4

checkpoint = functools.partial(imported_early, use_reentrant=False)
reentrant = functools.partial(imported_early, use_reentrant=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.inside = None

    def forward(self, x, text):
        return self.inside(self.work, x, text) if self.inside else self.work(x, text)

    def work(self, x, text):
        """It reads `text` twice, so the order in which that gradient is summed shows."""
        return x + self.down(F.gelu(self.up(self.norm(x) * text))) * text.cos()


class Model(nn.Module):
    def __init__(self, call=lambda model, index, x, text: model.blocks[index](x, text)):
        super().__init__()
        torch.manual_seed(0)
        self.text = nn.Parameter(torch.randn(WIDTH))
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.call = call
        self.counter = [0]
        for block in self.blocks:
            block.up.register_forward_pre_hook(self._count)
        self.to(devices.current())

    def _count(self, *_):
        self.counter[0] += 1

    def forward(self, x):
        return denoise(self, x)


def denoise(model, x):
    """Some trainers call this in place of the model."""
    x, text = model.stem(x), model.text * 2
    for index in range(len(model.blocks)):
        x = model.call(model, index, x, text)
    return x


def record(model, forward=None, steps=2):
    """What `train` gives, the peak of each step, and how often the blocks' Python ran in each."""

    def loss_at(step):
        x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(step))
        return (forward or Model.__call__)(model, x.to(devices.current())).square().mean()

    peaks, model.counter = [], [0]
    found = train(model, loss_at, steps, peaks, devices.measure_requested)
    return found, peaks, model.counter[0] / steps / DEPTH


def closure_over(module):
    def forward(*inputs):
        return module(*inputs)

    return forward


def around(function, wrap=lambda block: block):
    return Model(lambda model, index, x, text: function(wrap(model.blocks[index]), x, text))


def inside(function):
    model = Model()
    for block in model.blocks:
        block.inside = function
    return model


def wrapped(wrapper, model=None):
    model = model or Model()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = wrapper(block)
    return model


def on_cpu(function, *args):
    with save_on_cpu():
        return checkpoint(function, *args)


def selective(function, *args):
    kept = [torch.ops.aten.addmm.default]
    return checkpoint(
        function, *args, context_fn=lambda: create_selective_checkpoint_contexts(kept)
    )


def by_index(model, index, x, text):
    return checkpoint(lambda x: model.blocks[index](x, text), x)


def with_more_work(model, index, x, text):
    block = model.blocks[index]
    return checkpoint(lambda x: block(x, text).sin().sin().sin().sin(), x)


def in_pairs(model, index, x, text):
    if index % 2:
        return x
    pair = [functools.partial(block, text=text) for block in model.blocks[index : index + 2]]
    return checkpoint_sequential([*pair, nn.Identity(), nn.Identity()], 2, x, use_reentrant=False)


def nested(model, index, x, text, checkpoint=checkpoint):
    def stage(x):
        for block in model.blocks[index : index + 3]:
            x = checkpoint(block, x, text)
        return x

    return x if index % 3 else checkpoint(stage, x)


STYLES = {
    "around": lambda: around(checkpoint),
    "reentrant": lambda: around(reentrant),
    "closure": lambda: around(checkpoint, closure_over),
    "by_index": lambda: Model(by_index),
    "method": lambda: around(checkpoint, lambda block: block.work),
    "inside": lambda: inside(checkpoint),
    "reentrant_inside": lambda: inside(reentrant),
    "on_cpu": lambda: around(on_cpu, closure_over),
    "on_cpu_inside": lambda: inside(on_cpu),
    "selective": lambda: around(selective),
    "wrapper": lambda: wrapped(checkpoint_wrapper),
    "reentrant_wrapper": lambda: wrapped(
        functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    ),
    "offloaded_wrapper": lambda: wrapped(lambda b: offload_wrapper(checkpoint_wrapper(b))),
    "twice": lambda: wrapped(checkpoint_wrapper, around(checkpoint)),
    "with_more_work": lambda: Model(with_more_work),
    "in_pairs": lambda: Model(in_pairs),
    "nested": lambda: Model(nested),
}


def own_record(style):
    return _own_record(style, devices.current())


@functools.cache
def _own_record(style, device):
    return record(STYLES[style]())
