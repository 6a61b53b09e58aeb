"""Has an operator draw the same random numbers in a replay as in forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._pytorch import checksums, operators, private, storages


def generator_of(given: dict[str, Any]) -> torch.Generator | None:
    """The generator that an operator draws from, given its arguments by name, or None."""
    if not given.get("dropout_p", True):
        return None
    if isinstance(generator := given.get("generator"), torch.Generator):
        return generator
    devices = (value.device for value in given.values() if isinstance(value, torch.Tensor))
    device = given.get("device") or next(devices, torch.device("cpu"))
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@private.untraced
def for_retry(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> Drawing | None:
    """What rewinds the generator, should this operation outside any tape have to run again."""
    generator = generator_of(operators.arguments_by_name(operator, args, kwargs))
    return None if generator is None else Drawing(operator, generator)


class Drawing:
    """Runs a kernel with the random state that it is about to start from."""

    __slots__ = ("_generator", "_kernel", "_state")

    def __init__(self, kernel: Callable[..., Any], generator: torch.Generator) -> None:
        self._kernel = kernel
        self._generator = generator
        self._state = generator.get_state()

    def rewind(self) -> None:
        self._generator.set_state(self._state)

    @private.untraced
    def draw(self, /, *args: Any, **kwargs: Any) -> Any:
        """Forward's own run, which moves the generator on."""
        return self._kernel(*args, **kwargs)

    @private.untraced
    def is_at_risk(self) -> bool:
        """Whether the generator has moved. If so, another thread could disturb a replay's draws."""
        present = self._generator.get_state().untyped_storage()
        return not storages.is_same_memory(present, self._state.untyped_storage())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        present = self._generator.get_state()
        try:
            self.rewind()
            return self._kernel(*args, **kwargs)
        finally:
            self._generator.set_state(present)


class PrivateDrawing(Drawing):
    """Gives the kernel a copy of the generator, which no other thread can draw from meanwhile."""

    __slots__ = ()

    def rewind(self) -> None:
        """A kernel that fails has drawn only from its copy."""

    @private.untraced
    def draw(self, /, *args: Any, **kwargs: Any) -> Any:
        result, copy = self._run(args, kwargs)
        if super().is_at_risk():  # Going on from either state would repeat someone's numbers.
            ours, theirs = (checksums.fingerprint(g.get_state()) for g in (copy, self._generator))
            self._generator.manual_seed(hash((ours, theirs)))
        else:
            self._generator.set_state(copy.get_state())
        return result

    @private.untraced
    def is_at_risk(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)[0]

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, torch.Generator]:
        copy = torch.Generator(self._generator.device)
        copy.set_state(self._state)
        return self._kernel(*args, **kwargs | {"generator": copy}), copy
