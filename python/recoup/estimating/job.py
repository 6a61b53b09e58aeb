"""A diffusers model with its clip and its training: all that `recoup estimate` is asked."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from functools import cached_property

from ..errors import ArgumentError
from ..profiles import Policy
from .clips import Clip
from .longest import Lengths
from .sketch import MOST_NOISE_BYTES, agree, long_lists
from .traced import Trace, Training
from .video_model import VideoModel


@dataclass(frozen=True)
class Job:
    model: VideoModel
    latent: Clip
    batch_size: int
    training: Training
    #: Whether to trace with most blocks left out (sketch.py), which is quicker.
    is_sketched: bool = False

    @property
    def clip(self) -> Clip:
        return self.model.clip_of(self.latent)

    @cached_property
    def traced(self) -> Trace:
        return self._trace_at(self.latent)

    def checked(self) -> tuple[Trace, Job]:
        """The full trace, and the job for searches to use: a sketched job, if its sizes agree."""
        sketched = dataclasses.replace(self, is_sketched=True)
        whole = self.traced
        with contextlib.suppress(ArgumentError, ValueError):  # It may need all of its blocks.
            if long_lists(self.model.module) and agree(sketched.traced, whole):
                return whole, sketched
        return whole, self

    @cached_property
    def longest_frames(self) -> dict[str, int]:
        """For each of three policies: 0 if not even the shortest clip fits."""
        model, geometry = self.model, self.model.geometry

        def latent_of(length: int) -> Clip:
            return geometry.with_length(self.latent, length)

        lengths = Lengths(
            lambda length: self._trace_at(latent_of(length)),
            {geometry.length_of(self.latent): self.traced},
            model.most_length,
        )
        # An answer must still fit when it is asked for, and then traced as a whole.
        frames, doubt_bytes = {}, MOST_NOISE_BYTES * self.is_sketched
        for name in ("auto", "full", "none"):
            length = lengths.longest(Policy(name), doubt_bytes, checks_next=not self.is_sketched)
            frames[name] = model.clip_of(latent_of(length)).frames if length else 0
        return frames

    def _trace_at(self, latent: Clip) -> Trace:
        return self.model.trace(latent, self.batch_size, self.training, sketching=self.is_sketched)
