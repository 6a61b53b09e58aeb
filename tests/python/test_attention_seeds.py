"""CUDA's attention kernels return a seed and an offset, and without dropout never write to them.

Such an output holds what was in its memory: often the same twice in a row, and later not. A kernel
under flash-attn's name plays that part here, so that no GPU is needed.
"""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

import recoup
from support import hazards

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.skipif(
        importlib.util.find_spec("flash_attn") is not None,
        reason="flash-attn owns the name used here",
    ),
]


@pytest.fixture(scope="module")
def attention():
    memory = {"content": 0}

    @torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=())
    def forward(query: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return query.softmax(-1), torch.full((2,), memory["content"], device=query.device)

    def backward(ctx, gradient, _):
        memory["content"] += 1
        result, _seed = ctx.saved_tensors
        return result * (gradient - (gradient * result).sum(-1, keepdim=True))

    forward.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output)
    )
    return forward


@pytest.mark.parametrize("settings", [{"policy": "full"}, {"budget": "min"}])
def test_unwritten_seed_is_not_taken_for_a_wrong_replay(attention, settings):
    model = hazards.Net(lambda block, x: x + block.mlp(F.gelu(attention(x * 2)[0])))
    x = hazards.sample()
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    handle = recoup.apply(model, verify="always", **settings)
    for _ in range(3):
        assert torch.equal(torch.autograd.grad(model(x).sum(), x)[0], expected)
    assert handle.stats().recomputed_bytes > 0
    assert handle.stats().rerun_calls == 0
