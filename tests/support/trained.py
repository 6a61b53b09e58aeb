"""Small models whose weights are all trained."""

from torch import nn

from .streaming import Net

#: Of the matrices of `large_model`.
WEIGHT_BYTES = 48 << 20


class Block(nn.Module):
    def __init__(self, dim=128):
        super().__init__()
        self.up, self.down = nn.Linear(128, dim), nn.Linear(dim, 128)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def large_model():
    """With matrices of 1 MiB, which the allocator packs without gaps."""
    return Net(lambda: Block(2048), 24)


def matrices_of(model):
    return [p for p in model.parameters() if p.ndim > 1]
