"""The settings of `recoup.apply` as command-line flags and environment variables."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import recoup

from . import settings
from .errors import ArgumentError

if TYPE_CHECKING:
    from torch import nn

    from .handle import Handle

_LEAST_BYTES = 2**20


@dataclass(frozen=True)
class _Option:
    name: str
    metavar: str
    help: str
    check: Callable[[str], object] = str

    @property
    def attribute(self) -> str:
        return f"recoup_{self.name}"

    def read_flag(self, text: str) -> str:
        """Returns the text itself, since trainers log their arguments and store them as JSON."""
        try:
            self.check(text)
        except ArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    def read_variable(self) -> str | None:
        variable = self.attribute.upper()
        text = os.environ.get(variable, "")
        if not text.strip():
            return None
        try:
            self.check(text)
        except ArgumentError as error:
            raise ArgumentError(f"environment variable {variable}: {error}") from None
        return text


_OPTIONS = (
    _Option(
        "policy",
        "NAME",
        f"{', '.join(settings.POLICIES)} (default: auto, which plans for the budget)",
        partial(settings.parse_choice, "policy", choices=settings.POLICIES),
    ),
    _Option(
        "budget",
        "SIZE",
        "peak device memory: 22GiB or 90%% in all, +2GiB above the step's start, min, or auto "
        "(default: what is free)",
        settings.parse_budget,
    ),
    _Option(
        "blocks", "LIST", "class names or path globs, with commas (default: found by structure)"
    ),
    _Option(
        "p",
        "SHARE",
        "share of the blocks, for fraction and the offload policies: 0.5, 1/3 or 50%% (default: 1)",
        settings.parse_share,
    ),
    _Option("n_layer", "N", "every Nth block, for block_skip (default: 1)", settings.parse_n_layer),
    _Option(
        "offload",
        "auto|false",
        "whether a CUDA model may offload to host memory (default: auto)",
        settings.parse_offload,
    ),
    # Checked only by `apply`: the trainer may make the folder after it has read its flags.
    _Option("offload_dir", "FOLDER", "turns the disk tier on, in this folder"),
    _Option(
        "host_budget",
        "SIZE",
        "cap on pinned host memory (default: auto)",
        partial(settings.parse_capacity, "host_budget"),
    ),
    _Option(
        "disk_budget",
        "SIZE",
        "cap on the disk tier (default: auto)",
        partial(settings.parse_capacity, "disk_budget"),
    ),
    _Option(
        "verify",
        "WHEN",
        "check replays against forward: sometimes (default), always or never",
        partial(settings.parse_choice, "verify", choices=settings.VERIFY_MODES),
    ),
    _Option(
        "weights",
        "FATE",
        "of the blocks' frozen weights: keep, stream, or auto (default: streamed where needed)",
        partial(settings.parse_choice, "weights", choices=settings.WEIGHT_MODES),
    ),
    _Option(
        "trained",
        "FATE",
        "of the blocks' trained weights, gradients and optimizer state: keep, stream, or auto "
        "(default: they leave the device where needed)",
        partial(settings.parse_choice, "trained", choices=settings.WEIGHT_MODES),
    ),
    _Option(
        "device",
        "DEVICE",
        "where to train a model that is still on the host, such as cuda (default: where it is)",
        settings.parse_device,
    ),
)


def add_arguments(
    parser: argparse.ArgumentParser, *, prefixes: Sequence[str] = ("recoup-",)
) -> argparse.ArgumentParser:
    """Adds `--recoup-budget` and the other flags to `parser`, also spelled with underscores."""
    # As in Python 3.14. Older argparse takes "-2GiB" for a flag, and gives a misleading error.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group(
        "recoup", "Training memory. Each flag is also a variable, such as RECOUP_BUDGET."
    )
    for option in _OPTIONS:
        spellings = [
            "--" + (prefix + option.name).replace(old, new)
            for prefix in prefixes
            for old, new in ("_-", "-_")
        ]
        group.add_argument(
            *dict.fromkeys(spellings),
            dest=option.attribute,
            type=option.read_flag,
            metavar=option.metavar,
            help=option.help,
        )
    return parser


def arguments_from(args: object = None) -> dict[str, Any]:
    """The keyword arguments for `apply` that flags, or else `RECOUP_*` variables, ask for.

    `args` is a mapping or any object with attributes such as `recoup_budget`.
    """
    arguments: dict[str, Any] = {}
    for option in _OPTIONS:
        if isinstance(args, Mapping):
            value = args.get(option.attribute)
        else:
            value = getattr(args, option.attribute, None)
        if value is None:
            value = option.read_variable()
        elif option.metavar == "SIZE" and type(value) in (int, float) and 0 < value < _LEAST_BYTES:
            value = str(value)  # A configuration file has turned a bare "22" into a number.
        if value is not None:
            arguments[option.name] = value
    if isinstance(arguments.get("blocks"), str):
        arguments["blocks"] = arguments["blocks"].replace(",", " ").split()
    return arguments


def apply_from_args(model: nn.Module, args: object = None, **defaults: Any) -> Handle:
    """Calls `recoup.apply`. A flag wins over its variable, and both win over `defaults`."""
    return recoup.apply(model, **(defaults | arguments_from(args)))
