"""Reads JSON files that come from anywhere, and writes files whole or not at all.

A byte-order mark, CRLF, another order of keys or `2.0` for `2` changes nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import ArgumentError, RecoupError
from .settings import format_bytes

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    Record = TypeVar("Record", bound=DataclassInstance)

MOST_DEPTH = 16
_TOO_DEEP = f"it is nested deeper than the limit of {MOST_DEPTH} levels"
_MOST_CHARACTERS = 500
_MOST_NUMBER = 2**62
_EXPECTED = {"str": "text", "bool": "true or false", "int": "a whole number", "float": "a number"}


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], most_bytes: int) -> Iterator[dict[str, Any]]:
    """Yields the file's JSON object. Errors, here or in the `with` block, get the file's name."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None
    try:
        yield _parse(content, most_bytes)
    except (ValueError, RecoupError) as error:
        raise ArgumentError(f"cannot use {path}: {str(error)[:1000].rstrip('.')}.") from None


def check_format(data: dict[str, Any], name: str, newest: int, writer: str) -> None:
    if data.get("format") != name:
        raise ValueError(f'its "format" is not "{name}", so it does not come from {writer}')
    version = data.get("version")
    if not _as_type(version, "int"):
        raise ValueError("its version is missing or not a whole number from 1 up")
    if data["version"] > newest:
        raise ValueError(
            f"its format version, {version}, is newer than the {newest} that this recoup reads. "
            "Upgrade recoup"
        )


def record(kind: type[Record], data: object, where: str) -> Record:
    """Fills a dataclass of text, truth values and amounts, or raises `ValueError`."""
    if not isinstance(data, dict):
        raise ValueError(f"{where} is missing or not an object")
    fields = {}
    for field in dataclasses.fields(kind):
        value = _as_type(data.get(field.name), str(field.type))
        if value is None:
            amount = " from 0 to 2^62" if field.type in ("int", "float") else ""
            raise ValueError(
                f"{where}.{field.name} is missing or not {_EXPECTED[str(field.type)]}{amount}"
            )
        fields[field.name] = value
    return kind(**fields)


def printable(text: str) -> str:
    """Text from a file must not steer a terminal, fail to encode, or widen a table without end."""
    text = text[:_MOST_CHARACTERS]
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """What was at `path` stays until all of `text` is on the disk."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_text(text, encoding="utf-8")
        else:
            _replace(target.resolve(), text)
    except OSError as error:
        raise RecoupError(f"cannot write {path}: {error.strerror}.") from error


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".recoup-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _parse(content: bytes, most_bytes: int) -> dict[str, Any]:
    if len(content) > most_bytes:
        raise ValueError(f"it is larger than the limit of {format_bytes(most_bytes)}")
    try:
        data = json.loads(content)
    except ValueError as error:
        raise ValueError(f"it is truncated or not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(data, dict):
        raise ValueError("it does not hold a JSON object")
    level: list[Any] = [data]
    for _ in range(MOST_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children for item in items if isinstance(item, (dict, list))]
    if level:
        raise ValueError(_TOO_DEEP)
    return data


def _as_type(value: Any, name: str) -> object:
    if name == "str":
        return printable(value) if isinstance(value, str) else None
    if name == "bool":
        return value if isinstance(value, bool) else None
    if type(value) not in (int, float) or not 0 <= value <= _MOST_NUMBER:
        return None
    if name == "float":
        return float(value)
    return int(value) if value == int(value) else None
