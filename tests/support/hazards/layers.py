"""PyTorch's own layers and tools with state, randomness or unusual tensors."""

from __future__ import annotations

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations

from .. import devices
from .parts import BATCH, DIM, HEADS, TOKENS, Block, Net, finish, loss_of, sample, standard
from .registry import Case, Observed, case


def through(make_layer, call=lambda layer, x: layer(x)) -> Case:
    return standard(Net(lambda b, x: x + b.mlp(call(b.layer, x)), layer=make_layer))


def applying(function) -> Case:
    return standard(Net(lambda b, x: x + b.mlp(function(b.norm(x)))))


@case
def spectral_norm() -> Case:
    """Each forward writes to its buffers with ``out=``."""
    return through(lambda: parametrizations.spectral_norm(nn.Linear(DIM, DIM)))


@case
def embedding_with_max_norm() -> Case:
    """The look-up rescales rows of its weight."""
    return through(
        lambda: nn.Embedding(DIM, DIM, max_norm=1.0), lambda layer, x: x + layer(x.argmax(-1))
    )


@case
def instance_norm_stats() -> Case:
    return through(lambda: nn.InstanceNorm1d(TOKENS, affine=True, track_running_stats=True))


@case
def fake_quantisation() -> Case:
    return through(FusedMovingAvgObsFakeQuantize)


@case
def recurrent_layer() -> Case:
    return through(
        lambda: nn.LSTM(DIM, DIM, batch_first=True),
        lambda layer, x: x + layer(x[:, :4])[0][:, -1:],
    )


@case
def attention_with_dropout() -> Case:
    return through(
        lambda: nn.MultiheadAttention(DIM, HEADS, 0.1, batch_first=True),
        lambda layer, x: x + layer(x[:, :1], x, x, need_weights=False)[0],
    )


@case
def channels_last() -> Case:
    def call(layer: nn.Module, x: Tensor) -> Tensor:
        image = x.view(BATCH, 16, 8, DIM).permute(0, 3, 1, 2)
        return layer(image).permute(0, 2, 3, 1).flatten(1, 2)

    return through(lambda: nn.Sequential(nn.Conv2d(DIM, DIM, 1), nn.GroupNorm(4, DIM)), call)


@case
def routed_experts() -> Case:
    def call(experts: nn.ModuleList, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = tokens[:, :3].softmax(-1).topk(1)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):  # The last gets no token.
            rows, _ = torch.where(chosen == number)
            out.index_add_(0, rows, expert(tokens[rows]) * weights[rows])
        return out.view_as(x)

    return through(lambda: nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(4)), call)


@case
def random_activations() -> Case:
    """``rrelu`` fills a tensor that autograd has saved already."""
    return applying(lambda x: F.gumbel_softmax(F.rrelu(F.dropout1d(x), training=True)))


@case
def reseeding_inside_block() -> Case:
    def noisy(x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
            (torch.cuda if x.is_cuda else torch.default_generator).manual_seed(5)
            x = F.dropout(x, 0.2)
        return F.dropout(x, 0.2)

    return applying(noisy)


@case
def numpy_generator() -> Case:
    generator = np.random.default_rng(0)
    return applying(lambda x: x * torch.from_numpy(generator.random(DIM, np.float32)).to(x.device))


@case
def sparse_operand() -> Case:
    matrix = torch.eye(DIM, device=devices.current()).roll(1, 0).to_sparse()
    return applying(lambda x: torch.sparse.mm(matrix, x.flatten(0, 1).T).T.view_as(x))


@case
def nested_tensor() -> Case:
    def ragged(x: Tensor) -> Tensor:
        offsets = torch.tensor([0, 100, BATCH * TOKENS], device=x.device)
        nested = torch.nested.nested_tensor_from_jagged(x.flatten(0, 1), offsets)
        return nested.sin().values().view_as(x)

    return applying(ragged)


@case
def shapes_worked_out_on_the_meta_device() -> Case:
    def scaled(x: Tensor) -> Tensor:
        ghost = torch.rand(x.shape, device="meta", requires_grad=True)
        return x / (ghost.sin() + x.detach().to("meta")).mul_(2).sum(-1).numel() ** 0.5

    return applying(scaled)


@case
def fourier_layer() -> Case:
    return applying(lambda x: torch.fft.irfft(torch.fft.rfft(x).conj().square()) / DIM)


@case
def tensor_given_other_memory() -> Case:
    def rebind(x: Tensor) -> Tensor:
        first, second = x.detach() * 2, x.detach().cos()
        before = x + first
        first.set_(second)
        second.data = x.detach() + 1
        return before * first + copy.deepcopy(second)

    return applying(rebind)


@case
def work_on_another_thread() -> Case:
    """The thread has neither the hooks nor the mode."""

    def offloaded(x: Tensor) -> Tensor:
        h = x * 2
        early = (h + 1).sin()
        with ThreadPoolExecutor(1) as pool:
            return early + pool.submit(lambda: h.mul_(0.5).cos()).result()

    return applying(offloaded)


@case
def vmap_inside_block() -> Case:
    return applying(torch.vmap(lambda x: x.sin() @ x[:DIM] / DIM))


@case
def functional_gradient_inside_block() -> Case:
    """``torch.func.grad`` refuses to run under saved-tensor hooks."""
    return applying(torch.func.grad(lambda x: x.sin().square().sum()))


@case
def forward_mode_derivative() -> Case:
    """Consistency and mean-flow losses differentiate a directional derivative."""

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        with forward_ad.dual_level():
            out, slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x))))
            return finish(loss_of(out + slope), x=x)

    return Case(Net(), step)


@case
def inference_tensor_read() -> Case:
    """It has no version counter."""
    with torch.inference_mode():
        table = torch.randn(TOKENS, DIM, device=devices.current())
    return applying(lambda x: x + table)


@case
def hooks_inside_block() -> Case:
    def rounded(x: Tensor) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.bfloat16, Tensor.float):
            return x.sin()

    return applying(rounded)


@case
def function_marks_input_dirty() -> Case:
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            with devices.array_of(x) as array:
                array *= 2
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, grad: Tensor) -> Tensor:
            return 2 * grad

    return applying(lambda x: (x + 1).sin() + Double.apply(x))


@case
def backward_in_two_parts() -> Case:
    """Input gradients first and weight gradients later, as zero-bubble pipelines do."""
    net = Net()

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        loss.backward(inputs=[x], retain_graph=True)
        loss.backward(inputs=list(net.parameters()))
        return {"x.grad": x.grad}

    return Case(net, step)


@case
def backward_of_an_earlier_step() -> Case:
    """Two forwards, then their backwards in the same order."""

    def step(model: nn.Module, i: int) -> Observed:
        x, y = sample(), sample()
        first, second = loss_of(model(x)), loss_of(model(y))
        first.backward()
        return finish(second + loss_of(model(x)), x=x, y=y)

    return Case(Net(), step)


@case
def failure_in_backward() -> Case:
    """Backward fails halfway through a block, and is run again on the same graph."""
    failures = []

    def fail(grad: Tensor) -> None:
        if failures:
            raise failures.pop()

    def body(b: Block, x: Tensor) -> Tensor:
        h = b.up(b.norm(x))
        h.register_hook(fail)
        return x + b.down(F.gelu(h))

    def step(model: nn.Module, i: int) -> Observed:
        x = sample()
        loss = loss_of(model(x))
        failures.append(MemoryError())
        try:
            loss.backward(retain_graph=True)
        except MemoryError:
            model.zero_grad()
        return finish(loss, x=x)

    return Case(Net(body), step)
