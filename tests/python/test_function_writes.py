"""A Function that left its arguments alone in one call may write to them in the next."""

import pytest
import torch

from support import devices
from support.exactness import assert_exact
from support.hazards import DIM, Net
from support.whole_programs import Halve

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="Functions are not replayed")
SETTINGS = [{}, {"budget": "min"}, {"policy": "full"}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_in_place_only_on_a_contiguous_input(settings, device):
    def body(block, x):
        hidden = block.up(x)
        return x + Halve.apply(hidden[..., :DIM]) * Halve.apply(block.down(hidden)).sin()

    assert_exact(lambda: Net(body), device, settings)


def adding(returns_residual):
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, branch, residual):
            with devices.array_of(residual) as array, devices.array_of(branch) as added:
                array += added
            return (residual * 0.5, residual)[: 1 + returns_residual]

        @staticmethod
        def backward(ctx, of_half, of_residual=0):
            return (0.5 * of_half + of_residual,) * 2

    def body(block, x):
        residual = x + block.norm(x)
        half = Add.apply(block.gate * x, residual)[0]
        return x + block.mlp(half) + residual.sin()

    return lambda: Net(body, gate=lambda: torch.nn.Parameter(torch.zeros(DIM)))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("returns_residual", [False, True])
def test_adding_a_branch_that_starts_as_zeros_through_a_pointer(returns_residual, settings, device):
    assert_exact(adding(returns_residual), device, settings)
