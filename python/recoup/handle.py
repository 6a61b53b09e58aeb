"""`apply`, and the handle that it returns."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from . import profiles
from . import stats as statistics
from ._devices.device import Device
from ._devices.registry import device_for
from ._model.hooks import ModelSite
from ._model.model import ManagedModel
from ._model.patch import Patch
from ._model.weights_site import WeightsSite
from ._pytorch import keys, patches
from ._pytorch.wrappers import unwrap
from .blocks import FoundBlock, Selector, blocks_to_manage
from .errors import ArgumentError, RecoupError
from .settings import Settings, parse_budget
from .stats import Stats

_ATTRIBUTE = "_recoup_handle"
#: Models share patches and registries.
_installing = threading.RLock()


class _Installed(NamedTuple):
    managed: ManagedModel
    weights: WeightsSite
    site: ModelSite
    patch: Patch


class Handle:
    """Returned by `apply`: reports on one model's steps, changes its budget, or removes recoup."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._installed: _Installed | None = None
        self._last_stats: Stats | None = None

    def stats(self) -> Stats | None:
        """The statistics of the last finished step, or None before the first."""
        if self._installed is None:
            return self._last_stats
        managed = self._installed.managed
        reports = [client.native.stats() for client in managed.clients.values()]
        finished = [report for report in reports if report is not None]
        if not finished:
            return None
        stats = statistics.combine(finished, managed.block_names)
        placement = self._installed.weights.placement
        traffic = placement.traffic
        return dataclasses.replace(
            stats,
            streamed_bytes=traffic.bytes,
            offloaded_state_bytes=placement.state_bytes,
            stall_seconds=stats.stall_seconds + traffic.stall_seconds,
        )

    def summary(self) -> str:
        """A short table of the last finished step."""
        managed, stats = self._managed(), self.stats()
        settings = managed.settings
        budget = f", budget {settings.budget}" if settings.policy == "auto" else ""
        title = f"recoup: {len(managed.block_names)} blocks, policy {settings.policy}{budget}"
        if stats is None:
            return f"{title}\nno step has finished yet"
        tiers = [tier for client in managed.clients.values() for tier in client.tiers]
        written = {tier: tier.native.describe()["written_bytes"] for tier in tiers}
        disks = [tier for tier in tiers if tier.folder is not None]
        share = sum(written[tier] for tier in disks) / max(sum(written.values()), 1)
        updated_bytes = managed.placement.updated_bytes if managed.placement else 0
        disk_bytes = stats.offloaded_bytes * share + updated_bytes
        lines = [title, *statistics.tabulate(stats, disk_bytes if disks or updated_bytes else None)]
        if any(tier.native.describe()["buffered"] for tier in disks):
            lines.append("disk: this file system refuses direct I/O, so the page cache is used")
        return "\n".join(lines)

    def set_budget(self, budget: str | int) -> None:
        """Takes effect from the next step."""
        self._managed().set_budget(parse_budget(budget))

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """Writes what the planner knows of the last step as JSON, with no tensor data."""
        profiles.save(profiles.capture(self._managed(), self._model), path)

    def remove(self) -> None:
        """Leaves the model as it was. A graph that is still alive can still be differentiated."""
        with _installing:
            if (weights := self._uninstall()) is not None:
                weights.bring_back()

    def __repr__(self) -> str:
        if self._installed is None:
            return "<recoup.Handle, removed>"
        policy = self._managed().settings.policy
        return f"<recoup.Handle for {type(self._model).__name__}, policy {policy}>"

    def _managed(self) -> ManagedModel:
        if self._installed is None:
            raise RecoupError("this handle has been removed. Call recoup.apply for a new one.")
        return self._installed.managed

    def _uninstall(self) -> WeightsSite | None:
        if self._installed is None:
            return None
        with patches.uninterrupted():
            self._last_stats = self.stats()
            (managed, weights, site, patch), self._installed = self._installed, None
            site.remove()
            weights.remove()
            patch.undo()
            managed.close()
        return weights

    def _install(self, settings: Settings, blocks: list[FoundBlock]) -> None:
        model = self._model
        with patches.uninterrupted():
            managed = ManagedModel(settings, [block.name for block in blocks], model)
            # Creating a tier may fail, so try it before the earlier settings are removed.
            device = None if settings.device is None else _device_named(settings.device)
            parameter = next(model.parameters(), None)
            if first := device or (parameter is not None and device_for(parameter.device)):
                managed.client_on(first)
            # Registering its kernels takes 3 MiB, which should count against no step.
            keys.borrow()
            earlier = self._uninstall()
            weights = WeightsSite(managed, model, blocks)
            site = ModelSite(managed, model, blocks, weights.weights)
            self._installed = _Installed(managed, weights, site, Patch(model, _ATTRIBUTE, self))
        weights.begin(device, earlier)


