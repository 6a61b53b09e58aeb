"""Records the calls of one block: what goes around its forward, and what lasts between calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .. import _engine
from .._devices.device import Device
from .._pytorch import keys, private, storages, subclasses
from .._pytorch.trees import Arguments
from .._ranks import ranks
from .._ranks.sharding import NestedUnits
from .._ranks.votes import RerunVote
from ..errors import RecoupError
from . import messages, origins, random_state, raw_access
from .arguments import HeldArguments, without_tensors
from .audits import Audits
from .call import Call, Contexts, Owner, current
from .effects import Effects
from .executed import Executed
from .global_state import GlobalState
from .history import BlockHistory
from .mode import RecordingMode
from .module_state import ModuleState, OwnState
from .rerun import Rerun, results_in
from .steadiness import Way, flags_among

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
#: A swapper may leave a block in the same slot for some calls in a row.
_SWAPPING_CALLS = 16


class Recorder:
    def __init__(
        self,
        title: str,
        module: nn.Module | None,
        number: int,
        index: int,
        audits: Audits,
        vote: RerunVote,
        contexts: Contexts,
    ) -> None:
        self._module: Callable[[], nn.Module | None] = (
            weakref.ref(module) if module is not None else lambda: None
        )
        self._kind = hash(type(module)) if module is not None else hash(title)
        self._number = number
        self._index = index
        self._audits = audits
        self._vote = vote
        self._contexts = contexts
        self._history = BlockHistory()
        self._is_new = self._is_lazy = True
        self._was_checkpointed = False
        self._buffers: list[dict[str, Tensor | None]] = []
        self._parameters: list[dict[str, nn.Parameter | None]] = []

    def record(
        self,
        owner: Owner,
        body: Callable[..., Any],
        arguments: Arguments,
        tensors: list[Tensor],
        device: Device,
        clients: Iterator[_engine.Client],
        *,
        compiled: bool,
        again: Callable[..., Any],
        checkpointed: bool = False,
        enclosing: Callable[..., Any] | None = None,
    ) -> Any:
        """Records a call of `body`. A re-run calls `again` instead.

        `tensors` are the plain tensors in `arguments`. Each `next(clients)` joins a step anew,
        because another thread may end the step at any time.
        """
        module, history = self._module(), self._history
        is_new, self._is_new = self._is_new, False
        if is_new and module is not None:
            self._buffers = [b for b in map(private.own_buffers, module.modules()) if b]
            self._parameters = [p for p in map(private.own_parameters, module.modules()) if p]
            history.nested_units = NestedUnits(module)
        call = Call(
            owner,
            device,
            self._audits,
            history,
            self._vote,
            self._contexts,
            block=self._number,
            is_first=is_new,
        )
        call.is_checkpointed = checkpointed
        call.watch = raw_access.watch()
        if history.nested_units:
            call.input_bytes = sum(t.numel() * t.itemsize for t in tensors)
        outer = current.call
        try:
            self._begin(call, clients, again, enclosing, arguments, tensors, compiled)
            current.call = call
            mode = RecordingMode(call) if call.modes else None
            if is_new:
                with (executed := Executed()).noting():
                    result = call.run(body, *arguments, call.pack, _engine.unpack, mode)
                history.draws_from |= random_state.modules_used_by(executed)
                history.steadiness.is_refuted |= random_state.names_private_generator(executed)
            else:
                result = _run(call, body, arguments, mode)
            call.finish(results_in(result))
            self._was_checkpointed = call.holds_checkpoint
            self._is_new = is_new and call.holds_library  # Its own code is yet to be recorded.
        except RuntimeError as error:
            if not private.is_refusal_of_hooks(error):
                raise
            raise RecoupError(
                f"{owner.title} calls torch.func.grad, vjp or the like, which PyTorch refuses "
                "under the saved-tensor hooks that recoup needs. Use torch.autograd.grad with "
                "create_graph=True, or leave this block out with blocks=."
            ) from error
        finally:
            # No Python is called before the tape has ended, so that Ctrl-C cannot leave it open.
            current.call = outer
            call.is_over = True
            call.abandon()
            call.forget_inputs()
        return result

    def _begin(
        self,
        call: Call,
        clients: Iterator[_engine.Client],
        again: Callable[..., Any],
        enclosing: Callable[..., Any] | None,
        arguments: Arguments,
        tensors: list[Tensor],
        compiled: bool,
    ) -> None:
        module, device, title = self._module(), call.device, call.owner.title
        # Initialising lazy weights draws random numbers, so a re-run would draw other ones.
        self._is_lazy = self._is_lazy and any(
            map(is_lazy, _tensors_of([*self._parameters, *self._buffers]))
        )
        can_rerun = _can_rerun(call, module) and not self._is_lazy
        if not can_rerun:
            self._history.falls_back = False
        has_keys = not call.modes and keys.borrow()
        if not (call.modes or has_keys):
            self._audits.warn_of_slower_way(title, "keys", messages.NO_KEYS)
        is_opaque = compiled or self._history.falls_back or not (call.modes or has_keys)
        is_blind = is_opaque and not has_keys and ranks.world_size() > 1
        call.may_communicate = bool(self._history.nested_units) or is_blind
        call.can_repeat, call.is_compiled = can_rerun, compiled and has_keys
        pytorch_would = call.is_checkpointed or self._was_checkpointed
        if pytorch_would and can_rerun and not is_opaque:
            self._look(call, module, arguments)
        self._begin_tape(call, clients, tensors, is_opaque)
        may_fall_back = device.has_data and (call.wants_operations or is_opaque or pytorch_would)
        if call.planned_way != Way.TAPE and call.snapshot and call.snapshot.state is None:
            call.snapshot.state = ModuleState(module, None)
        parameters, buffers = self._state_to_follow(call)
        if (can_rerun or self._vote.binds) and (call.may_rerun or may_fall_back):
            # Reading Python's generators is slow, and taped calls have shown which are used.
            modules = random_state.MODULES if call.way == Way.TAPE else self._history.draws_from
            sources = random_state.torch_sources(device.generator())
            sources += random_state.python_sources(modules)
            drawn = random_state.RandomState(sources)
            slots = without_tensors(arguments)
            state = GlobalState(device, self._contexts, drawn)
            call.again = Rerun(title, again, slots, module, state, enclosing)
            if call.may_rerun and not self._history.falls_back:
                call.effects = Effects(module, slots, tensors, buffers)
        may_fall_back &= can_rerun
        if may_fall_back and module is not None and (call.is_first or self._history.fills_cache):
            call.own_state = OwnState(module)
        # Includes the tensors inside a quantised weight, or they would be copied as mutable state.
        weights = subclasses.plain_leaves_of(parameters)
        # A frozen block on constant inputs saves nothing, so no plan should count on its inputs.
        is_unknown = module is None or call.way != Way.TAPE
        may_save = is_unknown or any(t.requires_grad for t in (*tensors, *parameters))
        own = _own_tensors(arguments, tensors, device) if may_fall_back and may_save else []
        if call.streamed is not None and call.way == Way.TAPE:
            weights = [*weights, *call.streamed.tensors()]
        notes_saved = call.effects is not None and call.verifies
        asks = bool(self._history.nested_units) or module is None
        places = call.add_inputs(tensors, device.arguments, buffers, weights, notes_saved, asks)
        if call.way == Way.TAPE:
            self._note_weight_places(places)
        call.prepare(tensors, HeldArguments(call, tensors, own) if may_fall_back else None)

    def _state_to_follow(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters and buffers to track. Empty without a tape: the snapshot covers them."""
        if call.way != Way.TAPE:
            return [], []
        parameters, buffers = _tensors_of(self._parameters), _tensors_of(self._buffers)
        if self._is_lazy:
            parameters, buffers = (
                [t for t in ts if not is_lazy(t)] for ts in (parameters, buffers)
            )
        return parameters, subclasses.plain_leaves_of(buffers)

    def _look(self, call: Call, module: nn.Module | None, arguments: Arguments) -> None:
        """Gives the call a snapshot, which lets it go without a tape, unless it needs the tape."""
        device, history = call.device, self._history
        if module is None or device.is_host or not device.has_data or self._audits.is_wary:
            return
        if history.swapping_calls or history.is_suspect or history.is_unrepeatable:
            return
        flags = flags_among(arguments)
        if flags is not None and (snapshot := history.steadiness.look(module)) is not None:
            call.snapshot, call.finding = snapshot, snapshot.finding_for(flags)

    def _note_weight_places(self, places: int) -> None:
        """Detects a block swapper, which may overwrite any block's weights before backward."""
        history = self._history
        have_moved = history.weight_places not in (None, places)
        if have_moved and not history.swapping_calls:
            self._audits.be_wary()
        history.weight_places = places
        history.swapping_calls = (
            _SWAPPING_CALLS if have_moved else max(history.swapping_calls - 1, 0)
        )

    def _begin_tape(
        self,
        call: Call,
        clients: Iterator[_engine.Client],
        tensors: list[Tensor],
        is_opaque: bool,
    ) -> None:
        module, device, history = self._module(), call.device, self._history
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        surroundings = hash((self._kind, call.modes, is_deterministic, device.tunes_convolutions()))
        flat = [t for t in tensors if not t.is_nested]
        shapes = [t.shape for t in flat]
        kind = hash(
            (
                surroundings,
                private.has_function_modes(),
                history.falls_back,
                call.owner.gives_way,
                call.streamed is not None and call.streamed.sends_gradients,
                module is not None and module.training,
                torch.is_autocast_enabled(device.autocast_type),
                # Attention's scores may grow quadratically, so each batch size is its own kind.
                shapes[0][0] if shapes and len(shapes[0]) > 2 else None,
                *[(t.dtype, t.requires_grad, t.ndim) for t in flat],
            )
        )
        key = hash((kind, *shapes))
        snapshot = call.snapshot
        while not call.begin(
            next(clients),
            self._audits.verdicts if device.has_data else None,
            block=self._number,
            index=self._index,
            key=key,
            surroundings=surroundings,
            is_opaque=is_opaque,
            can_checkpoint=snapshot is not None
            and history.steadiness.is_pure
            and not snapshot.has_effects,
            boldest_way=Way.TAPE if call.verifies else call.finding.way,
            kind=0 if snapshot is None else kind,
            sizes=[] if snapshot is None else [shape.numel() for shape in shapes],
        ):
            pass
        call.notes = origins.notes_for(
            self._audits, module, key, call.is_first, device.autocast_type
        )
        if call.notes is not None:
            call.observe(call.notes)


