"""Uses of a model that work under PyTorch's checkpoint work under recoup."""

import collections
import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

import recoup
from support.exactness import assert_exact, record_of
from support.hazards import DIM, Net, chain, loss_of, sample
from support.training import differences


@dataclasses.dataclass
class Context:
    shift: object
    parent: object = None
    children: list = dataclasses.field(default_factory=list)


class Cache(list):
    def __init__(self, layers, tensor):
        super().__init__([tensor] * layers)


class Rotary(tuple):
    def __new__(cls, cos, sin):
        return super().__new__(cls, (cos, sin))


class ReadOnly(collections.OrderedDict):
    def __init__(self, shift):
        super().__setitem__("shift", shift)
        self.shift = shift

    def __setitem__(self, key, value):
        raise TypeError("read-only")


def linked(shift):
    root = Context(shift)
    root.children.append(Context(shift, root))
    return root


def history(shift):
    return functools.reduce(lambda last, _: Context(shift, last), range(2000), None)


def peers(shift):
    contexts = [Context(shift) for _ in range(16)]
    for context in contexts:
        context.children = list(contexts)
    return contexts


ARGUMENTS = {
    "long history": (history, lambda last: last.shift + last.parent.shift),
    "links to all peers": (peers, lambda all_: all_[0].children[3].shift + all_[1].shift),
    "one list twice": (lambda s: ([s],) * 2, lambda two: two[1][0] * (two[0] is two[1])),
    "link to a parent": (linked, lambda root: root.children[0].parent.shift + root.shift),
    "list": (lambda shift: Cache(2, shift), lambda cache: cache[1]),
    "tuple": (lambda shift: Rotary(shift, shift), lambda rotary: rotary[1]),
    "dict": (ReadOnly, lambda table: table["shift"] + table.shift),
    "defaultdict": (lambda s: collections.defaultdict(int, a=s), lambda d: d["a"] + d["b"]),
    "result of max": (lambda shift: shift[None].max(0), lambda found: found.values),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_containers_reach_a_rerun_as_they_were(name):
    wrap, read = ARGUMENTS[name]

    def body(block, x, argument):
        hidden = block.up(x + read(argument))
        hidden.data_ptr()
        return x + block.down(hidden.sin())

    def build():
        return Net(body, lambda blocks, x: chain(blocks, x, wrap(torch.randn(DIM))))

    assert assert_exact(build, "cpu", {"policy": "full"}).rerun_calls > 0


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize("settings", [{}, {"policy": "full"}], ids=str)
def test_the_caller_may_write_to_a_result_that_the_checkpoint_saved(settings, device):
    def route(blocks, x):
        for block in blocks:

            def with_penalty(x, block=block):
                return (y := block(x)), y.square().mean()

            x, penalty = checkpoint(with_penalty, x, use_reentrant=False)
            x += penalty
        return x

    assert_exact(lambda: Net(route=route), device, settings)


def test_parameters_can_be_swapped_after_a_step():
    model = Net()
    recoup.apply(model)
    loss_of(model(sample())).backward()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model(sample().double()).dtype == torch.float64


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh()) for _ in range(3)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_managed_model_can_be_scripted_and_stays_managed():
    model, x = layers(), sample()
    handle = recoup.apply(model, policy="full")
    assert torch.equal(torch.jit.script(model)(x), model(x))
    loss_of(model(x)).backward()
    assert all(block.recomputed_bytes for block in handle.stats().blocks)


def test_a_replica_for_data_parallel_computes_with_its_own_weights():
    model = layers()
    recoup.apply(model)
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        for name, child in module.named_children():
            setattr(replica, name, replicas[child])
        for name, parameter in module.named_parameters(recurse=False):
            setattr(replica, name, parameter * 0)
    assert not replicas[model](sample()).any()


