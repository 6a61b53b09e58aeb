"""What a script can ask of the stand-in GPU, or change in it."""

import atexit
import collections
import contextlib
import ctypes
import faulthandler
import itertools
import os
import signal
import sys
import time
from unittest import mock

#: Problems that a test has caused on purpose, which are not listed at exit.
excused = collections.Counter()

_ticks = itertools.count()
_libcuda = ctypes.CDLL("libcuda.so.1")
_libcuda.standin_report.restype = ctypes.c_char_p


def _report(kind):
    rows = (line.partition(" ") for line in _libcuda.standin_report(kind).decode().splitlines())
    return collections.Counter({name: float(number) for number, _, name in rows})


def counters():
    """Launches, copies, FLOPs, each kind of wait of the host (`syncs_...`), modelled seconds."""
    return _report(0)


def problems():
    """Races between streams, and kernels that ran without values, with how often each was seen."""
    return _report(1)


def set_memory(count):
    """Gives each card that many bytes from now on, or what is in use if that is more."""
    _libcuda.standin_set_memory(ctypes.c_size_t(count))


@contextlib.contextmanager
def counting():
    """Gives a counter that, after the statement, holds what was added during it."""
    before, added = counters(), collections.Counter()
    yield added
    added.update(counters() - before)


@contextlib.contextmanager
def ignoring_waits():
    """The driver's `cuStreamWaitEvent`, which recoup calls and PyTorch does not, does nothing."""
    _libcuda.standin_ignore_waits(1)
    try:
        yield
    finally:
        _libcuda.standin_ignore_waits(0)


@contextlib.contextmanager
def pinning_at_most(more_bytes):
    """The driver pins only this much beyond what is pinned now, as under WSL."""
    most_mib = (counters()["pinned_bytes"] + more_bytes) / 2**20
    with mock.patch.dict(os.environ, STANDIN_PINNED_MIB=str(most_mib)):
        yield


def start(torch):
    import standin_twins  # noqa: F401

    torch.ops.load_library(os.path.join(os.environ["STANDIN_BUILD"], "follower.so"))
    torch.ops.standin.follow()
    torch._C._jit_override_can_fuse_on_gpu(False)  # A fused kernel would have no values.
    atexit.register(_finish, torch)
    if "STANDIN_VALUE_LIMIT" in os.environ:  # So that benchmarks show the modelled time.
        time.perf_counter = lambda: counters()["seconds"] + next(_ticks) * 1e-9
    if "STANDIN_TRACE" in os.environ:
        faulthandler.register(signal.SIGUSR1, sys.__stderr__, all_threads=False)


def _finish(torch):
    if torch.cuda.is_initialized():
        torch.ops.standin.await_autograd()
    for text, count in (problems() - excused).items():
        print(f"standin: {count:.0f} times: {text}", file=sys.stderr)
