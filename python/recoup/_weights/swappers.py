"""Recognises models whose weights something else moves, which recoup then leaves alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from .._pytorch import moving, private
from .survey import Frozen, span_bytes

_MODULE_MARKS = {
    "_is_fsdp_managed_module": "FSDP",
    "_fsdp_wrapped_module": "FSDP",
    "blocks_to_swap": "the trainer's block swapping",
}
_PARAMETER_MARKS = {
    "_fsdp_flattened": "FSDP",
    "_is_flat_param": "FSDP",
    "_local_tensor": "FSDP or tensor parallelism",
    "ds_id": "ZeRO 3",
    "is_ramtorch": "RamTorch",
}
UNKNOWN = "something other than recoup"


def lone_fsdp_groups(model: nn.Module, blocks: Sequence[nn.Module]) -> list[list[Any]] | None:
    """Each block's FSDP2 groups, or None unless on one rank, where FSDP2 only copies shards."""
    groups: dict[int, list[Any]] = {}
    for module in model.modules():
        own = groups[id(module)] = moving.fsdp_groups(module) or groups.get(id(module), [])
        children = list(module.children())
        if len(children) == 1:  # As a checkpoint's wrapper, which may be what was sharded.
            groups[id(children[0])] = own
    found = [groups.get(id(block), []) for block in blocks]
    is_alone = all(found) and all(
        group.mesh_info.mesh.size() == 1
        and group.post_forward_mesh_info is not None
        and type(group.offload_policy).__name__ == "OffloadPolicy"
        for own in found
        for group in own
    )
    return found if is_alone else None


def known_swapper(model: nn.Module) -> str | None:
    for module in model.modules():
        attributes = vars(module)
        for mark, name in _MODULE_MARKS.items():
            if attributes.get(mark):
                return name
        if any(
            "offload" in hook for hook in getattr(attributes.get("_diffusers_hook"), "hooks", ())
        ):
            return "diffusers' offloading"
        if _offloads(attributes.get("_hf_hook")):
            return "accelerate's offloading"
        for parameter in private.own_parameters(module).values():
            for mark, name in _PARAMETER_MARKS.items():
                if hasattr(parameter, mark):
                    return name
    return None


def may_have_swapper(blocks: Sequence[nn.Module]) -> bool:
    """Whether any module has hooks, which is how most hand-written block swappers work."""
    return any(moving.has_hooks(module) for block in blocks for module in block.modules())


def are_absent(frozen: Sequence[Frozen]) -> bool:
    with moving.unseen():
        return any(
            tensor.untyped_storage().nbytes() < span_bytes(tensor)
            for weight in frozen
            for tensor in weight.tensors
        )


def storage_ids(frozen: Sequence[Frozen]) -> list[int]:
    """The identities of the weights' storages. A swapper changes them, and recoup does not."""
    with moving.unseen():
        return [moving.storage_id(t.untyped_storage()) for weight in frozen for t in weight.tensors]


def _offloads(hook: object) -> bool:
    """accelerate also hooks a model only to send its inputs to the right device."""
    inner = getattr(hook, "hooks", ())
    is_offloading = type(hook).__name__ == "CpuOffload" or getattr(hook, "offload", False)
    return bool(is_offloading) or any(map(_offloads, inner))
