"""PyTorch's own samples of each operator give the same bits recorded and not, backward too."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import recoup
from support.training import differences

#: Their results depend on whatever was in the memory, as lstsq's do through its pivots.
UNWRITTEN = ("empty", "new_empty", "resize_", "linalg.lstsq")


def outcome(operator, sample, call):
    torch.manual_seed(0)
    inputs = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), inputs
    )
    results = tensors_of(call(lambda: operator(first, *args, **kwargs)))
    leaves = [t for t in tensors_of((first, args, kwargs)) if t.requires_grad]
    outputs = [t for t in results if t.requires_grad]
    if outputs and leaves:
        ones = [torch.ones_like(t) for t in outputs]
        results += tensors_of(torch.autograd.grad(outputs, leaves, ones, allow_unused=True))
    dense = [t.detach().to_dense().resolve_conj().resolve_neg() for t in results]
    return {(i, t.dtype, t.shape): t.new_empty(t.shape).copy_(t) for i, t in enumerate(dense)}


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.mark.gpu_sweep
@pytest.mark.parametrize(
    ("stride", "count"), [(20, 2), pytest.param(1, None, marks=pytest.mark.sweep)]
)
def test_no_bit_differs(stride, count, device):
    from torch.testing._internal.common_methods_invocations import op_db

    wrong, compared = [], 0
    for operator in op_db[::stride]:
        if operator.name.startswith(UNWRITTEN) or not operator.supports_dtype(
            torch.float32, device.type
        ):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = operator.sample_inputs(device.type, torch.float32, operator.supports_autograd)
            for sample in list(samples)[:count]:
                try:
                    expected, second = (outcome(operator, sample, lambda f: f()) for _ in range(2))
                except Exception:  # Such as one that needs CUDA.
                    continue
                if differences(second, expected):  # It is not repeatable even without recoup.
                    continue
                compared += 1
                try:
                    if differences(outcome(operator, sample, recoup.checkpoint), expected):
                        wrong.append(operator.full_name)
                except Exception as error:
                    wrong.append(f"{operator.full_name}: {str(error)[:200]}")
    assert sorted(set(wrong)) == []
    assert compared > len(op_db) // stride
