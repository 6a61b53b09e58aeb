"""Where files go when the user has named no folder."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


def folder_on_disk() -> str | None:
    """Many systems keep /tmp in memory, where offloading would free nothing."""
    candidates = (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.getcwd())
    for folder in candidates:
        if os.access(folder, os.W_OK) and _file_system(folder) not in _MEMORY_FILE_SYSTEMS:
            return folder
    return None


def _file_system(folder: str) -> str | None:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return None
    kinds = {Path(line.split()[1]): line.split()[2] for line in lines}
    path = Path(folder).resolve()
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), None)
