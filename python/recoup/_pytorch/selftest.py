"""Tries what recoup assumes of PyTorch's inside, before the first model is managed.

names.py has already refused a release that lacks a name which recoup cannot do without.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator

import torch

from ..errors import RecoupWarning
from . import checkpointing, dense, names, private


@functools.cache
@private.untraced
def run() -> None:
    """Says once what is lost on this PyTorch, or refuses it."""
    if not _counts_uses():
        raise names.refusal("it does not tell how many tensors share a storage")
    if losses := list(_losses()):
        warnings.warn(
            f"PyTorch {torch.__version__} differs from the releases that recoup knows: "
            f"{'; '.join(losses)}.",
            RecoupWarning,
            stacklevel=1,
        )


def _counts_uses() -> bool:
    with private.no_dispatch(), private.no_torch_function():
        tensor = torch.empty(1, device="cpu")
        storage = tensor.untyped_storage()
        alone = private.storage_use_count(storage._cdata)
        views = [tensor.view(1) for _ in range(3)]
        return alone == 2 and private.storage_use_count(storage._cdata) == alone + len(views)


def _losses() -> Iterator[str]:
    if torch.__version__ >= names.DEVELOPED_ON:  # The manual says what older releases lack.
        for name, loss in names.OPTIONAL.items():
            if not names.has(name):
                yield f"without {name}, {loss}"
    if not checkpointing.can_divert():
        yield "calls of torch.utils.checkpoint cannot be taken over, so turn that checkpointing off"
    if not dense.connect():
        yield "tensors are read through Python, which takes more of the host's time"
