"""Finds the tensors that the frozen weights of blocks are made of, and which can be streamed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._pytorch import moving, private

#: Biases, norms and counters cost nothing to keep, and layers update or cast them in place.
SMALL_VECTOR_BYTES = 128 << 10
#: Deep enough for bitsandbytes' `weight.quant_state.state2.absmax`.
_MOST_DEPTH = 4

#: Each parameter's name and `id`, and whether it counts as trained.
Outline = list[tuple[str, int, bool]]


@dataclass
class Frozen:
    """One frozen parameter, taken apart. All lists hold the model's own tensor objects."""

    parameter: nn.Parameter
    #: The tensors with memory of their own: the parameter itself, or its codes and scales.
    tensors: list[Tensor] = field(default_factory=list)
    #: Each tensor that only views the memory of one of `tensors`, paired with that one.
    views: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    wrappers: list[Tensor] = field(default_factory=list)


def span_bytes(tensor: Tensor) -> int:
    """From its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def address(tensor: Tensor) -> int:
    start = moving.address_of(tensor.untyped_storage())
    return start + int(tensor.storage_offset()) * tensor.itemsize


def bytes_of(frozen: Sequence[Frozen]) -> int:
    with moving.unseen():
        return sum(span_bytes(tensor) for weight in frozen for tensor in weight.tensors)


def awaits_quantising(parameter: Tensor) -> bool:
    """bitsandbytes quantises a weight only as it is moved."""
    return vars(parameter).get("bnb_quantized") is False


def outline(model: nn.Module, trained: Collection[str]) -> Outline:
    """A summary that changes when a parameter is added, replaced, unfrozen or frozen.

    A parameter whose name is in `trained` counts as trained even while it is frozen.
    """
    found: Outline = []
    modules, seen = [("", model)], {id(model)}
    with private.no_torch_function():
        for prefix, module in modules:  # Every pass does this, and `named_modules` is slower.
            for key, parameter in private.own_parameters(module).items():
                if parameter is not None:
                    name = f"{prefix}.{key}"
                    found.append((name, id(parameter), parameter.requires_grad or name in trained))
            for key, child in private.children(module).items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append((f"{prefix}.{key}", child))
    return found


def survey(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    staying: Collection[int] = (),
    *,
    trained_too: bool = False,
) -> list[list[Frozen]]:
    """Each block's frozen weights, without the tensors whose `id` is in `staying`."""
    with moving.unseen():
        found = [list(_frozen_in(block, trained_too)) for block in blocks]
        gone = _shared(model, blocks, found).union(staying)
        for weight in (weight for frozen in found for weight in frozen):
            # A table of codes, or a device mesh, may be common to all layers.
            stays = id(weight.parameter) in gone
            weight.tensors = [] if stays else [t for t in weight.tensors if id(t) not in gone]
            weight.views = [pair for pair in weight.views if id(pair[1]) not in gone]
        return [[weight for weight in frozen if weight.tensors] for frozen in found]


def trained_in(block: nn.Module, trained: Collection[int]) -> list[nn.Parameter]:
    """Its parameters with an `id` in `trained` that could be streamed, unless they are shared."""
    return [
        parameter
        for parameter in block.parameters()
        if type(parameter) is nn.Parameter
        if id(parameter) in trained and is_ordinary(parameter) and parameter.numel()
        if parameter.ndim > 1 or parameter.nbytes > SMALL_VECTOR_BYTES
    ]


def parts_of(value: Any, depth: int = _MOST_DEPTH) -> Iterator[Tensor]:
    """A tensor, and those that a subclass such as a quantised weight carries along."""
    if isinstance(value, Tensor):
        yield value
        if type(value) in (Tensor, nn.Parameter):
            return
    if not depth or isinstance(value, (nn.Module, type)):
        return
    members = list(value if isinstance(value, (list, tuple)) else _attributes(value))
    for member in members:
        yield from parts_of(member, depth - 1)


def parts_of_parameter(parameter: Tensor, module: nn.Module) -> list[Tensor]:
    parts = list(parts_of(parameter))
    if "CB" in vars(parameter):  # bitsandbytes' 8-bit layers move the codes to an object.
        parts += parts_of(vars(module).get("state"))
    return list({id(tensor): tensor for tensor in parts}.values())


