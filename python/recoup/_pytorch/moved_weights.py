"""Finds a weight that has moved since forward. The extension serves those that have not."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import RecoupError
from . import private, storages

_PROBLEMS = {
    "written weight": (
        "has been modified by an inplace operation",
        "Whatever writes to it, such as an optimizer or a block swapper, must wait for every "
        "backward that needs the old values, or bring them back before it.",
    ),
    "changed weight": (
        "has been given other values through .data",
        "Change weights only after backward, or bring the same values back before it.",
    ),
    "absent weight": (
        "has left memory",
        "Bring the block's weights back before its backward starts.",
    ),
}


def find(
    owner: object,
    parameter: Tensor,
    dtype: torch.dtype,
    device: torch.device,
    size: tuple[int, ...],
    stride: tuple[int, ...],
) -> Tensor:
    """The parameter's data, laid out as it was in forward."""
    data = private.make_alias(Tensor, parameter)
    is_empty = data.untyped_storage().nbytes() == 0 and data.numel() > 0
    if data.shape != size or is_empty or (data.is_meta and device.type != "meta"):
        raise error(owner, "absent weight", dtype, size)
    # Group offloading leaves it on the host, and layerwise casting in its storage dtype.
    if (data.dtype, data.device, data.stride()) != (dtype, device, stride):
        data = torch.empty_strided(size, stride, dtype=dtype, device=device).copy_(data)
    return data


@private.untraced
def shifted_view(
    data: Tensor,
    old_offset: int,
    dtype: torch.dtype,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
) -> Tensor:
    """Rebuilds a view that was recorded while `data` lay at `old_offset` in its storage."""
    offset += (int(data.storage_offset()) - old_offset) * data.itemsize // dtype.itemsize
    return storages.reinterpret(data, dtype, size, stride, offset)


def error(owner: object, what: str, dtype: torch.dtype, size: tuple[int, ...]) -> RecoupError:
    problem, remedy = _PROBLEMS[what]
    return RecoupError(
        f"{owner}: backward needs a weight ({dtype} {list(size)}) that {problem} since forward. "
        f"{remedy}"
    )
