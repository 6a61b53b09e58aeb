"""Turns on PyTorch's expandable segments, without which a step that fills the card may not fit.

The allocator cannot release an ordinary segment that is partly in use, which can waste GiB. It can
release every free page of an expandable segment. The size of the first step is not known
beforehand, so expandable segments are on from that step until the last handle is removed.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Callable

import torch

from .._pytorch import allocator_settings
from . import wddm

#: The first is read by every release, and the second by new ones.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
#: Doubled, so that recoup can tell its own setting from any that the user makes later.
_ON_BY_RECOUP = f"{_ON},{_ON}"
#: Segments grow by 20 MiB pages. With less free memory, unused page ends cost more than they save.
LEAST_ROOM_BYTES = 2**30
#: Expandable segments need virtual memory management (attribute 102), which virtual GPUs may lack.
_LACKS_SUPPORT = 3
_ASK_DRIVER = f"""
import ctypes, sys
cuda, count, has = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.c_int()
if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
    sys.exit(1)
for device in range(count.value):
    if cuda.cuDeviceGetAttribute(ctypes.byref(has), 102, device) or not has.value:
        sys.exit({_LACKS_SUPPORT})
"""

_users: weakref.WeakSet[object] = weakref.WeakSet()


def acquire(user: object, free_bytes: Callable[[], int]) -> None:
    """Turns expandable segments on before a step, unless the user has configured the allocator.

    What was allocated earlier stays in ordinary segments, and so can still be sent to other
    processes. Sending an expandable segment needs a system call that containers often forbid.
    """
    if user in _users:
        return
    if free_bytes() < LEAST_ROOM_BYTES:
        _undo_if_unused()
        return
    _users.add(user)
    if torch.version.cuda and _users_settings() is None and _are_supported():
        allocator_settings.write(_ON_BY_RECOUP)
        torch.cuda.empty_cache()  # Or idle ordinary segments would be used first.


def release(user: object) -> None:
    _users.discard(user)
    _undo_if_unused()


def would_be_on() -> bool:
    """Whether a step here would use expandable segments. With no GPU to ask, assumes support."""
    if sys.platform == "win32":  # There PyTorch 2.14 ignores the setting, with a warning.
        return False
    settings = _users_settings()
    if settings is None:
        return torch.version.hip is None and _are_supported() is not False
    choices = re.findall(r"expandable_segments\s*:\s*(\w+)", settings)
    return choices[-1:] == ["True"] and "cudaMallocAsync" not in settings


def _undo_if_unused() -> None:
    if not _users and _is_native() and allocator_settings.read() == _ON_BY_RECOUP:
        allocator_settings.write(_OFF)
        allocator_settings.write("")


def _is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def _settings_in_environment() -> str | None:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), None)


def _users_settings() -> str | None:
    """None if the user has left the allocator alone."""
    if not torch.cuda.is_initialized():
        return _settings_in_environment()
    if not _is_native():
        return ""
    settings = allocator_settings.read()
    if settings == _ON_BY_RECOUP:
        return None
    # A variable that was set too late has had no effect, but still says what the user wants.
    return settings or (None if _settings_in_environment() in (None, _ON) else "")


def _are_supported() -> bool | None:
    """None where there is no GPU to ask."""
    if wddm.is_in_use():  # PyTorch has none on Windows, and they are unreliable under WSL.
        return False
    return _ask_driver(os.environ.get("RECOUP_CUDA_DRIVER", "libcuda.so.1"))


@functools.cache
def _ask_driver(driver: str) -> bool | None:
    """Asks in a subprocess, so that this process can still fork, or choose its devices."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_DRIVER, driver]
    try:
        status = subprocess.run(command, capture_output=True, check=False).returncode
    except OSError:
        return None
    return {0: True, _LACKS_SUPPORT: False}.get(status)
