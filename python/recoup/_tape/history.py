"""What earlier calls of a block have shown, which decides how later ones are recorded."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._ranks import sharding
from .steadiness import Steadiness


@dataclass(eq=False)
class BlockHistory:
    nested_units: sharding.NestedUnits = field(default_factory=sharding.NestedUnits)
    steadiness: Steadiness = field(default_factory=Steadiness)
    #: For each kind of comparison, the step in which the block first needed it.
    first_compared: dict[str, int] = field(default_factory=dict)
    #: Replays do not reproduce the block's saved tensors, so it is always re-run.
    falls_back: bool = False
    #: The index of the first of `Rerun.scopes` with which a fall-back re-run has worked.
    scope: int = 0
    #: A call has fallen back for what it did in forward, such as filling a large cache.
    fills_cache: bool = False
    #: The modules, such as `random`, whose global generator the block draws from.
    draws_from: frozenset[str] = frozenset()
    #: The block's results differ in their bits from one run to the next.
    is_unrepeatable: bool = False
    #: A hash of the storages that its weights had in its last call.
    weight_places: int | None = None
    #: For how many more calls its weights count as being swapped all the time.
    swapping_calls: int = 0
    #: A comparison that was put off has failed, so from now on all are made at once.
    is_suspect: bool = False
