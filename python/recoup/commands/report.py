"""Draw a saved profile as one HTML page, which needs no network."""

from __future__ import annotations

import argparse
import os

from .. import _json
from ..errors import ArgumentError, RecoupError
from ..profiles.review import Review
from . import _replanning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _replanning.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="PAGE", help="default: report.html"
    )


def execute(args: argparse.Namespace) -> int:
    profile = _replanning.load(args)
    if os.path.exists(args.output) and os.path.samefile(args.output, args.file):
        raise ArgumentError(f"-o {args.output} would overwrite the profile. Choose another name.")
    try:
        from ..report.page import render
    except ImportError as error:
        raise RecoupError(
            f"a report needs the extra 'report' ({error}). Install it, or run: "
            "pip install jinja2 matplotlib"
        ) from error
    review = Review(profile, *_replanning.policy_arguments(args), with_timeline=True)
    _json.write_text(args.output, render(review))
    print(f"Wrote {args.output}")
    return 0
