"""Puts recoup around a model's forward and its blocks', without wrapping any module."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._devices.device import Device
from .._devices.registry import device_for, device_of
from .._pytorch import private, trees
from .._pytorch.trees import Arguments
from .._pytorch.wrappers import unwrap
from .._ranks.ranks import warn_once
from .._tape.call import current
from .._weights.model import ModelWeights
from ..blocks import HOW_TO_SELECT, FoundBlock, blocks_by_structure, convolutional_stages
from . import checkpoint
from .block import Block
from .functions import Functions
from .model import ManagedModel
from .patch import Patch
from .takeover import Takeover, forward, take_over

Around = Callable[[Callable[..., Any], Arguments], Any]


def patch_method(module: nn.Module, name: str, around: Around) -> Patch:
    """Has `around(method, arguments)` called in place of one module's method."""

    @private.eager
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Libraries that wrap a method's function bind it to copies of the module too.
        if self is not module:
            return getattr(type(self), name)(self, *args, **kwargs)
        return around(patch.previous, (args, kwargs))

    patch = Patch(module, name, types.MethodType(method, module))
    method.__name__ = name
    with contextlib.suppress(TypeError, ValueError):  # Trainers read the parameters' names.
        signature = inspect.signature(patch.previous)
        receiver = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(method)["__signature__"] = signature.replace(
            parameters=[receiver, *signature.parameters.values()]
        )
    return patch


class BlockSite:
    """Where one block is called. That is outside `torch.compile`, so its code stays whole."""

    def __init__(self, block: Block, module: nn.Module, slot: tuple[nn.Module, str] | None) -> None:
        self._block: Block | None = block
        self._module = module
        self._slot = slot
        #: The last patch runs the block. Earlier ones were wrapped or replaced, and pass calls on.
        self._patches: list[Patch] = []
        self._compiled = False
        self.refresh()

    def refresh(self) -> None:
        """Stays outermost, whatever has compiled, wrapped or replaced the block's `forward`.

        When diffusers takes a hook away it puts back the `forward` that it had found, and so drops
        whatever was put on top of that.
        """
        holder, name = self._find_outermost()
        found = vars(holder).get(name)
        if self._patches and found is self._patches[-1].value:
            return
        if self._patches and self._patches[-1].in_place:
            self._patches.pop().undo()
        if any(patch.value is found for patch in self._patches):
            while self._patches[-1].value is not found:  # Dropped when `found` was restored.
                self._patches.pop().undo()
        else:
            self._patches.append(self._add(holder, name))
        is_wrapped = holder is not self._module or name != "forward"
        self._compiled = is_wrapped or private.is_compiled_function(self._patches[-1].previous)

    def remove(self) -> None:
        self._block = None
        while self._patches:
            self._patches.pop().undo()

    def give_way_to(self, managed: set[int]) -> None:
        """Defers to inner blocks if all are managed: a fixed policy rebuilds a block at once."""
        if self._block is not None:
            self._block.holds_blocks = _is_filled_by(self._module, managed)

    def _find_outermost(self) -> tuple[nn.Module, str]:
        slot = self._slot
        entry = None if slot is None else private.children(slot[0]).get(slot[1])
        while entry is not None and entry is not self._module and unwrap(entry) is self._module:
            if private.is_compiled_wrapper(entry):
                return entry, "forward"
            entry = next(entry.children())
        is_compiled = vars(self._module).get(private.COMPILED_CALL) is not None
        return self._module, private.COMPILED_CALL if is_compiled else "forward"

    def _add(self, holder: nn.Module, name: str) -> Patch:
        @private.eager
        def run(method: Callable[..., Any], arguments: Arguments) -> Any:
            if self._block is None or patch is not self._patches[-1]:
                return method(*arguments[0], **arguments[1])
            return self._block.run(method, arguments, compiled=self._compiled)

        patch = patch_method(holder, name, run)
        return patch


