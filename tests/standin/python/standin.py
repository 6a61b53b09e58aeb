"""What a script can ask the stand-in: `counters()`, `counting()` and `problems()`."""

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

_ticks = itertools.count()
_shim = ctypes.CDLL("libcuda.so.1")
_shim.standin_report.restype = ctypes.c_char_p


def _report(kind):
    rows = (line.partition(" ") for line in _shim.standin_report(kind).decode().splitlines())
    return collections.Counter({name: float(number) for number, _, name in rows})


def counters():
    """Launches, copies, each kind of wait of the host (`syncs_...`), and modelled seconds."""
    return _report(0)


def problems():
    """Races between streams, and kernels that ran without values, with how often each was seen."""
    return _report(1)


def set_memory(count):
    """Gives each card that many bytes from now on, or what is in use if that is more."""
    _shim.standin_set_memory(ctypes.c_size_t(count))


@contextlib.contextmanager
def counting():
    """Gives a counter that, after the statement, holds what was added during it."""
    before, added = counters(), collections.Counter()
    yield added
    added.update(counters() - before)


def start():
    import standin_twins  # noqa: F401
    import torch

    torch.ops.load_library(os.path.join(os.environ["STANDIN_BUILD"], "follower.so"))
    torch.ops.standin.follow()
    atexit.register(_summarise)
    if "STANDIN_VALUE_LIMIT" in os.environ:  # So that benchmarks show the modelled time.
        time.perf_counter = lambda: counters()["seconds"] + next(_ticks) * 1e-9
    if "STANDIN_TRACE" in os.environ:
        faulthandler.register(signal.SIGUSR1, sys.__stderr__, all_threads=False)


def _summarise():
    time.sleep(1)  # Or plain PyTorch too can abort here, if Python ends just after a backward.
    for text, count in problems().items():
        print(f"standin: {count:.0f} times: {text}", file=sys.stderr)
