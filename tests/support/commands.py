"""Runs the `recoup` command in this process."""

import contextlib
import io
import json
from pathlib import Path

from recoup.cli import main

#: Written by the first release, and never to be written again: every later one must read it.
PROFILE_V1 = Path(__file__).parents[1] / "data" / "profile-v1.json"
#: Likewise, the first of format 2: twelve frozen blocks on an emulated GPU that is too small.
PROFILE_V2 = PROFILE_V1.with_name("profile-v2.json")


def run(*argv):
    """The exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def output_of(*argv):
    status, out, err = run(*argv)
    assert status == 0, out + err
    return out


def json_of(*argv):
    return json.loads(output_of(*argv, "--json"))


def refusal_of(*argv):
    status, out, err = run(*argv)
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    return line


def _reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


#: The same JSON text, as editors and other programs save it.
RESAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "key order": lambda text: _reversed_keys(text).encode(),
    "2.0 for 2": lambda text: json.dumps(json.loads(text, parse_int=float), indent=2).encode(),
}