class ModelSite:
    """Begins the step when the model is called, so that all of its forward counts."""

    def __init__(
        self,
        managed: ManagedModel,
        model: nn.Module,
        blocks: list[FoundBlock],
        weights: ModelWeights,
    ) -> None:
        self._managed: ManagedModel | None = managed
        self._weights = weights
        self._model = model
        slots = {
            id(unwrap(child)): (parent, key)
            for parent in model.modules()
            if unwrap(parent) is parent
            for key, child in private.children(parent).items()
            if child is not None
        }
        made = [
            Block(managed, b.name, number, b.index, b.module) for number, b in enumerate(blocks)
        ]
        for block in made:
            block.use_weights(weights)
        self._blocks = [
            BlockSite(block, found.module, slots.get(id(found.module)))
            for block, found in zip(made, blocks, strict=True)
        ]
        # `_call_impl` includes hooks, such as FSDP's. `forward` serves callers that skip hooks.
        self._patches = [
            patch_method(model, name, self._run) for name in (private.CALL_WITH_HOOKS, "forward")
        ]
        self._block_ids = {id(block.module) for block in blocks}
        self._is_fixed = managed.settings.policy != "auto"
        self._is_idle = not blocks
        is_selected = self._block_ids != {id(b.module) for b in blocks_by_structure(model)}
        self._functions = Functions(managed, model, made, weights, is_selected=is_selected)
        self._patches += [
            patch_method(stage, "forward", functools.partial(self._run_stage, stage))
            for stage in convolutional_stages(model, blocks)
        ]
        self._takeover: Takeover | None = take_over()
        self._takeover.models[self._functions] = None
        _sites.add(self)
        self._settle_nesting()

    def remove(self) -> None:
        self._managed = None
        for patch in self._patches:
            patch.undo()
        for block in self._blocks:
            block.remove()
        if self._takeover is not None:
            del self._takeover.models[self._functions]
        self._takeover = None
        _sites.discard(self)
        self._settle_nesting()

    @staticmethod
    def _settle_nesting() -> None:
        managed = {block for site in _sites for block in site._block_ids}
        for site in _sites:
            for block in site._blocks if site._is_fixed else ():
                block.give_way_to(managed)
            site._functions.forget_roles()
        checkpoint.forget_roles()

    @private.eager
    def _run(self, method: Callable[..., Any], arguments: Arguments) -> Any:
        """The model cannot be one graph, so under `fullgraph=True` only its blocks are compiled."""
        compiler, outer = private.set_frame_compiler(None), current.block_compiler
        try:
            if self._managed is not None and private.needs_one_graph(compiler):
                self._managed.warn_of_one_graph()
                current.block_compiler = compiler
            else:
                private.set_frame_compiler(compiler)
            if self._managed is None:
                return self._run_step(method, arguments)
            # Without gradients, a block's patch is needed only to bring its weights.
            if not self._managed.depth and (torch.is_grad_enabled() or self._managed.weights):
                self._refresh()
            return self._weights.run_model(functools.partial(self._run_step, method, arguments))
        finally:
            current.block_compiler = outer
            private.set_frame_compiler(compiler)

    @private.untraced
    def _refresh(self) -> None:
        for block in self._blocks:
            block.refresh()

    @private.eager
    def _run_step(self, method: Callable[..., Any], arguments: Arguments) -> Any:
        managed = self._managed
        device = None if managed is None or managed.depth else self._enter(managed, arguments)
        if managed is None or device is None:
            return method(*arguments[0], **arguments[1])
        managed.depth += 1
        device.models_in_forward += 1
        outer, forward.functions = forward.functions, self._functions
        try:
            result = method(*arguments[0], **arguments[1])
            if self._is_idle:
                self._warn_if_idle()
            return result
        finally:
            forward.functions = outer
            managed.depth -= 1
            device.models_in_forward -= 1
            if not device.models_in_forward:  # An outer managed model may still be in forward.
                managed.end_forward(device)

    @private.eager
    def _run_stage(self, stage: nn.Module, method: Callable[..., Any], arguments: Arguments) -> Any:
        block = None if self._managed is None else self._functions.block_for_stage(stage, arguments)
        if block is None:
            return method(*arguments[0], **arguments[1])
        return block.run(method, arguments)

    @private.untraced
    def _warn_if_idle(self) -> None:
        self._is_idle = False
        if not self._functions.is_used:
            warn_once(
                "idle",
                f"found no repeated blocks in {type(self._model).__name__}, and it checkpoints "
                f"nothing, so it keeps all that it saves. {HOW_TO_SELECT}",
            )

    @private.untraced
    def _enter(self, managed: ManagedModel, arguments: Arguments) -> Device | None:
        if not torch.is_grad_enabled() or private.is_transformed():
            return None
        take_over()  # The program may have imported another library since.
        if private.backward_pass() >= 0 or (current.call is not None and not current.call.is_over):
            return None
        inputs = trees.tensors_in(arguments, [])
        device = device_for(device_of(inputs, self._model))
        if device is None or device.is_capturing():
            return None
        managed.join_step(device, inputs)
        return device


_sites: weakref.WeakSet[ModelSite] = weakref.WeakSet()


def _is_filled_by(module: nn.Module, managed: set[int]) -> bool:
    if not any(id(part) in managed for part in module.modules() if part is not module):
        return False
    blocks = blocks_by_structure(module)
    return bool(blocks) and all(id(block.module) in managed for block in blocks)