def all_parts(module: nn.Module) -> list[Tensor]:
    """The tensors that the module's parameters are made of, frozen or not."""
    return [
        part
        for layer in module.modules()
        for parameter in private.own_parameters(layer).values()
        if parameter is not None and not nn.parameter.is_lazy(parameter)
        for part in parts_of_parameter(parameter, layer)
    ]


def storages_of(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """Each plain storage that the tensors view, once."""
    with private.no_torch_function():
        found = [t.untyped_storage() for t in tensors if _has_plain_storage(t)]
    return list({id(storage): storage for storage in found}.values())


def _attributes(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) or not callable(value):
        yield from getattr(value, "__dict__", {}).values()
    if isinstance(value, Tensor) and (inner := private.inner_tensors(value)):
        yield from (getattr(value, name) for name in inner[0])


def _frozen_in(block: nn.Module, trained_too: bool) -> Iterator[Frozen]:
    seen: set[int] = set()
    for module in block.modules():
        for parameter in private.own_parameters(module).values():
            if not isinstance(parameter, nn.Parameter) or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            if trained_too or not parameter.requires_grad:
                weight = _take_apart(parameter, module)
                if weight is not None:
                    yield weight


def _take_apart(parameter: nn.Parameter, module: nn.Module) -> Frozen | None:
    if nn.parameter.is_lazy(parameter) or awaits_quantising(parameter):
        return None
    weight = Frozen(parameter)
    for tensor in parts_of_parameter(parameter, module):
        if moving.is_wrapper(tensor):
            weight.wrappers.append(tensor)
        elif not is_ordinary(tensor):
            return None
        elif (base := next((t for t in weight.tensors if _covers(t, tensor)), None)) is not None:
            weight.views.append((tensor, base))
        elif tensor.numel():
            weight.tensors.append(tensor)
    is_small = parameter.ndim < 2 and sum(map(span_bytes, weight.tensors)) <= SMALL_VECTOR_BYTES
    return None if is_small else weight


def _has_plain_storage(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not private.has_own_dispatch(type(tensor))
    return is_plain and not tensor.is_nested and moving.has_storage(tensor)


def is_ordinary(tensor: Tensor) -> bool:
    return (
        _has_plain_storage(tensor)
        and not (tensor.is_quantized or tensor.is_inference())
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _covers(base: Tensor, view: Tensor) -> bool:
    start = address(view) - address(base)
    is_same = view.untyped_storage() is base.untyped_storage()
    return is_same and 0 <= start <= span_bytes(base) - span_bytes(view)


def _shared(model: nn.Module, blocks: Sequence[nn.Module], found: list[list[Frozen]]) -> set[int]:
    """The tensors that are used outside their block too, or whose memory is, like tied weights."""
    numbers = {id(block): number for number, block in enumerate(blocks)}
    users: dict[int, set[int]] = {}
    tensors = {id(t): t for frozen in found for weight in frozen for t in weight.tensors}
    views = {id(view) for frozen in found for weight in frozen for view, _ in weight.views}
    for number, frozen in enumerate(found):
        for tensor in (tensor for weight in frozen for tensor in weight.tensors):
            users.setdefault(id(tensor), set()).add(number)
    pending, seen = [(model, -1)], set()
    while pending:
        module, number = pending.pop()
        number = numbers.get(id(module), number)
        if (id(module), number) in seen:
            continue
        seen.add((id(module), number))
        pending += [(child, number) for child in module.children()]
        tables = (private.own_parameters(module), private.own_buffers(module), vars(module))
        for tensor in (t for table in tables for t in table.values() if isinstance(t, Tensor)):
            users.setdefault(id(tensor), set()).add(number)
            if not nn.parameter.is_lazy(tensor) and is_ordinary(tensor) and id(tensor) not in views:
                tensors[id(tensor)] = tensor
    shared = {key for key, found_in in users.items() if len(found_in) > 1}
    for weight in (weight for frozen in found for weight in frozen):
        if id(weight.parameter) in shared:
            shared.update(map(id, weight.tensors))
    return shared | _overlapping(tensors)


def _overlapping(tensors: dict[int, Tensor]) -> set[int]:
    ranges = sorted(
        (address(tensor), address(tensor) + span_bytes(tensor), key)
        for key, tensor in tensors.items()
        if tensor.numel() and moving.address_of(tensor.untyped_storage())
    )
    found: set[int] = set()
    furthest, reaching = 0, 0
    for start, end, key in ranges:
        if start < furthest:
            found |= {key, reaching}
        if end > furthest:
            furthest, reaching = end, key
    return found
