"""Gives the gradients of a reentrant checkpoint, without its second forward.

That checkpoint is a single node of the graph. So the gradients of an input are summed within it
before they meet those from outside, an output that nothing used gets zeros and not None, and only
tensors that are returned directly can be differentiated. Two identity nodes reproduce all that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._pytorch import storages, trees
from .._pytorch.trees import Arguments


def has_gradients(arguments: Arguments) -> bool:
    """Whether any input requires grad. If none does, the weights inside get no gradient either."""
    return any(map(_needs_gradient, (*arguments[0], *arguments[1].values())))


def call(run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    args, kwargs = arguments
    inputs = _through(_Inputs, [*args, *kwargs.values()], _needs_gradient)
    result = run((tuple(inputs[: len(args)]), dict(zip(kwargs, inputs[len(args) :], strict=True))))
    if not isinstance(result, (tuple, list)):
        return _through(_Outputs, [_cut_off(result)], _is_tensor)[0]
    outputs = _through(_Outputs, [_cut_off(item) for item in result], _is_tensor)
    return outputs if isinstance(result, list) else tuple(outputs)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.strides = [_strides_of_gradient(tensor) for tensor in tensors]
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(map(_laid_out, gradients, ctx.strides))


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(gradients, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


def _through(node: Any, items: Sequence[Any], is_chosen: Callable[[Any], bool]) -> list[Any]:
    chosen = list(filter(is_chosen, items))
    passed = iter(node.apply(*chosen) if chosen else ())
    return [next(passed) if is_chosen(item) else item for item in items]


def _is_tensor(item: object) -> bool:
    return isinstance(item, Tensor)


def _needs_gradient(item: object) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


def _cut_off(item: Any) -> Any:
    if isinstance(item, Tensor) or not any(map(_needs_gradient, trees.tensors_in(item, []))):
        return item
    return trees.rebuild(item, Tensor, Tensor.detach)


def _strides_of_gradient(tensor: Tensor) -> tuple[int, ...] | None:
    """The strides that `tensor.grad` would have: the tensor's if dense, else () for contiguous."""
    if type(tensor) is not Tensor or not storages.is_strided(tensor):
        return None
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return ()
        expected *= size
    return tensor.stride()


def _laid_out(gradient: Tensor | None, strides: tuple[int, ...] | None) -> Tensor | None:
    """Gives `gradient` these strides, because the layout decides the order of later sums."""
    if gradient is None or strides is None or gradient.layout != torch.strided:
        return gradient
    if not strides:
        return gradient.contiguous()
    layout = zip(gradient.shape, gradient.stride(), strides, strict=True)
    if all(size == 1 or found == wanted for size, found, wanted in layout):
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
