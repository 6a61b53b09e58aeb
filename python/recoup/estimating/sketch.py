"""Traces a deep model with most of its blocks left out, and puts them back into the profile.

The blocks in the middle of a list do the same, so each adds the same to the levels of memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import nn

from ..profiles.profile import Table
from .trace import block_paths, trace
from .traced import Trace, Training
from .weights import total_bytes

#: The index of the block that stands for those left out. Earlier blocks and the last are kept.
_REPEATED = 2
_LEAST_BLOCKS = 8
MOST_NOISE_BYTES = 2**24
_FORWARD = ("forward_level_bytes", "after_forward_bytes")
_BACKWARD = ("backward_level_bytes", "after_backward_bytes")


def sketch(model: nn.Module, inputs: object, training: Training) -> Trace:
    """Traces a shortened model. Trust its sizes once `agree` has passed, and never its times."""
    with _shortened(model) as copies:
        traced = trace(model, inputs, training, copies)
    calls = traced.step.calls
    for path, count in copies.items():
        trained = (p for p in model.get_submodule(path).parameters() if p.requires_grad)
        gradients_bytes = total_bytes(trained) // training.ranks if training.adds_gradients else 0
        calls = _with_copies(calls, calls["name"].index(path), count, gradients_bytes)
    calls["block"] = list(range(len(calls["block"]))) if copies else calls["block"]
    return dataclasses.replace(traced, step=dataclasses.replace(traced.step, calls=calls))


def agree(sketched: Trace, whole: Trace) -> bool:
    def sizes(traced: Trace) -> list[int]:
        calls = traced.step.calls
        columns = (calls[name] for name in (*_FORWARD, *_BACKWARD, "weight_bytes"))
        return [traced.held_bytes, *(size for column in columns for size in column)]

    # A few small tensors stay longer in some calls than in others.
    noise_bytes = min(0.01 * max(whole.step.calls["after_backward_bytes"]), MOST_NOISE_BYTES)
    return sketched.step.calls["graph"] == whole.step.calls["graph"] and all(
        abs(a - b) <= noise_bytes for a, b in zip(sizes(sketched), sizes(whole), strict=True)
    )


def long_lists(model: nn.Module) -> dict[str, nn.ModuleList]:
    """The lists of blocks that are worth shortening, by path. With none, a sketch is a trace."""
    paths = dict.fromkeys(path.rpartition(".")[0] for path in block_paths(model, None))
    return {
        path: blocks
        for path in paths
        if isinstance(blocks := model.get_submodule(path), nn.ModuleList)
        and len(blocks) >= _LEAST_BLOCKS
    }


@contextlib.contextmanager
def _shortened(model: nn.Module) -> Iterator[dict[str, int]]:
    """Gives, for the path of each block to repeat, how many blocks were left out after it."""
    copies = {}
    with contextlib.ExitStack() as restore:
        for path, blocks in long_lists(model).items():
            rest = list(blocks)[_REPEATED + 1 :]
            restore.callback(_end_with, blocks, rest)
            _end_with(blocks, rest[-1:])
            copies[f"{path}.{_REPEATED}"] = len(rest) - 1
        yield copies


def _end_with(blocks: nn.ModuleList, rest: list[nn.Module]) -> None:
    del blocks[_REPEATED + 1 :]
    blocks.extend(rest)


def _with_copies(calls: Table, at: int, count: int, gradients_bytes: int) -> Table:
    """Repeats call `at`. Memory grows by earlier blocks' leftovers and later blocks' gradients."""
    forward, backward = calls[_FORWARD[0]], calls[_BACKWARD[0]]
    left_bytes = dict.fromkeys(_FORWARD, forward[at] - forward[at - 1])
    left_bytes |= dict.fromkeys(_BACKWARD, backward[at] - backward[at - 1] + gradients_bytes)
    longer: Table = {name: [] for name in calls}
    for call in range(len(forward)):
        for earlier in range(count + 1) if call == at else [count * (call > at)]:
            for name, column in calls.items():
                item = column[call]
                if name in left_bytes:
                    item += earlier * left_bytes[name]
                if name in _BACKWARD:
                    item += (count - earlier) * gradients_bytes
                longer[name].append(item)
    return longer
