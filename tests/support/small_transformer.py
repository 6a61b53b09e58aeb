"""A transformer of a few lines, for tests that have no need of diffusers."""

import torch
from torch import nn
from torch.nn import functional

from . import devices

WIDTH, HEADS = 64, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = functional.layer_norm(x.float(), (WIDTH,)).type_as(x)
        heads = self.qkv(normed).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.down(functional.gelu(self.up(x)))


class Transformer(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        if devices.current().type == "cuda":  # Estimates build it on the meta device.
            self.cuda()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def tokens(count=256, batch=2, **options):
    return torch.ones(batch, count, WIDTH, **{"device": devices.current(), **options})


def train(model, inputs, steps=1):
    for _ in range(steps):
        model(inputs).sum().backward()
        model.zero_grad()
