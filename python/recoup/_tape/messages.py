"""The errors of a value that cannot be brought back as forward saved it."""

from __future__ import annotations

from typing import Any

import torch

from .._pytorch import moved_weights, subclasses
from ..errors import RecoupError

View = tuple[torch.dtype, torch.Size, tuple[int, ...]]

FILLS_CACHE = "it writes to a part of a large tensor that outlives it, which a replay would copy."
SAVES_UNSTRIDED = "it saves a sparse or nested activation, which a replay cannot make."
NO_KEYS = (
    "another library has taken the dispatch keys on which recoup records, or PyTorch has none."
)
_REMEDIES = {
    "lost": "Clone that tensor before writing to it. recoup will copy it from now on.",
    "unread": "This step's gradients are incomplete: discard them, and run the step again.",
}
#: On a GPU these show only at the end of backward, when the gradients have been computed.
_LATE_PROBLEMS = {
    "changed weight": "a weight has been given other values since forward, such as through .data",
    "written weight": "a weight has been modified by an inplace operation since forward",
    "changed input": "an input has been changed since forward through .data, numpy or a pointer",
    "written argument": "an autograd.Function has begun to write to an argument through a pointer",
    "changed function": "an autograd.Function gave other values in backward than in forward",
    "changed replay": "a replay gave other values than forward, as it does if another thread has "
    "drawn from the block's generator",
    "changed result": "it was run again in backward, and gave other values than in forward",
}


def error(title: str, what: str, details: tuple[Any, ...]) -> RecoupError:
    if what == "mismatch":
        return _mismatch_error(title, *details)
    if what == "rerun":
        expected, found = map(_describe, details)
        return rerun_error(title, f"saved {found} where forward saved {expected}")
    if what.endswith("weight"):
        return moved_weights.error(title, what, *details)
    tensor = f"{details[0]} {list(details[1])}"
    if what == "written":
        return subclasses.written_error(title, tensor, *details[2:])
    return RecoupError(f"{title}: cannot restore a saved {tensor}: {details[2]}. {_REMEDIES[what]}")


def late_error(title: str, what: str) -> RecoupError:
    return RecoupError(
        f"{title}: {_LATE_PROBLEMS[what]}. This step's gradients are wrong: discard them, and make "
        "such changes only after backward."
    )


def rerun_error(title: str, problem: str) -> RecoupError:
    return RecoupError(
        f"{title} was run again in backward, since recoup cannot replay all that it does, and it "
        f"{problem}. It depends on something that has changed since forward, or another thread "
        "draws from its generator. Restore that with contexts=, declare its operators with "
        "recoup.declare_repeatable, or raise the budget or offload so that it is not re-run."
    )


def _describe(view: View) -> str:
    return f"{view[0]} {list(view[1])} with strides {list(view[2])}"


def _mismatch_error(
    title: str, operator: Any, line: tuple[str, int] | None, expected: View, found: View
) -> RecoupError:
    place = f"{line[0]}:{line[1]}" if line else 'a line that verify="always" would show'
    outcome = "other values" if expected == found else _describe(found)
    return RecoupError(
        f"{title}: replaying {operator}, called at {place}, gave {outcome} where forward gave "
        f"{_describe(expected)}. Either the kernel is not repeatable, or something that it reads "
        "was changed in a way that PyTorch does not track: through .data, by a C++ extension, or "
        "by another thread that draws from the same generator. Change it only after backward, give "
        "that thread a torch.Generator of its own, or leave this block out with blocks=."
    )
