"""Large matrices of cases, of which a run without `--sweep` takes a covering part."""

import pytest


def pairs(rows, columns, *, laps=1, rest=pytest.mark.sweep):
    """Every pair. Those on `laps` diagonals always run, and they take in each row and column."""
    rows, columns = list(rows), list(columns)
    usual = {
        (rows[turn % len(rows)], columns[(turn + 3 * lap) % len(columns)])
        for lap in range(laps)
        for turn in range(max(len(rows), len(columns)))
    }
    return [
        pytest.param(row, column, marks=() if (row, column) in usual else rest)
        for row in rows
        for column in columns
    ]