def test_an_argument_that_is_passed_through_keeps_the_order_of_its_sums(device):
    def route(blocks, x):
        text = first = x.sin()
        for block in blocks:
            x, text = checkpoint(block, x, text, use_reentrant=False)
        return x * first + text

    assert_exact(lambda: Net(lambda b, x, text: (x + b.mlp(x * text), text), route), device, {})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_a_parent_leaves_the_managed_model_in_it():
    parent = nn.Sequential(model := layers())
    recoup.apply(model)
    with contextlib.suppress(Exception):
        torch.jit.script(parent)
    assert parent[0] is model


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_model_whose_first_trained_weight_is_lazy(use_reentrant):
    def build(call):
        def route(blocks, x):
            return functools.reduce(lambda x, block: call(block, x), blocks, x)

        norm = functools.partial(nn.LazyBatchNorm1d, track_running_stats=False)
        model = Net(lambda block, x: x + block.mlp(block.lazy(x)), route, lazy=norm)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = "lazy" in name
        return model

    own = functools.partial(checkpoint, use_reentrant=use_reentrant)
    assert_exact(lambda: build(own), "cpu", {})


def test_the_call_that_makes_lazy_weights_is_replayed_like_any_other(device):
    def build():
        return Net(lambda b, x: x + b.mlp(dropout(b.lazy(x))), lazy=lambda: nn.LazyLinear(DIM))

    assert assert_exact(build, device, {"policy": "full"}, steps=1).recomputed_bytes > 0


def test_buffers_stay_plain_trainings_when_a_nest_goes_back_to_torch():
    def body(block, x):
        hidden = block.up(block.statistics(x.flatten(0, 1)).view_as(x))
        hidden.data_ptr()
        return x + block.down(hidden.sin())

    def build(call):
        def each(blocks, x):
            return functools.reduce(lambda x, block: call(block, x), blocks, x)

        return Net(body, functools.partial(call, each), statistics=lambda: nn.BatchNorm1d(DIM))

    plain, _ = record_of(lambda: build(lambda function, *args: function(*args)), "cpu")
    own = functools.partial(checkpoint, use_reentrant=False)
    found, _ = record_of(lambda: build(own), "cpu", {"budget": "min"})
    assert differences(found, plain) == []


class Scaled(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.scale = Scaled.scale
        return x * ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def with_a_global(blocks, index, x):
    with mock.patch.object(Scaled, "scale", 0.5):
        return blocks[index](x)


def with_weights_fetched(blocks, index, x):
    if not hasattr(blocks, "homes"):
        blocks.homes = [block.up.requires_grad_(False).weight.clone() for block in blocks]
        blocks.slot = torch.empty_like(blocks.homes[0])
    blocks[index].up.weight.data = blocks.slot.data.copy_(blocks.homes[index])
    return blocks[index](x)


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize("settings", [{}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("function", [with_a_global, with_weights_fetched])
def test_what_the_checkpointed_function_prepares_for_its_block_is_prepared_again(
    function, use_reentrant, settings, device
):
    def body(block, x):
        return x + block.down(Scaled.apply(block.up(x)).sin())

    def route(blocks, x):
        for index in range(len(blocks)):
            x = checkpoint(function, blocks, index, x, use_reentrant=use_reentrant)
        return x

    assert_exact(lambda: Net(body, route), device, settings)


def through_sparse(x):
    return torch.sparse.mm(x.to_sparse(), torch.eye(DIM))


def through_nested(x):
    return torch.cat(torch.nested.as_nested_tensor(list(x.chunk(2))).relu().unbind())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("convert", [through_sparse, through_nested])
def test_sparse_and_nested_activations_are_made_again(convert):
    def body(block, x):
        return x + block.mlp(convert(block.statistics(x.flatten(0, 1))).view_as(x))

    def build(call):
        def route(blocks, x):
            return functools.reduce(lambda x, block: call(block, x), blocks, x)

        return Net(body, route, statistics=lambda: nn.BatchNorm1d(DIM))

    plain, _ = record_of(lambda: build(lambda block, x: block(x)), "cpu")
    own = functools.partial(checkpoint, use_reentrant=False)
    with pytest.warns(recoup.RecoupWarning, match="sparse or nested"):
        found, handle = record_of(lambda: build(own), "cpu", {"budget": "min"})
    assert differences(found, plain) == []
    assert handle.stats().rerun_calls == len(handle.stats().blocks)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_block_with_a_scripted_layer_trains_exactly():
    model = Net()
    for block in model.blocks:
        block.up = torch.jit.script(block.up)
    loss_of(model(x := sample())).backward()
    expected = [p.grad for p in model.parameters()]
    recoup.apply(model, budget="min")
    for _ in range(3):
        model.zero_grad()
        loss_of(model(x)).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=0, atol=0)
