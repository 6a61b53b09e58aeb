"""Finds the blocks of a model: the repeated units inside which values are replayed.

A block is a composite entry of a list of modules. Lists nest in two ways, which structure tells
apart. A *stage*, such as a UNet's down block, mostly consists of lists of whole blocks, and is
looked into. A block may hold lists too (the layers of its feed-forward, adapters, experts), but
their entries are not whole blocks (a normalisation and two more layers), or are a small part of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ._module_tree import Node, build_tree, entries_of
from ._pytorch.wrappers import unwrap
from .errors import ArgumentError

Selector: TypeAlias = "type[nn.Module] | str | nn.Module | Iterable[Selector]"

HOW_TO_SELECT = (
    "Pass blocks= with classes, class names, path globs or modules, such as blocks=MyBlock, "
    "blocks='layers.*' or blocks=model.layers; blocks=[model] makes the whole model one block."
)


@dataclass(frozen=True)
class FoundBlock:
    name: str
    """Its path in the model, without the parts that wrappers add. Empty for the model itself."""
    module: nn.Module
    index: int
    """Its place in its list, or else its ordinal among the blocks under the same parent."""


def find_blocks(model: nn.Module, blocks: Selector | None = None) -> list[FoundBlock]:
    """The blocks of `model` in its own order. None holds another, and none is listed twice."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")
    root = build_tree(model)
    if nodes := _by_structure(root) if blocks is None else _by_selector(root, blocks):
        return _number(nodes)
    raise ArgumentError(
        f"found no repeated blocks in {type(root.module).__name__}. {HOW_TO_SELECT}"
    )


def blocks_to_manage(model: nn.Module, blocks: Selector | None) -> list[FoundBlock]:
    """As `find_blocks`, but a model with custom modules may have none: it may call `checkpoint`."""
    if blocks is None and isinstance(model, nn.Module) and any(map(_has_own_code, model.modules())):
        return blocks_by_structure(model)
    return find_blocks(model, blocks)


def blocks_by_structure(model: nn.Module) -> list[FoundBlock]:
    return _number(_by_structure(build_tree(model)))


def is_stage(module: nn.Module) -> bool:
    """Whether it mostly consists of whole blocks."""
    root = build_tree(module)
    return not root.is_layer and _is_stage(root)


def convolutional_stages(model: nn.Module, blocks: list[FoundBlock]) -> list[nn.Module]:
    """Stages of convolutional blocks, in a module that supports `gradient_checkpointing`.

    Such a block saves only a few times its input, so the inputs are a large part of the floor.
    VAEs therefore checkpoint the stage as well as the blocks in it.
    """
    ids = {id(block.module) for block in blocks}

    def stages_in(node: Node, can_checkpoint: bool) -> Iterator[nn.Module]:
        inner = [part for part in node.walk() if id(part.module) in ids]
        if len(inner) < 2:
            return
        is_row = not node.is_list and node.has_forward and all(map(_has_convolution, inner))
        if can_checkpoint and is_row and _is_stage(node):
            yield node.module
            return
        if not node.is_list:
            can_checkpoint = hasattr(node.module, "gradient_checkpointing")
        for child in node.children:
            yield from stages_in(child, can_checkpoint)

    return list(stages_in(build_tree(model), False))


def _has_convolution(node: Node) -> bool:
    return any(isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for m in node.module.modules())


def path_of(part: nn.Module, model: nn.Module) -> str | None:
    """As `FoundBlock.name`."""
    return next((n.name for n in build_tree(model).walk() if n.module is part), None)


