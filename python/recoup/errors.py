"""What recoup raises and warns with."""

from __future__ import annotations


class RecoupError(RuntimeError):
    """Any failure that recoup reports."""


class BudgetError(RecoupError):
    """The budget is too small. `floor_bytes` is the least that works, counted as the budget is."""

    def __init__(self, message: str, floor_bytes: int) -> None:
        super().__init__(message)
        self.floor_bytes = floor_bytes

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.floor_bytes), self.__dict__


class ArgumentError(RecoupError, ValueError):
    """An argument, flag or environment variable that cannot be used."""


class RecoupWarning(UserWarning):
    """Training goes on and is correct, but not in the way that was asked for."""
