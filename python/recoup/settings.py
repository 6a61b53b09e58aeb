"""The settings of `recoup.apply`, read from what people type. Text is parsed, never evaluated."""

from __future__ import annotations

import difflib
import enum
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from .errors import ArgumentError

POLICIES = ("auto", "none", "full", "ops", "block_skip", "fraction", "offload", "full_offload")
OFFLOAD_POLICIES = ("offload", "full_offload")
VERIFY_MODES = ("sometimes", "always", "never")
WEIGHT_MODES = ("keep", "auto", "stream")

Context = Callable[[], AbstractContextManager[Any]]

# A lone letter is binary, as it is for docker, Slurm and the JVM.
_UNIT_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_MAX_BYTES = 2**62  # the engine adds sizes in signed 64-bit integers
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_QUANTITY = re.compile(rf"(?P<sign>[+-]?)\s*(?P<number>{_NUMBER})\s*(?P<unit>[a-z]*|%)")
_SHARE = re.compile(
    rf"(?P<number>[+-]?{_NUMBER}(?:e[+-]?[0-9]{{1,2}})?)"
    rf"\s*(?:(?P<percent>%)|/\s*(?P<divisor>{_NUMBER}))?"
)
_TYPESET = str.maketrans({"\N{FRACTION SLASH}": "/", "\N{MINUS SIGN}": "-"})
_BUDGET_FORMS = "a size such as '22GiB' or '+2GiB', a share such as '90%', 'auto' or 'min'"
_CAPACITY_FORMS = "a size such as '64GiB', or 'auto'"


@dataclass(frozen=True)
class Budget:
    """A bound on the peak of a step.

    `total` and `share` (of the device) count all that the process holds; `extra` counts what the
    step adds to what was held when it began.
    """

    kind: Literal["auto", "min", "total", "extra", "share"]
    bytes: int = 0
    share: float = 0.0

    def __str__(self) -> str:
        if self.kind == "share":
            return f"{100 * self.share:g}%"
        if self.kind == "extra":
            return f"+{format_bytes(self.bytes)}"
        return format_bytes(self.bytes) if self.kind == "total" else self.kind


@dataclass(frozen=True)
class Settings:
    """The arguments of `recoup.apply`, checked. A capacity of None is chosen automatically."""

    policy: str
    budget: Budget
    p: float
    n_layer: int
    offload: bool
    offload_dir: str | None
    host_budget: int | None
    disk_budget: int | None
    contexts: tuple[Context, ...]
    verify: str
    weights: str
    trained: str
    device: str | None

    @classmethod
    def parse(
        cls,
        *,
        policy: object = "auto",
        budget: object = "auto",
        p: object = 1,
        n_layer: object = 1,
        offload: object = "auto",
        offload_dir: object = None,
        host_budget: object = "auto",
        disk_budget: object = "auto",
        contexts: object = (),
        verify: object = "sometimes",
        weights: object = "auto",
        trained: object = "auto",
        device: object = None,
    ) -> Settings:
        settings = cls(
            policy=parse_choice("policy", policy, POLICIES),
            budget=parse_budget(budget),
            p=parse_share(p),
            n_layer=parse_n_layer(n_layer),
            offload=parse_offload(offload),
            offload_dir=parse_folder(offload_dir),
            host_budget=parse_capacity("host_budget", host_budget),
            disk_budget=parse_capacity("disk_budget", disk_budget),
            contexts=_parse_contexts(contexts),
            verify=parse_choice("verify", verify, VERIFY_MODES),
            weights=parse_choice("weights", weights, WEIGHT_MODES),
            trained=parse_choice("trained", trained, WEIGHT_MODES),
            device=parse_device(device),
        )
        if settings.policy in OFFLOAD_POLICIES and not (settings.offload or settings.offload_dir):
            raise ArgumentError(
                f"policy={settings.policy!r} has nowhere to offload to with offload=False. "
                "Leave offload out, or choose another policy."
            )
        return settings


