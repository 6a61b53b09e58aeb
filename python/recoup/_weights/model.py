"""One model's weights: on which device they are used, and which blocks' are streamed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._devices.device import Device
from .._devices.registry import device_for
from .._pytorch import moving, private
from .._ranks.ranks import warn_once
from ..settings import Settings
from . import survey, swappers, touch
from .block import BlockWeights
from .homes import Homes, home_of
from .survey import Frozen
from .window import Window, window_on
from .writable import WritableHomes

DEFAULT_SLOTS = _engine.DEFAULT_SLOTS

_blocks: weakref.WeakValueDictionary[int, BlockWeights] = weakref.WeakValueDictionary()


class ModelWeights:
    """A *pass* is one forward over the blocks. Weights change places only between passes."""

    def __init__(
        self, settings: Settings, model: nn.Module, blocks: Sequence[tuple[str, nn.Module]]
    ) -> None:
        self.settings = settings
        self.model = model
        self.blocks = [
            _blocks.setdefault(id(module), BlockWeights(module, name or "the model"))
            for name, module in blocks
        ]
        for block in self.blocks:
            block.models[self] = weakref.WeakMethod(self._note_write)
        self.device: Device | None = None
        self.homes: WritableHomes | None = None
        self.window: Window | None = None
        #: For each block, whether it is to be streamed, and through how many slots.
        self.choice = [False] * len(blocks)
        self.slots = DEFAULT_SLOTS
        #: Whether the plan chooses the streamed blocks. If not, weights stay while they fit.
        self.is_planned = False
        #: The name of whatever else moves the weights, such as FSDP or a trainer's block swapping.
        self.swapper: str | None = None
        #: Asked before the first pass: whether weights that are on the device have to leave it.
        self.must_leave: Callable[[], bool] = lambda: False
        #: Called before each pass with gradients, with whether the parameters are known to differ.
        self.before_training: Callable[[bool], None] = lambda _: None
        self.after_move: Callable[[], None] = lambda: None
        #: Called with a block's number, its result and the number of the first node that it made.
        self.after_block: Callable[[int, Any, int], None] | None = None
        #: Whether trained weights may be streamed too.
        self.trained_leave = False
        #: Whether a move sent trained weights home for lack of room. They stream like frozen
        #: weights until the first pass with gradients, since the model may first be sampled from.
        self.trained_wait = False
        #: Whether to clear autocast's cache after each block: its casts of weights would not fit.
        self.drops_casts = False
        self.is_moving = False
        self._has_begun = self._is_due = self._is_in_pass = self._has_expected = False
        self._depth = 0
        self._pass_lock = threading.Lock()
        self._latest_block = -1
        #: The blocks whose forward is under way.
        self._running: list[int] = []
        self._outline: survey.Outline = []
        #: The names of the parameters that a pass has found trained.
        self._trained: set[str] = set()
        self._watched: tuple[list[Frozen], list[int]] | None = None
        self._latest_written: BlockWeights | None = None
        #: Copies of weights that went home while an autograd graph had a view of them.
        self._copies: list[object] = []

    def close(self) -> None:
        """Leaves to other models the blocks that they share with this one."""
        for number, block in enumerate(self.blocks):
            del block.models[self]
            if block.models:
                self.blocks[number] = BlockWeights(nn.Module(), "")
            else:
                _blocks.pop(id(block.module), None)
                block.follow_gathers([])

    def __bool__(self) -> bool:
        """Whether any block is streamed, or may be in the next step."""
        return self.is_planned or any(self.choice)

    @property
    def mode(self) -> str:
        """The setting of `weights=` or of `trained=` that says which blocks are streamed."""
        modes = (self.settings.weights, self.settings.trained)
        if not self.trained_leave:
            return self.settings.weights
        return "stream" if "stream" in modes else "auto"

    @property
    def is_at_work(self) -> bool:
        return self.is_moving or (self._depth > 0 and private.backward_pass() < 0)

    def let_trained_leave(self, leave: bool) -> None:
        """Lets trained weights be streamed, or not. All blocks stream until a plan is made."""
        if leave == self.trained_leave or self.homes is None:
            return
        was_streaming = self.mode == "stream"
        self.trained_leave = leave
        for block in self.blocks:
            block.sends_gradients = leave
        if leave:
            self.stream_all()
            self.is_planned |= self.mode == "auto"
        elif self.mode == "keep" or (was_streaming and self.mode == "auto"):
            self.choose([False] * len(self.blocks))
        self._is_due, self._watched = True, None
        self.arrange()

    @property
    def is_watched(self) -> bool:
        """Whether this pass is to show if something else moves the weights."""
        return self._watched is not None

    def find(self) -> list[list[Frozen]]:
        """What could be streamed of each block."""
        return self._find(survey.outline(self.model, self._trained))[0]

    def find_trained(self) -> list[list[nn.Parameter]]:
        """Each block's trained parameters, even if frozen for now, as a GAN's discriminator is."""
        return self._trained_in(survey.outline(self.model, self._trained))

    def _find(self, outline: survey.Outline) -> tuple[list[list[Frozen]], set[int]]:
        """Also returns the `id`s of the trained parameters among them."""
        staying = {key for block in self.blocks for key in block.staying}
        takes_trained = self.trained_leave or self.trained_wait
        keeps_frozen = takes_trained and self.settings.weights == "keep"
        kept = {key for _, key, is_trained in outline if is_trained or keeps_frozen}
        leaving = set(map(id, chain(*self._trained_in(outline)))) if takes_trained else set()
        modules, staying = [block.module for block in self.blocks], staying | (kept - leaving)
        return survey.survey(self.model, modules, staying, trained_too=takes_trained), leaving

    def _trained_in(self, outline: survey.Outline) -> list[list[nn.Parameter]]:
        trained = {key for _, key, is_trained in outline if is_trained}
        with moving.unseen():
            return [survey.trained_in(block.module, trained) for block in self.blocks]

    def known_swapper(self) -> str | None:
        """What else moves the weights. Under weights="stream", one-rank FSDP2 does not count."""
        name = swappers.known_swapper(self.model)
        if name != "FSDP" or self.settings.weights != "stream":
            return name
        found = swappers.lone_fsdp_groups(self.model, [block.module for block in self.blocks])
        if found is None:
            return name
        for block, groups in zip(self.blocks, found, strict=True):
            block.follow_gathers(groups)
        return None

    def use_device(self, device: Device | None) -> None:
        """Sets the device. A device that weights cannot be streamed to counts as None."""
        device = device if device is not None and can_stream_to(device) else None
        if device is not self.device:
            self.let_go(into_memory=False)
            self.device = device
            self.homes = None if device is None else WritableHomes(device, self.settings)
            self.trained_leave = self.trained_wait = self.drops_casts = False
            self._has_begun, self._is_due = False, True

    def choose(self, choice: Sequence[bool], slots: int = DEFAULT_SLOTS) -> None:
        """Takes effect with `arrange`, at the latest before the next pass."""
        self._is_due |= (list(choice), slots) != (self.choice, self.slots)
        self.choice, self.slots = list(choice), slots

    def stream_all(self) -> None:
        self.choose([True] * len(self.blocks))

    def note_move(self) -> None:
        """Notes that other code has moved a block. The next pass checks a streamed model."""
        if self._is_in_pass:
            if self.window is None:
                self._leave_to(swappers.UNKNOWN)
        elif not self or (self.device is not None and self.device.is_host):
            self.use_device(None)  # The next pass looks where they are.

    # --- Passes ---

    @private.eager
    def run_model(self, call: Callable[[], Any]) -> Any:
        with self._pass_lock:  # Or a second thread would begin a pass in the midst of this one.
            is_outermost = not self._depth and private.backward_pass() < 0
            if is_outermost:
                self._begin_pass()
            self._depth += 1
        try:
            return call()
        finally:
            self._depth -= 1
            if is_outermost:
                self._end_pass()

    @private.eager
    def run_block(self, number: int, call: Callable[[], Any]) -> Any:
        if self.blocks[number].is_in_forward:  # Another model that has this block has called it.
            return call()
        # Some trainers call the blocks from a function of their own, and never the model.
        is_direct = not self._depth and private.backward_pass() < 0
        is_next = self._is_in_pass and number > self._latest_block
        if is_direct and not (is_next and self.blocks[number].is_unchanged()):
            self._begin_pass()
        if not (self._has_expected or self.blocks[number].gatherers):
            self._expect(number)
        self._latest_block = number
        self._depth += 1
        self._running.append(number)
        try:
            first_number, result = private.next_node_number(), self.blocks[number].run(call)
            if self.after_block is not None:
                self.after_block(number, result, first_number)
            return result
        finally:
            self._running.remove(number)
            self._depth -= 1
            if self.drops_casts or self.trained_wait:
                torch.clear_autocast_cache()
            if is_direct and number == len(self.blocks) - 1:
                self._end_pass()
            elif is_direct and self.window is not None:  # Anything may come next.
                self.window.settle()

    @private.untraced
    def _begin_pass(self) -> None:
        if self.window is not None and self.window.is_inherited:
            return
        self._end_pass()
        self._copies.clear()
        outline = self._survey_training() if self or not self._has_begun else None
        if not self._has_begun and not private.is_transformed():
            self._begin()
        if (window := self.window) is not None:
            with window.lock:
                window.end_backward()
                for block in self.blocks:
                    block.end_uses()
                window.end_pass()  # An outer model's pass may be fetching for these blocks.
                # Look for writes now: one found at the block's turn would waste its prefetch.
                with moving.unseen():
                    for block in self.blocks:
                        block.forget_if_written()
                # Libraries may have been imported since the last pass.
                for home in [home for block in self.blocks for home in block.homes][:1]:
                    home.patches |= touch.patches_for(home)
                window.passes += 1
        if torch.is_grad_enabled() and not private.is_transformed():
            self._is_due |= self.trained_wait
            self.trained_wait = False
            self.before_training(outline is not None and outline != self._outline)
        if self and self._watched is None:
            self.arrange(afresh=self._has_changed(outline))
            self.tidy()
        else:
            self._follow_shared_blocks()
        self._is_in_pass, self._has_expected = True, False

    @private.untraced
    def _end_pass(self) -> None:
        was_in_pass, self._is_in_pass = self._is_in_pass, False
        if not was_in_pass:
            return
        if self._watched is not None:
            (frozen, storage_ids), self._watched = self._watched, None
            if swappers.are_absent(frozen) or swappers.storage_ids(frozen) != storage_ids:
                self._leave_to(swappers.UNKNOWN)
        if self.window is not None and not self.window.is_inherited:
            self.window.end_pass()

    def stop_fetching(self) -> None:
        """Before a hook updates weights at home, which a fetch may be reading."""
        if (window := self.window) is not None and not window.is_inherited:
            with window.lock:
                window.native.end_pass()
                for block in self.blocks:
                    if block.group is not None and not block.is_in_use:
                        block.group.forget()

    def _follow_shared_blocks(self) -> None:
        """Updates blocks that another model streams, if a move has replaced their weights."""
        for block in self.blocks:
            if block.window is not None and not (block.is_in_use or block.is_unchanged()):
                with block.window.lock:
                    block.window.settle()
                    block.follow_data(None)

    def _mark_views(self) -> list[torch.UntypedStorage]:
        return touch.mark_all_views(
            {key for b in self.blocks for key in b.take_unmarked_storages()}
        )

    @private.untraced
    def _expect(self, number: int) -> None:
        """Starts the first prefetch, which can overlap leading blocks that are not streamed."""
        self._has_expected = True
        window = self.window
        group = next((b.group for b in self.blocks[number:] if b.group is not None), None)
        if window is not None and group is not None and not window.is_inherited:
            with window.lock, moving.unseen():
                window.native.expect(group, window.device.stream())

    def _begin(self) -> None:
        """Decides on streaming at the first pass, when adapters, wrappers and hooks are set."""
        if name := self.known_swapper():
            self._has_begun = True
            self._leave_to(name)
            return
        frozen = [weight for found in self.find() for weight in found]
        if self.device is None or not self:
            tensors = [tensor for weight in frozen for tensor in weight.tensors]
            places = {tensor.device for tensor in tensors or self.model.parameters()}
            self.use_device(device_for(places.pop()) if len(places) == 1 else None)
        self._has_begun = True
        device = self.device
        if swappers.are_absent(frozen):
            self._leave_to(swappers.UNKNOWN)
        if device is None or self.swapper:
            return
        kind = self.settings.weights
        if kind == "stream" or (kind == "auto" and frozen and not self and self.must_leave()):
            self.stream_all()
        elif kind == "auto" and not (self or device.is_host) and self._shows_homes(frozen):
            self.stream_all()  # As for a copy of a streamed model.
            self.is_planned = True
        is_doubtful = swappers.may_have_swapper([block.module for block in self.blocks])
        if (is_doubtful or not self) and not self._shows_homes(frozen):
            self._watched = frozen, swappers.storage_ids(frozen)

    @staticmethod
    def _shows_homes(frozen: list[Frozen]) -> bool:
        with moving.unseen():
            return any(home_of(t.untyped_storage()) for weight in frozen for t in weight.tensors)

    def _leave_to(self, swapper: str) -> None:
        if self.swapper is None and self.settings.weights == "stream":
            warn_once(
                "swapper",
                f"the weights of {type(self.model).__name__} are moved by {swapper}, so "
                "weights='stream' has no effect. Switch that off to have recoup stream them.",
            )
        self.swapper, self.is_planned = swapper, False
        self.choose([False] * len(self.blocks))
        if self.window is not None:
            self.arrange()

    def _survey_training(self) -> survey.Outline:
        """A parameter once trained stays so: a reference pass freezes adapters only briefly."""
        outline = survey.outline(self.model, self._trained)
        # A model that is only sampled from, with nothing frozen, may be frozen yet.
        if torch.is_grad_enabled() or not all(is_trained for *_, is_trained in outline):
            self._trained = {name for name, _, is_trained in outline if is_trained}
        return outline

    def _has_changed(self, outline: survey.Outline | None) -> bool:
        if any(block.is_swapped for block in self.blocks):
            self._leave_to(swappers.UNKNOWN)
        is_same = all(block.is_unchanged() for block in self.blocks)
        return not is_same or outline != self._outline

    # --- Between passes ---

    def blocks_in_use_by(self, operands: Sequence[Tensor]) -> set[int]:
        """The blocks whose weights must not move during an operation on these tensors."""
        used = set(survey.storages_of(part for t in operands for part in survey.parts_of(t)))
        return {
            number
            for number, block in enumerate(self.blocks)
            if number in self._running
            or not used.isdisjoint(survey.storages_of(survey.all_parts(block.module)))
        }

    def arrange(self, *, afresh: bool = False, sparing: Collection[int] = ()) -> None:
        """Puts each block's weights where they were chosen to be."""
        device, homes = self.device, self.homes
        if not (self._is_due or afresh) or device is None or homes is None:
            return
        if self.swapper is None and (name := self.known_swapper()):
            self._leave_to(name)
        self._watched = None  # These moves would pass for a swapper's.
        window = self.window or window_on(device)
        outline = (
            self._survey_training()
            if self._is_in_pass
            else survey.outline(self.model, self._trained)
        )
        found, trained = self._find(outline)
        homes.trained = trained if self.trained_leave else ()
        # Blocks that leave the device go first, to make room for the blocks that come.
        turns = sorted(range(len(self.blocks)), key=lambda number: not self.choice[number])
        busy = {n for n, block in enumerate(self.blocks) if block.is_in_use or block.is_lent()}
        busy.update(sparing)
        with window.lock:
            try:
                window.settle()
                if not any(self.choice):
                    window.set_need(self, 0, 0)
                for number in turns:
                    if number not in busy:
                        self._arrange_block(number, found[number], homes, device)
            finally:
                homes.finish()
                self._attach(window)
            self._reserve_slots(window, found)
        self._outline, self._is_due = outline, bool(busy)

    def send_home(self, number: int, frozen: list[Frozen]) -> None:
        """For a block that has just been moved to the device, to make room for the next."""
        device, homes, block = self.device, self.homes, self.blocks[number]
        if device is None or homes is None or block.is_in_use:
            return
        window, self._is_due = self.window or window_on(device), True
        with window.lock:
            try:
                self._arrange_block(number, frozen, homes, device)
            finally:
                homes.finish()
                self._attach(window)

    def _note_write(self, block: BlockWeights) -> None:
        """Sends the previously written block home, once a write reaches another block.

        A LoRA merge or an EMA writes every block in turn, and would fill the device or RAM.
        """
        if self._is_in_pass or private.backward_pass() >= 0:
            return
        window, homes, self._is_due = self.window, self.homes, True
        if window is None or homes is None or window.is_inherited:
            return
        earlier, self._latest_written = self._latest_written, block
        if earlier is None or earlier is block or earlier.is_in_use:
            return
        with window.lock:
            window.settle()
            homes.begin_block()
            earlier.follow_data(homes)
            homes.write_again(earlier.homes)
            homes.finish()
            self._mark_views()

    def _arrange_block(
        self, number: int, frozen: list[Frozen], homes: Homes, device: Device
    ) -> None:
        block, before = self.blocks[number], self.blocks[number].streamed_bytes
        try:
            block.arrange(frozen if self.choice[number] else [], homes, device)
        except torch.OutOfMemoryError:
            if self.choice[number] or self.swapper or not before:
                raise
            self.choice[number] = True  # The free memory is too fragmented for this block.
            block.arrange(frozen, homes, device)
        if block.streamed_bytes > before:
            _engine.trim_heap()  # Or malloc would keep the RAM that the weights have left.

    def _attach(self, window: Window) -> None:
        # A layer that was called before its weight went home has saved a view for backward.
        self._copies += touch.copies_of(self._mark_views())
        self.window = window if any(block.streamed_bytes for block in self.blocks) else None
        for block in self.blocks:
            block.attach(self.window)

    def _reserve_slots(self, window: Window, found: list[list[Frozen]]) -> None:
        while True:
            groups = tuple(block.group for block in self.blocks if block.group is not None)
            window.native.order(groups)
            room_bytes = max((block.room_bytes for block in self.blocks), default=0)
            try:
                with moving.unseen():
                    return window.set_need(self, min(self.slots, len(groups)), room_bytes)
            except torch.OutOfMemoryError:  # The memory that the plan counted on is fragmented.
                if all(self.choice) or self.swapper:
                    raise
            number = self.choice.index(False)
            self.choice[number] = True
            self.send_home(number, found[number])

    def tidy(self, numbers: Sequence[int] | None = None) -> None:
        """Takes out of memory what has been read from, or written to, homes in a file."""
        window, homes = self.window, self.homes
        if window is None or homes is None or window.is_inherited or self._is_in_pass:
            return
        with window.lock:
            for number in range(len(self.blocks)) if numbers is None else numbers:
                homes.write_again(self.blocks[number].homes)
            homes.finish()

    def let_go(self, *, into_memory: bool) -> None:
        """Stops streaming, and leaves the streamed weights in their homes."""
        window, self.window = self.window, None
        self._is_due = True
        if window is None or window.is_inherited:
            return
        with window.lock:
            window.end_backward()
            window.end_pass()
            for block in self.blocks:
                block.let_go(into_memory=into_memory)
            window.set_need(self, 0, 0)
        if self.homes is not None:
            self.homes.finish()


def can_stream_to(device: Device) -> bool:
    return device.has_data and (device.is_host or device.has_host_tier or device.is_integrated)
