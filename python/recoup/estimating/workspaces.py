"""What CUDA's kernels allocate for themselves and free again, which the meta device never shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_WIDTH_IN_REGISTERS = 128


def _contiguous_copies(args: Sequence[Any]) -> int:
    return sum(t.nbytes for t in args if isinstance(t, Tensor) and not t.is_contiguous())


def _convolution(args: Sequence[Any]) -> int:
    """cuDNN takes either memory format. Its own workspace is left out: it makes do without."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return sum(
        _contiguous_copies([tensor])
        for tensor in args
        if isinstance(tensor, Tensor)
        and not tensor.is_contiguous(
            memory_format=formats.get(tensor.ndim, torch.contiguous_format)
        )
    )


def _product(args: Sequence[Any]) -> int:
    """cuBLAS needs matrices whose rows or whose columns are dense."""
    matrices = [tensor for tensor in args if isinstance(tensor, Tensor)][-2:]
    return sum(m.nbytes for m in matrices if min(m.shape[-2:]) > 1 and min(m.stride()[-2:]) != 1)


def _softmax_backward(args: Sequence[Any]) -> int:
    """The kernel first multiplies the gradient by the result."""
    count: int = args[1].nbytes + _contiguous_copies(args)
    return count


def _safe_softmax(args: Sequence[Any]) -> int:
    """The kernel makes a boolean tensor of the scores that are masked."""
    count: int = args[0].numel()
    return count


def _attention_backward(args: Sequence[Any]) -> int:
    """The kernels copy the gradient to a tokens-first layout, and sum the queries' in fp32."""
    gradient, query, key = args[:3]
    count: int = 4 * query.numel() + _contiguous_copies([gradient.transpose(1, 2)])
    group = query.shape[1] // key.shape[1]
    if group > 1:  # The keys and the values first get a gradient for each of the queries' heads.
        count += 2 * group * key.nbytes
    return count


def _flash_attention_backward(args: Sequence[Any]) -> int:
    """FlashAttention also copies forward's result to a tokens-first layout."""
    return _attention_backward(args) + _contiguous_copies([args[4].transpose(1, 2)])


def _efficient_attention_backward(args: Sequence[Any]) -> int:
    """Heads too wide for registers are added up in padded tiles, of about the queries' size."""
    query = args[1]
    count: int = query.nbytes if query.shape[-1] > _MOST_WIDTH_IN_REGISTERS else 0
    return _attention_backward(args) + count


#: By an operator's name: its bytes, for its positional arguments.
WORKSPACES: dict[str, Callable[[Sequence[Any]], int]] = {
    f"aten::{name}": rule
    for rule, names in (
        (_contiguous_copies, "native_layer_norm native_layer_norm_backward"),
        (_contiguous_copies, "_softmax _log_softmax _log_softmax_backward_data"),
        (_softmax_backward, "_softmax_backward_data"),
        (_safe_softmax, "_safe_softmax"),
        (_convolution, "convolution convolution_backward"),
        (_product, "mm addmm bmm baddbmm"),
        (_flash_attention_backward, "_scaled_dot_product_flash_attention_backward"),
        (_efficient_attention_backward, "_scaled_dot_product_efficient_attention_backward"),
    )
    for name in names.split()
}
