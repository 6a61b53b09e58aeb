"""Compares what backward finds with what one call's forward had."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .._pytorch import extensions, private
from ..errors import RecoupError
from . import messages, verdicts
from .audits import Audits
from .habits import Habits
from .repeat import Checker, Repetition, Results

#: Runs the block again. The error is that of a saved tensor which has other values now.
Run = Callable[[], tuple[Repetition, Exception | None]]
_MOST_REPETITIONS = 3


class Repeater(Checker, Protocol):
    def run_again(self, function: Run, /) -> tuple[Repetition, Exception | None]: ...


@dataclass(frozen=True)
class _LateMismatch:
    title: str
    what: str
    is_excused: Callable[[], bool]
    habits: Habits

    def __call__(self) -> None:
        self.habits.is_suspect = True
        if not self.is_excused():
            raise messages.late_error(self.title, self.what)


class Checks:
    def __init__(self, title: str, habits: Habits, audits: Audits, *, verifies: bool) -> None:
        self.results: Results | None = None
        self._title = title
        self._habits = habits
        self._audits = audits
        self._has_missed_write = False
        self._verifies = verifies
        self._comparisons: list[verdicts.Comparison] = []

    def compare(
        self,
        expected: object,
        found: object,
        what: str | None,
        is_excused: Callable[[], bool] = lambda: False,
    ) -> bool:
        """As `checksums_match` in the extension."""
        if (
            what is None
            or not (isinstance(expected, Tensor) and isinstance(found, Tensor))
            or expected.shape != found.shape
            or not self._can_put_off(what)
        ):
            return verdicts.are_equal(expected, found)
        if what == "written argument":
            verdicts.compare_before_backward(verdicts.Comparison(expected, found, self._miss_write))
            return True
        on_mismatch = _LateMismatch(self._title, what, is_excused, self._habits)
        self._comparisons.append(verdicts.Comparison(expected, found, on_mismatch))
        self.hand_in()
        return True

    def _can_put_off(self, what: str) -> bool:
        """Only a comparison that is made at once can have the block fall back, and go on."""
        habits = self._habits
        is_new = habits.first_compared.setdefault(what, self._audits.steps) == self._audits.steps
        is_settled = not (is_new or habits.is_suspect or self._audits.is_wary)
        # An extension may start to write in any step, and nothing but a replay shows that.
        is_exposed = what == "changed replay" and extensions.may_write_unseen()
        return is_settled and not (self._verifies or is_exposed)

    def _miss_write(self) -> None:
        self._has_missed_write = True
        self._audits.be_wary()

    def is_tape_complete(self) -> bool:
        """False if a Function has written to an argument without the tape knowing."""
        verdicts.read_before_backward()
        return not self._has_missed_write

    def hand_in(self) -> None:
        """Comparisons that were put off in forward wait for the call's backward."""
        while self._comparisons and private.backward_pass() >= 0:
            verdicts.compare_after_backward(self._comparisons.pop())

    def try_rerun(self, call: Repeater, run: Run) -> list[Tensor] | None:
        """What a re-run saved, or None if it fails or returns other values than forward did."""
        assert self.results is not None
        try:
            (saved, results, *_), _ = call.run_again(run)
        except RecoupError:
            return None
        pairs = self.results.pairs(call, results)
        return saved if pairs and all(verdicts.are_equal(*pair) for pair in pairs) else None

    def rerun(self, call: Repeater, run: Run, *, can_wait: bool) -> list[Tensor]:
        """What a re-run saved, if it did what forward did."""
        expected, habits = self.results, self._habits
        assert expected is not None
        (saved, results, first_drawn, _), error = call.run_again(run)
        is_unchecked = self._audits.verify == "never" or habits.is_unrepeatable
        if can_wait and is_unchecked and not self._verifies:
            return saved
        pairs, is_close = expected.pairs(call, results), expected.closeness(results)
        what = "changed result" if can_wait else None
        is_proven = can_wait or bool(pairs)  # With no checksums to compare, keep the first error.
        if (
            error is None
            and is_proven
            and all(self.compare(*pair, what, is_close) for pair in pairs)
        ):
            return saved
        # Atomics add in another order each time. Changed state would give the same again, and a
        # thread that draws from the same generator would leave that in another state.
        attempts = _MOST_REPETITIONS if pairs and is_close() else 0
        while attempts and not habits.is_unrepeatable:
            attempts -= 1
            saved.clear()
            (saved, results, drawn, _), _ = call.run_again(run)
            habits.is_unrepeatable = drawn == first_drawn and not all(
                verdicts.are_equal(first[1], later[1])
                for first, later in zip(pairs, expected.pairs(call, results), strict=False)
            )
        if habits.is_unrepeatable and pairs and is_close():
            return saved
        raise error or messages.rerun_error(self._title, "gave other values than forward")