def _device_named(name: str) -> Device:
    try:
        # "cuda" means the current GPU, whose index a new tensor shows.
        device = device_for(torch.empty(0, device=name).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ArgumentError(f"device={name!r} cannot be used: {cause}") from None
    if device is None:
        raise ArgumentError(f"device={name!r} has no memory to train in.")
    return device


def apply(
    model: nn.Module,
    *,
    policy: str = "auto",
    budget: str | int = "auto",
    blocks: Selector | None = None,
    p: float | str = 1,
    n_layer: int = 1,
    offload: str | bool = "auto",
    offload_dir: str | os.PathLike[str] | None = None,
    host_budget: str | int = "auto",
    disk_budget: str | int = "auto",
    contexts: Sequence[Callable[[], AbstractContextManager[Any]]] = (),
    verify: str = "sometimes",
    weights: str = "auto",
    trained: str = "auto",
    device: torch.device | str | int | None = None,
) -> Handle:
    """Keeps, recomputes or offloads what the blocks of `model` save, with the same gradients.

    The model is changed in place and nothing is wrapped. A second call replaces the settings, and
    returns the same handle.

    Args:
        model: Any module, also inside DDP, FSDP or `torch.compile`.
        policy: "auto" plans under `budget`. The fixed ones are "none", "full", "ops",
            "block_skip", "fraction", "offload" and "full_offload".
        budget: The peak of a step: "22GiB", bytes or "90%" for all that the process holds,
            "+2GiB" for what the step adds, "auto" for what is free, or "min".
        blocks: Classes, class names, path globs or modules. Found by structure if None.
        p: The share of blocks for "fraction" and the offload policies, such as 0.5 or "1/3".
        n_layer: "block_skip" checkpoints every `n_layer`-th block.
        offload: "auto" uses pinned host memory for a CUDA model; False never does.
        offload_dir: A folder turns the disk tier on.
        host_budget: A cap on the host memory for offloaded values and streamed weights.
        disk_budget: A cap on the disk tier.
        contexts: For blocks that are re-run. Each is called in forward, and returns a context
            manager that is entered around the re-run.
        verify: When replays are checked against forward: "sometimes", "always" or "never".
        weights: What becomes of the blocks' frozen weights. "auto" streams as many as the budget
            asks for, "stream" all of them, and "keep" none.
        trained: What becomes of the blocks' trained weights, their gradients and their optimizer
            state. With "auto" they leave the device as far as the budget asks for, with "stream"
            all of them, and with "keep" none.
        device: Where to train a model that is still on the host. Streamed weights stay there.
    """
    settings = Settings.parse(
        policy=policy,
        budget=budget,
        p=p,
        n_layer=n_layer,
        offload=offload,
        offload_dir=offload_dir,
        host_budget=host_budget,
        disk_budget=disk_budget,
        contexts=contexts,
        verify=verify,
        weights=weights,
        trained=trained,
        device=device,
    )
    found = blocks_to_manage(model, blocks)
    handle = handle_of(model) or Handle(unwrap(model))
    with _installing:
        handle._install(settings, found)
    return handle


def handle_of(model: nn.Module) -> Handle | None:
    """The handle that `apply` returned for `model`, or None."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")
    found: Handle | None = vars(unwrap(model)).get(_ATTRIBUTE)
    return found
