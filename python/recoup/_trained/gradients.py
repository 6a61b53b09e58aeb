"""Sends each gradient home as soon as it has been accumulated and the trainer's hooks have run."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.hooks import RemovableHandle

from .._pytorch import checksums, moving, private, storages, trees
from .._weights.homes import Home, home_of
from .holdings import Holdings

#: As PyTorch's allocator aligns a tensor, so that kernels take the same path.
_ALIGNMENT_BYTES = 512


class _Leaving(NamedTuple):
    storage: UntypedStorage
    home: Home
    start: int
    checksum: Tensor
    stream: torch.cuda.Stream


class _Courier:
    """Copies a GPU's gradients home on a side stream. Meanwhile they lie in a staging buffer.

    So each block's backward frees all the gradients that it makes, and one measurement of its
    memory serves every block. Whoever reads a gradient meanwhile finds it in the buffer, and a
    write shows in its checksum.
    """

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        device = holdings.device.device
        self._buffer = torch.empty(holdings.part_bytes, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device)
        self._used_bytes = 0
        self.leaving: list[_Leaving] = []

    def send(self, storage: UntypedStorage) -> None:
        holdings, source = self._holdings, storages.bytes_of(storage)
        if len(source) > len(self._buffer):
            holdings.send_one(storage)
            return
        if self._used_bytes + len(source) > len(self._buffer):
            self.finish()
        if (home := holdings.homes.empty_like(source)) is None:
            return
        start, stream = self._used_bytes, torch.cuda.current_stream(source.device)
        self._used_bytes += home.bytes + -home.bytes % _ALIGNMENT_BYTES
        place = self._place(start, home).copy_(source)
        self.leaving.append(_Leaving(storage, home, start, self._checksum(start, home), stream))
        self._stream.wait_stream(stream)
        with torch.cuda.stream(self._stream):
            home.on_host().copy_(place, non_blocking=True)
        holdings.give(storage, home)
        home.memory = self._buffer  # After a failed backward, the gradient may outlive the model.
        home.show(storage, storages.address(self._buffer) + start)

    def finish(self) -> None:
        if not self.leaving:
            return
        current = torch.cuda.current_stream(self._buffer.device)
        for stream in {self._stream, *(each.stream for each in self.leaving)}:
            current.wait_stream(stream)
        for storage, home, start, checksum, _ in self.leaving:
            if home_of(storage) is home and home.slot_address:
                if not torch.equal(checksum, self._checksum(start, home)):
                    home.store(self._place(start, home))
                home.show(storage, 0)
            home.memory = None
        current.synchronize()
        self.leaving, self._used_bytes = [], 0

    def _place(self, start: int, home: Home) -> Tensor:
        return self._buffer[start : start + home.bytes]

    def _checksum(self, start: int, home: Home) -> Tensor:
        return checksums.checksum(self._buffer.untyped_storage(), start, start + home.bytes)


class Gradients:
    """All methods but the hooks expect `moving.unseen()`."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._handles: dict[int, RemovableHandle] = {}
        self._courier: _Courier | None = None
        self._backward_pass = -1
        #: The blocks that have been called for the coming backward.
        self._called: set[int] = set()

    def watch(self, parameters: Sequence[nn.Parameter]) -> None:
        """Registers the hooks again before each pass, so that they run after the trainer's."""
        self.finish()
        # A frozen parameter keeps its old hook: it takes no new one, but may be unfrozen later.
        frozen = {id(p) for p in parameters if not p.requires_grad}
        for key in self._handles.keys() - frozen:
            self._handles.pop(key).remove()
        holdings = self._holdings
        hook = private.own_gradient_hook(functools.partial(_call, weakref.ref(self)))
        for parameter in parameters:
            if parameter.requires_grad:
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)
        if not (parameters and holdings.sends_all) or holdings.device.is_host:
            self._courier = None
        elif self._courier is None:
            holdings.send_rest()
            try:
                self._courier = _Courier(holdings)
            except torch.OutOfMemoryError:  # The weights have yet to leave.
                self._courier = None

    def are_leaving(self, viewed: Sequence[UntypedStorage]) -> bool:
        leaving = self._courier.leaving if self._courier is not None else ()
        return any(each.storage is storage for storage in viewed for each in leaving)

    def finish(self) -> None:
        if self._courier is not None:
            with self._holdings.lock:
                self._courier.finish()

    @private.untraced
    def follow_call(self, block: int, result: Any, first_number: int) -> None:
        """Hooks the nodes, numbered from `first_number`, of a block's second or later call.

        If a block is called twice, as in DPO, autograd holds the later call's weight gradients
        until the first call's arrive. So the nodes that make those gradients send them home.
        """
        if private.backward_pass() >= 0 or not torch.is_grad_enabled():
            return
        if block not in self._called:
            self._called.add(block)
            return
        with private.no_torch_function():
            nodes: list[Any] = [t.grad_fn for t in trees.tensors_in(result, []) if t.grad_fn]
        seen = set()
        while nodes:
            node = nodes.pop()
            if node in seen or not _is_of_call(node, first_number):
                continue
            seen.add(node)
            places = []
            for place, (following, _) in enumerate(node.next_functions):
                if _is_of_call(following, first_number):
                    nodes.append(following)
                elif id(_parameter_behind(following)) in self._handles:
                    places.append(place)
            if places:
                node.register_hook(functools.partial(_hand_on, weakref.ref(self), places))

    def arrive(self, gradient: Tensor | None) -> None:
        holdings = self._holdings
        with holdings.lock, moving.unseen():
            if (number := private.backward_pass()) != self._backward_pass:
                self._backward_pass = number
                self._called.clear()
                private.after_backward(self._after_backward)
            # With `create_graph=True` the gradient is an activation of the graph backward built.
            is_final = gradient is not None and not gradient.requires_grad
            storage = holdings.movable_storage(gradient) if is_final else None
            if storage is not None and self._courier is not None:
                holdings.forget([storage])
                self._courier.send(storage)
            elif storage is not None:
                holdings.follow([gradient])
            holdings.send_rest()  # With the state of an optimizer that steps in backward.
            holdings.unload()

    @private.untraced
    def _after_backward(self) -> None:
        with moving.unseen():
            self.finish()
        if self._holdings.sends_all:
            self._holdings.device.release_idle_memory()


@private.untraced
def _call(gradients: weakref.ref[Gradients], parameter: Tensor) -> None:
    if (found := gradients()) is not None:
        found.arrive(parameter.grad)


@private.untraced
def _hand_on(gradients: weakref.ref[Gradients], places: list[int], made: Any, _: Any) -> None:
    if (found := gradients()) is not None:
        for place in places:
            found.arrive(made[place])


def _is_of_call(node: Any, first_number: int) -> bool:
    is_leaf = node is None or hasattr(node, "variable")
    return not is_leaf and moving.node_number(node) >= first_number


def _parameter_behind(node: Any) -> Tensor | None:
    """The parameter of an AccumulateGrad node, or of autocast's cast from an earlier call."""
    if node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
