"""For `recoup run`: applies recoup to a script's models as they are found, and reports on them."""

from __future__ import annotations

import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .. import stats as statistics
from .._model import discovery, diversion, takeover
from .._model.callee import Callee
from .._model.functions import Functions
from .._model.model import ManagedModel
from .._pytorch import patches, private
from .._pytorch.checkpointing import modules_in_forward
from .._pytorch.wrappers import is_checkpoint_wrapper, unwrap
from .._ranks import ranks
from ..blocks import blocks_by_structure, blocks_to_manage
from ..errors import ArgumentError
from ..handle import apply, handle_of
from ..settings import Settings
from ._early_moves import before_large_moves
from ._import_hook import after_import
from ._progress import Progress, numbered, write
from ._training_events import TrainingEvents

#: These methods reveal a model before its first forward, so that the budget covers all of that
#: pass.
_ENABLERS = (
    ("diffusers.models.modeling_utils", "ModelMixin", "enable_gradient_checkpointing"),
    ("transformers.modeling_utils", "PreTrainedModel", "gradient_checkpointing_enable"),
    # Its name since transformers 5.23.
    ("transformers.modeling_utils", "PreTrainedModel", "activation_checkpointing_enable"),
)
#: Each new optimizer, such as a GAN's second, starts a search for unmanaged models, up to this
#: many.
_MOST_SEARCHES = 4
_NO_CALL = "has made no call of checkpoint"
_REMEDY = (
    "Pass the script's own flag for checkpointing (often --gradient_checkpointing), or call "
    "recoup.apply(model) in it."
)


