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


def is_in_use() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()
