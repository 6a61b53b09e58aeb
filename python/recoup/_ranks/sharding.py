"""What FSDP and ZeRO do with weights, as far as replay and the budget have to know."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

from torch import Tensor, nn

from .._pytorch import private
from .._pytorch.wrappers import unwrap
from . import ranks

_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"
_SHARDING_FOLDERS = ("/torch/distributed/fsdp/", "/deepspeed/runtime/zero/")
_MODULE_CALL = "/torch/nn/modules/module.py"
#: A dummy module id. While it is in `ds_active_sub_modules`, ZeRO keeps the weight gathered.
_NO_MODULE = -1
#: Adapters are far below this share of a block's inputs, and the layers that they adapt are not.
_COPIED_SHARE = 1 / 16


class NestedUnits:
    """The parts of a block whose weights are gathered only while they themselves run."""

    def __init__(self, block: nn.Module | None = None) -> None:
        modules = list(block.modules()) if block and ranks.is_initialized() else []
        units = [module for module in modules[1:] if _derives_from(module, _FSDP1, _FSDP2)]
        self._flat_units = [unit for unit in units if _derives_from(unit, _FSDP1)]
        # The modules whose parameters FSDP2 swaps for each forward.
        self._owners = [
            module
            for unit in units
            if _derives_from(unit, _FSDP2)
            for module in unit.modules()
            if next(module.parameters(recurse=False), None) is not None
        ]
        self._zero3 = [p for m in modules[:1] for p in m.parameters() if _is_zero3(p)]

    def __bool__(self) -> bool:
        return bool(self._flat_units or self._owners or self._zero3)

    def gathers(self, parameter: nn.Parameter) -> bool:
        """Whether a nested unit gathers `parameter`, which is then empty when a replay starts."""
        return (
            _is_zero3(parameter)
            or any(private.flat_parameter(unit) is parameter for unit in self._flat_units)
            or any(p is parameter for m in self._owners for p in m.parameters(recurse=False))
        )

    @contextlib.contextmanager
    def staying_gathered(self) -> Iterator[None]:
        """Keeps weights gathered over a re-run, after which ZeRO would free them mid-backward."""
        claims = [vars(parameter)["ds_active_sub_modules"] for parameter in self._zero3]
        in_use = [(modules, set(modules)) for modules in claims if modules]
        try:
            for modules, _ in in_use:
                modules.add(_NO_MODULE)
            yield
        finally:
            for modules, before in in_use:
                modules.discard(_NO_MODULE)
                modules.update(before)


def is_worth_copying(parameter: Tensor, input_bytes: int) -> bool:
    """Copying a small adapter lets its output be replayed. Larger copies would undo sharding."""
    return parameter.numel() * parameter.itemsize <= _COPIED_SHARE * input_bytes


def is_gathering() -> bool:
    """Whether the operation under way is the sharding library's own, and not a module's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename.replace(os.sep, "/")
        if path.endswith(_MODULE_CALL):
            break
        if any(folder in path for folder in _SHARDING_FOLDERS):
            return True
        frame = frame.f_back
    return False


def gathered_ahead_bytes(model: nn.Module) -> int:
    """What an FSDP1 wrapper has gathered before calling `model`, and so before the step began."""
    frame: FrameType | None = sys._getframe(1) if ranks.is_initialized() else None
    total = 0
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_filename.endswith("sharded_data_parallel.py"):
            unit = frame.f_locals["self"]
            if unwrap(unit) is model or any(module is model for module in unit.modules()):
                total += private.gathered_bytes(unit)
        frame = frame.f_back
    return total


def _is_zero3(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def _derives_from(module: nn.Module, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)
