"""What `recoup run` says of a model: its settled plan, a line now and then, and a summary."""

from __future__ import annotations

import collections
import itertools
import os
import statistics
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from .. import profiles
from .._model.model import ManagedModel
from ..errors import RecoupError
from ..profiles import gain
from ..settings import format_bytes
from ..stats import Stats, describe_fates

#: A plan has settled once this many passes in a row agree.
_AGREEING_PASSES = 3
#: With varying shapes passes may never agree, but by now a GPU's plans have stopped growing.
_MOST_UNSETTLED_PASSES = 10


def write(text: str) -> None:
    """To standard error, above any progress bar. rich's bars see to that themselves."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # Without a bar, tqdm would make a lock, and that fixes multiprocessing's start method.
    if tqdm is not None and getattr(tqdm, "_instances", None):
        tqdm.write(text, file=sys.stderr)
    else:
        print(text, file=sys.stderr, flush=True)


def numbered(path: str | None) -> Iterator[str]:
    """profile.json, profile-2.json and so on."""
    if path is not None:
        yield path
        stem, suffix = os.path.splitext(path)
        yield from (f"{stem}-{number}{suffix}" for number in itertools.count(2))


@dataclass
class Progress:
    """One model's progress. Outlives the model, which a script may delete to make room."""

    name: str
    read_stats: weakref.WeakMethod[Callable[[], Stats | None]]
    managed: weakref.ref[ManagedModel]
    model: weakref.ref[nn.Module] | None
    #: Shared by all models. Each takes a path at its first pass, since some never train.
    profile_paths: Iterator[str]
    profile_path: str | None = None
    #: 1 if the model was found only after its first backward pass.
    earlier_passes: int = 0
    stats: Stats | None = None
    optimizer_steps: int = 0
    has_settled: bool = False
    #: How many backward passes the optimizer's steps have used up.
    _counted_passes: int = 0
    _logged_at: float = field(default_factory=time.perf_counter)
    #: The fates and the seconds of the latest passes.
    _latest: collections.deque[tuple[str, float]] = field(
        default_factory=lambda: collections.deque(maxlen=_AGREEING_PASSES)
    )

    @property
    def passes(self) -> int:
        return self.earlier_passes + (0 if self.stats is None else self.stats.steps)

    def count_optimizer_step(self) -> bool:
        """Counts a step if the model has had a new pass, so several optimizers count as one."""
        is_new = self.passes > self._counted_passes
        if is_new:
            self.optimizer_steps, self._counted_passes = self.optimizer_steps + 1, self.passes
        return is_new

    def refresh(self) -> bool:
        """Whether a backward pass has gone through the model since the last call."""
        before = self.passes
        if (read_stats := self.read_stats()) is not None:
            self.stats = read_stats() or self.stats
        return self.passes > before

    def follow_plan(self, terms: str, seconds: float) -> str | None:
        """After each pass: what there is to say, if anything.

        Until the plan has settled the profile is written anew, so a run that fails leaves one.
        """
        stats, managed = self.stats, self.managed()
        if self.has_settled or stats is None or managed is None:
            return None
        if not self._latest:
            self.profile_path = next(self.profile_paths, None)
        # The first pass has no plan and includes warm-up, so it never counts as agreeing.
        self._latest.append((describe_fates(stats) if self._latest else "", seconds))
        fates, times = zip(*self._latest, strict=True)
        agree = fates.count(fates[0]) == _AGREEING_PASSES
        self.has_settled = agree or stats.steps >= _MOST_UNSETTLED_PASSES
        if not (self.has_settled or self.profile_path):
            return None
        lines = []
        try:
            profile = profiles.capture(managed, self.model() if self.model else None)
            if self.has_settled:
                lines.append(f"the plan for {self.name} has settled, with {terms}.")
                placed = managed.placement if profile.weights != "keep" else None
                lines += gain.describe(
                    profile, stats, placed.held_bytes if placed else 0, statistics.median(times)
                )
            if self.profile_path:
                profiles.save(profile, self.profile_path)
        except (RecoupError, ValueError) as error:  # A full disk, say, must not end the training.
            lines.append(f"no profile of {self.name}: {error}")
            self.profile_path = None
        return "\n  ".join(lines) or None

    def log_line(self, step: int, since_steps: int) -> str:
        before, self._logged_at = self._logged_at, time.perf_counter()
        line = (
            f"step {step} of {self.name}: {(self._logged_at - before) / since_steps:.3g} s a step"
        )
        if (stats := self.stats) is None:
            return f"{line}."
        return f"{line}, peak +{format_bytes(stats.peak_bytes)}; {describe_fates(stats)}."

    def __str__(self) -> str:
        stats = self.stats
        if stats is None:
            return f"{self.name}: no step went through it while it was managed"
        count = _count(self.passes, "backward pass", "backward passes")
        if self.optimizer_steps:
            steps = _count(self.optimizer_steps, "step", "steps")
            count = steps if self.optimizer_steps == self.passes else f"{steps}, of {count}"
        return (
            f"{self.name}: {count}. The last peaked at +{format_bytes(stats.peak_bytes)}, and "
            f"{describe_fates(stats)}."
            + " The run ended before the plan had settled." * (not self.has_settled)
            + f" Its profile is in {self.profile_path}." * bool(self.profile_path)
        )


def _count(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"
