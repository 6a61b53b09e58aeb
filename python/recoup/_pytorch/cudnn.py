"""Notices when a convolution runs out of memory, which PyTorch's use of cuDNN hides.

If an engine's workspace cannot be allocated, PyTorch takes the next engine, which may round
differently, and that thread keeps it. If no engine fits, the error is a plain `RuntimeError`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import RecoupWarning
from . import private

#: The GPUs on which forward's thread and backward's may no longer use the same engines.
short_of_workspace: set[torch.device] = set()


def out_of_memory_count(device: torch.device) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0))


def watched(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a convolution kernel, forward or backward, whose first argument is a tensor."""

    @private.untraced
    def convolve(first: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not first.is_cuda or private.is_stand_in(type(first)):
            return kernel(first, *args, **kwargs)
        count = out_of_memory_count(first.device)
        try:
            result = kernel(first, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if out_of_memory_count(first.device) == count:
                raise
            raise torch.OutOfMemoryError(f"CUDA out of memory in cuDNN: {error}") from error
        # While cuDNN times its engines, running out of memory is part of the search.
        if not torch.backends.cudnn.benchmark and out_of_memory_count(first.device) > count:
            _note_other_engine(first.device)
        return result

    return convolve


def _note_other_engine(device: torch.device) -> None:
    if device not in short_of_workspace:
        short_of_workspace.add(device)
        warnings.warn(
            f"cuDNN ran out of memory on {device} and chose another algorithm, which may round "
            "differently. From now on recoup keeps or offloads the results of convolutions there, "
            "and does not recompute them.",
            RecoupWarning,
            stacklevel=1,
        )
