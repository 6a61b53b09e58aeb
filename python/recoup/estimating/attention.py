"""`scaled_dot_product_attention` on meta tensors, with the kernel that a real device would choose.

Left alone, the meta device takes the quadratic path. On a GPU this follows the choice between
FlashAttention and the memory-efficient kernel. cuDNN's kernel needs no more memory than those two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._pytorch import private

#: CUDA's kernels read rows that begin at multiples of this many elements.
_ALIGNMENT = 8
_MOST_FLASH_WIDTH = 256


def attend(
    is_gpu: bool,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    alike = slice(1 if options.get("enable_gqa") else 2)
    may_fuse = query.is_meta and query.shape[alike] == key.shape[alike] == value.shape[alike]
    may_fuse &= all(t.ndim == 4 and t.stride(-1) == 1 for t in (query, key, value))
    if may_fuse and query.dtype != torch.float64:
        result = (_fused_on_gpu if is_gpu else _fused_on_cpu)(*arguments, options.get("scale"))
        if result is not None:
            return result
    return functional.scaled_dot_product_attention(*arguments, **options)


def _fused_on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    if dropout_p or query.shape[-1] != value.shape[-1] or (mask is not None and mask.requires_grad):
        return None
    if query.shape[1] != key.shape[1] and torch.__version__ < "2.9":
        return None
    mask = None if mask is None else _additive(mask, query)
    return private.CPU_ATTENTION(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _fused_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Any:
    width = query.shape[-1]
    if mask is None and query.itemsize == 2 and width == value.shape[-1] <= _MOST_FLASH_WIDTH:
        padded = (_padded(t) if width % _ALIGNMENT else t for t in (query, key, value))
        result = private.FLASH_ATTENTION(*padded, dropout_p, is_causal, scale=scale)[0]
        return result[..., :width] if width % _ALIGNMENT else result
    is_aligned = not any(t.shape[-1] * t.itemsize % 16 for t in (query, value))
    if not is_aligned or (query.shape[1] != key.shape[1] and torch.__version__ < "2.14"):
        return None
    if mask is not None:
        if mask.stride(-1) != 1:
            return None
        mask = _additive(mask, query)
        if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
            mask = _padded(mask)[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    return private.EFFICIENT_ATTENTION(
        query, key, value, mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))


def _padded(tensor: Tensor) -> Tensor:
    return functional.pad(tensor, (0, _ALIGNMENT - tensor.shape[-1] % _ALIGNMENT))
