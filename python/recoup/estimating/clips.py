"""Clips in pixels, and the latents and tokens that a model sees of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class Clip(NamedTuple):
    """In pixels, or for a latent in the VAE's cells."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames} frame{'s' * (self.frames != 1)} of {self.height}x{self.width}"


@dataclass(frozen=True)
class Geometry:
    """The clips that a model takes. Their lengths are numbered from 1, the shortest."""

    #: The VAE's stride: pixels per latent cell, and frames per `chunk` latent frames.
    stride: Clip
    #: Cells in a token.
    patch: Clip
    #: Most VAEs encode the first frame alone.
    first_frames: int = 1
    first_cells: int = 1
    chunk: int = 1

    def latent_of(self, clip: Clip) -> Clip:
        """The nearest length, padded to whole patches, and sides cut to whole patches."""
        stride, patch = self.stride, self.patch
        chunks = max(clip.frames - self.first_frames + (stride.frames - 1) // 2, 0) // stride.frames
        return Clip(
            math.ceil((self.first_cells + chunks * self.chunk) / patch.frames) * patch.frames,
            clip.height // (stride.height * patch.height) * patch.height,
            clip.width // (stride.width * patch.width) * patch.width,
        )

    def clip_of(self, latent: Clip) -> Clip:
        stride, chunks = self.stride, (latent.frames - self.first_cells) // self.chunk
        frames = self.first_frames + chunks * stride.frames
        return Clip(frames, latent.height * stride.height, latent.width * stride.width)

    def grid_of(self, latent: Clip) -> Clip:
        """In tokens."""
        return Clip(*(cells // step for cells, step in zip(latent, self.patch, strict=True)))

    def length_of(self, latent: Clip) -> int:
        return (latent.frames - self.first_cells) // (self.chunk * self.patch.frames) + 1

    def with_length(self, latent: Clip, length: int) -> Clip:
        cells = self.first_cells + (length * self.patch.frames - 1) * self.chunk
        return latent._replace(frames=cells)
