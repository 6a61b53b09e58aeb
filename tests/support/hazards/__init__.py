"""Small training programs that are hard to checkpoint, replay or offload.

``check(name, apply)`` trains one untouched copy and one that went through
``apply``, and lists all bitwise differences::

    @pytest.mark.parametrize("name", CASES)
    def test_matches_plain_training(name):
        assert check(name, enable_checkpointing) == []

Models and inputs are made on ``devices.current()``.

``apply`` may wrap or replace the entries of ``model.blocks``, or the model, but
must keep the original modules alive inside: steps hold references to them.
Equality says nothing about memory saved: an ``apply`` that does nothing passes
every case but ``block_swap_linear``.
"""

from . import (  # noqa: F401 (importing them registers their cases)
    aliasing,
    ambient_state,
    autograd_engine,
    data_dependent,
    in_place,
    late_writes,
    layers,
    opaque_kernels,
    ordinary,
    randomness,
    side_effects,
    signatures,
    surroundings,
    weights,
)
from .comparison import check, differences_between, enlarged, plain_run, train
from .parts import (
    BATCH,
    DEPTH,
    DIM,
    HEADS,
    TOKENS,
    Block,
    Net,
    attend,
    chain,
    finish,
    heads,
    loss_of,
    noisy,
    residual,
    sample,
    standard,
)
from .registry import CASES, Case, Observed

__all__ = [
    "BATCH",
    "CASES",
    "DEPTH",
    "DIM",
    "HEADS",
    "TOKENS",
    "Block",
    "Case",
    "Net",
    "Observed",
    "attend",
    "chain",
    "check",
    "differences_between",
    "enlarged",
    "finish",
    "heads",
    "loss_of",
    "noisy",
    "plain_run",
    "residual",
    "sample",
    "standard",
    "train",
]
