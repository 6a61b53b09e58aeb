"""What trainers put around a model, or change in it, while a graph is alive."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from .. import devices
from .parts import (
    DIM,
    TOKENS,
    Block,
    Net,
    chain,
    finish,
    loss_of,
    noisy,
    residual,
    sample,
    standard,
)
from .registry import Case, Observed, case


@case
def functional_call_with_other_weights() -> Case:
    """As in meta-learning, the weights are results that the module holds only during forward."""

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        weights = {name: 1.5 * weight for name, weight in model.named_parameters()}
        return finish(loss_of(torch.func.functional_call(model, weights, (x,))), x=x)

    return Case(Net(), step)


@case
def weight_merged_for_one_forward() -> Case:
    """An adapter is added to a bias in place, and taken out again within the block."""

    def body(b: Block, x: Tensor) -> Tensor:
        b.up.bias.data += 0.25
        out = residual(b, x)
        b.up.bias.data -= 0.25
        return out

    return standard(Net(body))


@case
def reference_pass_with_other_weights() -> Case:
    """Between forward and backward, the weights are exchanged for a while through ``.data``."""
    net = Net()

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        out = model(x)
        own = [p.data.clone() for p in net.parameters()]
        with torch.no_grad():
            for p in net.parameters():
                p.data.mul_(0.5)
            target = model(x)
            for p, value in zip(net.parameters(), own, strict=True):
                p.data.copy_(value)
        return finish(loss_of(out - target), x=x)

    return Case(net, step)


@case
def frozen_between_forward_and_backward() -> Case:
    net = Net(noisy)

    @contextmanager
    def then_freeze() -> Iterator[None]:
        net.requires_grad_(True).train()
        yield
        net.originals[1].requires_grad_(False)
        net.eval()

    return standard(net, during_forward=then_freeze)


@case
def weights_in_one_flat_buffer() -> Case:
    net = Net()
    parameters = list(net.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters).detach(), parameters)
    return standard(net)


@case
def tied_and_transposed_weights() -> Case:
    net = Net()
    for block in net.originals:
        block.up.weight = net.originals[0].up.weight
        block.down.weight = nn.Parameter(block.up.weight.data.t())
    return standard(net)


@case
def lazy_layer() -> Case:
    """Its weights are made and drawn during the first forward."""
    net = Net(lambda b, x: x + b.mlp(b.lazy(x)), lazy=lambda: nn.LazyLinear(DIM))
    return standard(net)


@case
def layers_skipped_at_random() -> Case:
    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        order = torch.randint(len(blocks), (4,)).tolist()
        return chain([blocks[i] for i in order[: 3 + order[0] % 2]], x)

    return standard(Net(noisy, route))


@case
def cache_object_grows() -> Case:
    """An object, not a container, carries keys from one call to the next."""

    class Cache:
        keys: Tensor | None = None

    def body(b: Block, x: Tensor, cache: Cache) -> Tensor:
        h = b.mlp(x)
        cache.keys = h[:, :8] if cache.keys is None else torch.cat([cache.keys, h[:, :8]], 1)
        return x + h * cache.keys.cumsum(1).mean(1, keepdim=True)

    return standard(Net(body, lambda blocks, x: chain(blocks, x, Cache())))


@case
def static_cache_overwritten() -> Case:
    """Each block writes its rows into one large buffer, and reads all that came before."""
    cache = torch.zeros(4608, DIM, device=devices.current())

    def body(b: Block, x: Tensor) -> Tensor:
        h = x + cache[:TOKENS]
        cache[5:9] = h.detach()[0, :4]
        return x + b.mlp(h)

    inner = standard(Net(body))
    return Case(inner.model, lambda m, i: (cache.zero_(), inner.step(m, i))[1])


@case
def later_block_writes_to_shared_argument() -> Case:
    def body(b: Block, x: Tensor, state: Tensor) -> Tensor:
        out = x + b.mlp(x + state[:TOKENS])
        if b is net.originals[-1]:
            state.add_(1)
        return out

    net = Net(
        body, lambda blocks, x: chain(blocks, x, torch.zeros(4608, DIM, device=devices.current()))
    )
    return standard(net)


@case
def hook_rewrites_gradient_and_draws() -> Case:
    """Backward draws random numbers between replays."""

    def body(b: Block, x: Tensor) -> Tensor:
        h = F.dropout(b.up(x), 0.2)
        h.register_hook(lambda grad: grad + 1e-6 * torch.randn_like(grad))
        return x + b.down(F.dropout(h.sin(), 0.2))

    return standard(Net(body))


@case
def backward_runs_the_block_again() -> Case:
    """A reversible layer of the user's own calls a block, and differentiates it, in backward."""

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block: nn.Module, x: Tensor) -> Tensor:
            ctx.block = block
            ctx.save_for_backward(x)
            return block(x)

        @staticmethod
        def backward(ctx, grad: Tensor) -> tuple[None, Tensor]:
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*an autograd.Function checkpoints it")
                ctx.block(x).backward(grad)
            return None, x.grad

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        return chain(blocks, Again.apply(blocks[0], chain(blocks, x)))

    return standard(Net(route=route))


