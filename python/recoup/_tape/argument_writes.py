"""Finds the arguments that one call of an `autograd.Function` has written to.

An earlier call proves nothing: a kernel may work in place only on a contiguous input, or add a
branch that is still zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from .._pytorch import private, trees
from .call import Call, current


class ArgumentWrites:
    def __init__(self, call: Call, arguments: trees.Arguments) -> None:
        self._call = call
        given = trees.tensors_in(arguments, [])
        self.tensors = tuple(t for t in given if not isinstance(t, nn.Parameter))
        self._versions = list(map(private.version, self.tensors))
        self._checksums: list[tuple[Tensor, object]] = []
        self._exposed: set[object] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer, current.watcher = current.watcher, self
        try:
            yield
        finally:
            current.watcher = outer

    def expose(self, tensor: Tensor) -> None:
        """Notes that a kernel got the tensor's pointer. Inside an operator, the schema suffices."""
        storage = tensor.untyped_storage()
        if storage not in self._exposed and not private.is_inside_operator():
            for argument in self.tensors:
                if argument.untyped_storage() is storage:
                    self.note_exposed(argument)

    def note_exposed(self, tensor: Tensor) -> None:
        self._exposed.add(tensor.untyped_storage())
        self.note_bytes(tensor)

    def note_bytes(self, tensor: Tensor) -> None:
        alias = private.make_alias(Tensor, tensor)
        self._checksums.append((alias, self._call.checksum(alias)))

    def find(self, results: list[Tensor], *, at_once: bool) -> list[Tensor]:
        """Unless `at_once`, a GPU's checksums may be read only when backward begins."""
        call, what = self._call, None if at_once else "written argument"
        pairs = zip(self.tensors, self._versions, strict=True)
        return [
            *(tensor for tensor, version in pairs if private.version(tensor) != version),
            # A kernel that returns its argument works in place, even if no byte has changed yet.
            *(tensor for tensor in results if tensor.untyped_storage() in self._exposed),
            *(t for t, was in self._checksums if not call.compare(was, call.checksum(t), what)),
        ]
