"""For tests that run on a GPU, real or the stand-in. tests/README.md says how to write them."""

import collections
import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

#: The module that `tests/standin/run` provides. None on a real GPU, and without one.
standin = sys.modules.get("standin")

_RUN = Path(__file__).parents[1] / "standin" / "run"
_CANNOT_SERVE = 77  # The status of `run` for a torch that it cannot serve.
_excused = collections.Counter()


def release_memory():
    """Leaves the allocator with only what is in use, which includes cuBLAS's workspaces."""
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    functional.linear(x, x, x[0]).sum().backward()  # Each thread has workspaces of its own.
    del x
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def limited(room_bytes):
    """Lets the allocator reserve `room_bytes` beyond what is in use now, and no more.

    The allocator reserves 2 MiB at a time for tensors of up to 1 MiB, and 20 MiB for those of up to
    10 MiB. Gaps in the segments that it holds already can be used besides.
    """
    release_memory()
    allowed_bytes = torch.cuda.memory_reserved() + room_bytes
    earlier = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(earlier)


def peak_of(step):
    """The most that `step()` allocates above its start, by PyTorch's counter, which it resets."""
    torch.cuda.reset_peak_memory_stats()
    start_bytes = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - start_bytes


def unexpected_problems():
    """What the stand-in has reported so far, outside `expecting_problems`."""
    return standin.problems() - _excused if standin else collections.Counter()


@contextlib.contextmanager
def expecting_problems():
    """Gives a counter of what the stand-in reports meanwhile, which then fails no test."""
    before, found = unexpected_problems(), collections.Counter()
    try:
        yield found
    finally:
        found.update(unexpected_problems() - before)
        _excused.update(found)


def run_on_standin(*arguments, **variables):
    """Runs `tests/standin/run` with this Python, for a test that needs a process of its own."""
    environment = os.environ | {"PYTHON": sys.executable} | variables
    command = [_RUN, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode == _CANNOT_SERVE:
        pytest.skip(done.stderr.strip())
    return done
