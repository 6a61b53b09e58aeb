"""Runs a function of lists of tensors on a few rows of those lists at a time.

A row is one parameter's entry in each list, and a part is a run of rows. `torch._foreach_*` and the
update functions of `torch.optim` treat each row alone, so the results have the same bits. But
temporaries then exist for one part only, and a GPU can fetch the next part and send the previous
part home while it updates the current part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import moving, patches, storages
from .._weights import survey
from .._weights.homes import Home
from .holdings import Holdings, writable_home


def split(
    args: Sequence[Any], part_bytes: int, *, is_operator: bool, has_gaps: bool = False
) -> list[slice]:
    """The rows of each part. No part at all where splitting might change a result.

    `has_gaps` says that a row has None for the state that its shape does not need.
    """
    lists = [arg for arg in args if isinstance(arg, list) and arg]
    columns = [column for column in lists if any(isinstance(item, Tensor) for item in column)]
    if not columns or any(len(column) != len(lists[0]) for column in lists):
        return []
    # SGD has None for a buffer that is still to be made, and takes another way if only some are.
    if not has_gaps and any(len({item is None for item in column}) > 1 for column in lists):
        return []
    if any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in args):  # A scalar for each row.
        return []
    rows = [tuple(t for t in row if t is not None) for row in zip(*columns, strict=True)]
    if not all(
        type(t) in (Tensor, nn.Parameter) and survey.is_ordinary(t) for r in rows for t in r
    ):
        return []
    if any(t.is_cuda for row in rows for t in row) and not _are_alike(rows, is_operator):
        return []
    parts, first, count = [], 0, 0
    for number, row in enumerate(rows):
        row_bytes = sum(tensor.nbytes for tensor in row)
        if count and count + row_bytes > part_bytes:
            parts.append(slice(first, number))
            first, count = number, 0
        count += row_bytes
    return [*parts, slice(first, len(rows))]


def _are_alike(rows: list[tuple[Tensor, ...]], is_operator: bool) -> bool:
    """One odd row sends a whole list through slower kernels, which may round differently.

    The update functions sort their rows by device and dtype themselves.
    """
    kinds = {tuple((t.device, t.dtype) for t in row) for row in rows}
    return (len(kinds) == 1 or not is_operator) and all(
        survey.span_bytes(t) == t.nbytes and (t.shape != row[0].shape or _runs_like(t, row[0]))
        for row in rows
        for t in row
    )


def _runs_like(a: Tensor, b: Tensor) -> bool:
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def rows_of(args: Sequence[Any], rows: slice) -> list[Any]:
    return [arg[rows] if isinstance(arg, list) else arg for arg in args]


def update(
    function: Callable[..., None], args: Sequence[Any], parts: list[slice], holdings: Holdings
) -> None:
    """`function(*args)`, which changes its tensors in place."""
    with moving.unseen():
        homes = [home for _, home in _at_home(args, holdings)]
    if holdings.device.is_host or not homes or len(set(homes)) < len(homes):
        for rows in parts:
            _call(function, rows_of(args, rows), args, rows)
        return
    link = _Link(holdings)
    try:
        coming, gone = _Fetched(rows_of(args, parts[0]), link), None
        for number, rows in enumerate(parts, 1):
            part = coming
            if number < len(parts):
                coming = _Fetched(rows_of(args, parts[number]), link)
            link.compute.wait_event(part.arrived)
            try:
                _call(function, part.args, args, rows)
            finally:  # After an error too, so that all of a row has come equally far.
                part.send_back()
            if gone is not None:
                link.compute.wait_event(gone.left)  # Its memory is about to be freed.
            gone = part
    finally:
        with patches.uninterrupted():
            link.compute.wait_stream(link.inward)
            link.compute.wait_stream(link.outward)


def _call(function: Callable[..., None], part: list[Any], args: Sequence[Any], rows: slice) -> None:
    try:
        function(*part)
    finally:
        for arg, items in zip(args, part, strict=True):
            if isinstance(arg, list) and arg and arg[rows.start] is None:
                arg[rows] = items


def _at_home(args: Sequence[Any], holdings: Holdings) -> list[tuple[Tensor, Home]]:
    tensors = [t for arg in args if isinstance(arg, list) for t in arg if isinstance(t, Tensor)]
    found = [(t, writable_home(t.untyped_storage())) for t in tensors]
    device = holdings.device.device
    return [(t, home) for t, home in found if home and not home.slot_address and t.device == device]


class _Link:
    def __init__(self, holdings: Holdings) -> None:
        self.holdings = holdings
        device = holdings.device.device
        self.compute = torch.cuda.current_stream(device)
        self.inward, self.outward = torch.cuda.Stream(device), torch.cuda.Stream(device)


class _Fetched:
    """One part's arguments, with a copy on the GPU in place of each tensor that lies at home."""

    def __init__(self, args: list[Any], link: _Link) -> None:
        self._link = link
        self._copies: list[tuple[Tensor, Home, Tensor]] = []
        holdings = link.holdings
        with moving.unseen():
            away = _at_home(args, holdings)
            # Half of the room is left for temporaries. Tensors that do not fit are updated at home.
            room_bytes = (holdings.ceiling_bytes - holdings.device.allocated_bytes()) // 2
            for tensor, home in away:
                room_bytes -= home.bytes
                # Each failure waits for the GPU and makes PyTorch print, so one is enough.
                if room_bytes < 0 or (memory := _allocate(home.bytes, tensor)) is None:
                    break
                self._copies.append((tensor, home, memory))
            link.inward.wait_stream(link.compute)
            with torch.cuda.stream(link.inward):
                for _, home, memory in self._copies:
                    memory.copy_(home.on_host(), non_blocking=True)
            self.arrived = self.left = link.inward.record_event()
            copies = {id(t): storages.view_like(t, memory) for t, _, memory in self._copies}
        self.args = [
            [copies.get(id(item), item) for item in arg] if isinstance(arg, list) else arg
            for arg in args
        ]

    def send_back(self) -> None:
        link = self._link
        with patches.uninterrupted(), moving.unseen():
            link.outward.wait_stream(link.compute)
            with torch.cuda.stream(link.outward):
                for tensor, home, memory in self._copies:
                    home.on_host().copy_(memory, non_blocking=True)
                    torch.autograd.graph.increment_version(tensor)
            self.left = link.outward.record_event()


def _allocate(count: int, like: Tensor) -> Tensor | None:
    try:
        return torch.empty(count, dtype=torch.uint8, device=like.device)
    except torch.OutOfMemoryError:
        return None
