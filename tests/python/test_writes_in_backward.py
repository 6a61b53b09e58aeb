"""A Function's backward may overwrite what it saved, as fused kernels do."""

import pytest
import torch
from torch import nn

import recoup
from support import devices

pytestmark = pytest.mark.usefixtures("on_device")

WIDTH = 64


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.linear, self.body = nn.Linear(WIDTH, WIDTH), body

    def forward(self, x):
        return self.body(self, x)


def function(forward, backward):
    """`forward` returns the result, and then what is to be saved."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            result, *saved = forward(*inputs)
            ctx.save_for_backward(*saved)
            return result

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad)

    return Kernel.apply


def through_the_other_view(ctx, grad):
    x, flat = ctx.saved_tensors
    flat.cos_()
    return x * grad


def read_twice(ctx, grad):
    ctx.saved_tensors[0].data.cos_()
    return ctx.saved_tensors[0] * grad


def of_one_storage(ctx, grad):
    q, k = ctx.saved_tensors
    assert q.untyped_storage() is k.untyped_storage()
    return k * grad, q * grad


sine = function(lambda x: (x.sin(), x), lambda ctx, g: ctx.saved_tensors[0].data.cos_() * g)
two_views = function(lambda x: (x.sin(), x, x.view(-1)), through_the_other_view)
twice = function(lambda x: (x.sin(), x), read_twice)
packed = function(lambda q, k: (q * k, q, k), of_one_storage)
straight = function(
    lambda x: (x.view_as(x), x), lambda ctx, g: ctx.saved_tensors[0].data.abs_().le_(1) * g
)


def after_another_nodes_result(block, x):
    h = block.linear(x)
    return (h * 0.5).tanh() + straight(h)


BODIES = {
    "two_views": lambda block, x: block.linear(x + 1) + two_views(x),
    "read_twice": lambda block, x: block.linear(x + 1) + twice(x),
    "packed": lambda block, x: block.linear(x + 1) + packed(*x.chunk(2, -1)).repeat(1, 2),
    "no_operation": after_another_nodes_result,
}
SETTINGS = [
    {},
    {"budget": "min"},
    {"policy": "ops"},
    {"policy": "full"},
    {"policy": "full_offload"},
]


def gradients(body, settings, step=lambda model, x: model(x).square().mean().backward()):
    torch.manual_seed(0)
    model, found = nn.Sequential(*(Block(body) for _ in range(3))).to(devices.current()), []
    handle = None if settings is None else recoup.apply(model, blocks=Block, **settings)
    for _ in range(3):
        model.zero_grad()
        step(model, torch.randn(1024, WIDTH, requires_grad=True, device=devices.current()) * 1)
        found += [parameter.grad for parameter in model.parameters()]
    if handle:
        handle.remove()
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.fixture(params=SETTINGS, ids=str)
def settings(request, tmp_path):
    return request.param | {"offload_dir": tmp_path}


@pytest.mark.parametrize("name", BODIES)
def test_it_sees_its_own_writes_and_no_replay_does(name, settings):
    assert torch.equal(gradients(BODIES[name], settings), gradients(BODIES[name], None))


def test_a_later_pass_over_a_retained_graph_does_not_see_the_write(settings):
    def body(block, x):
        h = block.linear(x)
        return sine(h), (h + 1).sin()

    def step(model, x):
        first, second = map(sum, zip(*(block(x) for block in model), strict=True))
        (first + second).mean().backward(retain_graph=True)
        second.mean().backward()

    assert torch.equal(gradients(body, settings, step), gradients(body, None, step))


def test_another_node_that_saved_the_same_tensor_does_not_see_the_write(settings):
    """Plain training would, and be wrong."""
    careful = function(lambda x: (x.sin(), x), lambda ctx, g: ctx.saved_tensors[0].cos() * g)

    def around(kernel):
        return lambda block, x: (h := block.linear(x)).square() / 10 + kernel(h)

    assert torch.equal(gradients(around(sine), settings), gradients(around(careful), None))