@private.eager
def _run(call: Call, body: Callable[..., Any], arguments: Arguments, mode: object) -> Any:
    while True:
        try:
            return call.run(body, *arguments, call.pack, _engine.unpack, mode)
        except torch.OutOfMemoryError:
            if not call.start_over():
                raise


def _tensors_of(tables: Sequence[Mapping[str, Tensor | None]]) -> list[Tensor]:
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _can_rerun(call: Call, module: nn.Module | None) -> bool:
    device = call.device
    if private.has_tangents() or (device.tunes_convolutions() and _has_convolution(module)):
        return False
    # A mode around forward may be gone by backward, and a re-run would then differ. An estimate's
    # own modes stand for the device, and stay.
    return not (device.has_data and (call.modes or private.has_function_modes()))


def _has_convolution(module: nn.Module | None) -> bool:
    return module is not None and any(isinstance(m, _CONVOLUTIONS) for m in module.modules())


def _own_tensors(arguments: Arguments, tensors: list[Tensor], device: Device) -> list[Tensor]:
    """The tensors made for this block: not what all blocks get, nor a cache in a dict."""
    direct = subclasses.plain_tensors_in(
        [a for a in (*arguments[0], *arguments[1].values()) if isinstance(a, (Tensor, tuple))]
    )
    candidates = [t for t in tensors if t.requires_grad or any(t is other for other in direct)]
    plain = list(filter(storages.is_strided, candidates))
    own = [t for t in plain if weakref.ref(t.untyped_storage()) not in device.arguments]
    return own or plain[:1]
