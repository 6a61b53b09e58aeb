"""How much of a GPU's memory PyTorch's allocator loses to gaps between tensors.

The gaps depend on the order in which a plan frees its tensors, so no trace of plain training shows
them. These shares cover what `make bench-simulated` finds on the real allocator.
"""

from __future__ import annotations

from dataclasses import dataclass

from .._devices import expandable_segments
from .machines import Machine


@dataclass(frozen=True)
class Gaps:
    """What is lost to gaps, as shares of the memory that is free when a step begins."""

    #: The most that the leanest plan loses. A job fits only if it leaves that much.
    lean_share: float
    #: The usual loss under a plan that fills the device, for which training leaves room.
    settled_share: float
    warnings: tuple[str, ...] = ()


NO_GAPS = Gaps(0, 0)
#: A full device gives back all free pages, and loses only the ends of those that are in use.
EXPANDABLE = Gaps(0.03, 0.04)
#: A segment that holds one small tensor is lost as a whole.
ORDINARY = Gaps(
    1 / 3,
    0.12,
    (
        "The allocator will run without expandable segments, so a third of the free memory is left "
        "for its gaps.",
    ),
)


def gaps_on(machine: Machine, *, may_expand: bool = True) -> Gaps:
    if not machine.is_gpu:
        return NO_GAPS
    room_bytes = machine.memory_bytes - machine.overhead_bytes
    may_expand &= room_bytes >= expandable_segments.LEAST_ROOM_BYTES
    return EXPANDABLE if may_expand and expandable_segments.would_be_on() else ORDINARY