class Adoption:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._blocks = arguments.pop("blocks", None)
        self._profile_paths = numbered(arguments.pop("profile", None))
        self._log_every: int | None = arguments.pop("log_every", None)
        self._settings = settings = Settings.parse(**arguments)
        self._arguments: dict[str, Any] = arguments | {"offload_dir": settings.offload_dir}
        is_planned = settings.policy == "auto"
        self._terms = f"budget {settings.budget}" if is_planned else f"policy {settings.policy}"
        self._taken: list[Progress] = []
        self._missed: dict[int, str] = {}
        self._optimizers: set[int] = set()
        self._has_run_backward = False
        self._backward_at = time.perf_counter()
        self._is_first_rank = True
        #: What `discovery.modules_served_by` has answered, since it may walk the heap.
        self._served: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = (
            weakref.WeakKeyDictionary()
        )
        self._refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loose: Functions | None = None
        self._events = TrainingEvents(self._after_backward, self._after_update)

    def begin(self) -> None:
        self._takeover = takeover.take_over()
        self._takeover.adopt = self._adopt
        for library in (diversion.WRAPPERS, diversion.DEEPSPEED):
            after_import(library, lambda _: self._takeover.diversion.follow_imports())
        for library, class_name, method in _ENABLERS:
            after_import(library, functools.partial(self._intercept, class_name, method))
        settings = self._settings
        if "stream" in (settings.weights, settings.trained) or settings.device:
            before_large_moves(self._manage)
        elif settings.trained == "auto":
            before_large_moves(self._manage, only_if_trained=True)
        self._events.begin()
        patches.after_fork(self._forget_training)

    def _forget_training(self) -> None:
        """In a forked child. What happened before the fork is for the parent to tell."""
        self._taken.clear()
        self._has_run_backward = False

    def end(self) -> None:
        for taken in self._taken:
            taken.refresh()
        # A launcher or a loader's worker never trains, and a crash has its own explanation.
        has_crashed = hasattr(sys, "last_value")
        if self._has_run_backward and not (self._optimizers or self._taken or has_crashed):
            self._say_if_idle()
        if self._taken:
            missed = (f"{name}: not managed" for name in self._missed.values())
            self._say(
                "\n  ".join([f"summary, with {self._terms}", *map(str, self._taken), *missed])
            )

    def _intercept(self, class_name: str, method: str, library: ModuleType) -> None:
        base = getattr(library, class_name)
        original = getattr(base, method, None)
        if original is None:
            return

        @functools.wraps(original)
        def enable(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            self._manage(model)
            return result

        setattr(base, method, enable)

    def _adopt(self, callee: Callee) -> Functions | None:
        """The plan for a checkpointed function that no managed model has."""
        self._look_through_helpers(callee)
        parts = callee.modules or modules_in_forward()[:1]
        if any(part in self._refused for part in parts):
            return self._loose_functions()
        if parts and takeover.owner_of(parts) is None:
            self._manage(discovery.model_around(parts[0]))
        owner = takeover.owner_of(parts)
        if owner is None:
            self._refused.update(parts)
        return owner or self._loose_functions()

    def _look_through_helpers(self, callee: Callee) -> None:
        parts: list[nn.Module] = []
        for module in callee.modules:
            if module not in self._served:
                is_known = module in self._refused
                served = [module] if is_known else discovery.modules_served_by(module)
                self._served[module] = [weakref.ref(part) for part in served]
            parts += [part for ref in self._served[module] if (part := ref()) is not None]
        if parts != callee.modules:
            callee.modules, callee.only_calls = parts, False

    def _loose_functions(self) -> Functions | None:
        if self._loose is None and self._blocks is None:
            self._loose = Functions(ManagedModel(self._settings, [], None))
            self._note(
                "checkpointed functions outside any model", self._loose_stats, self._loose.managed
            )
        return self._loose

    def _loose_stats(self) -> statistics.Stats | None:
        assert self._loose is not None
        managed = self._loose.managed
        reports = [client.native.stats() for client in managed.clients.values()]
        finished = [report for report in reports if report is not None]
        return statistics.combine(finished, managed.block_names) if finished else None

    def _manage(self, model: nn.Module, *, has_trained: bool = False) -> None:
        if handle_of(model) is not None or model in self._refused:
            return
        name = type(model).__name__
        try:
            count = len(blocks_to_manage(model, self._blocks))
        except ArgumentError as error:
            self._refused.update(model.modules())
            if self._blocks is not None:  # It may be meant for another of the script's models.
                self._say(f"{name} keeps its own checkpointing: {error}")
            return
        handle = apply(model, blocks=self._blocks, **self._arguments)
        self._missed.pop(id(model), None)
        share = {0: "the checkpoints", 1: "1 block"}.get(count, f"{count} blocks")
        self._note(name, handle.stats, handle._managed(), model, f"{share} of ")
        self._taken[-1].earlier_passes = int(has_trained)

    def _note(
        self,
        name: str,
        read_stats: Callable[[], statistics.Stats | None],
        managed: ManagedModel,
        model: nn.Module | None = None,
        share: str = "",
    ) -> None:
        held = None if model is None else weakref.ref(model)
        self._taken.append(
            Progress(
                name,
                weakref.WeakMethod(read_stats),
                weakref.ref(managed),
                held,
                self._profile_paths,
            )
        )
        self._say(f"managing {share}{name}, with {self._terms}.")

    def _after_backward(self) -> None:
        # A GPU lags behind the host, so only the time from one pass to the next tells the pace.
        before, self._backward_at = self._backward_at, time.perf_counter()
        for taken in self._taken:
            if taken.refresh() and self._speaks():
                if message := taken.follow_plan(self._terms, self._backward_at - before):
                    self._say(message)
                if not (self._events.has_optimizer or self._optimizers):
                    self._log(taken, taken.passes)
        if not self._has_run_backward:
            self._has_run_backward = True
            self._look_for_missed()

    def _after_update(self, optimizer_id: int) -> None:
        # Searched at an optimizer's first update, so that the user hears of a missed model early.
        if optimizer_id not in self._optimizers and len(self._optimizers) < _MOST_SEARCHES:
            self._optimizers.add(optimizer_id)
            self._look_for_missed()
            if len(self._optimizers) == 1:
                self._say_if_idle()
        for taken in self._taken:
            if taken.count_optimizer_step():
                self._log(taken, taken.optimizer_steps)

    def _log(self, taken: Progress, step: int) -> None:
        if self._log_every and step % self._log_every == 0:
            self._say(taken.log_line(step, self._log_every))

    def _look_for_missed(self) -> None:
        # A wrapper made by torch.compile goes first, as the model in it may have other holders.
        for model in sorted(discovery.outermost_modules(), key=_is_compiled, reverse=True):
            for owner in _owners_of_unmanaged_blocks(unwrap(model)):
                if _may_checkpoint_unseen(owner, model):
                    self._manage(owner, has_trained=True)
                elif owner not in self._refused and id(owner) not in self._missed:
                    name = self._missed[id(owner)] = type(owner).__name__
                    self._say(f"{name} {_NO_CALL}, so it is not managed. {_REMEDY}")

    def _say_if_idle(self) -> None:
        if not (self._taken or self._missed or self._refused or self._takeover.models):
            self._say(f"the script {_NO_CALL}, so nothing is managed. {_REMEDY}")

    def _speaks(self) -> bool:
        # Remembered for the summary, by which time the process group is gone.
        if ranks.is_initialized():
            self._is_first_rank = torch.distributed.get_rank() == 0
        return self._is_first_rank and os.environ.get("RANK", "0") == "0"

    def _say(self, message: str) -> None:
        if self._speaks():
            write(f"recoup: {message}")


def _may_checkpoint_unseen(model: nn.Module, outermost: nn.Module) -> bool:
    """Whether the model may checkpoint under torch.compile, which traces the call away."""
    modules = list(model.modules())
    flags = [
        value
        for module in modules
        for name, value in vars(module).items()
        if "checkpoint" in name and isinstance(value, bool)
    ]
    if any(flags) or any(map(is_checkpoint_wrapper, modules)):
        return True
    return not flags and any(map(_is_compiled, outermost.modules()))


def _is_compiled(module: nn.Module) -> bool:
    calls = (vars(module).get(name) for name in ("forward", private.COMPILED_CALL))
    return any(map(private.is_compiled_function, calls))


def _has_trained(parameter: nn.Parameter) -> bool:
    """An optimizer that steps in backward leaves no gradient behind, only its hook."""
    return parameter.is_leaf and (
        parameter.grad is not None or private.has_gradient_hook(parameter)
    )


def _owners_of_unmanaged_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that own unmanaged blocks in training.

    A block with a replaced `forward` counts too, since its adapters may be kept in another module.
    """

    def trains(block: nn.Module) -> bool:
        is_adapted = block.training and any("forward" in vars(part) for part in block.modules())
        return is_adapted or any(map(_has_trained, block.parameters()))

    owners: dict[int, nn.Module] = {}
    for block in blocks_by_structure(model):
        if trains(block.module) and takeover.owner_of([block.module]) is None:
            owner = discovery.owner_of_list(block.module, model)
            owners[id(owner)] = owner
    # A module that is never called is only a container, such as for those adapters.
    called = [owner for owner in owners.values() if type(owner).forward is not nn.Module.forward]
    inner = {id(part) for owner in called for part in owner.modules() if part is not owner}
    return [owner for owner in called if id(owner) not in inner]
