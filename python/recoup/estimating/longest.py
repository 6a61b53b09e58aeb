"""Finds the longest clip that fits.

A trace takes seconds, but each tensor's size is linear in the clip's length. So two traces give the
profile of any other length, and only the answer needs one of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..profiles import Policy
from .traced import Trace

#: After so many guesses it bisects, which ends whatever the curve is like.
_GUESSES = 6
#: A length of 1 lets PyTorch skip some copies, so it says less about the others.
_SHORT = 2
_SIGNED = ("level_bytes", "peak_bytes", "forward_level_bytes", "backward_level_bytes")


class Lengths:
    """One model's traces at lengths from 1 to `most`."""

    def __init__(self, trace_at: Callable[[int], Trace], known: dict[int, Trace], most: int):
        self._trace_at = trace_at
        self._traces = dict(known)
        self._most = most
        for length in (_SHORT, 2 * _SHORT, 1):
            if len(self._traces) < 2 and length <= most and length not in self._traces:
                self._trace(length)

    def longest(self, policy: Policy, doubt_bytes: int, *, checks_next: bool) -> int:
        """The greatest length that leaves `doubt_bytes` to spare, or 0.

        The answer is traced too, and with `checks_next` so is the length after it.
        """

        def spare_bytes(length: int) -> int:
            return self._at(length).spare_bytes(policy) - doubt_bytes

        while True:
            length = greatest(spare_bytes, list(self._traces), self._most)
            wanted = range(length, min(length + checks_next, self._most) + 1)
            doubtful = [each for each in wanted if each and each not in self._traces]
            if not doubtful:
                return length
            self._trace(doubtful[0])

    def _trace(self, length: int) -> Trace:
        self._traces[length] = self._trace_at(length)
        return self._traces[length]

    def _at(self, length: int) -> Trace:
        if length in self._traces:
            return self._traces[length]
        near, far = sorted(self._traces, key=lambda other: abs(other - length))[:2]
        try:
            return _blend(self._traces[near], self._traces[far], (length - near) / (far - near))
        except ValueError:  # The model does something else at one of the two.
            return self._trace(length)


def greatest(spare: Callable[[int], int], first: list[int], most: int) -> int:
    """The greatest number up to `most` with something to spare, or 0."""
    found = {number: spare(number) for number in first}
    while True:
        fails = min((n for n, left in found.items() if left < 0), default=most + 1)
        fits = max((n for n, left in found.items() if left >= 0 and n < fails), default=0)
        if fails == fits + 1:
            return fits
        guess = _crossing(found) if len(found) < len(first) + _GUESSES else None
        guess = min(max((fits + fails) // 2 if guess is None else guess, fits + 1), fails - 1)
        found[guess] = spare(guess)


def _crossing(found: dict[int, int]) -> int | None:
    """Where the line through the two points nearest to zero crosses zero."""
    near, far = sorted(found, key=lambda number: abs(found[number]))[:2]
    slope = (found[far] - found[near]) / (far - near)
    return int(near - found[near] / slope) if slope < 0 else None


def _blend(near: Trace, far: Trace, share: float) -> Trace:
    """Interpolates sizes from `near` to `far`. Times stay, since the floor ignores them."""

    def mix(a: Any, b: Any, name: str) -> Any:
        if isinstance(a, dict):
            return {key: mix(a[key], b[key], key) for key in a}
        if name in ("maker", "graph", "edges", "save") and a != b:
            raise ValueError("the two steps differ in more than their sizes")
        if isinstance(a, list) and (name == "graphs" or name.endswith("bytes")):
            return [mix(x, y, name) for x, y in zip(a, b, strict=True)]
        if not name.endswith("bytes"):
            return a
        mixed = round(a + share * (b - a))
        return mixed if name in _SIGNED else max(mixed, 0)

    profile, other = near.step, far.step
    parts = {
        name: mix(getattr(profile, name), getattr(other, name), name)
        for name in ("graphs", "calls", "lead_in_bytes")
    }
    callers_bytes = mix(profile.memory.callers_bytes, other.memory.callers_bytes, "bytes")
    memory = dataclasses.replace(profile.memory, callers_bytes=callers_bytes)
    return dataclasses.replace(
        near,
        step=dataclasses.replace(profile, memory=memory, **parts),
        held_bytes=mix(near.held_bytes, far.held_bytes, "bytes"),
    )
