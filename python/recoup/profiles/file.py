"""The profile file: one JSON object, with these keys in version 2.

    format, version   "recoup-profile", 2
    about             the fields of `About`
    policy            the fields of `Policy`
    budget            text, as `recoup.apply` takes it
    memory            the fields of `Memory`
    links             for each tier its `name` and a recoup_link
    weights           "keep": `held_bytes` includes the calls' `weight_bytes`. "auto" or "stream":
                      it does not, and plans do
    home              the link behind which streamed weights lie already, or null if they take room
                      in `links`. A tier of the same name shares that link
    forecast          the fields of `Forecast`, only in an estimate's profile
    lead_in_bytes     the peak before the first block
    calls             a table of recoup_call, with each block's `name`
    graphs            for each structure a recoup_graph: `flags`, the list `edges`, the tables
                      `values`, `ops`, `saves` and `events`, and `compute_dtype`

A table is an object of equally long lists, one for each field of the struct in recoup/plan.h, with
that header's numbers for flags and kinds. `values` also has the text columns `dtype`, `shape`,
`operator`, `module` and `line`, which are empty where they are not known.

Version 1 has no `weights`, `home` or `weight_bytes`, and its links have no `frugal` or
`scarce_bytes`. It is planned with its weights kept and its tiers free to spend.

Every release reads the versions before it. New keys may come within a version, and readers ignore
keys that they do not know. The version rises only when an older reader would misread the file.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, astuple
from typing import Any

from .. import _json
from ..errors import RecoupError
from ..settings import POLICIES, Budget, format_bytes, parse_budget, parse_choice
from . import tables
from .profile import MOST_BYTES, WEIGHTS, About, Forecast, Link, Memory, Policy, Profile

FORMAT = "recoup-profile"
VERSION = 2
MOST_FILE_BYTES = 16 * 2**20
_MOST_LINKS = 4  # RECOUP_MAX_TIERS


def save(profile: Profile, path: str | os.PathLike[str]) -> None:
    head = {
        "format": FORMAT,
        "version": VERSION,
        "about": asdict(profile.about),
        "policy": asdict(profile.policy),
        "budget": _budget_text(profile.budget),
        "memory": asdict(profile.memory),
        "links": [asdict(link) for link in profile.links],
        "weights": profile.weights,
        "home": profile.home and asdict(profile.home),
        **({"forecast": asdict(profile.forecast)} if profile.about.simulated else {}),
        "lead_in_bytes": profile.lead_in_bytes,
        "calls": profile.calls,
    }
    # One line for each part, so that the head can be read in a bug report.
    lines = [f"{_compact(key)}:{_compact(value)}," for key, value in head.items()]
    graphs = ",\n".join(map(_compact, profile.graphs))
    text = "\n".join(["{", *lines, '"graphs":[', graphs, "]}", ""])
    if len(text) > MOST_FILE_BYTES:
        raise RecoupError(
            f"this profile would take {format_bytes(len(text))}, and the limit is "
            f"{format_bytes(MOST_FILE_BYTES)}. Profile a step with fewer different blocks."
        )
    _json.write_text(path, text)


def load(path: str | os.PathLike[str]) -> Profile:
    with _json.reading(path, MOST_FILE_BYTES) as data:
        _json.check_format(data, FORMAT, VERSION, "save_profile")
        if data["version"] == 1:
            _upgrade_version_1(data)
        profile = _profile_of(data)
        _ = profile.planner  # The engine checks every number, and that no graph has a cycle.
        return profile


def _upgrade_version_1(data: dict[str, Any]) -> None:
    """Adds the keys that version 1 lacks. Malformed data is left for the later checks to report."""
    data |= {"weights": "keep", "home": None}
    calls, links = data.get("calls"), data.get("links")
    if isinstance(calls, dict) and isinstance(calls.get("graph"), list):
        calls["weight_bytes"] = [0] * len(calls["graph"])
    for link in links if isinstance(links, list) else ():
        if isinstance(link, dict):
            link |= {"frugal": False, "scarce_bytes": 0}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _budget_text(budget: Budget) -> str:
    if budget.kind in ("total", "extra"):
        return f"{'+' if budget.kind == 'extra' else ''}{budget.bytes}B"
    return f"{100 * budget.share:.10f}%" if budget.kind == "share" else budget.kind


def _profile_of(data: dict[str, Any]) -> Profile:
    links, home = data.get("links"), data.get("home")
    most_links = _MOST_LINKS - (home is not None)
    if not isinstance(links, list) or len(links) > most_links:
        raise ValueError(f"links is missing or not a list of at most {most_links}")
    return Profile(
        about=_json.record(About, data.get("about"), "about"),
        policy=_policy_of(data.get("policy")),
        budget=parse_budget(data.get("budget")),
        memory=_memory_of(data.get("memory")),
        links=tuple(_link_of(link, f"links[{place}]") for place, link in enumerate(links)),
        weights=parse_choice("weights", data.get("weights"), WEIGHTS),
        home=None if home is None else _link_of(home, "home"),
        forecast=_forecast_of(data["forecast"]) if "forecast" in data else Forecast(),
        **tables.read_step(data),
    )


def _policy_of(data: object) -> Policy:
    policy = _json.record(Policy, data, "policy")
    if policy.n_layer < 1 or policy.p > 1:
        raise ValueError("policy.n_layer must be at least 1, and policy.p at most 1")
    return Policy(parse_choice("policy", policy.name, POLICIES), policy.p, policy.n_layer)


def _memory_of(data: object) -> Memory:
    memory = _json.record(Memory, data, "memory")
    if max(astuple(memory)) > MOST_BYTES or max(memory.total_margin, memory.extra_margin) > 0.9:
        raise ValueError("memory has a size or a margin that is out of range")
    return memory


def _forecast_of(data: object) -> Forecast:
    forecast = _json.record(Forecast, data, "forecast")
    if max(astuple(forecast)) > MOST_BYTES:
        raise ValueError("forecast has a size that is out of range")
    return forecast


def _link_of(data: object, where: str) -> Link:
    link = _json.record(Link, data, where)
    rates = (link.out_bytes_per_second, link.in_bytes_per_second)
    is_too_slow = link.latency_seconds > 1e3 or link.compute_seconds_per_byte > 1
    if min(rates) < 1 or max(rates) > 1e18 or is_too_slow:
        raise ValueError(f"{where} has a rate or a latency that is out of range")
    return link
