"""Quantised and cast weights stream like plain ones. A library that is missing skips its case."""

import copy
import types

import pytest
import torch
from torch import nn

import recoup
from recoup._pytorch.moving import is_wrapper
from recoup._weights import window
from recoup._weights.survey import parts_of
from support import devices
from support.gpu import standin
from support.hazards.weights import Int8Weight
from support.streaming import DEPTH, DIM, Block, Net, homes_of, inputs, unmanaged
from support.training import differences, train

WIDE = 4 * DIM


def replace_layers(net, make):
    for block in net.blocks:
        block.up, block.down = make(block.up), make(block.down)
    return net


def bf16():
    return Net().bfloat16()


def fp8():
    hooks = pytest.importorskip("diffusers.hooks")
    net = Net()
    for layer in (layer for block in net.blocks for layer in (block.up, block.down)):
        hooks.apply_layerwise_casting(layer, torch.float8_e4m3fn, torch.float32)
    return net


def nf4():
    bnb = pytest.importorskip("bitsandbytes")

    def make(linear):
        layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, quant_type="nf4")
        layer.load_state_dict(linear.state_dict())
        return layer.requires_grad_(False).to("cpu")

    return replace_layers(Net(), make)


def int8():
    bnb = pytest.importorskip("bitsandbytes")

    def make(linear):
        layer = bnb.nn.Linear8bitLt(linear.in_features, linear.out_features, has_fp16_weights=False)
        layer.load_state_dict(linear.state_dict())
        return layer.requires_grad_(False).to("cpu")

    return replace_layers(Net(), make)


def quanto(kind="qint8", dtype=torch.float32):
    library = pytest.importorskip("optimum.quanto")
    net = Net().to(dtype)
    library.quantize(net, weights=getattr(library, kind), include=["*.up", "*.down"])
    library.freeze(net)
    for name, parameter in net.named_parameters():
        parameter.requires_grad_("adapter" in name)
    return net


def torchao():
    library = pytest.importorskip("torchao.quantization")
    net = Net()
    library.quantize_(
        net, library.Int8WeightOnlyConfig(), lambda _, name: name.endswith((".up", ".down"))
    )
    return net


def gguf():
    library = pytest.importorskip("gguf")
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")
    kind = library.GGMLQuantizationType.Q8_0

    def make(linear):
        layer = utils.GGUFLinear(linear.in_features, linear.out_features, True, torch.float32)
        codes = torch.from_numpy(library.quantize(linear.weight.numpy(), kind)).clone()
        layer.weight, layer.bias = utils.GGUFParameter(codes, quant_type=kind), linear.bias
        return layer

    return replace_layers(Net(), make)


def own_subclass():
    def make(linear):
        codes = (linear.weight * 1024).to(devices.current(), torch.int8)
        linear.weight = nn.Parameter(Int8Weight(codes), requires_grad=False)
        return linear

    return replace_layers(Net(), make)


#: With the least bytes that each streams for an element of a weight.
BASES = {bf16: 2, fp8: 1, nf4: 0.5, int8: 1, quanto: 1, torchao: 1, gguf: 1, own_subclass: 1}


def record_of(model):
    dtype = model.blocks[0].norm.weight.dtype
    return train(model, lambda step: model(inputs(step, 4).to(dtype)).float().square().mean())


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.parametrize("base", BASES, ids=lambda base: base.__name__)
def test_base_trains_exactly_through_two_slots(base, policy, place, monkeypatch):
    if standin and place.device.type == "cuda" and base in (nf4, int8):
        pytest.skip("the stand-in GPU has no values for bitsandbytes' kernels")
    made, make = [], window._Slot
    monkeypatch.setattr(window, "_Slot", lambda *args: made.append(args) or make(*args))
    expected, model = record_of(unmanaged(base)), base()
    handle = place.apply(model, policy=policy)
    assert differences(record_of(model), expected) == []
    assert handle.stats().streamed_bytes >= (2 * DEPTH - 2) * 2 * DIM * WIDE * BASES[base]
    assert len(made) == 2
    if base not in (fp8, gguf, quanto, own_subclass):  # Those cannot be copied in any case.
        assert differences(record_of(copy.deepcopy(model)), record_of(model)) == []


@pytest.mark.parametrize("base", [nf4, quanto], ids=lambda base: base.__name__)
def test_quantised_products_are_replayed_and_counted_like_plain_ones(base, monkeypatch):
    # The first block's products need no gradient, and its adapter saves their result.
    monkeypatch.setattr(Block, "forward", lambda b, x: x + b.adapter(b.down(b.up(x).sin())))

    def stats_of(model):
        handle = recoup.apply(model, policy="full")
        train(model, lambda step: model(inputs(step).detach()).square().mean())
        return handle.stats()

    found, expected = stats_of(base()), stats_of(Net())
    assert (found.rerun_calls, found.replay_flops) == (0, expected.replay_flops)


@pytest.mark.parametrize(
    "base", [fp8, quanto, torchao, gguf, own_subclass], ids=lambda b: b.__name__
)
def test_layer_of_a_base_can_be_called_outside_its_block(base, gpu_place):
    def run(model):
        record_of(model)
        return train(model, lambda step: model(model.blocks[1].up(inputs(step))[:, :DIM]).sum())

    model = base()
    gpu_place.apply(model)
    assert differences(run(model), run(unmanaged(base))) == []


@pytest.mark.standin
def test_layerwise_casting_waits_once_for_each_block(pinned):
    def waits_of(model):
        pinned.apply(model)
        record_of(model)
        x = inputs()
        with torch.no_grad(), standin.counting() as counted:
            model(x)
        return counted["syncs_stream"]

    assert waits_of(fp8()) == waits_of(Net()) == DEPTH


class Repacking(nn.Linear):
    """Lays its weight out differently for each kind of device, as quanto's 4-bit weights are."""

    def _apply(self, convert):
        was_cuda = self.weight.is_cuda
        super()._apply(convert)
        if self.weight.is_cuda != was_cuda:
            self.weight.data = self.weight.data.flip(0)
        return self

    def forward(self, x):
        return super().forward(x).flip(-1) if self.weight.is_cuda else super().forward(x)


def test_quanto_packs_four_bits_as_without_recoup(gpu_place, monkeypatch):
    def unpack(codes, _):  # In place of an extension that quanto would compile with nvcc.
        return torch.cat([codes & 15, codes >> 4])

    for kind in ("cpp", "cuda"):
        module = pytest.importorskip(f"optimum.quanto.library.extensions.{kind}")
        monkeypatch.setattr(module.ext, "_lib", types.SimpleNamespace(unpack=unpack))

    def packed(model):
        weights = [layer.weight for block in model.blocks for layer in (block.up, block.down)]
        parts = [part for weight in weights for part in parts_of(weight) if not is_wrapper(part)]
        return [type(weight).__name__ for weight in weights], dict(enumerate(parts))

    model, plain = quanto("qint4", torch.bfloat16), unmanaged(quanto, "qint4", torch.bfloat16)
    gpu_place.apply(model)
    assert len(homes_of(model)) >= 2 * DEPTH
    assert packed(model)[0] == packed(plain)[0]
    assert differences(packed(model)[1], packed(plain)[1]) == []
    assert differences(record_of(model), record_of(plain)) == []


def test_weights_are_packed_as_for_the_device(gpu_place):
    def repacking():
        net = Net()
        for block in net.blocks:
            block.up.__class__ = Repacking
        return net

    model = repacking()
    gpu_place.apply(model)
    assert differences(record_of(model), record_of(unmanaged(repacking))) == []
    assert len(homes_of(model)) == 2 * DEPTH
