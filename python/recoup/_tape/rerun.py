"""A planned re-run, of a block that the tape cannot see through."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import private, storages, trees
from . import messages
from .arguments import with_tensors
from .global_state import GlobalState
from .module_state import MOST_STATE_BYTES, ModuleState, TensorState, is_small
from .repeat import Checker, Repetition, repeat

# Attention kernels save their unused random seeds without ever writing to them.
_SEED_BYTES = 16
# A kernel may write to a buffer unseen, so those up to this size are copied in any case.
_SMALL_BUFFER_BYTES = 64 << 10


class _Handed:
    """Stands for a tensor in an operation's result."""


class Rerun:
    """Made before a block runs forward, in case it has to run again. That leaves no trace."""

    def __init__(
        self,
        title: str,
        function: Callable[..., Any],
        arguments: Any,
        module: nn.Module | None,
        global_state: GlobalState,
        *,
        is_compiled: bool,
    ) -> None:
        """`arguments` are without their tensors."""
        self._title = title
        self._function = function
        self._arguments = arguments
        self._global_state = global_state
        self._checksums: dict[int, object] = {}
        self._reusable: dict[int, tuple[int, Any]] = {}
        self._operands: dict[int, list[object]] = {}
        self._is_compiled = is_compiled
        self._modules = ModuleState(module, arguments)
        self._writes_arguments = False
        self._watched: list[tuple[Tensor, int, bool]] = []
        self.tensors = TensorState()

    def watch(self, arguments: list[Tensor], buffers: list[Tensor]) -> None:
        """A compiled block's writes show only in the versions."""
        for buffer in buffers:
            if is_small(buffer, _SMALL_BUFFER_BYTES):
                self.tensors.add(buffer)
        self._watched = [(t, private.version(t), True) for t in arguments]
        self._watched += [(t, private.version(t), False) for t in buffers]

    def prepare_for_write(self, tensor: Tensor, is_argument: bool) -> bool:
        """Returns whether a re-run could do without repeating its effect."""
        if is_argument:  # The tape keeps it as it was.
            self._writes_arguments = True
        elif is_small(tensor, MOST_STATE_BYTES):
            self.tensors.add(tensor)
        return is_argument or self.tensors.covers(tensor)

    def finish(self) -> bool:
        """Returns whether the block, which has now run forward, can run again."""
        watched, self._watched = self._watched, []
        return all(
            private.version(tensor) == version
            or (self._writes_arguments if is_argument else self.tensors.covers(tensor))
            for tensor, version, is_argument in watched
        )

    def note_saved(self, checker: Checker, leaf: int, tensor: Tensor) -> None:
        is_whole = tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
        if is_whole and not (tensor.is_meta or tensor.is_quantized or _may_be_unwritten(tensor)):
            self._checksums[leaf] = checker.storage_checksum(tensor)

    def forget_saved(self, leaf: int) -> None:
        """It was saved before it was filled, so what was noted of it means nothing."""
        self._checksums.pop(leaf, None)

    def note_reusable(
        self, number: int, first_value: int, operands: list[object], result: Any
    ) -> None:
        """Its results are the tape's values from `first_value` on. `operands` are checksums."""
        self._operands[number] = operands
        self._reusable[number] = first_value, trees.rebuild(result, Tensor, lambda _: _Handed())

    def operands_of(self, number: int) -> list[object] | None:
        return self._operands.get(number)

    def reuse(self, number: int, handed: dict[int, Tensor], out: Tensor | None) -> Any:
        """The result of that heavy operation, or None if it has to run."""
        first_value, outline = self._reusable[number]
        values = itertools.count(first_value)
        try:
            result = trees.rebuild(outline, _Handed, lambda _: handed[next(values)])
        except KeyError:
            return None
        if out is not None:
            return out.copy_(result)
        # Compiled code may overwrite what it is given, and a retained graph is re-run again.
        return trees.rebuild(result, Tensor, storages.copy_view if self._is_compiled else _alias)

    def run(
        self, checker: Checker, tensors: list[Tensor], leaf_count: int
    ) -> tuple[Repetition, Exception | None]:
        """Also returns an error, if a saved tensor that was noted has other values now."""
        if self._writes_arguments:
            viewers = {t.untyped_storage(): t for t in tensors}
            copies = {storage: storages.copy_storage(t) for storage, t in viewers.items()}
            tensors = [storages.view_like(t, copies[t.untyped_storage()]) for t in tensors]
        args, kwargs = with_tensors(self._arguments, tensors, is_writable=self._writes_arguments)
        changed: list[str] = []

        def inspect(leaf: int, tensor: Tensor) -> None:
            expected = self._checksums.get(leaf)
            if expected is not None and not checker.compare(
                expected, checker.storage_checksum(tensor), None
            ):
                changed.append(f"{tensor.dtype} {list(tensor.shape)}")

        def run() -> Any:
            with self._modules.imposed(), self.tensors.imposed():
                return self._function(*args, **kwargs)

        check = inspect if self._checksums else None
        repetition = repeat(self._title, self._global_state, run, leaf_count, check)
        if not changed:
            return repetition, None
        problem = f"saved other values than forward ({changed[0]})"
        return repetition, messages.rerun_error(self._title, problem)


def _alias(tensor: Tensor) -> Tensor:
    """Autograd gives a result its history, which the tape's own tensor must not get."""
    return storages.view_like(tensor, tensor)


def _may_be_unwritten(tensor: Tensor) -> bool:
    """An attention kernel's seed, or the workspace of a kernel such as an LSTM's."""
    if tensor.dtype == torch.uint8 and tensor.ndim == 1:
        return True
    return not tensor.is_floating_point() and tensor.numel() * tensor.itemsize <= _SEED_BYTES