@case
def forwards_on_two_threads() -> Case:
    def step(model: nn.Module, i: int) -> Observed:
        x, y = sample(), sample()
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(model, [x, y])
        loss_of(first).backward()
        return finish(loss_of(second), x=x, y=y)

    return Case(Net(), step)


@case
def batched_gradients() -> Case:
    """Backward runs under ``vmap``, which refuses random operators."""

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        out = model(x).mean((1, 2))
        return {
            "rows": torch.autograd.grad(
                out, x, torch.eye(len(x), device=x.device)[:2], is_grads_batched=True
            )[0]
        }

    return Case(Net(noisy), step)


@case
def flops_counted_around_the_step() -> Case:
    inner = standard(Net(noisy))

    def step(model: nn.Module, i: int) -> Observed:
        with FlopCounterMode(display=False):
            return inner.step(model, i)

    return Case(inner.model, step)


@case
def backward_in_inference_mode() -> Case:
    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        with torch.inference_mode():
            return {"x.grad": torch.autograd.grad(loss, x)[0]}

    return Case(Net(noisy), step)


@case
def anomaly_detection() -> Case:
    return standard(Net(noisy), during_forward=lambda: torch.autograd.set_detect_anomaly(True))


@case
def copied_while_a_graph_is_alive() -> Case:
    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        with torch.no_grad():
            target = copy.deepcopy(model)(x)
        return {**finish(loss, x=x), "target": target}

    return Case(Net(noisy), step)


@case
def scripted_activation() -> Case:
    unit = torch.jit.CompilationUnit("def gate(x):\n    return x * torch.sigmoid(1.7 * x) + 1\n")
    return standard(Net(lambda b, x: x + b.mlp(unit.gate(x))))


@case
def tensor_subclass_as_input() -> Case:
    class Tagged(Tensor):
        pass

    def route(blocks: nn.ModuleList, x: Tensor) -> Tensor:
        return chain(blocks, x.as_subclass(Tagged)).as_subclass(Tensor)

    return standard(Net(route=route))


@case
def empty_and_scalar_tensors() -> Case:
    def body(b: Block, x: Tensor) -> Tensor:
        nothing = b.mlp(x[:, :0]).sum()
        scale = torch.tensor(0.5, dtype=torch.float64)
        return x + b.mlp(torch.cat([x, x[:, :0]], 1) * scale) + nothing

    return standard(Net(body))


@case
def overflow_and_not_a_number() -> Case:
    def body(b: Block, x: Tensor) -> Tensor:
        broken = (x.detach().log() / 0).nan_to_num(0.5, 0.25, -0.25)
        return x + b.mlp(x * broken)

    return standard(Net(body))
