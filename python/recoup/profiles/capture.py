"""Takes the profile of a model's last step from the engine, and puts names to it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import nn

import recoup

from .._devices.device import Tier
from .._json import printable
from .._model.client import Client
from .._model.model import ManagedModel
from .._model.placement import Placement
from .._pytorch import subclasses
from .._tape.origins import Archive, Origin, archive_of
from ..errors import RecoupError
from ..settings import Budget
from .profile import MOST_BYTES, About, Link, Memory, Policy, Profile


def capture(managed: ManagedModel, model: nn.Module | None) -> Profile:
    """Profiles the device with the highest peak. `model` is None for `recoup.checkpoint` alone."""
    finished = [(stats, m) for m in managed.clients.values() if (stats := m.native.stats())]
    if not finished:
        raise RecoupError(
            "there is no profile before a step has finished. Run forward and backward first."
        )
    stats, client = max(finished, key=lambda pair: pair[0]["peak_bytes"])
    step, structures = client.native.profile()
    calls, graphs = step["calls"], step["graphs"]
    calls["name"] = [
        f"block {block} of another model"
        if structure is None
        else printable(managed.block_names[block] or "the model")
        for block, structure in zip(calls["block"], structures, strict=True)
    ]
    calls["weight_bytes"] = [  # Another model's weights are not streamed by this plan.
        0 if structure is None else count
        for count, structure in zip(calls["weight_bytes"], structures, strict=True)
    ]
    own = {graph: s for graph, s in zip(calls["graph"], structures, strict=True) if s is not None}
    for number, graph in enumerate(graphs):
        _name_values(graph, archive_of(managed.audits), own.get(number, 0))
    settings = managed.settings
    profile = Profile(
        about=About(
            model="functions" if model is None else type(model).__name__,
            device=client.device.name(),
            recoup=recoup.__version__,
            torch=str(torch.__version__),
            simulated=False,
            peak_bytes=max(stats["peak_bytes"], 0),
            step_seconds=stats["step_seconds"],
        ),
        policy=Policy(settings.policy, settings.p, settings.n_layer),
        budget=settings.budget,
        memory=_memory_of(client, model),
        links=tuple(map(_link_of, client.tiers)),
        **step,
    )
    placement = managed.placement
    if (
        placement is None
        or placement.kind == "keep"
        or placement.weights.device is not client.device
    ):
        return profile
    return _with_streaming(profile, placement)


def _with_streaming(profile: Profile, placement: Placement) -> Profile:
    """Moves streamable weights out of `held_bytes`, since a profile's plans count them."""
    memory, budget, moved_bytes = profile.memory, profile.budget, placement.held_bytes
    if budget.kind == "extra":
        budget = Budget("extra", budget.bytes + math.ceil(moved_bytes / (1 - memory.extra_margin)))
    rate, latency_seconds, compute_seconds = placement.link()
    home = Link("weights", 0, rate, rate, latency_seconds, compute_seconds)
    return dataclasses.replace(
        profile,
        weights=placement.kind,
        home=profile.links[0] if placement.are_pinned() and profile.links else home,
        budget=budget,
        memory=dataclasses.replace(
            memory,
            held_bytes=max(memory.held_bytes - moved_bytes, 0),
            free_bytes=memory.free_bytes + moved_bytes,
        ),
    )


def _name_values(graph: dict[str, Any], archive: Archive, structure: int) -> None:
    values = graph["values"]
    origins, graph["compute_dtype"] = archive.find(structure, values["bytes"])
    for column in Origin._fields:
        values[column] = [printable(getattr(origin, column)) for origin in origins]


def _memory_of(client: Client, model: nn.Module | None) -> Memory:
    room = client.room or client.device.room()
    held_bytes, free_bytes = room.held_bytes, room.free_bytes
    if model is not None and client.room is None and not client.needs.accumulating:
        # The step has since made gradients.
        gradients = [p.grad for p in model.parameters() if p.is_leaf and p.grad is not None]
        leaves = [leaf for gradient in gradients for leaf in subclasses.plain_leaves(gradient)]
        made_bytes = sum(t.numel() * t.itemsize for t in leaves if t.device == client.device.device)
        held_bytes, free_bytes = max(held_bytes - made_bytes, 0), free_bytes + made_bytes
    return Memory(
        client.device.total_bytes(),
        held_bytes,
        free_bytes,
        *client.allowances(True),
        *client.allowances(False),
        client.needs.callers_bytes,
    )


def _link_of(tier: Tier) -> Link:
    found = tier.native.describe()
    found["capacity_bytes"] = min(found["capacity_bytes"], MOST_BYTES)
    found["name"] = "host" if tier.folder is None else "disk"
    return Link(**{field.name: found[field.name] for field in dataclasses.fields(Link)})
