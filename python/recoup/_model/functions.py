"""The functions that one model checkpoints, and the part that each has in its plan."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from .._devices.device import Device
from .._devices.registry import device_for, device_of
from .._pytorch import checkpointing, private, subclasses
from .._pytorch.trees import Arguments
from .._ranks.sharding import NestedUnits
from .._weights.model import ModelWeights
from ..blocks import path_of
from .block import Block, Region, is_inside_block, is_recordable, keeping_saves, scope
from .callee import Callee
from .model import ManagedModel
from .request import Contexts, Function, Request

#: Beyond this many blocks, functions share numbers. A program may make new modules all the time.
_MOST_BLOCKS = 4096


class Role(enum.Enum):
    #: The function is recorded as a block, but becomes a SHELL once a block begins inside it.
    UNKNOWN = enum.auto()
    #: The function is just called, and the blocks inside it are recorded.
    SHELL = enum.auto()
    #: The function and its inner blocks are one block, so only its inputs have to be kept.
    WHOLE = enum.auto()
    #: The library's own checkpoint runs the function, since SHELL and WHOLE take more memory.
    LEFT = enum.auto()


class Functions:
    def __init__(
        self,
        managed: ManagedModel,
        model: nn.Module | None = None,
        blocks: Sequence[Block] = (),
        weights: ModelWeights | None = None,
        *,
        is_selected: bool = False,
    ) -> None:
        """`is_selected` says that the user chose the blocks, so the rest is not for recoup."""
        self.managed = managed
        #: Whether the model has called any checkpointed function.
        self.is_used = False
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._weights = weights
        self._is_selected = is_selected
        self._listed = {id(block.module()): block for block in blocks}
        self._blocks: weakref.WeakKeyDictionary[Any, dict[object, Block]] = (
            weakref.WeakKeyDictionary()
        )
        self._roles: dict[object, Role] = {}
        self._parts: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._holders: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._shared_count = 0

    def forget_roles(self) -> None:
        """Roles depend on which blocks are managed."""
        self._roles.clear()

    def owns(self, module: nn.Module) -> bool:
        if module not in self._parts and (model := self._model()) is not None:
            self._parts[module] = False
            self._parts.update(dict.fromkeys(model.modules(), True))
        if self._parts.get(module, False):
            return True
        # A slice of a list is a new module.
        is_list = isinstance(module, (nn.Sequential, nn.ModuleList))
        return is_list and any(map(self.owns, module.children()))

    def wants(self, callee: Callee) -> bool:
        modules = callee.modules
        return not (self._is_selected and modules) or any(map(self._has_blocks, modules))

    def can_take(self, request: Request, callee: Callee) -> bool:
        device = _device_of(request.arguments, self._module_of(callee))
        if device is None or device.is_capturing():
            return False
        tiers = self.managed.client_on(device).tiers
        # The plan must be able to take inputs as far from the device as the library would.
        return not request.offloads or device.is_host or bool(tiers)

    @private.untraced
    def block_for_stage(self, stage: nn.Module, arguments: Arguments) -> Block | None:
        """One block for the whole stage, if no tier can take the inputs of its inner blocks."""
        if not is_recordable() or is_inside_block():
            return None
        device = _device_of(arguments, stage)
        if device is None or self.managed.client_on(device).tiers or not self._joins(stage):
            return None
        return self._block_for(Callee(stage, ()))

    def whole_block_for(self, callee: Callee) -> Block:
        """A block that stays one block, even when other blocks begin inside it."""
        self.is_used = True
        block = self._block_for(callee)
        block.gives_way = block.holds_blocks = False
        return block

    def role_of(self, callee: Callee) -> Role:
        kind = self._kind_of(callee)
        return self._roles.get(kind) or self._roles.setdefault(kind, self._guess_role(callee))

    def set_role(self, callee: Callee, role: Role) -> None:
        self._roles[self._kind_of(callee)] = role

    def run(
        self,
        request: Request,
        callee: Callee,
        body: Function,
        arguments: Arguments,
        *,
        compiled: bool,
    ) -> Any:
        self.is_used = True
        role, outer, contexts = self.role_of(callee), scope.region, Contexts(request.context_fn)
        around = outer or Region(False, [])
        region = Region(request.reruns or around.reruns, [*around.contexts, contexts])
        if request.reruns and not callee.only_calls:
            region.call = contexts.in_rerun(body), arguments
        forward = contexts.in_forward(body)
        scope.region = region
        try:
            if role in (Role.SHELL, Role.LEFT):
                with keeping_saves(callee.name, region):
                    result = forward(*arguments[0], **arguments[1])
                result = checkpointing.unshared(result, arguments)
                if role is Role.SHELL:
                    self._judge_shell(callee, region, arguments)
            else:
                block = self._block_for(callee)
                block.gives_way, block.holds_blocks = role is Role.UNKNOWN, False
                again = functools.partial(self._rerun, self._kind_of(callee), region, body)
                result = block.call(forward, arguments, compiled, again)
                if block.holds_blocks:
                    result = checkpointing.unshared(result, arguments)
                    region.blocks = [inner for inner in region.blocks if inner is not block]
                    self.set_role(callee, Role.SHELL)
                    self._judge_shell(callee, region, arguments)
        finally:
            # `again` keeps the region until backward, so the region must let go of the arguments.
            scope.region, region.call = outer, None
        around.blocks += region.blocks
        return result

    @private.eager
    def _rerun(
        self, kind: object, region: Region, body: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Leaves nested checkpoints to their library from now on: a re-run rebuilds all at once."""
        if region.checkpoint_count > 1 and self.managed.settings.policy == "auto":
            self._roles[kind] = Role.LEFT
        return body(*args, **kwargs)

    def _guess_role(self, callee: Callee) -> Role:
        if not callee.only_calls or not self._has_blocks(module := callee.modules[0]):
            return Role.UNKNOWN
        is_whole = id(module) not in self._listed and not self._has_tiers() and self._joins(module)
        return Role.WHOLE if is_whole else Role.SHELL

    def _judge_shell(self, callee: Callee, region: Region, arguments: Arguments) -> None:
        """If the function saves more than its checkpoint would have kept, makes it one block."""
        saves_much = region.saved_bytes > 0 and 4 * region.saved_bytes > sum(
            tensor.numel() * tensor.itemsize for tensor in subclasses.plain_tensors_in(arguments)
        )
        if not saves_much and (len(region.blocks) < 2 or self._has_tiers()):
            return
        if self._may_take_in(callee, region.blocks):
            self.set_role(callee, Role.WHOLE)
        elif saves_much and not region.blocks:
            self.set_role(callee, Role.UNKNOWN)
        elif saves_much and self.managed.settings.policy != "none":
            self.set_role(callee, Role.LEFT)

    def _has_tiers(self) -> bool:
        """If so, the inputs of inner blocks can be offloaded, which beats dropping them."""
        return any(client.tiers for client in self.managed.clients.values())

    def _may_take_in(self, callee: Callee, blocks: list[Block]) -> bool:
        are_ours = all(block.managed() is self.managed for block in blocks)
        return are_ours and self._joins(self._module_of(callee))

    def _joins(self, module: nn.Module | None) -> bool:
        """Whether the blocks in `module` may share a tape.

        Not under a fixed policy, which applies to each block. Not if weights are gathered or
        streamed, one block at a time. Not if blocks are compiled: all would be re-run at once.
        """
        managed = self.managed
        if managed.settings.policy != "auto" or self._is_selected:
            return False
        module = self._model() if module is None else module
        is_compiled = module is not None and any(map(_is_compiled, module.modules()))
        return not (is_compiled or managed.weights or NestedUnits(module))

    def _module_of(self, callee: Callee) -> nn.Module | None:
        """The module whose weights and buffers the function uses."""
        model = self._model()
        if model is None:
            return next(iter(callee.modules), None)
        parts = [m for m in callee.modules if m is not model and self.owns(m)]
        if len(parts) == 1 and self._parts.get(parts[0]):
            return parts[0]
        return model

    def _has_blocks(self, module: nn.Module) -> bool:
        if module not in self._holders:
            self._holders[module] = any(id(part) in self._listed for part in module.modules())
        return self._holders[module]

    def _kind_of(self, callee: Callee) -> object:
        """The key of a role. Calls of the same code on similar modules share one role."""
        module = self._module_of(callee)
        has_blocks = module is not None and self._has_blocks(module)
        means = self.managed.weights, self._has_tiers()
        return callee.key, type(module), id(module) in self._listed, has_blocks, means

    def _block_for(self, callee: Callee) -> Block:
        module = self._module_of(callee)
        blocks = self._blocks.setdefault(callee.key if module is None else module, {})
        # A value must not keep its weak key alive. Only a new block is sure to give way to the
        # blocks inside it, as it has to once their weights are streamed.
        key = None if module is None else callee.key, self.managed.weights
        if key not in blocks:
            blocks[key] = self._new_block(callee, module)
        return blocks[key]

    def _new_block(self, callee: Callee, module: nn.Module | None) -> Block:
        managed, model = self.managed, self._model()
        if (listed := self._listed.get(id(module))) is not None:
            block = Block(managed, listed.name, listed.number, listed.index, module)
            if self._weights is not None:
                block.use_weights(self._weights)
            return block
        path = None if model is None or module is None else path_of(module, model)
        name = path or callee.name
        if len(managed.block_names) < _MOST_BLOCKS:
            return Block(managed, name, managed.add_block(name), 0, module)
        self._shared_count += 1
        return Block(managed, name, _MOST_BLOCKS - 1 - self._shared_count % 1024, 0, module)


def _is_compiled(module: nn.Module) -> bool:
    return (
        private.is_compiled_wrapper(module) or vars(module).get(private.COMPILED_CALL) is not None
    )


def _device_of(arguments: Arguments, module: nn.Module | None) -> Device | None:
    return device_for(device_of(subclasses.plain_tensors_in(arguments), module))
