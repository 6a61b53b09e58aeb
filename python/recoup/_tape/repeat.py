"""Runs a block's Python again for the tensors that it saves, and checks what it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _engine
from .._pytorch import checksums, private, subclasses
from .._pytorch.storages import is_strided
from ..errors import RecoupError
from . import messages
from .global_state import GlobalState

_CHUNK = 1024
#: Another order of sums moves a chunk's norm by less than this, or than its dtype's precision.
_ROUNDING = 1e-5


class Checker(Protocol):
    def checksum(self, tensor: Tensor, /) -> object: ...
    def storage_checksum(self, tensor: Tensor, /) -> object: ...
    def compare(self, expected: object, found: object, what: str | None, /) -> bool: ...


class Repetition(NamedTuple):
    saved: list[Tensor]
    results: list[Tensor]
    #: Equal for two that have drawn as many random numbers.
    drawn: int
    #: Of `saved`, when each was saved.
    versions: list[int]


def results_in(result: Any) -> list[Tensor]:
    """A block may return them as the attributes of an object."""
    found = subclasses.plain_tensors_in(result)
    return found or subclasses.plain_tensors_in(getattr(result, "__dict__", None))


def repeat(
    title: str,
    state: GlobalState,
    run: Callable[[], Any],
    leaf_count: int,
    inspect: Callable[[int, Tensor], None] | None = None,
) -> Repetition:
    saved: list[Tensor] = []
    versions: list[int] = []

    @private.untraced
    def collect(tensor: Tensor) -> int | None:
        leaves = subclasses.plain_leaves(tensor)
        for leaf in leaves:
            if inspect is not None:
                inspect(len(saved), leaf)
            saved.append(private.make_alias(Tensor, leaf) if is_strided(leaf) else leaf.detach())
            versions.append(private.version(leaf))
        return len(saved) - 1 if len(leaves) == 1 and leaves[0] is tensor else None

    @private.untraced
    def unpack(place: int | None) -> Tensor:
        """For a block that differentiates something in its own forward."""
        if place is None or place >= len(saved):
            raise RecoupError("the graph of a re-run block cannot be differentiated")
        return saved[place]

    @private.eager
    def run_and_fingerprint() -> tuple[Any, int]:
        result, generator = run(), state.device.generator()
        return result, 0 if generator is None else checksums.fingerprint(generator.get_state())

    pack = collect if inspect else functools.partial(_engine.collect, saved, versions, collect)
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            result, drawn = state.run(run_and_fingerprint)
    except (RecoupError, torch.OutOfMemoryError):
        saved.clear()
        raise
    except Exception as error:
        saved.clear()
        raise messages.rerun_error(title, f"raised {type(error).__name__}: {error}") from error
    # The hook may live on in a graph that the block stored somewhere.
    taken, saved[:] = saved[:], []
    if len(taken) != leaf_count:
        raise messages.rerun_error(title, f"saved {len(taken)} tensors, and forward {leaf_count}")
    return Repetition(taken, results_in(result), drawn, versions)


class Results:
    """Checksums of what a call returned, to verify a re-run."""

    def __init__(
        self, checker: Checker, results: list[Tensor], inputs: list[Tensor], *, roughly: bool
    ) -> None:
        places = [
            i for i, tensor in enumerate(results) if is_strided(tensor) and not tensor.is_meta
        ]
        # The rest may be a cache that later calls write to, or memory that nobody wrote to.
        given = {id(tensor.untyped_storage()) for tensor in inputs if is_strided(tensor)}
        places = [i for i in places if id(results[i].untyped_storage()) not in given] or places
        self._places = [i for i in places if results[i].requires_grad] or places
        self._count = len(results)
        self._checksums = self.checksums(checker, results)
        self._norms = [_norms(results[i]) for i in self._places] if roughly else None

    def checksums(self, checker: Checker, results: list[Tensor]) -> list[object]:
        return [checker.checksum(results[i]) for i in self._places]

    def pairs(self, checker: Checker, results: list[Tensor]) -> list[tuple[object, object]]:
        """Forward's checksums, each with a re-run's."""
        if len(results) != self._count:
            return [(self._count, len(results))]
        return list(zip(self._checksums, self.checksums(checker, results), strict=True))

    def closeness(self, results: list[Tensor]) -> Callable[[], bool]:
        """What it returns may wait for the device, and does not keep `results` alive."""
        if self._norms is None or len(results) != self._count:
            return lambda: False
        rows = [
            (expected, _norms(results[place]), max(_precision(results[place].dtype), _ROUNDING))
            for place, expected in zip(self._places, self._norms, strict=True)
        ]
        return lambda: all(
            a.shape == b.shape and torch.allclose(a, b, tolerance, 0, equal_nan=True)
            for a, b, tolerance in rows
        )


def _precision(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _norms(tensor: Tensor) -> Tensor:
    with private.no_dispatch():
        flat = private.make_alias(Tensor, tensor).reshape(-1)
        if flat.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            return torch.empty(0)
        whole = len(flat) // _CHUNK * _CHUNK
        # Only a GPU widens them without a copy.
        dtype = torch.promote_types(flat.dtype, torch.float32) if flat.is_cuda else None
        parts = (flat[:whole].view(-1, _CHUNK), flat[None, whole:])
        return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts])