def _has_own_code(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def _number(nodes: list[Node]) -> list[FoundBlock]:
    # A shared module may be a block in one place and part of a block in another.
    inner = {id(part.module) for node in nodes for child in node.children for part in child.walk()}
    found: dict[int, FoundBlock] = {}
    siblings: Counter[str] = Counter()
    for node in nodes:
        if id(node.module) not in found and id(node.module) not in inner:
            parent = node.name.rpartition(".")[0]
            index = siblings[parent] if node.position is None else node.position
            siblings[parent] += 1
            found[id(node.module)] = FoundBlock(node.name, node.module, index)
    return list(found.values())


# --- By structure ---------------------------------------------------------------------------------


def _by_structure(root: Node) -> list[Node]:
    listed = list(_listed_blocks(root))
    return list(_with_their_like(root, listed) if listed else _repeated_siblings(root))


def _with_their_like(root: Node, listed: list[Node]) -> Iterator[Node]:
    """A module of the blocks' class is a block outside a list too, as in the middle of a VAE."""
    kinds = {type(node.module) for node in listed if _is_custom(node) and _is_whole_block(node)}
    chosen = set(listed)

    def is_block(node: Node) -> bool:
        if node in chosen:
            return True
        return type(node.module) in kinds and chosen.isdisjoint(node.walk())

    return _outermost(root, is_block)


def _listed_blocks(parent: Node) -> Iterator[Node]:
    for node in parent.children:
        if node.is_layer:
            continue
        if parent.is_list and _is_unit(node, parent) and not _is_stage(node):
            yield node
        else:
            yield from _listed_blocks(node)


def _is_unit(node: Node, owner: Node) -> bool:
    """Whether an entry is more than one step of a chain of layers, as a gated activation is."""
    weighted = sum(map(_has_weights, node.layers()))
    if not node.has_forward or weighted == 0:
        return False
    if weighted > 1 or _repeats(node, owner):
        return True
    return isinstance(owner.module, nn.ModuleList) and not any(e.is_layer for e in owner.children)


def _is_stage(node: Node) -> bool:
    lists = [node] if node.is_list else node.children
    if all(each.is_list for each in lists) and any(
        _is_custom(entry) and _repeats(entry, each) for each in lists for entry in each.children
    ):
        return True
    stacked = sum(len(block.layers()) for block in _stacked_blocks(node))
    return 2 * stacked >= len(node.layers())


def _stacked_blocks(parent: Node) -> Iterator[Node]:
    """The outermost whole blocks that stand in a row somewhere below `parent`."""
    in_a_row = isinstance(parent.module, (nn.ModuleList, nn.Sequential))
    for node in parent.children:
        if node.is_layer or _is_routed(node, parent):
            continue
        alike = in_a_row and (len(parent.children) == 1 or _repeats(node, parent))
        if alike and _is_whole_block(node):
            yield node
        else:
            yield from _stacked_blocks(node)


def _is_whole_block(node: Node) -> bool:
    others = [layer for layer in node.layers() if not _is_normalisation(layer)]
    is_normalised = len(others) < len(node.layers())
    return _is_custom(node) and is_normalised and sum(map(_has_weights, others)) > 1


def _is_routed(node: Node, parent: Node) -> bool:
    """Whether `node` is a list of experts: a layer beside it gives one score for each entry."""
    entries = len(node.children)
    scores = (getattr(sibling.module, "out_features", None) for sibling in parent.children)
    return node.is_list and entries > 1 and entries in scores


def _repeated_siblings(parent: Node) -> Iterator[Node]:
    """For models that name their blocks one by one, or write them without submodules."""
    for node in parent.children:
        if not node.is_layer:
            is_block = node.has_forward and any(map(_has_weights, node.layers()))
        else:
            is_stock = any(
                base.__module__.startswith("torch.") for base in type(node.module).__mro__[:-2]
            )
            is_block = parent.is_list and not (is_stock or node.children) and _has_weights(node)
        if is_block and _repeats(node, parent):
            yield node
        elif not node.is_layer:
            yield from _repeated_siblings(node)


def _repeats(node: Node, parent: Node) -> bool:
    return sum(type(other.module) is type(node.module) for other in parent.children) > 1


def _is_custom(node: Node) -> bool:
    return not (node.is_layer or node.is_list)


def _has_weights(node: Node) -> bool:
    # FSDP1 takes parameters away and leaves plain attributes; quantised layers keep buffers.
    module = node.module
    # Reading a parametrized weight would run its code, which may change state.
    if is_parametrized(module, "weight") or getattr(module, "weight", None) is not None:
        return True
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())


def _is_normalisation(node: Node) -> bool:
    # Libraries write their own, with no common base class and often with no parameters.
    return any("norm" in base.__name__.lower() for base in type(node.module).__mro__)


# --- By the user's choice -------------------------------------------------------------------------


def _by_selector(root: Node, blocks: Selector) -> list[Node]:
    if isinstance(blocks, nn.Sequential) and blocks is not root.module:
        entries = build_tree(blocks).children
        if not any(entry.is_layer for entry in entries):
            blocks = list(blocks)
    nodes = list(root.walk())
    selectors = list(_flatten(blocks))
    chosen = {id(node.module) for selector in selectors for node in _matches(nodes, selector)}
    if found := list(_outermost(root, lambda node: id(node.module) in chosen)):
        return found
    wanted = ", ".join(s.__name__ if isinstance(s, type) else repr(s) for s in selectors)
    raise _no_match(root, f"[{wanted}]")


def _flatten(selector: object) -> Iterator[type | str | nn.Module]:
    if isinstance(selector, (nn.ModuleList, nn.ModuleDict)) and (
        type(selector).forward is nn.Module.forward
    ):
        # A slice of a ModuleList is a new one, which is not itself in the model.
        yield from _flatten([entry for entry in entries_of(selector) if entry is not None])
    elif isinstance(selector, (type, str, nn.Module)):
        yield selector
    elif isinstance(selector, Iterable) and not isinstance(selector, bytes):
        for each in selector:
            yield from _flatten(each)
    else:
        raise ArgumentError(f"blocks= cannot use {selector!r}. {HOW_TO_SELECT}")


def _matches(nodes: list[Node], selector: type | str | nn.Module) -> list[Node]:
    """A class may match nothing, since trainers pass one list of them for a family of models."""
    root = nodes[0]
    if isinstance(selector, nn.Module):
        if found := [node for node in nodes if node.module is unwrap(selector)]:
            return found
        raise ArgumentError(
            f"blocks= holds a {type(selector).__name__} that is not part of this "
            f"{type(root.module).__name__}. Is it from another copy of the model?"
        )
    if isinstance(selector, type):
        found = [node for node in nodes if isinstance(node.module, selector)]
    else:
        text = selector.strip()
        found = (
            [n for n in nodes if any(base.__name__ == text for base in type(n.module).__mro__)]
            or [n for n in nodes[1:] if fnmatchcase(n.name, text)]
            # peft and training harnesses put a prefix of their own before every path.
            or [n for n in nodes[1:] if fnmatchcase(n.name, f"*.{text}")]
        )
        if not found and not text.isidentifier():
            raise _no_match(root, repr(selector))
    return [node for node in found if node is not root] or found


def _outermost(node: Node, is_chosen: Callable[[Node], bool]) -> Iterator[Node]:
    chosen = is_chosen(node)
    if chosen and node.has_forward:
        yield node
        return
    for child in node.children:
        # A list is never called, so choosing it means choosing its entries.
        yield from _outermost(child, (lambda _: True) if chosen else is_chosen)


def _no_match(root: Node, wanted: str) -> ArgumentError:
    first = next(_listed_blocks(root), None)
    hint = f" It has, for one, a {type(first.module).__name__} at {first.name!r}." if first else ""
    return ArgumentError(
        f"blocks={wanted} matches nothing in {type(root.module).__name__}.{hint} {HOW_TO_SELECT}"
    )
