"""What the blocks of one model share: settings, audits, and a place in each device's steps."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _engine
from .._devices.device import Device
from .._pytorch import moving, private, selftest, subclasses, trees
from .._pytorch.patches import Patches
from .._ranks import sharding
from .._ranks.ranks import warn_once
from .._ranks.votes import Ranks
from .._tape import comparisons, drawing, raw_access
from .._tape.audits import Audits
from .._weights.homes import home_of
from .._weights.survey import parts_of, storages_of
from ..settings import Budget, Settings
from .client import Client, Needs
from .placement import Placement
from .trial import Trials

_OPTIMIZER_STATES = int(_engine.MARGINS["OPTIMIZER_STATES"])


class ManagedModel:
    def __init__(self, settings: Settings, block_names: list[str], model: nn.Module | None) -> None:
        selftest.run()
        self.settings = settings
        self.block_names = block_names
        self.clients: dict[Device, Client] = {}
        self.audits = Audits(settings.verify)
        #: How many calls of the model itself are under way.
        self.depth = 0
        self.ranks = Ranks(model, block_names)
        #: Places the frozen weights. None unless the model's blocks are known beforehand.
        self.placement: Placement | None = None
        self._training = None if model is None else _Training(model)
        self.trials = Trials(self.audits)
        self._was_refused = False
        self._has_warned_of_graph = False
        self._watch = None if model is None else raw_access.watch()

    @property
    def weights(self) -> bool:
        """Whether any weights are streamed, or may be in the next step."""
        return self.placement is not None and bool(self.placement.weights)

    def close(self) -> None:
        self._watch = None
        if self._training is not None:
            self._training.patches = None
        self.ranks.close()
        if self.placement is not None:
            self.placement.close()
        while self.clients:
            self.clients.popitem()[1].close()

    def set_budget(self, budget: Budget) -> None:
        self.settings = dataclasses.replace(self.settings, budget=budget)
        for client in self.clients.values():
            client.set_budget(budget)
        if self.placement is not None:
            self.placement.set_budget(budget)

    def add_block(self, name: str) -> int:
        """Adds a block that was discovered during training, and returns its number."""
        for client in self.clients.values():
            client.native.add_block()
        self.block_names.append(name)
        return len(self.block_names) - 1

    def client_on(self, device: Device) -> Client:
        client = self.clients.get(device)
        if client is None:
            client = self.clients[device] = Client(device, self.settings, self.block_names)
        return client

    def join_step(self, device: Device, inputs: list[Tensor]) -> Client:
        client = self.client_on(device)
        if self._was_refused or not client.native.in_step(self.depth == 0):
            self.audits.begin_step()
            self._begin_step(client, sum(_bytes_on(tensor, device) for tensor in inputs))
            self._watch_outside(device)
        return client

    def end_forward(self, device: Device) -> None:
        device.ledger.forward_done()
        self._watch_outside(device)

    def _watch_outside(self, device: Device) -> None:
        if self.settings.policy == "auto" and not device.is_host and not device.is_capturing():
            device.ledger.watch_outside(drawing.for_retry)

    def _begin_step(self, client: Client, input_bytes: int) -> None:
        training = self._training
        # Checkpointed functions without a model: their weights are unknown, and ranks do not vote.
        if training is None:
            if (error := client.begin_step(Needs(input_bytes, 0, False))) is not None:
                raise error
            return
        needs = training.needs(client.device, input_bytes)
        self.audits.updates_in_backward = training.has_gradient_hooks
        placement = self.placement
        if placement is not None:
            if placement.weights.trained_leave:
                needs = needs._replace(optimizer_bytes=0)
            placement.before_step(client, needs)
        client.describe_training = functools.partial(self._describe_training, client.device)
        refusal = client.begin_step(needs)
        # A peak measured under a library's own checkpoint says nothing of the floor, so the step
        # after such a trial runs even if it is refused.
        is_unmeasured = self.trials.begin_step()
        while refusal is not None:
            if is_unmeasured or (placement is not None and placement.is_unmeasured):
                refusal = None
                client.begin_refused_step()
            elif placement is not None and placement.make_room(client):
                refusal = client.begin_step(client.needs)
            else:
                break
        is_new, client.has_moved_on = client.has_moved_on, False
        self._was_refused = True
        try:
            self.ranks.admit_step(refusal, is_new=is_new, in_doubt=client.may_refuse_next_step)
        except BaseException:
            client.device.ledger.forward_done()  # Closes a step in which nothing has run.
            raise
        finally:
            # `refusal` is cleared, or it would form a cycle with its traceback's frame.
            overruled, refusal = refusal is not None, None
        self._was_refused = False
        if overruled:
            client.begin_refused_step()

    def _describe_training(self, device: Device) -> tuple[dict[str, int], str | None]:
        """The bytes held for training, by kind, and advice on moving them off the device."""
        held = self._training.held_bytes(device) if self._training is not None else {}
        return held, self.placement.trained.advice() if self.placement is not None else None

    def warn_of_one_graph(self) -> None:
        if not self._has_warned_of_graph:
            self._has_warned_of_graph = True
            warn_once(
                "fullgraph",
                "the model is compiled with fullgraph=True, but recoup has to run between its "
                "blocks. Each block is compiled as one graph, and the rest runs eagerly. Compile "
                "the blocks instead, or leave out fullgraph=True.",
            )


class _Training:
    """Follows a model's trainable parameters: whether they have gradients, and optimizer state."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        #: Each module's `_parameters`. A weak reference to a parameter would break `swap_tensors`.
        self._tables: list[dict[str, nn.Parameter | None]] = []
        self._trained_count = 0
        self._first_version = 0
        self._looks = 0
        self._has_stepped = False
        self.has_gradient_hooks = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        follower = weakref.ref(self)

        def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if (training := follower()) is not None:
                training.note_step(optimizer)

        self.patches: Patches | None = Patches()
        for hook in (
            # An optimizer may step in a gradient hook that recoup missed, or that was added after
            # forward. So pending checks are read before every update.
            register_optimizer_step_pre_hook(lambda *_: comparisons.read_in_backward()),
            register_optimizer_step_post_hook(after_optimizer_step),
        ):
            self.patches.add_step_hook("optimizer step hook", hook.remove)

    def _is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        model = self._model()
        groups = vars(optimizer).get("param_groups", ())
        stepped = {id(p) for group in groups for p in group["params"]}
        return model is not None and any(id(p) in stepped for p in model.parameters())

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._has_stepped = self._has_stepped or self._is_trained_by(optimizer)

    def held_bytes(self, device: Device) -> dict[str, int]:
        """The bytes held on the device for training, by kind.

        Gradients count even between steps, when they may not exist. Tensors in a home do not count.
        """
        model = self._model()
        parameters = [p for p in (model.parameters() if model else ()) if not is_lazy(p)]
        states = [vars(o).get("state", {}) for o in self._optimizers]
        state = [found[p] for found in states for p in parameters if p in found]
        kinds: dict[str, Sequence[Tensor]] = {
            "weights": parameters,
            "gradients": [p if p.grad is None else p.grad for p in parameters if p.requires_grad],
            "optimizer state": trees.tensors_in(state, []),
        }
        with moving.unseen():
            return {
                name: sum(_bytes_on(t, device) for t in tensors if not _is_at_home(t))
                for name, tensors in kinds.items()
            }

    def needs(self, device: Device, input_bytes: int) -> Needs:
        model = self._model()
        gathered_bytes = 0 if model is None else sharding.gathered_ahead_bytes(model)
        return Needs(input_bytes, *self._look(device), gathered_bytes)

    def _trained(self) -> list[nn.Parameter]:
        found = {id(p): p for t in self._tables for p in t.values() if p is not None}
        return [p for p in found.values() if p.requires_grad]

    def _look(self, device: Device) -> tuple[int, bool]:
        """The bytes of optimizer state still to come, and whether gradients exist."""
        self._looks += 1
        parameters = self._trained()
        # Walking a large model takes milliseconds, so it is done only now and then.
        if self._looks & (self._looks - 1) == 0 or len(parameters) != self._trained_count:
            model = self._model()
            modules = model.modules() if model else ()
            self._tables = [table for table in map(private.own_parameters, modules) if table]
            parameters = self._trained()
            self._trained_count = len(parameters)
        live = [p for p in parameters if p.is_leaf and not is_lazy(p)]
        self.has_gradient_hooks = any(map(private.has_gradient_hook, live))
        if not live:
            return 0, False
        version = private.version(live[0])
        if self._looks == 1:
            self._first_version = version
        self._has_stepped |= version != self._first_version
        accumulating = 2 * sum(p.grad is not None for p in live) > len(live)
        if self._has_stepped:
            return 0, accumulating
        return _OPTIMIZER_STATES * sum(_bytes_on(p, device) for p in live), accumulating


def _is_at_home(tensor: Tensor) -> bool:
    return any(map(home_of, storages_of(parts_of(tensor))))


def _bytes_on(tensor: Tensor, device: Device) -> int:
    leaves = subclasses.plain_leaves(tensor) or [tensor]
    return sum(t.numel() * t.itemsize for t in leaves if t.device == device.device)
