"""Makes the choices for meta tensors that PyTorch makes by device: kernels and autocast's casts."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._pytorch import private, trees
from . import autocast
from .attention import attend
from .autocast import AUTOCAST_TYPE, Cast

#: Written in Python from functions that autocast or the device treats differently.
_COMPOSITES = (functional.multi_head_attention_forward, functional.normalize)


class Kernels(TorchFunctionMode):
    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self._rules = autocast.casts(is_gpu)
        self._kernels: dict[object, Callable[..., Any]] = {
            functional.scaled_dot_product_attention: functools.partial(attend, is_gpu)
        }
        if is_gpu:
            self._kernels[functional.dropout] = _fused_dropout
        if is_gpu and private.HAS_FUSED_RMS_NORM:
            self._kernels |= dict.fromkeys((functional.rms_norm, torch.rms_norm), _fused_rms_norm)
        #: Autocast keeps its casts of trainable weights until its block ends.
        self._casts: dict[int, tuple[Tensor, Tensor]] = {}

    @contextlib.contextmanager
    def under(self, dtype: torch.dtype | None) -> Iterator[None]:
        """`dtype` is autocast's."""
        try:
            with autocast.on_meta(dtype), self:
                yield
        finally:
            self._casts.clear()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COMPOSITES:
            with self:
                return _opened(func)(*args, **kwargs)
        rule = self._rules.get(getattr(func, "__name__", ""))
        if rule is not None and torch.is_autocast_enabled(AUTOCAST_TYPE):
            args, kwargs = self._autocast(rule, args, kwargs)
        return self._kernels.get(func, func)(*args, **kwargs)

    def _autocast(self, rule: Cast, args: Any, kwargs: dict[str, Any]) -> Any:
        dtypes = {t.dtype for t in trees.tensors_in((args, kwargs), []) if _is_eligible(t)}
        if not dtypes or any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            return args, kwargs
        if rule is Cast.FP32_RESULT:
            return args, kwargs | {"dtype": torch.float32}
        is_lowered = rule is Cast.LOWER or (rule is Cast.WIDEST and torch.float32 not in dtypes)
        dtype = torch.get_autocast_dtype(AUTOCAST_TYPE) if is_lowered else torch.float32
        return trees.rebuild((args, kwargs), Tensor, lambda tensor: self._cast(tensor, dtype))

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        if dtype == torch.float32 or not (tensor.requires_grad and tensor.is_leaf):
            return tensor.to(dtype)
        if id(tensor) not in self._casts:
            self._casts[id(tensor)] = (tensor, tensor.to(dtype))
        return self._casts[id(tensor)][1]


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _fused_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """CUDA saves a mask of one byte for each element, where the CPU saves the scaled noise."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


def _fused_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """The meta device would run the formula. CUDA's kernel saves and copies as layer norm does."""
    if weight is not None and weight.dtype != input.dtype:
        return torch.rms_norm(input, normalized_shape, weight, eps)
    return torch.layer_norm(input, normalized_shape, weight)


@functools.cache
def _opened(function: Any) -> Callable[..., Any]:
    """A copy of `function` that skips `__torch_function__`, so a mode sees the calls inside."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    names = function.__globals__ | checks
    return types.FunctionType(function.__code__, names, None, function.__defaults__)
