"""Kernels save memory that they never wrote, as FlashAttention does with its random state."""

import itertools

import pytest
import torch

import recoup
from recoup._pytorch import operators
from support.exactness import assert_exact
from support.hazards import Net

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="Functions are not replayed")


def leftovers(like, count, counter=itertools.count()):  # noqa: B008
    """Stands for whatever the allocator's block held: the same twice in a row, and then not."""
    return torch.full([count], next(counter) // 2, dtype=torch.int64, device=like.device)


def saving(count):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.tanh()
            ctx.save_for_backward(result, leftovers(x, count))
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - ctx.saved_tensors[0].square())

    return lambda: Net(lambda block, x: x + block.mlp(Kernel.apply(x + 1)))


@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "full"}], ids=str)
def test_an_unwritten_seed_costs_neither_an_error_nor_a_rerun(settings, device):
    assert assert_exact(saving(2), device, settings, steps=6).rerun_calls == 0


def test_an_unwritten_workspace_raises_nothing(device):
    assert_exact(saving(4096), device, {"budget": "min"}, steps=6)


@torch.library.custom_op("unwritten::tanh", mutates_args=())
def tanh_with_workspace(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.tanh(), torch.empty_like(x)


def test_the_audit_is_not_fooled_by_an_allocator_that_hands_out_the_same_block(gpu):
    def body(block, x):
        result, workspace = tanh_with_workspace(x.detach())
        return x + block.mlp(x * result) + (x * workspace.nan_to_num().clamp(-1, 1)) * 0

    recoup.declare_repeatable(tanh_with_workspace)
    model = Net(body).to(gpu)
    handle = recoup.apply(model, budget="min", verify="always")
    for _ in range(3):
        model(torch.randn(2, 128, 64, device=gpu, requires_grad=True)).sum().backward()
    assert handle.stats().steps == 3


@pytest.mark.parametrize(
    "namespace", ["flash_attn_test", "_flash_attn2_cuda_a511a4c", "_flash_attn3_48fe103"]
)
def test_flash_attention_is_known_under_the_hubs_hashed_names(namespace):
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define("_flash_attn_forward(Tensor q, Tensor k, Tensor v) -> Tensor")
    description = operators.describe(f"{namespace}::_flash_attn_forward")
    assert description.kind == operators.Kind.ATTENTION
    assert description.traits & operators.Trait.IS_REPEATABLE