def format_bytes(count: float) -> str:
    """`count` in the largest binary unit that it fills, such as '18.3 GiB'."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if abs(round(count, 1)) < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def round_up_as_shown(count: int) -> int:
    """Rounds up to the digits of `format_bytes`, so that a printed floor works as a budget."""
    tenth_bytes: float = 1024 ** min(max(count.bit_length() - 1, 0) // 10, 4) / 10
    return math.ceil(math.ceil(count / tenth_bytes) * tenth_bytes)


def parse_budget(value: object) -> Budget:
    if isinstance(value, Budget):
        return value
    text = _lowered(value)
    if text == "auto":
        return Budget("auto")
    if text == "min":
        return Budget("min")
    match = _QUANTITY.fullmatch(text)
    if match and match["unit"] == "%":
        share = Fraction(match["number"]) / 100
        if match["sign"] or not 0 < share <= 1:
            raise ArgumentError(
                f"budget={value!r} is not a share of the device: "
                "give more than 0% and at most 100%, without a sign."
            )
        return Budget("share", share=float(share))
    size = _parse_size("budget", value, _BUDGET_FORMS)
    return Budget("extra" if text.startswith("+") else "total", bytes=size)


def parse_capacity(name: str, value: object) -> int | None:
    """The cap on a tier in bytes, or None for 'auto'."""
    text = _lowered(value)
    if value is None or text == "auto":
        return None
    if text == "0":
        return 0
    if text.startswith("+") or text.endswith("%"):
        raise ArgumentError(f"{name}={value!r} cannot be relative. Give {_CAPACITY_FORMS}.")
    return _parse_size(name, value, _CAPACITY_FORMS)


def parse_share(value: object) -> float:
    """`p`: a number, or text such as '0.5', '1/3' or '50%'."""
    _refuse_comma("p", value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        share: Any = value
    elif match := _SHARE.fullmatch(_lowered(value)):
        divisor = Fraction(100 if match["percent"] else match["divisor"] or 1)
        if divisor == 0:
            raise ArgumentError(f"p={value!r} divides by zero.")
        share = Fraction(match["number"]) / divisor
    else:
        raise ArgumentError(f"p={value!r} is not a share of the blocks, such as 0.5, 1/3 or 50%.")
    if not 0 <= share <= 1:
        raise ArgumentError(f"p={value!r} is a share of the blocks, so it must be between 0 and 1.")
    return float(share)


def parse_n_layer(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(\.0*)?", _lowered(str(value)))
    count = int(match[1]) if match else None
    if count is None or not 1 <= count < 2**31:
        raise ArgumentError(f"n_layer={value!r} must be a whole number, at least 1.")
    return count


def parse_offload(value: object) -> bool:
    if isinstance(value, bool):
        return value
    text = _lowered(value)
    if text in ("auto", "true", "yes", "on", "1"):
        return True
    if text in ("never", "false", "no", "off", "0"):
        return False
    raise ArgumentError(
        f"offload={value!r} must be 'auto' or False. To offload to a folder, pass offload_dir=."
    )


def parse_folder(value: object) -> str | None:
    """An absolute path, so that a later change of directory does not move the disk tier."""
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ArgumentError(f"offload_dir={value!r} must be the path of a folder, or None.")
    folder = os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    if not os.path.exists(folder):
        problem = "does not exist. Create it, or choose another folder"
    elif not os.path.isdir(folder):
        problem = "is not a folder"
    elif not os.access(folder, os.W_OK | os.X_OK):
        problem = "is read-only. Choose a folder that this process can write to"
    else:
        return folder
    raise ArgumentError(f"offload_dir={folder!r} {problem}.")


def parse_device(value: object) -> str | None:
    """As PyTorch spells it. A bare number is a CUDA device's, as it is for `Tensor.to`."""
    if value is None:
        return None
    text = _lowered(str(value))
    match = re.fullmatch(r"(?:([a-z]+)(?:\s*:\s*([0-9]{1,3}))?|([0-9]{1,3}))", text)
    if not match or isinstance(value, bool) or match[1] == "gpu":
        raise ArgumentError(f"device={value!r} is not a device, such as 'cuda', 'cuda:1' or 'cpu'.")
    index = match[2] or match[3]
    return (match[1] or "cuda") + ("" if index is None else f":{int(index)}")


def parse_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """One of `choices`, whatever its case and separators. An enum stands for its text."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    text = re.sub(r"[\s_-]+", "_", _lowered(value))
    if text in choices:
        return text
    close = difflib.get_close_matches(text, choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise ArgumentError(f"{name}={value!r} is unknown{hint}. Choose from: {', '.join(choices)}.")


def _parse_size(name: str, value: object, forms: str) -> int:
    if isinstance(value, float):
        raise ArgumentError(
            f"{name}={value!r} is ambiguous: a float could be bytes, GiB or a share. "
            f"Give an integer of bytes, {forms}."
        )
    size = _integer(value)
    if size is None:
        size = _size_from_text(name, value, forms)
    if size < 0:
        raise ArgumentError(f"{name}={value!r} is negative. Give {forms}.")
    if size > _MAX_BYTES:
        raise ArgumentError(f"{name}={value!r} is too large to count. Give {forms}.")
    return size


def _size_from_text(name: str, value: object, forms: str) -> int:
    _refuse_comma(name, value)
    match = _QUANTITY.fullmatch(_lowered(value))
    if not match:
        raise ArgumentError(f"{name}={value!r} is not understood. Give {forms}.")
    sign, number, unit = match.groups()
    if sign == "-":
        raise ArgumentError(f"{name}={value!r} is negative. Give {forms}.")
    if not unit:
        likely_unit = "GiB" if float(number) < 1024 else "MiB" if float(number) < 2**20 else "B"
        likely = f"{sign}{number}{likely_unit}"
        if name == "budget" and not sign and 0 < float(number) < 1:
            likely = f"{100 * float(number):g}%"
        raise ArgumentError(f"{name}={value!r} has no unit: did you mean {likely}?")
    if unit not in _UNIT_BYTES:
        raise ArgumentError(
            f"{name}={value!r} has the unknown unit {unit!r}. "
            "Use B, KiB, MiB, GiB or TiB, or KB, MB, GB or TB."
        )
    return int(Fraction(number) * _UNIT_BYTES[unit])


def _parse_contexts(value: object) -> tuple[Context, ...]:
    contexts = tuple(value) if isinstance(value, Iterable) else (value,)
    for context in contexts:
        # An object made by @contextmanager is callable too, but only as a decorator.
        if not callable(context) or isinstance(context, AbstractContextManager):
            raise ArgumentError(
                f"contexts= takes functions that return a context manager, not {context!r}."
            )
    return contexts


def _lowered(value: object) -> str:
    """Full-width digits, typeset fractions and minus signs become the plain ones."""
    if not isinstance(value, str):
        return ""
    return unicodedata.normalize("NFKC", value).translate(_TYPESET).strip().lower()


def _refuse_comma(name: str, value: object) -> None:
    if re.search("[0-9],[0-9]", _lowered(value)):
        raise ArgumentError(
            f"{name}={value!r} has a comma, which could mark decimals or thousands. "
            "Use a point for decimals, and nothing for thousands."
        )


def _integer(value: object) -> int | None:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_integer else None  # type: ignore[call-overload]
