"""Python runs this file as it starts, in each process under `recoup run`.

`recoup run` puts this folder first on PYTHONPATH. Any Python that the script starts may find it
there, also one in which recoup is not installed.
"""

import importlib.util
import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
sys.path_importer_cache.pop(_folder, None)

_this = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec(__name__) is not None:  # The sitecustomize that this file hides.
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
    try:
        from recoup.commands import _startup
    except ImportError:
        if importlib.util.find_spec("torch") is not None:
            print(
                f"recoup: this release is not installed for {sys.executable}, so nothing that "
                "runs there is managed.",
                file=sys.stderr,
            )
    else:
        _startup.wait_for_torch()
