"""Compares gradients with PyTorch's own, also where those vary from run to run.

Attention's backward adds with atomics on a GPU. Strict determinism would hide that, but it also
rules out cuDNN's kernel, which is the one that recent GPUs train with.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

#: The loss, then the gradients.
Outcome = list[Tensor]
#: How many more times plain PyTorch is run, before a difference is held against recoup.
_REPEATS = 4
#: How much further off than PyTorch's other runs an outcome may be.
_SLACK = 4
#: If PyTorch's own runs differ at all, an error of one bf16 rounding always counts as noise.
_ROUNDING = 2**-8


@dataclass(frozen=True)
class Agreement:
    #: The largest relative error of any tensor. 0 means the same bits.
    error: float
    #: The same, among PyTorch's own runs. It is only measured as far as it is needed.
    noise: float

    @property
    def holds(self) -> bool:
        return self.error <= (max(_SLACK * self.noise, _ROUNDING) if self.noise else 0)


class Reference:
    def __init__(self, run: Callable[[], Outcome]) -> None:
        """`run` trains without recoup. `judge` may call it again."""
        self._run = run
        self._expected = run()
        self._noises: list[float] = []

    def judge(self, outcome: Outcome) -> Agreement:
        error = _distance(outcome, self._expected)
        while True:
            agreement = Agreement(error, max(self._noises, default=0.0))
            if agreement.holds or len(self._noises) == _REPEATS:
                return agreement
            noise = _distance(self._run(), self._expected)
            self._noises.append(noise if noise < 1 else 0.0)  # Such a run would excuse anything.


def _distance(outcome: Outcome, expected: Outcome) -> float:
    """The largest relative error, capped at 1. A NaN or a missing gradient counts as 1."""
    if len(outcome) != len(expected):
        return 1.0
    errors = [0.0]
    for ours, theirs in zip(outcome, expected, strict=True):
        if not torch.equal(ours, theirs):
            error = float((ours.double() - theirs.double()).norm() / theirs.double().norm())
            errors.append(error if error < 1 else 1.0)
    return max(errors)
