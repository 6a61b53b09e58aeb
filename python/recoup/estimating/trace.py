"""Runs one training step of a model's copy on the meta device, and takes its profile."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._devices.registry import standing_in
from .._pytorch import trees
from .._pytorch.wrappers import unwrap
from .._weights.survey import bytes_of, survey
from ..blocks import Selector, find_blocks
from ..errors import ArgumentError
from ..handle import apply
from ..profiles import Profile, capture
from ..profiles.profile import MOST_BYTES
from .contents import LARGE_BYTES, SMALL_BYTES, NeedsContents
from .kernels import Kernels
from .meta_device import MetaDevice, Meter
from .traced import TRAINED_BYTES, Trace, Training
from .twin import adopt_inputs, copy_to_meta
from .weights import footprint, total_bytes


def trace(
    model: nn.Module, inputs: object, training: Training, copies: Mapping[str, int] | None = None
) -> Trace:
    """`copies` maps a block's path to how many extra times its weights are counted."""
    paths = block_paths(model, training.blocks)
    with contextlib.suppress(NeedsContents):
        return _trace(unwrap(model), paths, inputs, training, copies or {}, SMALL_BYTES)
    return _trace(unwrap(model), paths, inputs, training, copies or {}, LARGE_BYTES)


def block_paths(model: nn.Module, selector: Selector | None) -> list[str]:
    names = {id(module): name for name, module in unwrap(model).named_modules()}
    try:
        return [names[id(block.module)] for block in find_blocks(model, selector)]
    except ArgumentError:
        if selector is not None:
            raise
        return [""]  # Nothing repeats, so the whole model is the one block.


def _trace(
    model: nn.Module,
    paths: list[str],
    inputs: object,
    training: Training,
    copies: Mapping[str, int],
    most_followed_bytes: int,
) -> Trace:
    meter = Meter(training.machine.is_gpu, most_followed_bytes)
    twin = copy_to_meta(model, [model.get_submodule(p) for p in paths], training.quantize, meter)
    blocks = [twin.get_submodule(path) for path in paths]
    inputs = adopt_inputs(inputs, meter)
    gradients = _Gradients(twin, training)
    tokens = _watch_tokens(blocks)
    device = MetaDevice(training.machine, _flops_per_second(twin, training), meter)
    with standing_in(device), torch.random.fork_rng(devices=[]):
        # With room for everything, no block is re-run.
        handle = apply(
            twin, budget=f"+{MOST_BYTES}B", blocks=blocks, verify="never", weights="keep"
        )
        try:
            forward_flops = _step(twin, inputs, training, meter)
            stats = handle.stats()
            if stats is None:
                raise ArgumentError("no gradient of the loss reaches the model's blocks.")
            profile = capture(handle._managed(), twin)
        finally:
            handle.remove()
    if forward_flops:
        _scale_backward(profile, (meter.flops - stats.replay_flops) / forward_flops - 1)
    more = [twin.get_submodule(path) for path, count in copies.items() for _ in range(count)]
    held = footprint(
        twin,
        blocks,
        more,
        gradients.trained,
        training.optimizer,
        training.ranks,
        step_in_backward=training.step_in_backward,
    )
    new_gradients_bytes = 0 if training.accumulate else held.gradients_bytes
    held_bytes = held.weights_bytes + held.optimizer_bytes + held.gathered_bytes
    held_bytes += held.gradients_bytes - new_gradients_bytes
    held_bytes += total_bytes(trees.tensors_in(inputs, []))
    held_bytes += held.largest_bytes * training.step_in_backward  # A temporary of its update.
    found = survey(twin, blocks, trained_too=True)
    frozen = [parameter for parameter in twin.parameters() if not parameter.requires_grad]
    for column, parameters in (("weight_bytes", frozen), (TRAINED_BYTES, gradients.trained)):
        # FSDP moves the weights itself.
        chosen = set(map(id, parameters)) if training.ranks == 1 else set()
        sizes = [bytes_of([w for w in weights if id(w.parameter) in chosen]) for weights in found]
        profile.calls[column] = [sizes[block] for block in profile.calls["block"]]
    _ = profile.planner  # Building the planner checks the sizes.
    after_step_bytes = new_gradients_bytes + held.optimizer_step_bytes
    return Trace(profile, training, held, held_bytes, after_step_bytes, max(tokens, default=None))


class _Gradients:
    """Notes which parameters get a gradient, and shrinks each gradient to a shard as FSDP does."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        self.trained: list[Tensor] = []
        self._training = training
        self._shards: list[Tensor] = []
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._arrived)

    def _arrived(self, parameter: Tensor) -> None:
        self.trained.append(parameter)
        if not self._training.adds_gradients or self._training.ranks > 1:
            parameter.grad = None
        if self._training.ranks > 1 and self._training.adds_gradients:
            self._shards.append(parameter.new_empty(parameter.numel() // self._training.ranks))


def _watch_tokens(blocks: list[nn.Module]) -> list[int]:
    """Fills with the length of the longest sequence that each call of a block is given."""
    lengths: list[int] = []

    def look(_: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = [t for t in trees.tensors_in((args, kwargs), []) if t.ndim == 3]
        if tensors:
            lengths.append(max(tensors, key=torch.numel).shape[1])

    for block in blocks:
        block.register_forward_pre_hook(look, with_kwargs=True)
    return lengths


def _flops_per_second(model: nn.Module, training: Training) -> float:
    largest = max(model.parameters(), key=torch.numel, default=None)
    is_half = training.autocast is not None or (largest is not None and largest.itemsize < 4)
    machine = training.machine
    return machine.half_flops_per_second if is_half else machine.fp32_flops_per_second


def _step(model: nn.Module, inputs: Any, training: Training, meter: Meter) -> float:
    """Returns the FLOPs of forward."""
    args = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (args, {})
    with torch.inference_mode(False), torch.enable_grad(), meter.counting():
        with Kernels(training.machine.is_gpu).under(training.autocast):
            loss = (training.loss or _default_loss)(model(*args, **kwargs))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ArgumentError(
                "the loss must be one number that needs a gradient. Does the model have "
                "parameters with requires_grad=True?"
            )
        forward_flops = meter.flops
        loss.backward()
    return forward_flops


def _default_loss(output: object) -> Any:
    """The model's own loss if it returns one, or else the squared error of its first result."""
    results = [tensor for tensor in trees.tensors_in(output, []) if tensor.requires_grad]
    if not results:
        return None
    own = next((tensor for tensor in results if tensor.ndim == 0), None)
    if own is not None:
        return own
    return squared_error(results[0])


def squared_error(prediction: Tensor) -> Tensor:
    prediction = prediction.float()
    return functional.mse_loss(prediction, torch.empty_like(prediction))


def _scale_backward(profile: Profile, ratio: float) -> None:
    """The cost model cannot know what backward leaves out, such as frozen weights' gradients."""
    for graph in profile.graphs:
        events = graph["events"]
        if modelled_seconds := sum(events["seconds"]):
            scale = max(ratio, 0) * sum(graph["ops"]["seconds"]) / modelled_seconds
            events["seconds"] = [seconds * scale for seconds in events["seconds"]]
