"""Activation checkpointing and offloading under a memory budget, with bit-identical gradients."""

import importlib.util
from typing import TYPE_CHECKING

from .errors import BudgetError, RecoupError, RecoupWarning

__all__ = [
    "BlockStats",
    "BudgetError",
    "Estimate",
    "Handle",
    "RecoupError",
    "RecoupWarning",
    "Stats",
    "add_arguments",
    "apply",
    "apply_from_args",
    "checkpoint",
    "compat",
    "declare_repeatable",
    "estimate",
    "fsdp",
    "handle_of",
    "measure_peak",
]

if TYPE_CHECKING:
    from . import compat, fsdp
    from ._devices.peak import measure_peak
    from ._model.checkpoint import checkpoint
    from ._pytorch.operators import declare_repeatable
    from .estimating.estimate import Estimate, estimate
    from .flags import add_arguments, apply_from_args
    from .handle import Handle, apply, handle_of
    from .stats import BlockStats, Stats

    __version__: str
else:
    # Each name is loaded at its first use: `recoup run` must not import torch before the script
    # does, and a training run has no need of the tools.
    _MODULES = {
        "_devices.peak": ("measure_peak",),
        "_model.checkpoint": ("checkpoint",),
        "_pytorch.operators": ("declare_repeatable",),
        "estimating.estimate": ("Estimate", "estimate"),
        "flags": ("add_arguments", "apply_from_args"),
        "handle": ("Handle", "apply", "handle_of"),
        "stats": ("BlockStats", "Stats"),
    }

    def __getattr__(name):
        if name == "__version__":
            value = _read_version()
        elif module := next((module for module in _MODULES if name in _MODULES[module]), None):
            value = getattr(importlib.import_module(f".{module}", __name__), name)
        elif name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
            value = importlib.import_module(f".{name}", __name__)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__, "__version__"})


def _read_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("recoup")
    except PackageNotFoundError:  # Imported from a source tree.
        return "unknown"
