"""How streamed weights that are too large for a GPU's host are split between RAM and a drive.

Frozen weights are only read, so they go to the drive before any value does. Every block keeps the
same share of its bytes in RAM, and so takes as long to fetch as any other. Training and
`recoup estimate` both use these rules.
"""

from __future__ import annotations

from dataclasses import dataclass

#: A fetch should take at most this share of the previous block's forward, since times jitter.
_HIDDEN_SHARE = 0.9


@dataclass(frozen=True)
class Rates:
    """In bytes per second, to the device."""

    ram: float
    drive: float

    def mixed(self, ram_share: float) -> float:
        """The combined rate. RAM and drive are read in parallel, but share the link to the GPU."""
        return 1 / max(1 / self.ram, (1 - ram_share) / self.drive)

    def ram_share(self, forward_rate: float, streamed_bytes: int, room_bytes: int) -> float:
        """The least share with which forward does not wait, as far as `room_bytes` of RAM allow.

        `forward_rate` is the bytes of the blocks' weights for each second of their forward.
        """
        if not streamed_bytes:
            return 0.0
        wanted = 1 - self.drive * max(_HIDDEN_SHARE / forward_rate, 1 / self.ram)
        return max(min(wanted, room_bytes / streamed_bytes), 0.0)
