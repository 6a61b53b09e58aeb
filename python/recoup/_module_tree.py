"""A model as a tree of its modules, without the wrappers around them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from ._pytorch.wrappers import unwrap

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(eq=False)
class Node:
    name: str
    module: nn.Module
    position: int | None  # in its list
    children: list[Node] = field(default_factory=list)

    @property
    def is_list(self) -> bool:
        return isinstance(self.module, _LISTS)

    @property
    def has_forward(self) -> bool:
        # A scripted module's class has a descriptor there, which raises without an instance.
        forward = inspect.getattr_static(type(self.module), "forward")
        return forward is not nn.Module.forward or "forward" in vars(self.module)

    @property
    def is_layer(self) -> bool:
        """A single layer, with whatever adapters or parametrizations hang from it."""
        if isinstance(self.module, _LAYERS) or hasattr(type(self.module), "get_base_layer"):
            return True
        return all(not (child.has_forward or child.children) for child in self.children)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def layers(self) -> list[Node]:
        if self.is_layer:
            return [self]
        return [layer for child in self.children for layer in child.layers()]


def build_tree(
    module: nn.Module, name: str = "", position: int | None = None, ancestors: tuple[int, ...] = ()
) -> Node:
    module = unwrap(module)
    node = Node(name, module, position)
    ancestors = (*ancestors, id(module))
    positions: dict[int, int] = {}
    for place, entry in enumerate(entries_of(module) if node.is_list else ()):
        positions.setdefault(id(entry), place)
    for key, child in module.named_children():
        if id(unwrap(child)) not in ancestors:
            path = f"{name}.{key}" if name else key
            node.children.append(build_tree(child, path, positions.get(id(child)), ancestors))
    return node


def entries_of(modules: nn.Module) -> list[nn.Module]:
    if isinstance(modules, nn.ModuleDict):
        return list(modules.values())
    assert isinstance(modules, (nn.ModuleList, nn.Sequential))
    return list(modules)
