"""One block's streamed weights, which are on the device for its forward and for its backward."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .. import _engine
from .._devices.device import Device
from .._pytorch import moving, private, trees
from ..errors import RecoupError
from . import touch
from .fingerprints import Fingerprints, Memo
from .homes import Home, Homes, Kind, has_spare_ram, home_of, is_exported
from .survey import Frozen, all_parts, storages_of, survey
from .weight import Weight
from .window import Taken, Window


class BlockWeights:
    """Models that share a block share this too."""

    def __init__(self, module: nn.Module, title: str) -> None:
        self.module = module
        self._title = title
        self._weights: list[Weight] = []
        #: Set while any block of its model is streamed.
        self.window: Window | None = None
        self.group: _engine.Group | None = None
        self._earlier_fetched_bytes = 0
        self.room_bytes = 0
        self._offsets: Sequence[int] = ()
        self._checksums: Memo = {}
        self._taken: Taken | None = None
        self._is_in_backward = False
        #: The last pass to make autograd nodes in the block, and the last to change its weights.
        self._graph_pass = self._changed_pass = 0
        #: Whether some of its weights are in their first turn, which shows if its kernels write.
        self._is_first_turn = False
        self._forward_lock = threading.RLock()
        self._forward_thread = 0
        #: Tensors that have turned out not to be weights that can come and go.
        self.staying: dict[int, Tensor] = {}
        #: Whether something else has given one of its weights other memory in mid-forward.
        self.is_swapped = False
        #: Whether its gradients leave the device, so that its backward takes less memory.
        self.sends_gradients = False
        #: FSDP2's parameter groups, if there is one rank. A turn then lasts only for their unshard.
        self.gatherers: list[Any] = []
        #: A callback for each model, for when a weight is written to or given other data.
        self.models: weakref.WeakKeyDictionary[object, weakref.WeakMethod[Any]] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def is_in_use(self) -> bool:
        return bool(self._taken)

    @property
    def is_in_forward(self) -> bool:
        """Whether this thread is running the block's forward."""
        is_here = self._forward_thread == threading.get_ident()
        return is_here and bool(self._taken) and private.backward_pass() < 0

    @property
    def fetched_bytes(self) -> int:
        """The bytes fetched in all steps so far."""
        return self._earlier_fetched_bytes + (self.group.fetched_bytes() if self.group else 0)

    @property
    def streamed_bytes(self) -> int:
        return sum(weight.home.bytes for weight in self._weights)

    @property
    def homes(self) -> list[Home]:
        return [weight.home for weight in self._weights]

    # --- Asked by the tape ---

    def tensors(self) -> list[Tensor]:
        """The tensors that are to be looked up at each use, like parameters."""
        return [] if self.gatherers else [weight.tensor for weight in self._weights]

    def note_write(self, tensor: Tensor) -> None:
        for weight in self._weights:
            weight.is_written |= weight.tensor is tensor and bool(weight.home.slot_address)

    @private.untraced
    def bring(self, forward_pass: int = 0) -> None:
        """Fetches its weights for backward, and ends the turn of the previous block."""
        window = self.window
        if window is None or self.gatherers or self._is_in_backward:
            return
        if private.backward_pass() < 0:
            return
        with window.lock:
            window.settle()
            window.turn_backward_to(None)
            forward_pass = forward_pass or self._graph_pass
            if forward_pass != window.passes:  # A later pass may have had an EMA swapped in.
                window.native.forget_earlier()
                if self._changed_pass >= forward_pass or not self.is_unchanged():
                    self.follow_data(None)
            if self.group is not None:
                window.turn_backward_to(self.end_uses)
                self._is_in_backward = True
                self._enter(window)

    def end_uses(self) -> None:
        """Gives the slot back after the block's backward, or after Ctrl-C has interrupted a use."""
        self._is_in_backward = False
        if self.window is not None and self._taken is not None:
            self._leave(self.window, 0)

    # --- Calls ---

    @private.eager
    def run(self, call: Callable[[], Any]) -> Any:
        window = self.window
        if window is None or window.is_inherited or self.gatherers:
            return call()
        # Forwards run one at a time, or the first thread to finish would send the weights home
        # while another uses them. Backward takes no lock, since a forward that calls autograd may
        # be waiting for it.
        with self._forward_lock if private.backward_pass() < 0 else contextlib.nullcontext():
            first_number, uses = private.next_node_number(), len(self._taken or ())
            self._forward_thread = threading.get_ident()
            try:
                self._enter(window)
                result = call()
                self._prepare_backward(window, result, first_number)
                return result
            finally:
                self._leave(window, uses)

    def follow_gathers(self, groups: list[Any]) -> None:
        """Takes a turn whenever FSDP2 unshards `groups`. An empty list restores the usual turns."""
        for group in self.gatherers:
            del group.wait_for_unshard
        self.gatherers = groups
        for group in groups:
            group.wait_for_unshard = functools.partial(self._gather, group.wait_for_unshard)

    @private.untraced
    def _gather(self, copy_shards: Callable[[], None]) -> None:
        window = self.window
        if window is None or window.is_inherited:
            return copy_shards()
        if private.backward_pass() >= 0:
            with window.lock:
                window.turn_backward_to(None)
        try:
            self._enter(window)
            return copy_shards()
        finally:
            self._leave(window, 0)

    @private.untraced
    def _enter(self, window: Window) -> None:
        group, device = self.group, window.device
        if group is None:
            return
        if device.is_capturing():
            raise RecoupError(
                f"{self._title}: streamed weights cannot be captured in a CUDA graph. Compile "
                "without mode='reduce-overhead', or pass weights='keep'."
            )
        in_backward = private.backward_pass() >= 0
        with window.lock, moving.unseen():
            window.settle_for(self)
            self._taken = taken = self._taken or window.new_taken()
            is_nested = bool(taken)
            if not is_nested:
                self.forget_if_written()
            try:
                window.native.take(group, in_backward, device.stream(), taken)
            except RecoupError as error:
                raise RecoupError(f"{self._title}: {error}.") from None
            if is_nested:
                return
            start = window.address_of(taken[0])
            for weight, offset in zip(self._weights, self._offsets, strict=True):
                if weight.is_at_home:
                    weight.show(start + offset, in_backward=in_backward)
                else:
                    self.is_swapped |= not (weight.is_written or in_backward)
            shown = [weight for weight in self._weights if weight.home.slot_address]
            # An optimizer's kernels may write to a home without incrementing any version counter.
            new = [w for w in shown if w.checksum is None or w.home.is_writable]
            checksums = self._fingerprint([w.storage for w in new], window).read() if new else []
            for weight, checksum in zip(new, checksums, strict=True):
                weight.checksum = checksum
            self._is_first_turn = bool(new)

    @private.untraced
    def _leave(self, window: Window, uses: int) -> None:
        """Ends nested uses of the slot until `uses` remain. With 0, the turn ends."""
        with window.lock, moving.unseen():
            taken = self._taken
            if uses:
                window.give_back(taken or Taken(), uses, window.device.stream())
                return
            window.settle()
            if taken:
                self._end_turn(window, taken)
            self._taken = None

    def _fingerprint(self, viewed: list[UntypedStorage], window: Window) -> Fingerprints:
        spans = [(moving.address_of(storage), storage.nbytes()) for storage in viewed]
        return Fingerprints(spans, window.device.device, self._checksums)

    def _end_turn(self, window: Window, taken: Taken) -> None:
        """Points the weights home at once, but keeps the slot until their checksums are read.

        If a checksum reveals a write, the new bytes can then still be copied from the slot.
        """
        found = [(w, w.home.slot_address, w.end_turn()) for w in self._weights]
        turns = [
            (weight, address, storage) for weight, address, storage in found if storage is not None
        ]
        fingerprints = self._fingerprint([storage for *_, storage in turns], window)
        for number, (weight, _, storage) in enumerate(turns):
            if storage is not weight.storage:  # `hide` is about to free that storage.
                weight.is_written = fingerprints.read()[number] != weight.checksum
        unread = [(n, w, address) for n, (w, address, s) in enumerate(turns) if s is w.storage]

        def settle() -> None:
            for _, weight, _ in unread:
                weight.home.unsettled = None
            with moving.unseen():
                checksums = fingerprints.read() if unread and taken else []
                for number, weight, address in unread if checksums else ():
                    weight.keep_hidden_write(address, checksums[number])
            if any(weight.is_written for weight in self._weights):
                window.device.synchronize()  # They have been copied out of the slot since.
            self.staying |= {id(w.tensor): w.tensor for w in self._weights if w.is_written}
            window.give_back(taken, 0, fingerprints.stream())

        for weight in self._weights:
            weight.hide()
        window.unsettled = self, settle
        for _, weight, _ in unread:
            weight.home.unsettled = window.settle
        if self._is_first_turn or window.device.is_host or self.gatherers:
            window.settle()

    @private.untraced
    def _prepare_backward(self, window: Window, result: Any, first_number: int) -> None:
        """Hooks the autograd nodes of `result`, so that backward fetches the weights.

        Nodes numbered below `first_number` were made before the block, and are skipped.
        """
        with private.no_torch_function():
            tensors = moving.with_inner_tensors(trees.tensors_in(result, []))
            # A write to a view replaces the view's node, but backward still reaches the base's.
            tensors += [base for base in map(moving.base_of, tensors) if base is not None]
            nodes = {id(node): node for node in (t.grad_fn for t in tensors) if node is not None}
        returned = storages_of(tensors)
        # A returned weight stays on the device, since other blocks would read its home slowly.
        for weight in self._weights:
            weight.is_written |= any(storage is weight.storage for storage in returned)
        hook = functools.partial(self._before_backward, window.passes)
        for node in nodes.values():
            if moving.node_number(node) >= first_number:
                node.register_prehook(hook)
                self._graph_pass = window.passes

    @private.untraced
    def _before_backward(self, forward_pass: int, *_: object) -> None:
        self.bring(forward_pass)

    # --- Between its turns ---

    @private.untraced
    def is_unchanged(self) -> bool:
        with moving.unseen():
            return all(w.is_at_home and id(w.tensor) not in self.staying for w in self._weights)

    def forget_if_written(self) -> None:
        """Discards what has been prefetched, if a home may have been written to since."""
        count = sum(w.was_written_at_home() + w.may_have_changed() for w in self._weights)
        if self.group is not None and count:
            self.group.forget()

    def take_unmarked_storages(self) -> list[int]:
        """The ids of storages that may have unmarked views. Each is returned only once."""
        found = [weight for weight in self._weights if weight.has_unmarked_views]
        for weight in found:
            weight.has_unmarked_views = False
        return [moving.storage_id(weight.storage) for weight in found]

    def is_lent(self) -> bool:
        """Whether plain tensors stand in for its weights for a moment, as in `functional_call`."""
        with moving.unseen():
            at_home = {id(weight.tensor) for weight in self._weights if weight.is_at_home}
            has_plain = not all(isinstance(p, nn.Parameter) for p in self.module.parameters())
            return has_plain and not at_home <= set(map(id, all_parts(self.module)))

    def arrange(self, frozen: Sequence[Frozen], homes: Homes, device: Device) -> None:
        """Sends `frozen` home as far as there is room, and brings all else to the device."""
        homes.begin_block()
        with moving.unseen():
            earlier = {id(w.tensor): w for w in self._weights if w.is_at_home}
            found = _with_relatives(frozen, device)
            for_ram = homes.choose_for_ram([tensor for tensor, _ in found])
            weights = []
            for tensor, relatives in found:
                weight, in_ram = earlier.get(id(tensor)), id(tensor) in for_ram
                home = home_of(tensor.untyped_storage())
                if home and homes.should_move(home, tensor, in_ram=in_ram):
                    home.give_up(tensor.untyped_storage())
                    weight = None
                weights.append(weight or Weight.of(tensor, relatives, homes, in_ram=in_ram))
            self._set(list(filter(None, weights)))
            parts, streamed = all_parts(self.module), set(self.homes)
            for storage in storages_of(parts):
                home = home_of(storage)
                if home is not None and home not in streamed and not is_exported(storage):
                    home.give_up(storage)
            touch.mark(parts)

    def follow_data(self, homes: Homes | None) -> None:
        """Updates the list of streamed weights after parameters have been given other data.

        A tensor is streamed if it lies in a home already, or if it was streamed before the change.
        """
        window = self.window
        if window is None or self.is_lent():
            return
        with moving.unseen():
            earlier, weights = {id(w.tensor): w for w in self._weights}, []
            (frozen,) = survey(self.module, [self.module], self.staying, trained_too=True)
            for tensor, relatives in _with_relatives(frozen, window.device):
                weight = earlier.get(id(tensor))
                if weight is None or not weight.is_at_home:
                    weight = Weight.of(tensor, relatives, homes if weight else None)
                weights.append(weight)
            self._set(list(filter(None, weights)))
        self.attach(window)

    def attach(self, window: Window | None) -> None:
        if window is not self.window:
            self._drop_group()
            self.window = window
        if window is not None and self.group is None and self._weights:
            self.group = _engine.Group(window.native, tuple(w.home.native for w in self._weights))
            self.room_bytes, self._offsets = self.group.layout()

    def let_go(self, *, into_memory: bool) -> None:
        """Leaves the weights in their homes, or takes them off the disk as far as RAM allows."""
        weights = self._weights
        self._set([])
        self.window = None
        with moving.unseen():
            for weight in weights if into_memory else ():
                is_on_disk = weight.home.kind in (Kind.DISK, Kind.SHARED) and weight.is_at_home
                if (
                    is_on_disk
                    and has_spare_ram(weight.home.bytes)
                    and not is_exported(weight.storage)
                ):
                    weight.come_back()

    def _drop_group(self) -> None:
        self._earlier_fetched_bytes, self.group = self.fetched_bytes, None

    def _set(self, weights: list[Weight]) -> None:
        if weights != self._weights:
            self._drop_group()
            self.room_bytes = 0
            self._changed_pass = self.window.passes if self.window else 0
        self._weights = weights
        for weight in weights:
            weight.home.on_write = weakref.WeakMethod(self._note_write_at_home)

    def _note_write_at_home(self) -> None:
        for listener in list(self.models.values()):
            if (method := listener()) is not None:
                method(self)


def _with_relatives(frozen: Sequence[Frozen], device: Device) -> list[tuple[Tensor, list[Tensor]]]:
    """Each tensor on the device once, with its parameter, its wrappers and its other views."""
    found = {
        id(t): (t, [p.parameter, *p.wrappers, *(view for view, base in p.views if base is t)])
        for p in frozen
        for t in p.tensors
        if t.device == device.device
    }
    return list(found.values())
