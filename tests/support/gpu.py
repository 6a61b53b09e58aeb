"""For tests that run on a GPU, real or the stand-in. tests/README.md says how to write them."""

import collections
import contextlib
import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import recoup
from recoup._pytorch import allocator_settings

#: The module that `tests/standin/run` provides. None on a real GPU, and without one.
standin = sys.modules.get("standin")

_RUN = Path(__file__).parents[1] / "standin" / "run"
_CANNOT_SERVE = 77  # The status of `run` for a torch that it cannot serve.
_MIB = 2**20


def make_workspaces():
    """cuBLAS allocates these at its first use in each thread, and autograd has a thread too."""
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    functional.linear(x, x, x[0]).sum().backward()


def forget_models():
    """Removes every handle, and the plans of `recoup.checkpoint`, which have none."""
    from recoup._model import checkpoint, hooks

    for site in list(hooks._sites):
        recoup.handle_of(site._model).remove()
    for plan in (checkpoint._unowned, checkpoint._nests):
        if plan.cache_info().currsize:
            plan().managed.close()
            plan.cache_clear()


def release_memory():
    """Leaves the allocator with only what is in use, which includes cuBLAS's workspaces."""
    make_workspaces()
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def limited(room_bytes):
    """Lets the allocator reserve `room_bytes` beyond what is in use now, and no more.

    The allocator reserves 2 MiB at a time for tensors of up to 1 MiB, and 20 MiB for those of up to
    10 MiB. Gaps in the segments that it holds already can be used besides.
    """
    release_memory()
    with _reserving_at_most(room_bytes):
        yield


@contextlib.contextmanager
def leaving_free(free_bytes):
    """Like `limited`, but to the byte for tensors of up to 1 MiB, since it fills all other gaps.

    It runs no operator, so a block may call it.
    """
    allocate, free = torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete
    rest_bytes = free_bytes % (2 * _MIB)
    holes = [allocate(size) for size in _small_pieces(rest_bytes)]
    torch.cuda.empty_cache()
    with gaps_filled():
        for address in holes:
            free(address)
        with _reserving_at_most(free_bytes - rest_bytes + _MIB):  # Less than one more segment.
            yield


@contextlib.contextmanager
def gaps_filled():
    """Takes up the gaps that earlier tests have left in the allocator's segments."""
    # The allocator uses the gaps in earlier tests' expandable segments only while those are on.
    settings = allocator_settings.read()
    allocator_settings.write("expandable_segments:True")
    ballast = [torch.cuda.caching_allocator_alloc(size) for size in _gaps()]
    allocator_settings.write("expandable_segments:False")
    allocator_settings.write(settings)
    try:
        yield
    finally:
        for address in ballast:
            torch.cuda.caching_allocator_delete(address)


def _small_pieces(total_bytes):
    return [min(total_bytes - start, _MIB) for start in range(0, total_bytes, _MIB)]


def _gaps():
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == 0 and segment["segment_pool_id"] == (0, 0):
            for size in (b["size"] for b in segment["blocks"] if b["state"] == "inactive"):
                if segment["segment_type"] == "small":
                    sizes += _small_pieces(size)
                elif size > _MIB:
                    sizes.append(size)
    return sorted(sizes, reverse=True)


@contextlib.contextmanager
def _reserving_at_most(more_bytes):
    allowed_bytes = torch.cuda.memory_reserved() + more_bytes
    earlier = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(earlier)


def failed_allocations():
    return torch.cuda.memory_stats()["num_ooms"]


def peak_of(step):
    """The most that `step()` allocates above its start, by PyTorch's counter, which it resets."""
    torch.cuda.reset_peak_memory_stats()
    start_bytes = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - start_bytes


def traced_peak_of(step):
    """Like `peak_of`, but from the allocator's trace, so that PyTorch's counter stays as it is."""
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        step()
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    signs = {"alloc": 1, "free_requested": -1}
    return max(itertools.accumulate(signs.get(e["action"], 0) * e.get("size", 0) for e in trace))


def skip_on_standin(device, lacking):
    if standin and device.type == "cuda":
        pytest.skip(f"the stand-in GPU lacks {lacking}")


def unexpected_problems():
    """What the stand-in has reported so far, outside `expecting_problems`."""
    return standin.problems() - standin.excused if standin else collections.Counter()


@contextlib.contextmanager
def expecting_problems():
    """Gives a counter of what the stand-in reports meanwhile, which then fails no test."""
    before, found = unexpected_problems(), collections.Counter()
    try:
        yield found
    finally:
        found.update(unexpected_problems() - before)
        if standin:
            standin.excused.update(found)


def run_on_standin(*arguments, **variables):
    """Runs `tests/standin/run` with this Python, for a test that needs a process of its own."""
    if sys.platform != "linux":
        pytest.skip("the stand-in GPU needs Linux")
    environment = os.environ | {"PYTHON": sys.executable} | variables
    command = [_RUN, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode == _CANNOT_SERVE:
        pytest.skip(done.stderr.strip())
    return done
