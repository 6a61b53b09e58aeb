"""An `autograd.Function` is replayed as one operation, and gets back what it saved."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recoup
from support import devices, hazards
from support.hazards import DEPTH, DIM, Net, loss_of, sample
from support.hazards.opaque_kernels import NumpyTanh
from support.training import differences, train

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.skipif(torch.__version__ < "2.8", reason="Functions are not replayed"),
]
gain = {"value": 1.0}


class Scaled(torch.Tensor):
    """Stands for a quarter of its stored values in a product."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.matmul:
            return func(*(a.as_subclass(torch.Tensor) / 4 if type(a) is cls else a for a in args))
        return super().__torch_function__(func, types, args, kwargs)


class QuantisedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return torch.matmul(x, weight.mT) * getattr(weight, "scale", 1.0)

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        return torch.matmul(grad, weight) * getattr(weight, "scale", 1.0), None


class Normalise(torch.autograd.Function):
    """Like an attention kernel, it saves something that it does not return."""

    @staticmethod
    def forward(x):
        scale = x.square().mean(-1, keepdim=True).rsqrt()
        return x * scale, scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0]


def function_of(forward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def backward(ctx, grad):
            return grad, None

    Kernel.forward = staticmethod(lambda ctx, x, other: forward(x, other))
    return lambda *args: Kernel.apply(*args)  # Since PyTorch 2.16, a bound one is not met.


def matrix():
    return torch.randn(DIM, DIM, device=devices.current())


def with_scale(weight):
    weight.scale = 0.25
    return weight


WEIGHTS = {
    "attribute": lambda: with_scale(nn.Parameter(matrix() / 8, False)),
    "subclass": lambda: nn.Parameter(matrix().as_subclass(Scaled), False),
    "buffer": lambda: with_scale(matrix() / 8),
}


def record_of(first, settings=None, **extras):
    torch.manual_seed(0)
    model = Net(lambda b, x: x + b.mlp(first(b, x.sin())), **extras)
    handle = None if settings is None else recoup.apply(model, **settings)
    record = train(model, lambda _: loss_of(model(sample())))
    return record | dict(model.named_buffers()), handle and handle.stats()


@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "offload"}], ids=str)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_saved_weight_keeps_its_class_and_attributes(kind, settings):
    def first(block, x):
        return QuantisedLinear.apply(x, block.frozen)

    with hazards.enlarged():
        expected, _ = record_of(first, frozen=WEIGHTS[kind])
        assert differences(record_of(first, settings, frozen=WEIGHTS[kind])[0], expected) == []


drops_out = function_of(lambda x, _: F.dropout(x, 0.3))
REPLAYED = {
    "pointer": lambda b, x: NumpyTanh.apply(x),
    "quantised": lambda b, x: QuantisedLinear.apply(x, b.frozen),
    "side_output": lambda b, x: Normalise.apply(x)[0],
    "dropout": lambda b, x: drops_out(x, None),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_function_is_replayed_and_its_block_is_not_run_again(name):
    expected, _ = record_of(REPLAYED[name], frozen=WEIGHTS["attribute"])
    record, stats = record_of(REPLAYED[name], {"policy": "full"}, frozen=WEIGHTS["attribute"])
    assert differences(record, expected) == []
    assert (stats.kept_bytes, stats.rerun_calls) == (DEPTH * sample().nbytes, 0)


def test_products_inside_a_function_count_as_replayed_flops():
    extras = {"frozen": WEIGHTS["attribute"]}
    _, stats = record_of(REPLAYED["quantised"], {"policy": "full"}, **extras)
    _, plain = record_of(lambda b, x: x @ b.frozen.T, {"policy": "full"}, **extras)
    assert stats.replay_flops == plain.replay_flops > 0


def counts_by_operator(x, counter):
    return x * counter.add_(1)


def counts_by_pointer(x, counter):
    with devices.array_of(counter) as array:
        array += 1
    return x * counter


def halves_its_input_by_pointer(x, _):
    with devices.array_of(x) as array:
        array *= 0.5
    return x + 1


@pytest.mark.parametrize(
    "deed", [counts_by_operator, counts_by_pointer, halves_its_input_by_pointer]
)
@pytest.mark.parametrize("is_hidden", [False, True], ids=["passed", "hidden"])
def test_function_with_an_effect_has_it_once(deed, is_hidden):
    apply = function_of(lambda x, other: deed(x, other.counter if is_hidden else other))

    def first(block, x):
        holder = type("Holder", (), {"counter": block.counter})()
        return apply(x, holder if is_hidden else block.counter) + x

    expected, _ = record_of(first, counter=lambda: torch.zeros(1))
    record, _ = record_of(first, {"policy": "full"}, counter=lambda: torch.zeros(1))
    assert differences(record, expected) == []


def test_function_that_reads_a_value_through_a_global_is_exact():
    stash = []
    apply = function_of(lambda x, _: x * stash[-1])

    def first(block, x):
        stash[:] = [x.detach().cos()]
        return apply(x, None)

    assert differences(record_of(first, {"policy": "full"})[0], record_of(first)[0]) == []


def test_function_that_depends_on_what_has_changed_is_an_error_in_any_step(monkeypatch):
    apply = function_of(lambda x, _: x * gain["value"])
    model = Net(lambda b, x: x + b.mlp(apply(x, None)))
    recoup.apply(model, policy="full")
    train(model, lambda _: loss_of(model(sample())))
    loss = loss_of(model(sample()))
    monkeypatch.setitem(gain, "value", 0.5)
    with pytest.raises(recoup.RecoupError, match="other values"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
def test_function_that_initialises_itself_in_its_first_call_does_so():
    def scaled(x, scale):
        if not hasattr(scale, "is_ready"):
            scale.is_ready = True
            scale.data.copy_(x.abs().max())
        return x / scale

    apply = function_of(scaled)
    extras = {"scale": lambda: nn.Parameter(torch.ones(()), False)}
    expected, _ = record_of(lambda b, x: apply(x, b.scale), **extras)
    record, _ = record_of(lambda b, x: apply(x, b.scale), {"policy": "full"}, **extras)
    assert differences(record, expected) == []


def test_hooks_of_the_blocks_own_see_what_a_function_saves():
    def first(block, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
            return NumpyTanh.apply(x)

    assert differences(record_of(first, {"policy": "full"})[0], record_of(first)[0]) == []


def test_function_that_is_defined_in_each_call_is_not_kept():
    masks = []

    def first(block, x):
        mask = torch.ones_like(x)
        masks.append(weakref.ref(mask))
        return function_of(lambda x, _: x * mask)(x, None)

    model = Net(lambda b, x: x + b.mlp(first(b, x)))
    recoup.apply(model, policy="full")
    train(model, lambda _: loss_of(model(sample())))
    gc.collect()
    assert [mask for mask in masks if mask() is not None] == []


@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "full"}], ids=str)
def test_function_that_cannot_be_replayed_may_read_the_blocks_argument(settings):
    apply = function_of(lambda x, block: x * block.norm.weight)

    def record(settings):
        torch.manual_seed(0)
        model = Net(lambda b, x: x + b.mlp(apply(x, b)))
        if settings is not None:
            recoup.apply(model, **settings)
        return train(model, lambda _: loss_of(model(sample())))

    assert differences(record(settings), record(None)) == []
