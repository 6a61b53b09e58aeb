"""What differs under Windows' display driver model, which also serves WSL.

When the card is full, that driver moves memory to RAM instead of failing an allocation. Training
then takes several times as long, and no error says why.
"""

from __future__ import annotations

import platform
import sys

#: Windows lets a process pin half of the RAM, of which the engine takes nine tenths.
PINNED_SHARE = 0.45


def is_in_use() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()
