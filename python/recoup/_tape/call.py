"""One call of a block. The C extension records and replays it, and calls back into this class."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .. import _engine
from .._devices.device import Device
from .._pytorch import checksums, moved_weights, operators, private, storages, subclasses
from .._ranks import sharding
from .._ranks.votes import RerunVote
from ..errors import RecoupError
from . import messages
from .arguments import HeldArguments
from .audits import Audits, replay_on_trial
from .drawing import Drawing, PrivateDrawing, generator_of
from .effects import Effects
from .global_state import Autocast, KernelSettings
from .history import BlockHistory
from .mode import outer_modes
from .origins import LIBRARY_FOLDERS, Notes
from .rerun import Outcome, Rerun, State
from .reuse import Reusable
from .steadiness import Finding, Snapshot, Way, sample
from .verifier import Verifier

_REPLAY_GUARDS = (private.no_autocast, private.below_autograd, private.no_torch_function)
_NO_FINDING = Finding()
Contexts = Sequence[Callable[[], AbstractContextManager[Any]]]


class StreamedWeights(Protocol):
    sends_gradients: bool

    def tensors(self) -> list[Tensor]: ...
    def bring(self) -> None: ...
    def note_write(self, tensor: Tensor, /) -> None: ...


class Owner(Protocol):
    """The block that a call belongs to."""

    title: str
    gives_way: bool
    holds_blocks: bool

    @property
    def weights(self) -> StreamedWeights | None: ...


class Listener(Protocol):
    def expose(self, tensor: Tensor, /) -> None: ...


class _Current(threading.local):
    call: Call | None = None  # that this thread is recording
    watcher: Listener | None = None  # of an autograd.Function in that call
    rerunning = False
    #: A running total of the activations that recorded Functions have kept as attributes of `ctx`.
    ctx_bytes = 0
    #: Under `fullgraph=True`, torch.compile's callback, which then compiles only the blocks.
    block_compiler: object = None


current = _Current()


class Call(_engine.Call):
    def __init__(
        self,
        owner: Owner,
        device: Device,
        audits: Audits,
        history: BlockHistory,
        vote: RerunVote,
        contexts: Contexts,
        *,
        block: int,
        is_first: bool,
    ) -> None:
        self.owner = owner
        self.device = device
        self.audits = audits
        self.contexts = contexts
        self.is_host = device.is_host
        self.is_first = is_first
        self.modes = outer_modes()
        self.settings = KernelSettings(device.kernel_settings)
        self.streamed: StreamedWeights | None = owner.weights
        self.notes: Notes | None = None
        #: Whatever has to live as long as the tape.
        self.watch: object = None
        self.is_over = self.may_communicate = self.holds_library = False
        #: Whether PyTorch would re-run it: a checkpoint is around the call, or inside it.
        self.is_checkpointed = self.holds_checkpoint = False
        self.inputs: list[Tensor] = []
        self.input_bytes = 0

        #: None if the call cannot be re-run.
        self.again: Rerun | None = None
        #: Whether a re-run would do what forward did, without side effects.
        self.can_repeat = True
        #: None unless a plan may re-run the call.
        self.effects: Effects | None = None
        #: The block's state before forward. A fall-back re-run starts from it, and is undone after.
        self.own_state: State | None = None
        #: The block's modules as they were before forward. None if the call must have a tape.
        self.snapshot: Snapshot | None = None
        self.finding = _NO_FINDING
        #: A function that re-runs the checkpoint inside the block, and how many tensors that saved.
        self.inner: tuple[Callable[..., Any] | None, int] = None, 0
        self._held: HeldArguments | None = None
        self._reusable: dict[int, Reusable] = {}
        self._samples: list[Tensor] = []
        self._is_triable = True

        self._history = history
        self._vote = vote
        self._verifier = Verifier(
            self, owner.title, device, history, audits, block=block, is_first=is_first
        )
        self._problem = ""
        self._slower_cause = messages.FILLS_CACHE

    # --- Choosing how backward gets its tensors ---

    def prepare(self, inputs: list[Tensor], held: HeldArguments | None) -> None:
        self.inputs, self._held = inputs, held
        self.finds_last_saves = self.snapshot is not None and self.wants_operations
        if self.planned_way != Way.TAPE:
            self.checked_save, self.other_checked_save = self.finding.last_saves
        self.hold_arguments(held, self._history.falls_back or self.way == Way.CHECKPOINT)

    def finish(self, results: list[Tensor]) -> None:
        if self.is_over:
            return
        self.is_over = True
        held, self._held = self._held, None
        if self.again is not None:
            self.again.global_state.finish(self._history.draws_from)
            self.again.save_count = self.leaf_count
        if self.way == Way.TAPE:
            self._finish_tape(results, held)
        else:
            self._finish_without_tape(held)

    def _finish_without_tape(self, held: HeldArguments | None) -> None:
        if held is not None:
            held.finish()
        # A changed weight shows in a re-run's activations, but not in kept activations.
        if self.way == Way.KEEP and self.checks and self.snapshot is not None:
            if self.finding.saved_weights is None:
                self.finding.saved_weights = self.snapshot.find_saved_weights(self)
            self._samples = sample(self.finding.saved_weights)
        self.inputs = []
        self.end([], False, False)

    def _finish_tape(self, results: list[Tensor], held: HeldArguments | None) -> None:
        has_effects = self.has_effects
        self._history.is_unrepeatable |= self.has_atomics and not self.device.is_host
        # Ranks cannot agree on a fall-back this late. So a block that communicates falls back only
        # where PyTorch's checkpoint would have re-run it too.
        is_alone = not (self.communicates or self._history.nested_units)
        can_fall_back, falls_back = self._settle_fall_back(held, is_alone=is_alone)
        is_rerunnable = self.effects is not None and self.effects.finish()
        is_rerunnable = is_rerunnable and self.can_repeat and not has_effects
        # If the other ranks re-run the block, this rank must too, as under PyTorch's checkpoint.
        may_skip = None if is_rerunnable else self._vote.may_skip_rerun()
        is_rerunnable = not (may_skip or falls_back) and self.effects is not None
        if can_fall_back or is_rerunnable:
            roughly = is_rerunnable or falls_back
            self._verifier.note_results(self, results, self.inputs, roughly=roughly)
        self.inputs = []
        has_tickets = can_fall_back and held is not None and bool(held.tickets)
        structure, reruns, may_rerun = self.end(results, is_rerunnable, self.may_communicate)
        self._note_purity(has_tickets and is_alone and not (falls_back or has_effects))
        notes, self.notes = self.notes, None
        if notes is not None:
            notes.file(structure)
        if not may_rerun:
            self.effects = None
        if not (may_rerun or can_fall_back):
            self.again = None
        self._vote.note_call(reruns, may_skip)

    def _settle_fall_back(self, held: HeldArguments | None, *, is_alone: bool) -> tuple[bool, bool]:
        """Returns whether the call can fall back to a re-run in backward, and whether it will."""
        history, falls_back = self._history, self.falls_back
        if held is not None and is_alone and self.should_fall_back():
            history.fills_cache = True
            # Without its state, the re-run would repeat the block's other effects.
            falls_back |= self.own_state is not None
        if falls_back and not history.falls_back:
            history.fills_cache = True
            self.audits.warn_of_slower_way(self.owner.title, self._slower_cause, self._slower_cause)
        else:  # A later fall-back is caused by a block swapper, whose state must not be undone.
            self.own_state = None
        pytorch_would = self.is_checkpointed or self.holds_checkpoint
        is_safe = is_alone and not self.writes_whole_argument
        if held is None or not (falls_back or pytorch_would or is_safe):
            self.hold_arguments(None, False)
            return False, falls_back
        held.finish()
        falls_back |= is_alone and self._verifier.has_missed_extension(self)
        self.hold_arguments(held, falls_back)
        return True, falls_back

    def _note_purity(self, can_fall_back: bool) -> None:
        snapshot, finding = self.snapshot, self.finding
        if snapshot is None or not self.wants_operations:
            return
        snapshot.has_effects |= self.changes_state
        is_pure = (
            can_fall_back and self.last_save >= 0 and not (snapshot.has_effects or self.has_opaque)
        )
        is_pure = is_pure and self._checkpointed_function() is not None and snapshot.is_current()
        last_saves = self.last_save, self.previous_save
        if last_saves != finding.last_saves:  # This call took its checksums of other saves.
            finding.way, finding.last_saves, self._is_triable = Way.TAPE, last_saves, False
        self._history.steadiness.is_pure = is_pure
        finding.way = max(finding.way, Way.KEEP) if is_pure else Way.TAPE

    def _checkpointed_function(self) -> Callable[..., Any] | None:
        """What PyTorch's checkpoint would re-run, or None unless it covers all the saves."""
        if self.is_checkpointed:
            return None if self.again is None else self.again.scopes[0]
        function, save_count = self.inner
        return function if self.again and save_count == self.again.save_count else None

    def start_over(self) -> bool:
        """Rewinds a call that ran out of memory, if its operations could not be retried singly.

        Returns whether the call can now run again.
        """
        held, snapshot, again = self._held, self.snapshot, self.again
        if not self.is_unwatched or held is None or held.is_any_written():
            return False
        assert snapshot is not None and snapshot.state is not None and again is not None
        again.global_state.random_state.rewind()
        snapshot.state.put_back()
        self.is_unwatched, self.leaf_count, self.saved_bytes = False, 0, 0
        return True

    def give_way(self) -> bool:
        """Ends the tape early, for a nested block. False if the call counts on a re-run."""
        is_planned = self.effects is not None and not self.is_first
        if is_planned or self.falls_back or self.way != Way.TAPE:
            return False
        self.effects = self._held = None
        self.finish([])
        return True

    def leave_to_library(self, checkpoint: Callable[[], Any]) -> Any:
        """Runs a library's own checkpoint, of which the tape sees only the inputs that it saves."""
        self.holds_library = True
        self.effects = self._held = None
        self.hold_arguments(None, False)
        current.call = None
        try:
            return _engine.listen(None, checkpoint)
        finally:
            current.call = self

    def forget_inputs(self) -> None:
        self.inputs, self._held = [], None

    # --- Asked in forward ---

    @private.untraced
    def examine_weight(self, parameter: nn.Parameter) -> tuple[bool, bool]:
        """Whether FSDP frees this weight after forward, and whether it is too large to copy."""
        is_freed = self._history.nested_units.gathers(parameter)
        return is_freed, is_freed and not sharding.is_worth_copying(parameter, self.input_bytes)

    @private.untraced
    def before_write(self, tensor: Tensor, is_argument: bool) -> None:
        if self._history.nested_units and sharding.is_gathering():
            return  # A re-run gathers the weights again.
        if self.effects is not None and not self.effects.prepare_for_write(tensor, is_argument):
            self.can_repeat = False
            if not self._vote.binds:
                self.effects = None

    @private.untraced
    def note_written_weight(self, parameter: Tensor) -> None:
        if self.streamed is not None:
            self.streamed.note_write(parameter)

    @private.untraced
    def pack_other(self, tensor: Tensor) -> object:
        inner = private.inner_tensors(tensor) if private.has_own_dispatch(type(tensor)) else None
        if inner is None or private.is_stand_in(type(tensor)):
            return subclasses.Held(tensor, self.owner.title)
        if isinstance(tensor, nn.Parameter):
            self.leaf_count += len(subclasses.plain_leaves(tensor))
            return subclasses.Held(tensor, self.owner.title)
        return subclasses.Composite(tensor, *inner, self.pack)

    @private.untraced
    def alias_for_rerun(self, tensor: Tensor) -> Tensor | None:
        """An alias to hold until the re-run, or None to keep the tensor, as PyTorch would."""
        if tensor.grad_fn is None or not self.is_checkpointed:
            return None
        self._slower_cause = messages.SAVES_UNSTRIDED
        return tensor.detach()

    @private.untraced
    def note_saved(self, leaf: int, tensor: Tensor) -> None:
        self._verifier.note_saved(self, leaf, tensor)

    @private.untraced
    def note_checked(self, leaf: int, tensor: Tensor) -> None:
        self._verifier.note_checked(self, leaf, tensor)

    @private.untraced
    def forget_saved(self, leaf: int) -> None:
        self._verifier.forget_saved(leaf)

    @private.untraced
    def note_reusable(self, number: int, first_value: int, args: Any, result: Any) -> None:
        if self.effects is not None:
            operands = self._verifier.checksums_of_operands(self, args)
            self._reusable[number] = Reusable.of(first_value, result, operands)

    @private.untraced
    def copy_common(self, tensor: Tensor) -> Tensor:
        """Copies an argument's storage, or reuses an earlier block's copy of the same bytes."""
        storage, copies = tensor.untyped_storage(), self.device.argument_copies
        earlier = copies.get(id(storage)) if self.device.is_host else None
        if earlier is not None and storages.is_same_memory(earlier, storage):
            return storages.bytes_of(earlier)
        copy = storages.copy_storage(tensor)
        copies[id(storage)] = copy.untyped_storage()
        return copy

    @private.untraced
    def runner_for(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Callable[..., Any]:
        """What replays an operator that may draw random numbers."""
        kernel = operators.parameters_of(operator)[0]
        given = operators.arguments_by_name(operator, args, kwargs)
        if (generator := generator_of(given)) is None:
            return kernel
        if given.get("generator") is not None:
            self.changes_state = True
            if self.effects is not None:
                self.effects.tensors.add_generator(generator)
        # Replays run without autocast. Another library's operator may call `F.linear` under it.
        if operator.namespace != "aten" and torch.is_autocast_enabled(self.device.autocast_type):
            kernel = Autocast(self.device.autocast_type).around(kernel)
        # A dispatch mode may seed the generator, which it would do after a private copy was made.
        is_private = operators.takes_generator(operator) and not self.modes
        return (PrivateDrawing if is_private else Drawing)(kernel, generator)

    @private.untraced
    def audit(
        self,
        traits: int,
        runner: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any] | None,
        written: Tensor | None,
    ) -> list[object]:
        # Replays run under the kernel settings that the block began with.
        if self.settings.have_changed():
            return []
        hides = bool(self.modes)
        return replay_on_trial(self, traits, runner, args, kwargs, written, hides_from_modes=hides)

    @private.untraced
    def convolutions_vary(self) -> bool:
        varies = self.device.tunes_convolutions()
        self._history.is_unrepeatable |= varies
        return varies

    @private.untraced
    def source_line(self) -> tuple[str, int] | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            frame = frame.f_back
        return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)

    def agree(self, wish: bool) -> bool:
        return self._vote.vote(wish)

    # --- Asked at any time ---

    @private.untraced
    def checksum_on_device(
        self, storage: torch.UntypedStorage, ends: tuple[int, int], is_small: bool
    ) -> object:
        if storage.device.type == "meta":
            return 0
        return (checksums.checksum if is_small else checksums.column_sums)(storage, *ends)

    @private.untraced
    def compare(self, expected: object, found: object, what: str | None) -> bool:
        return self._verifier.compare(expected, found, what)

    # --- Asked in backward ---

    @private.untraced
    def begin_backward(self) -> bool:
        """Returns whether the graph will be kept."""
        self.device.end_step_after_backward()
        if self.streamed is not None:
            self.streamed.bring()
        if not self._verifier.is_tape_complete() and not self.discard_tape():
            raise messages.late_error(self.owner.title, "written argument")
        self._verifier.hand_in()
        return private.keeps_graph()

    @private.untraced
    def prepare_tickets(self, held: HeldArguments) -> None:
        """At the start of backward, if the plan wanted the call to go without a tape."""
        snapshot = self.snapshot
        assert snapshot is not None
        if self.way == Way.KEEP:
            for ticket in held.tickets[:1]:  # This tells the engine where backward is.
                _engine.unpack(ticket)
            if not (snapshot.has_same_weights() and self._has_same_samples()):
                self.discard_tape()
        elif self.way == Way.TAPE and self.finding.way == Way.KEEP < self.planned_way:
            self._try_checkpoint(held, snapshot)

    def _has_same_samples(self) -> bool:
        try:
            found = sample(self.finding.saved_weights or []) if self._samples else []
        except RuntimeError:  # A weight's memory has been freed.
            return False
        pairs = zip(self._samples, found, strict=False)
        return all(self._verifier.compare(*pair, "changed weight") for pair in pairs)

    def _try_checkpoint(self, held: HeldArguments, snapshot: Snapshot) -> None:
        """Tests a checkpoint's re-run of the block, while the tape can still serve if it fails."""
        function = self._checkpointed_function()
        if function is None or not self._is_triable or snapshot.has_effects:
            return
        try:
            saved = self._run_to_last_save(function, held, snapshot.state, can_wait=False)
        except RecoupError:
            self._history.steadiness.is_refuted = True
        except torch.OutOfMemoryError:
            pass
        else:
            self.finding.way = Way.CHECKPOINT
            self.serve_from(saved)
            self.note_rerun(0)

    @private.untraced
    def replay_guards(self) -> tuple[Callable[[], AbstractContextManager[Any]], ...]:
        guards: tuple[Callable[[], AbstractContextManager[Any]], ...] = _REPLAY_GUARDS
        # A mode that forward ran under too, such as a FLOP counter, has passed the audit.
        if private.dispatch_mode_count() and (not self.is_over or outer_modes() != self.modes):
            guards += (private.no_dispatch,)
        if self.settings.have_changed():
            guards += (self.settings.imposed,)
        return guards + private.guards_against_vmap()

    @private.untraced
    def find_weight(self, *description: Any) -> Tensor:
        return moved_weights.find(self.owner.title, *description)

    @private.untraced
    def rerun(self, tensors: list[Tensor]) -> list[Tensor]:
        """The re-run that the plan has asked for."""
        again, effects = self.again, self.effects
        if again is None or effects is None:
            raise RecoupError(
                f"{self.owner.title} was to be run again in backward, but this time it did "
                "something that cannot be repeated. Raise the budget or offload."
            )

        def run() -> Outcome:
            inspect, is_writable = self._verifier.inspector(self), effects.writes_arguments
            inputs = effects.protect(tensors)
            return again.run(
                again.scopes[0], inputs, effects, is_writable=is_writable, inspect=inspect
            )

        with self._rerunning():
            return self._verifier.rerun(self, run, can_wait=True)

    @private.untraced
    def reuse(
        self, number: int, handed: dict[int, Tensor], args: Any, kwargs: dict[str, Any] | None
    ) -> Any:
        if (reusable := self._reusable.get(number)) is None:
            return None
        # A reused result would hide changed state from the check of the block's results.
        operands = self._verifier.checksums_of_operands(self, args)
        pairs = zip(reusable.checksums, operands, strict=False)
        if not all(self._verifier.compare(*pair, "changed result") for pair in pairs):
            return None
        return reusable.result(handed, (kwargs or {}).get("out"), is_compiled=self.is_compiled)

    @private.untraced
    def fall_back(self, held: HeldArguments, cause: RecoupError | None) -> list[Tensor]:
        """All that the block saves, from a re-run. Raises `cause` if that does not help."""
        problem, self._problem = self._problem, ""
        if cause is not None and problem == "unread":
            raise cause
        again = self.again
        assert again is not None
        if cause is not None and not problem:
            # A re-run has differed. Perhaps the block draws in a way that its code did not show.
            self._history.draws_from |= again.global_state.random_state.claim_doubtful()
        if self.way != Way.TAPE:
            return self._run_as_checkpoint(again, held, cause)
        for scope in range(min(self._history.scope, len(again.scopes) - 1), len(again.scopes)):
            run = functools.partial(self._run_on, again.scopes[scope], held, self.own_state)
            try:
                with self._rerunning():
                    saved = self._verifier.rerun(self, run, can_wait=cause is None)
            except RecoupError:
                if cause is None:
                    raise
                continue
            # After losing a value once, the engine copies it in later calls, which need no re-run.
            if cause is not None and problem != "lost":
                self._history.falls_back = True
                self.audits.warn_of_slower_way(self.owner.title, problem, str(cause))
            self._history.scope = scope
            made = {t.untyped_storage() for t in saved if storages.is_strided(t)}
            self.note_rerun(sum(storage.nbytes() for storage in made))
            return saved
        assert cause is not None
        raise cause

    def _run_as_checkpoint(
        self, again: Rerun, held: HeldArguments, cause: RecoupError | None
    ) -> list[Tensor]:
        """For a call without a tape. A re-run that has not been tried before is checked at once."""
        snapshot = self.snapshot
        assert snapshot is not None
        is_current = snapshot.is_current()
        is_tried = self.finding.way == Way.CHECKPOINT and (
            is_current or snapshot.has_same_weights()
        )
        state = None if is_current else snapshot.state
        for function in (self._checkpointed_function() or again.scopes[0], *again.scopes[1:]):
            try:
                saved = self._run_to_last_save(function, held, state, can_wait=is_tried)
            except RecoupError as error:
                self._history.steadiness.is_refuted = True
                cause, is_tried = cause or error, False
            else:
                self.note_rerun(0)
                return saved
        assert cause is not None
        raise cause

    def _run_to_last_save(
        self,
        function: Callable[..., Any],
        held: HeldArguments,
        state: State | None,
        *,
        can_wait: bool,
    ) -> list[Tensor]:
        held.check_versions(self.owner.title)
        run = functools.partial(self._run_on, function, held, state, stops_early=True)
        with self._rerunning():
            saved = self.run_again(run).saved
        self._verifier.check_early_stop(self, saved, can_wait=can_wait)
        return saved

    def _run_on(
        self,
        function: Callable[..., Any],
        held: HeldArguments,
        state: State | None,
        *,
        stops_early: bool = False,
    ) -> Outcome:
        """Re-runs, then checks the saved tensors' versions, as neither a tape nor autograd does."""
        assert self.again is not None
        outcome = self.again.run(function, held.tensors(), state, stops_early=stops_early)
        for tensor, version in zip(outcome.saved, outcome.versions, strict=True):
            subclasses.check_version(self.owner.title, tensor, version)
        return outcome

    @contextlib.contextmanager
    def _rerunning(self) -> Iterator[None]:
        if self.streamed is not None:
            self.streamed.bring()
        was_rerunning = current.rerunning
        try:
            current.rerunning = True
            with self._history.nested_units.staying_gathered():
                yield
        finally:
            current.rerunning = was_rerunning

    @private.untraced
    def explain(self, what: str, details: tuple[Any, ...]) -> RecoupError:
        self._problem = what
        if what == "mismatch":
            self.audits.verdicts.clear()
        return messages.error(self.owner.title, what, details)
