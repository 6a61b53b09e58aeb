"""Run an unmodified training script under recoup.

Whatever the script checkpoints joins one plan under the budget, so keep its own flag for that. On
several devices: 'torchrun --nproc-per-node 8 -m recoup run ...' or
'accelerate launch -m recoup run ...'.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys

from .. import flags
from .._devices import expandable_segments
from ..errors import ArgumentError
from ._adoption import Adoption


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="as_module", action="store_true", help="SCRIPT names a module")
    # One list, since argparse would drop a `--` that follows the script.
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a script and its arguments"
    )
    flags.add_arguments(parser, prefixes=("", "recoup-"))


def execute(args: argparse.Namespace) -> int:
    argv = args.script[1:] if args.script[:1] == ["--"] else args.script
    if (rank := getattr(args, "local_rank", None)) is not None and argv:
        argv = [argv[0], f"--local_rank={rank}", *argv[1:]]
    launcher = _Launcher(argv, as_module=args.as_module)
    adoption = Adoption(flags.arguments_from(args))
    expandable_segments.prefer_in_environment()
    adoption.begin()
    try:
        launcher.run()
    finally:
        adoption.end()
    return 0


class _Launcher:
    """Runs a script or a module as `python` would."""

    def __init__(self, argv: list[str], *, as_module: bool) -> None:
        if not argv:
            raise ArgumentError("name a script, as in: recoup run --budget 22GiB train.py ARGS")
        self._argv, self._as_module = argv, as_module
        target = argv[0]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(target))
        if as_module:
            package = target.partition(".")[0]
            if not package or importlib.util.find_spec(package) is None:
                raise ArgumentError(f"there is no module {target!r}.")
        elif not os.path.exists(target):
            raise ArgumentError(
                f"there is no script {target!r}. Give the Python file itself; a launcher goes "
                "first, as in: torchrun -m recoup run train.py"
            )

    def run(self) -> None:
        sys.argv = list(self._argv)
        if self._as_module:
            runpy.run_module(self._argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(self._argv[0]), run_name="__main__")
