"""What a block's forward changes outside itself, noted so that a planned re-run can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._pytorch import private, storages
from .module_state import MOST_STATE_BYTES, ModuleState, TensorState, is_small

# A kernel may write to a buffer unseen, so buffers up to this size are copied in any case.
_SMALL_BUFFER_BYTES = 64 << 10


class Effects:
    def __init__(
        self, module: nn.Module | None, arguments: Any, inputs: list[Tensor], buffers: list[Tensor]
    ) -> None:
        """`arguments` have had their tensors taken out, and `inputs` are those tensors."""
        self._modules = ModuleState(module, arguments)
        self.tensors = TensorState(b for b in buffers if is_small(b, _SMALL_BUFFER_BYTES))
        self.writes_arguments = False
        # A compiled block's writes show only in the versions.
        self._watched = [(t, private.version(t), True) for t in inputs]
        self._watched += [(t, private.version(t), False) for t in buffers]

    def prepare_for_write(self, tensor: Tensor, is_argument: bool) -> bool:
        """Returns whether the write can be undone after a re-run."""
        if is_argument:  # The tape keeps an argument as it was.
            self.writes_arguments = True
        elif is_small(tensor, MOST_STATE_BYTES):
            self.tensors.add(tensor)
        return is_argument or self.tensors.covers(tensor)

    def finish(self) -> bool:
        """After forward: returns whether all of its writes can be undone."""
        watched, self._watched = self._watched, []
        return all(
            private.version(tensor) == version
            or (self.writes_arguments if is_argument else self.tensors.covers(tensor))
            for tensor, version, is_argument in watched
        )

    def protect(self, inputs: list[Tensor]) -> list[Tensor]:
        """The inputs for a re-run: copies, if the block writes to its arguments."""
        if not self.writes_arguments:
            return inputs
        viewers = {t.untyped_storage(): t for t in inputs}
        copies = {storage: storages.copy_storage(t) for storage, t in viewers.items()}
        return [storages.view_like(t, copies[t.untyped_storage()]) for t in inputs]

    @contextlib.contextmanager
    def imposed(self) -> Iterator[None]:
        with self._modules.imposed(), self.tensors.imposed():
            yield
