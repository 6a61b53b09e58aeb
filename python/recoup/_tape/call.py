"""One call of a block. The extension records and replays it, and asks this class for the rest."""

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
from .._pytorch import checksums, extensions, operators, private, storages, subclasses, weights
from .._ranks import sharding
from .._ranks.votes import RerunVote
from ..errors import RecoupError
from . import messages
from .audits import Audits
from .checks import Checks
from .drawing import Drawing, PrivateDrawing, generator_of
from .global_state import Autocast, GlobalState, KernelSettings
from .habits import Habits
from .mode import outer_modes
from .origins import LIBRARY_FOLDERS, Notes
from .repeat import Results
from .rerun import Rerun
from .standby import Standby
from .steadiness import Snapshot, Way

_REPLAY_GUARDS = (private.no_autocast, private.below_autograd, private.no_torch_function)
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
    ctx_bytes = 0  # of all the activations that recorded Functions have kept on `ctx`
    block_compiler: object = None  # for the blocks of a model that is not compiled itself


current = _Current()


class Call(_engine.Call):
    def __init__(
        self,
        owner: Owner,
        device: Device,
        audits: Audits,
        habits: Habits,
        vote: RerunVote,
        contexts: Contexts,
        *,
        verifies: bool,
    ) -> None:
        self.owner = owner
        self.device = device
        self.audits = audits
        self.contexts = contexts
        self.modes = outer_modes()
        self.settings = KernelSettings(device.kernel_settings)
        self.again: Rerun | None = None
        #: Whether a re-run would do what forward did, and leave no trace.
        self.can_repeat = True
        self.global_state: GlobalState | None = None
        #: Of its modules before forward, if it could go without a tape.
        self.snapshot: Snapshot | None = None
        self.notes: Notes | None = None
        self.streamed: StreamedWeights | None = owner.weights
        #: Whatever has to live as long as the tape.
        self.watch: object = None
        self.is_over = self.is_first = self.may_communicate = False
        self.verifies = verifies
        #: Whether PyTorch would re-run it: a checkpoint is around the call, or inside it.
        self.is_checkpointed = self.holds_checkpoint = False
        self.holds_library = self.expects_no_extension = False
        self.input_bytes = 0
        self._habits = habits
        self._vote = vote
        self._standby: Standby | None = None
        self.inputs: list[Tensor] = []
        self._checks = Checks(owner.title, habits, audits, verifies=verifies)
        self._leaf_count = 0
        #: A turn, and the checksum of the weight whose turn that is.
        self._sample: tuple[int, object] | None = None
        self._problem = ""
        self._slower_cause = messages.FILLS_CACHE

    def prepare(self, inputs: list[Tensor], standby: Standby | None) -> None:
        self.inputs, self._standby = inputs, standby
        self.stand_by(standby, self._habits.falls_back or self.way == Way.CHECKPOINT)

    def finish(self, results: list[Tensor]) -> None:
        if self.is_over:
            return
        self.is_over = True
        standby, self._standby = self._standby, None
        if self.global_state is not None:
            self.global_state.finish(self._habits.draws_from)
        if self.way == Way.TAPE:
            self._finish_tape(results, standby)
        else:
            self._finish_without_tape(results, standby)

    def _finish_without_tape(self, results: list[Tensor], standby: Standby | None) -> None:
        if standby is not None:
            standby.finish(fills_cache=False)
            self._checks.results = Results(self, results, self.inputs, roughly=False)
        # A re-run's results show any change of the weights. Kept tensors need a check of their own.
        if self.way == Way.KEEP:
            self._sample = self.audits.steps, self._checksum_of_matrix(self.audits.steps)
        self.inputs, self._leaf_count = [], self.leaf_count
        self.end([], False, False)

    def _checksum_of_matrix(self, turn: int) -> object:
        assert self.snapshot is not None
        matrix = self.snapshot.matrix(turn) if self.checks else None
        return None if matrix is None else self.checksum(matrix)

    def _finish_tape(self, results: list[Tensor], standby: Standby | None) -> None:
        falls_back, has_effects = self.falls_back, self.has_effects
        self._habits.is_unrepeatable |= self.has_atomics and not self.device.is_host
        # Ranks cannot agree on a re-run this late, unless PyTorch's own would have needed that too.
        is_alone = not (self.communicates or self._habits.nested_units)
        if standby is not None and is_alone and self.should_fall_back():
            self._habits.fills_cache = True
            if standby.own_state:  # Or else the re-run would repeat the block's other effects.
                self.stand_by(standby, falls_back := True)
        if fills_cache := falls_back and not self._habits.falls_back:
            self._habits.fills_cache = True
            self.audits.warn_of_slower_way(self.owner.title, self._slower_cause, self._slower_cause)
        pytorch_would = self.is_checkpointed or self.holds_checkpoint
        if standby is not None and (
            falls_back or pytorch_would or (is_alone and not self.writes_whole_argument)
        ):
            standby.finish(fills_cache=fills_cache)
            if is_alone and self.expects_no_extension and extensions.may_write_unseen():
                # An extension was loaded during the call, so its saves went unchecked.
                self.stand_by(standby, falls_back := True)
        else:
            self.stand_by(standby := None, False)
        rerunnable = self.again is not None and self.again.finish()
        rerunnable = rerunnable and self.can_repeat and not has_effects
        # If the other ranks re-run the block, this rank must too, as under PyTorch's checkpoint.
        may_skip = None if rerunnable else self._vote.may_skip_rerun()
        rerunnable = not (may_skip or falls_back) and self.again is not None
        if standby is not None or rerunnable:
            roughly = self.verifies or rerunnable or falls_back or self._habits.is_unrepeatable
            self._checks.results = Results(self, results, self.inputs, roughly=roughly)
        self.inputs, self._leaf_count = [], self.leaf_count
        has_tickets = standby is not None and bool(standby.tickets)
        structure, reruns, may_rerun = self.end(results, rerunnable, self.may_communicate)
        self._note_purity(has_tickets and is_alone and not (falls_back or has_effects))
        notes, self.notes = self.notes, None
        if notes is not None:
            notes.file(structure)
        if not may_rerun:
            self.again = None
        self._vote.note_call(reruns, may_skip)

    def _note_purity(self, can_rerun: bool) -> None:
        snapshot = self.snapshot
        if snapshot is None or not self.wants_operations:
            return
        is_pure = can_rerun and not (self.changes_state or self.has_opaque)
        self._habits.steadiness.is_pure = is_pure = is_pure and snapshot.is_current()
        snapshot.way = max(snapshot.way, Way.KEEP) if is_pure else Way.TAPE

    def start_over(self) -> bool:
        """For a call that has run out of memory unwatched. Returns whether it can be run again."""
        standby, snapshot, state = self._standby, self.snapshot, self.global_state
        if not self.is_unwatched or standby is None or standby.has_written_argument():
            return False
        assert snapshot is not None and snapshot.state is not None and state is not None
        state.finish(self._habits.draws_from)
        state.random_state.rewind()
        snapshot.state.put_back()
        self.is_unwatched, self.leaf_count = False, 0
        return True

    def give_way(self) -> bool:
        """Ends the tape before its function has returned, unless it counts on a re-run."""
        if (
            (self.again is not None and not self.is_first)
            or self.falls_back
            or self.way != Way.TAPE
        ):
            return False
        self.again = self._standby = None
        self.finish([])
        return True

    def leave_to_library(self, checkpoint: Callable[[], Any]) -> Any:
        """Runs a library's own checkpoint, of which the tape sees only the inputs that it saves."""
        self.holds_library = True
        self.again = self._standby = None
        self.stand_by(None, False)
        current.call = None
        try:
            return _engine.listen(None, checkpoint)
        finally:
            current.call = self

    def forget_inputs(self) -> None:
        self.inputs, self._standby = [], None

    # --- Asked in forward ---

    @private.untraced
    def examine_weight(self, parameter: nn.Parameter) -> tuple[bool, bool]:
        """Whether FSDP frees this weight after forward, and whether it is too large to copy."""
        is_freed = self._habits.nested_units.gathers(parameter)
        return is_freed, is_freed and not sharding.is_worth_copying(parameter, self.input_bytes)

    @private.untraced
    def before_write(self, tensor: Tensor, is_argument: bool) -> None:
        if self._habits.nested_units and sharding.is_gathering():
            return  # A re-run gathers the weights again.
        if self.again is not None and not self.again.prepare_for_write(tensor, is_argument):
            self.can_repeat = False
            if not self._vote.binds:
                self.again = None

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
        """None if it is to be kept, as PyTorch would keep it too."""
        if tensor.grad_fn is None or not self.is_checkpointed:
            return None
        self._slower_cause = messages.SAVES_UNSTRIDED
        return tensor.detach()

    @private.untraced
    def note_saved(self, leaf: int, tensor: Tensor) -> None:
        if self.again is not None:
            self.again.note_saved(self, leaf, tensor)

    @private.untraced
    def forget_saved(self, leaf: int) -> None:
        if self.again is not None:
            self.again.forget_saved(leaf)

    @private.untraced
    def note_reusable(self, number: int, first_value: int, args: Any, result: Any) -> None:
        if self.again is not None:
            self.again.note_reusable(number, first_value, self._checksums_of(args), result)

    @private.untraced
    def copy_common(self, tensor: Tensor) -> Tensor:
        """A copy of the storage, or the one that an earlier block made of the same bytes."""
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
        if self.again is not None and given.get("generator") is not None:
            self.again.tensors.add_generator(generator)
        # Replays run without autocast. Another library's operator may call `F.linear` under it.
        if operator.namespace != "aten" and torch.is_autocast_enabled(self.device.autocast_type):
            kernel = Autocast(self.device.autocast_type).around(kernel)
        # A mode would come after the copy, and may seed the generator first.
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
        """Replays an operation before it runs: the checksums of what it wrote, then returned."""
        if self.settings.have_changed():  # Replays run under those that the block began with.
            return []
        unseen = private.no_dispatch() if self.modes else contextlib.nullcontext()
        with unseen, private.no_autocast():
            if traits & operators.Trait.IS_FUNCTION:  # It may write to any of them.
                args = list(map(storages.copy_view, args))
            if written is not None:
                copy = storages.copy_storage(written)
                args = [_moved(argument, written, copy) for argument in args]
            try:
                results = runner(*args, **(kwargs or {}))
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return []
            first = None if written is None else self.storage_checksum(copy)
            results = _engine.flatten(results)
            found = [first, *map(self.storage_checksum, results)]
            if traits & operators.Trait.IS_FOREIGN:
                storages.scramble_after_freeing(results)
            return found

    @private.untraced
    def convolutions_vary(self) -> bool:
        varies = self.device.tunes_convolutions()
        self._habits.is_unrepeatable |= varies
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
        return self._checks.compare(expected, found, what)

    # --- Asked in backward ---

    @private.untraced
    def begin_backward(self) -> bool:
        """Returns whether the graph will be kept."""
        self.device.end_step_after_backward()
        if self.streamed is not None:
            self.streamed.bring()
        if not self._checks.is_tape_complete() and not self.discard_tape():
            raise messages.late_error(self.owner.title, "written argument")
        self._checks.hand_in()
        return private.keeps_graph()

    @private.untraced
    def prepare_tickets(self, standby: Standby) -> None:
        """At the start of backward, if the plan wanted the call to go without a tape."""
        snapshot = self.snapshot
        assert snapshot is not None
        if self.way == Way.KEEP:
            for ticket in standby.tickets[:1]:  # This tells the engine where backward is.
                _engine.unpack(ticket)
            assert self._sample is not None
            turn, expected = self._sample
            if not snapshot.has_same_weights() or not self._checks.compare(
                expected, self._checksum_of_matrix(turn), "changed weight"
            ):
                self.discard_tape()
        elif self.way == Way.TAPE and snapshot.way == Way.KEEP < self.planned_way:
            self._try_checkpoint(standby, snapshot)

    def _try_checkpoint(self, standby: Standby, snapshot: Snapshot) -> None:
        """Re-runs the block while its tape could still stand in."""
        standby.own_state = snapshot.state
        run = functools.partial(standby.run, standby.ways[0], self._leaf_count)
        with contextlib.suppress(torch.OutOfMemoryError), self._rerunning():
            if (saved := self._checks.try_rerun(self, run)) is None:
                self._habits.steadiness.is_refuted = True
            else:
                snapshot.way = Way.CHECKPOINT
                self.serve_from(saved)
                self.note_rerun(0)
        standby.own_state = None

    @private.untraced
    def replay_guards(self) -> tuple[Callable[[], AbstractContextManager[Any]], ...]:
        guards: tuple[Callable[[], AbstractContextManager[Any]], ...] = _REPLAY_GUARDS
        # A mode that saw forward too, such as a FLOP counter, has passed the audit.
        if private.dispatch_mode_count() and (not self.is_over or outer_modes() != self.modes):
            guards += (private.no_dispatch,)
        if self.settings.have_changed():
            guards += (self.settings.imposed,)
        return guards + private.guards_against_vmap()

    @private.untraced
    def find_weight(self, *description: Any) -> Tensor:
        return weights.find(self.owner.title, *description)

    @private.untraced
    def rerun(self, tensors: list[Tensor]) -> list[Tensor]:
        again = self.again
        if again is None:
            raise RecoupError(
                f"{self.owner.title} was to be run again in backward, but this time it did "
                "something that cannot be repeated. Raise the budget or offload."
            )
        with self._rerunning():
            return self._checks.rerun(
                self, lambda: again.run(self, tensors, self._leaf_count), can_wait=True
            )

    @private.untraced
    def reuse(
        self, number: int, handed: dict[int, Tensor], args: Any, kwargs: dict[str, Any] | None
    ) -> Any:
        assert self.again is not None
        expected = self.again.operands_of(number)
        # A result that is handed over would hide changed state from the check of the block's own.
        if expected is None or not all(
            self._checks.compare(before, now, "changed result")
            for before, now in zip(expected, self._checksums_of(args), strict=False)
        ):
            return None
        return self.again.reuse(number, handed, (kwargs or {}).get("out"))

    def _checksums_of(self, args: Any) -> list[object]:
        if self.audits.verify == "never" or self._habits.is_unrepeatable:
            return []
        return [self.checksum(tensor) for tensor in _engine.flatten(args)]

    @private.untraced
    def fall_back(self, standby: Standby, cause: RecoupError | None) -> list[Tensor]:
        """All that the block saves, from a re-run. Raises `cause` if that does not help."""
        problem, self._problem = self._problem, ""
        if cause is not None and problem == "unread":
            raise cause
        if cause is not None and not problem and self.global_state is not None:
            # A re-run has differed. Perhaps the block draws in a way that its code did not show.
            self._habits.draws_from |= self.global_state.random_state.claim_doubtful()
        if self.way != Way.TAPE and self.snapshot is not None and not self.snapshot.is_current():
            standby.own_state = self.snapshot.state
        for way in range(min(self._habits.way, len(standby.ways) - 1), len(standby.ways)):
            run = functools.partial(standby.run, standby.ways[way], self._leaf_count)
            try:
                with self._rerunning():
                    saved = self._checks.rerun(self, run, can_wait=cause is None)
            except RecoupError:
                if cause is None:
                    raise
                continue
            # The engine copies a value that it has once lost, so the next call needs no re-run.
            if cause is not None and problem != "lost":
                self._habits.falls_back = True
                self.audits.warn_of_slower_way(self.owner.title, problem, str(cause))
            self._habits.way = way
            unplanned = saved if self.way == Way.TAPE else []
            made = {t.untyped_storage() for t in unplanned if storages.is_strided(t)}
            self.note_rerun(sum(storage.nbytes() for storage in made))
            return saved
        assert cause is not None
        raise cause

    @contextlib.contextmanager
    def _rerunning(self) -> Iterator[None]:
        if self.streamed is not None:
            self.streamed.bring()
        was_rerunning = current.rerunning
        try:
            current.rerunning = True
            with self._habits.nested_units.staying_gathered():
                yield
        finally:
            current.rerunning = was_rerunning

    @private.untraced
    def explain(self, what: str, details: tuple[Any, ...]) -> RecoupError:
        self._problem = what
        if what == "mismatch":
            self.audits.verdicts.clear()
        return messages.error(self.owner.title, what, details)


def _moved(argument: Any, written: Tensor, copy: Tensor) -> Any:
    """The argument, or the same view of `copy` if it shares memory with `written`."""
    if isinstance(argument, (list, tuple)):
        return [_moved(item, written, copy) for item in argument]
    if (
        not isinstance(argument, Tensor)
        or argument.untyped_storage() is not written.untyped_storage()
    ):
        return argument
    return storages.view_like(argument, copy)
