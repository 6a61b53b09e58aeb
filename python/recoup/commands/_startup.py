"""How `recoup run` reaches a Python process: through the environment, which children inherit.

Python itself runs the script. Until the script imports torch, recoup loads next to nothing, so
variables that the script sets first take effect.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys

from ..errors import RecoupError
from ._import_hook import after_import

#: Holds the arguments for `apply`, as JSON.
_VARIABLE = "RECOUP_RUN"
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "_site")


def environment_for(arguments: dict[str, object]) -> dict[str, str]:
    """This process's environment, changed so that every Python started in it is managed."""
    import json

    paths = os.pathsep.join(filter(None, (_SITE_FOLDER, os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": paths, _VARIABLE: json.dumps(arguments)}


def wait_for_torch() -> None:
    if arguments := os.environ.get(_VARIABLE):
        after_import("torch", lambda _: _begin(arguments))


@functools.cache
def _begin(arguments: str) -> None:
    import json

    try:
        from ._adoption import Adoption

        adoption = Adoption(json.loads(arguments))
    except (ImportError, RecoupError) as error:  # It would look like a failure of `import torch`.
        print(f"recoup: nothing in this process is managed: {error}", file=sys.stderr)
        return
    adoption.begin()
    atexit.register(adoption.end)
