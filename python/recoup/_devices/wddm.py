"""What differs under Windows' display driver model, which also serves WSL.

When the card is full, that driver moves memory to RAM instead of failing an allocation. Training
then takes several times as long, and no error says why.
"""

from __future__ import annotations

import platform
import sys

from .. import _engine

#: Windows lets a process pin half of the RAM, of which the engine takes a share.
PINNED_SHARE = _engine.RAM_SHARES["pinning"] / 2
#: Users report spilling a little below the budget.
_SAFE_SHARE = 31 / 32


def is_in_use() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def unused_bytes(index: int, cudas_unused_bytes: int, reserved_bytes: int) -> int:
    """What this process may still take of a GPU. Negative once it has taken too much.

    Windows gives each process a budget, and lowers it when the desktop and other programs need the
    card. CUDA does not tell of it.
    """
    if (memory := _engine.video_memory(index)) is None:
        return cudas_unused_bytes
    budget_bytes, used_bytes = memory
    return min(
        cudas_unused_bytes, int(_SAFE_SHARE * budget_bytes) - max(used_bytes, reserved_bytes)
    )
