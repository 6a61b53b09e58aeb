"""The meta device as the engine sees it: with memory that is counted, and times from rates."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .. import _engine
from .._devices.cpu import RECORD_BYTES, Cpu
from .._devices.cuda import Cuda
from .._devices.device import Device, Room
from .._pytorch import private, storages, trees
from .._pytorch.operators import Trait, describe
from ..errors import ArgumentError
from .contents import Contents, at_most
from .machines import Machine
from .workspaces import WORKSPACES

META = torch.device("meta")
_NO_ORDINAL = -1
_FORWARD_ATTENTION = (private.FLASH_ATTENTION, private.EFFICIENT_ATTENTION, private.CPU_ATTENTION)
#: Five matrix products against forward's two.
_ATTENTION_BACKWARD_WORK = 2.5

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class MetaDevice(Device):
    has_data = False

    def __init__(self, machine: Machine, flops_per_second: float, meter: Meter) -> None:
        like = Cuda if machine.is_gpu else Cpu
        self.extra_margin, self.total_margin = like.extra_margin, like.total_margin
        self._memory_bytes = machine.memory_bytes
        ledger = _engine.Ledger(
            torch.empty(0, device=META),
            _NO_ORDINAL,
            read_memory=meter.read,
            untimed=True,
            flops_per_second=flops_per_second,
            bytes_per_second=machine.bytes_per_second,
            record_bytes=0 if machine.is_gpu else RECORD_BYTES,
        )
        super().__init__(META, ledger)

    def room(self) -> Room:
        return Room(0, self._memory_bytes)

    def total_bytes(self) -> int:
        return self._memory_bytes


class _Habits(NamedTuple):
    is_view: bool
    writes: bool
    draws: bool
    is_attention_backward: bool
    workspace: Callable[[Any], int] | None


class Meter(private.DispatchMode):
    """Counts the bytes of live meta storages, and the FLOPs of the operations that make them."""

    def __init__(self, is_gpu: bool, most_followed_bytes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0.0
        self._is_gpu = is_gpu
        self._now_bytes = self._peak_bytes = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._contents = Contents(most_followed_bytes)
        #: Cached result layouts and FLOPs. Meta kernels are slow Python, and blocks repeat them.
        self._layouts: dict[Hashable, tuple[Layout | list[Layout | None], float]] = {}

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        storages.meta_copy_watchers.append(self._count)
        try:
            with self:
                yield
        finally:
            storages.meta_copy_watchers.remove(self._count)

    def read(self) -> tuple[int, int, int]:
        """As `recoup_memory`."""
        peak_bytes, self._peak_bytes = self._peak_bytes, self._now_bytes
        return self._now_bytes, peak_bytes, peak_bytes

    def adopt(self, tensor: Tensor, *, with_contents: bool = True) -> Tensor:
        """A meta tensor to stand for `tensor`. Its bytes do not count as added by the step."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ArgumentError("an estimate cannot follow sparse, nested or quantized tensors.")
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
        self._sizes[weakref.ref(meta.untyped_storage(), self._free)] = 0
        if with_contents:
            self._contents.learn(meta, tensor)
        return meta

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        habits = _habits_of(func)
        with private.no_torch_function():
            if habits.is_view:
                result = func(*args, **kwargs)
            else:
                result = self._run(func, habits, args, kwargs)
            self._count(result)
            if habits.workspace is not None and self._is_gpu:
                self._peak_bytes = max(self._peak_bytes, self._now_bytes + habits.workspace(args))
        return result

    def _run(self, operator: Any, habits: _Habits, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = trees.tensors_in((args, kwargs), [])
        target = kwargs.get("device")
        if not any(tensor.is_meta for tensor in tensors):
            if target != META:
                return operator(*args, **kwargs)
        elif any(not tensor.is_meta and tensor.ndim for tensor in tensors):
            # A real tensor among meta ones: the model made it without a device, or the loss holds
            # it.
            args, kwargs = trees.rebuild(
                (args, kwargs), Tensor, lambda t: t if t.is_meta or not t.ndim else self.adopt(t)
            )
            tensors = trees.tensors_in((args, kwargs), [])
        is_known = not habits.draws and self._contents.knows(tensors)
        # The model names its real device, which meta replaces.
        if not is_known and target is not None:
            kwargs = kwargs | {"device": META}
        if not is_known and private.operator_name(operator) == "aten::index":
            args = (args[0], self._contents.without_masks(args[1]))
        try:
            result = self._shape(operator, habits, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if not is_known:
                return at_most(operator, args, error)
            real = self._contents.run(operator, args, kwargs)
            return real if target not in (None, META) else trees.rebuild(real, Tensor, self.adopt)
        if is_known:
            self._contents.follow(operator, args, kwargs, result)
        elif habits.writes:
            self._contents.forget(result)
        return result

    def _shape(self, operator: Any, habits: _Habits, args: Any, kwargs: dict[str, Any]) -> Any:
        key = (operator, _signature(args), _signature(tuple(kwargs.items())))
        known = self._layouts.get(key)
        if known is not None:
            layouts, flops = known
            self.flops += flops
            return tuple(map(_blank, layouts)) if isinstance(layouts, list) else _blank(layouts)
        result = operator(*args, **kwargs)
        flops = _count_flops(operator, habits, args, kwargs, result)
        self.flops += flops
        items = result if isinstance(result, tuple) else (result,)
        if not habits.writes and _are_fresh(items, trees.tensors_in((args, kwargs), [])):
            found: list[Any] = [
                None if t is None else (t.shape, t.stride(), t.dtype) for t in items
            ]
            self._layouts[key] = (found if isinstance(result, tuple) else found[0], flops)
        return result

    def _count(self, result: object) -> None:
        for tensor in _engine.flatten(result):
            if not tensor.is_meta:
                continue
            storage = tensor.untyped_storage()
            if weakref.ref(storage) not in self._sizes:
                reference = weakref.ref(storage, self._free)
                self._sizes[reference] = storage.nbytes()
                self._now_bytes += storage.nbytes()
        self._peak_bytes = max(self._peak_bytes, self._now_bytes)

    def _free(self, reference: weakref.ref[torch.UntypedStorage]) -> None:
        self._now_bytes -= self._sizes.pop(reference)


@functools.cache
def _habits_of(operator: Any) -> _Habits:
    description, name = describe(operator), private.operator_name(operator) or ""
    return _Habits(
        is_view=bool(description.traits & Trait.IS_VIEW),
        writes=bool(description.written_keywords),
        draws=bool(description.traits & Trait.MAY_DRAW),
        is_attention_backward="scaled_dot_product" in name and name.endswith("_backward"),
        workspace=WORKSPACES.get(name),
    )


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.is_meta
    if isinstance(argument, (list, tuple)):
        return tuple(map(_signature, argument))
    kind: object = type(argument)  # 1, 1.0 and True are equal, but promote differently
    return kind, argument if isinstance(argument, Hashable) else id(argument)


def _blank(layout: Layout | None) -> Tensor | None:
    if layout is None:
        return None
    return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=META)


def _are_fresh(results: tuple[Any, ...], inputs: list[Tensor]) -> bool:
    """Whether blank tensors of the same layouts would do as well."""
    tensors = [item for item in results if item is not None]
    if not all(isinstance(t, Tensor) and t.is_meta and not t.storage_offset() for t in tensors):
        return False
    used = {id(t.untyped_storage()) for t in tensors}
    return len(used) == len(tensors) and not any(id(t.untyped_storage()) in used for t in inputs)


def _count_flops(
    operator: Any, habits: _Habits, args: Any, kwargs: dict[str, Any], result: object
) -> float:
    packet = getattr(operator, "overloadpacket", None)
    if packet in _FORWARD_ATTENTION:
        return float(4 * args[0].numel() * args[1].shape[-2])
    if habits.is_attention_backward:
        return float(_ATTENTION_BACKWARD_WORK * 4 * args[1].numel() * args[2].shape[-2])
    formula = flop_registry.get(packet)
    return 0.0 if formula is None else float(formula(*args, **kwargs, out_val=result))
