"""Hands the extension the PyTorch objects that it works with, since it does not link PyTorch."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from ..errors import RecoupError
from . import checksums, keys, moved_weights, operators, private, storages


@private.untraced
def _is_plain(tensor: Tensor) -> bool:
    return not private.has_own_dispatch(type(tensor))


@private.untraced
def _dress(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    """Gives a restored tensor the class and the attributes of the one that was saved."""
    if vars(tensor) is attributes:
        return tensor
    dressed = private.make_alias(kind, tensor)
    dressed.__dict__ = attributes
    return dressed


@private.untraced
def _dtype_traits(dtype: torch.dtype) -> tuple[int, bool]:
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        raise RuntimeError("a quantised tensor has a scale as well as bytes")
    return dtype.itemsize, dtype.is_complex


@private.untraced
def _is_foreign(tensor: Tensor) -> bool:
    """Whether its memory is borrowed, as from numpy, and so may be overwritten at any time."""
    return private.outside_function() and not tensor.untyped_storage().resizable()


def connect() -> None:
    keys.connect()
    _engine.connect_shortcuts(
        Tensor.view,
        Tensor.to,
        private.kernel(private.CAST),
        torch.strided,
        torch.int64,
        checksums.rows_of,
    )
    _engine.configure(
        SimpleNamespace(
            Tensor=Tensor,
            Parameter=nn.Parameter,
            RecoupError=RecoupError,
            OutOfMemoryError=torch.OutOfMemoryError,
            make_alias=private.make_alias,
            use_count=private.storage_use_count,
            outside_function=private.outside_function,
            backward_pass=private.backward_pass,
            is_in_custom_backward=private.is_in_custom_backward,
            node_number=private.next_node_number,
            no_dispatch=private.no_dispatch,
            describe=operators.describe,
            is_plain=_is_plain,
            dress=_dress,
            reinterpret=storages.reinterpret,
            restride=private.restride,
            with_bits=storages.with_bits,
            clear_storage=storages.clear,
            copy_storage=storages.copy_storage,
            copy_view=storages.copy_view,
            allocate=storages.allocate,
            address=storages.address,
            shifted_view=moved_weights.shifted_view,
            storage_pointer=private.storage_pointer,
            dtype_traits=_dtype_traits,
            is_foreign=_is_foreign,
            push_hooks=private.push_saved_hooks,
            pop_hooks=private.pop_saved_hooks,
            push_mode=private.push_mode,
            pop_mode=private.pop_mode,
            mode_count=private.dispatch_mode_count,
            compiler_state=private.compiler_state,
            **private.TENSOR_ATTRIBUTES,
        )
    )
