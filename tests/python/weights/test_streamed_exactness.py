"""Streamed weights change no bit of training."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import recoup
from recoup._weights.fingerprints import Fingerprints
from support import hazards, zoo
from support.gpu import expecting_problems, skip_on_standin, standin
from support.streaming import (
    BLOCK_BYTES,
    DEPTH,
    DIM,
    GPU_PLACES,
    Block,
    Net,
    homes_of,
    inputs,
    is_resident,
    loss_of,
    place_named,
    record_of,
    unmanaged,
)
from support.training import Training, differences, plain_record, train


def in_turn(names):
    """Each runs in one of the places, and with `--sweep` in all."""
    places = ("cpu", *GPU_PLACES)
    for number, name in enumerate(names):
        for turn, where in enumerate(places):
            marks = [pytest.mark.sweep] * (number % len(places) != turn)
            yield pytest.param(name, where, marks=marks + [pytest.mark.gpu] * (where != "cpu"))


@pytest.mark.parametrize(("name", "where"), list(in_turn(zoo.MODELS)))
def test_zoo_trains_exactly(name, where):
    with place_named(where) as place:
        expected = plain_record(name, "lora_dropout", place.device)
        training = Training(name, "lora_dropout", place.device)
        handle = place.apply(training.model, budget="min")
        assert differences(training.train(), expected) == []
        assert handle.stats().streamed_bytes > 0


def freeze_matrices(model):
    for block in model.blocks:
        for parameter in block.parameters():
            if not nn.parameter.is_lazy(parameter) and parameter.ndim > 1:
                parameter.requires_grad_(False)


@pytest.mark.parametrize(("name", "where"), list(in_turn(hazards.CASES)))
def test_hazard_with_frozen_matrices_trains_as_it_does_with_them_kept(name, where):
    def run(weights):
        def prepare(model):
            freeze_matrices(model)
            place.apply(model, weights=weights, budget="min")

        with place_named(where) as place, warnings.catch_warnings():
            if name in ("recurrent_layer", "sparse_operand"):
                skip_on_standin(place.device, "cuDNN's RNNs and cuSPARSE")
            warnings.filterwarnings("ignore", ".*are moved by something other")
            return hazards.train(name, prepare)

    kept, streamed = run("keep"), run("stream")
    if kept.error:  # It cannot do without those gradients, or is one of those that fail loudly.
        assert streamed.error.partition("Error")[0] == kept.error.partition("Error")[0]
    else:
        assert hazards.differences_between(kept, streamed) == []


@pytest.mark.parametrize("policy", ["auto", "none", "full", "offload"])
def test_each_block_comes_twice_but_the_last_two(place, policy):
    if policy == "offload" and "offload" in place.settings:
        pytest.skip("offload=False leaves nowhere to offload to")
    model, peaks = Net(), []
    handle = place.apply(model, policy=policy)
    assert differences(record_of(model, peaks=peaks), record_of(unmanaged())) == []
    assert handle.stats().streamed_bytes == (2 * DEPTH - 2) * BLOCK_BYTES
    assert peaks[-1] < 2 * BLOCK_BYTES  # No slot was added to the two.


def fetched_bytes(model):
    window = recoup.handle_of(model)._installed.weights.weights.window
    return window.native.describe()["fetched_bytes"]


def test_forward_without_gradients_streams_too(place):
    model, plain = Net(), unmanaged()
    place.apply(model)
    record_of(model, 1), record_of(plain, 1)
    for mode in (torch.inference_mode, torch.no_grad):
        before = fetched_bytes(model)
        with mode():
            assert torch.equal(model(inputs()), plain(inputs()))
        assert fetched_bytes(model) - before == DEPTH * BLOCK_BYTES
    assert differences(record_of(model), record_of(plain)) == []


@pytest.mark.standin
def test_ignoring_the_waits_is_a_race(pinned):
    model = Net()
    pinned.apply(model, policy="none", verify="never")
    record_of(model)
    with expecting_problems() as found, standin.ignoring_waits():
        loss_of(model).item()
    assert found


class Remembering(Block):
    """Keeps a view of its weight where nothing can find it, and uses it in backward."""

    def forward(self, x):
        view = self.up.weight[:DIM]
        y = super().forward(x)
        y.register_hook(lambda gradient: gradient @ view)
        return y


def test_view_that_outlives_its_call_shows_its_weight(place):
    model = Net(Remembering)
    place.apply(model)
    assert differences(record_of(model), record_of(unmanaged(Net, Remembering))) == []


class OnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.tensors = (None, weight.view(-1, 1))
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.tensors[1].view(-1, DIM), None


class WithFunction(Block):
    def forward(self, x):
        return x + self.down(OnContext.apply(self.norm(x), self.up.weight).sin()) + self.adapter(x)


@pytest.mark.parametrize("policy", ["none", "full"])
def test_view_that_a_function_keeps_comes_and_goes_with_its_weight(place, policy):
    model, peaks = Net(WithFunction), []
    place.apply(model, policy=policy)
    assert differences(record_of(model, peaks=peaks), record_of(unmanaged(Net, WithFunction))) == []
    assert peaks[-1] < 2 * BLOCK_BYTES


class Writing(Block):
    write = None

    def forward(self, x):
        with torch.no_grad():
            type(self).write(self.up.weight)
        return super().forward(x)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(0.9),
        lambda weight: weight.data.mul_(0.9),
        lambda weight: setattr(weight, "data", weight * 0.9),
    ],
    ids=["in_place", "through_data", "replaced"],
)
def test_weight_that_its_block_writes_to_keeps_what_was_written(place, write, monkeypatch):
    monkeypatch.setattr(Writing, "write", write)
    model, plain = Net(Writing), unmanaged(Net, Writing)
    handle = place.apply(model)
    assert differences(record_of(model), record_of(plain)) == []
    assert differences(model.state_dict(), plain.state_dict()) == []
    assert handle.stats().streamed_bytes == (DEPTH - 1) * BLOCK_BYTES  # The other matrix.


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_write_through_data_in_a_later_call_is_kept(place, mode):
    def merge(layer, _):
        layer.weight.data.mul_(0.5)

    model, plain = Net(), unmanaged()
    place.apply(model)
    for net in (model, plain):
        with mode():
            net(inputs()), net(inputs())
            with net.blocks[2].up.register_forward_pre_hook(merge):
                net(inputs())
    assert differences(model.state_dict(), plain.state_dict()) == []
    assert differences(record_of(model), record_of(plain)) == []


@pytest.mark.parametrize("through", ["data", "earlier data", "data of the state"])
@pytest.mark.parametrize("block", [2, 1, 3], ids=["own", "next", "previous"])
def test_write_by_a_hook_in_backward_is_kept(place, through, block):
    def with_average():
        net = Net()
        net.blocks[block].average = nn.Parameter(torch.zeros(DIM, DIM), requires_grad=False)
        return net

    def run(model):
        record_of(model, 2)
        average = model.blocks[block].average
        held = {"earlier data": average.data, "data of the state": average.detach()}.get(through)

        def update(weight):
            alias = held if through == "earlier data" else (average if held is None else held).data
            alias[:2].lerp_(weight.detach(), 0.1)

        model.blocks[2].adapter[0].weight.register_post_accumulate_grad_hook(update)
        return record_of(model) | model.state_dict()

    model = with_average()
    place.apply(model)
    # A write to the next block races with its early copy, which is then made again.
    with expecting_problems() if block == 1 else contextlib.nullcontext():
        assert differences(run(model), run(unmanaged(with_average))) == []


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("block", [0, 2, DEPTH - 1])
def test_write_that_no_version_counts_is_kept(place, block, when, slots):
    def run(model):
        record_of(model, 2)
        layer = model.blocks[block].up

        def write(*_):  # As a kernel that is given the address would.
            torch.empty(0, device=place.device).set_(layer.weight.untyped_storage())[:9].fill_(0.5)

        register = {"forward": layer.register_forward_pre_hook}
        with register.get(when, layer.register_full_backward_hook)(write):
            record_of(model, 1)
        return model.state_dict() | record_of(model, 2)

    model = Net()
    place.apply(model, **({"budget": "min"} if slots == 1 else {"policy": "none"}))
    assert differences(run(model), run(unmanaged())) == []
    assert len(homes_of(model)) == 2 * DEPTH - 1


def test_write_to_a_home_that_no_version_counts_does_not_stop_streaming(pinned):
    def run(model):
        record_of(model, 2)
        storage = model.blocks[2].up.weight.untyped_storage()
        torch.empty(0, device=pinned.device).set_(storage).mul_(0.5)
        return record_of(model)

    model = Net()
    pinned.apply(model)
    assert differences(run(model), run(unmanaged())) == []
    assert len(homes_of(model)) == 2 * DEPTH


def test_checksums_are_read_only_once_the_next_block_is_queued(pinned, monkeypatch):
    model, events, read = Net(), [], Fingerprints.read
    pinned.apply(model, policy="none")
    record_of(model, 2)
    for block in model.blocks:
        block.down.register_forward_hook(lambda *_: events.append("block"))
    monkeypatch.setattr(Fingerprints, "read", lambda f: (r := read(f), r and events.append(f))[0])
    with torch.no_grad():
        model(inputs())
    firsts = [e for i, e in enumerate(events) if e == "block" or e not in events[:i]]
    order = "".join("b" if event == "block" else "r" for event in firsts)
    assert order == "b" + "br" * (DEPTH - 1) + "r"


def test_one_kernel_checks_all_weights_of_a_block(pinned, monkeypatch):
    model, counts, take_sums = Net(), [], Fingerprints._sum
    pinned.apply(model, policy="none")
    record_of(model, 2)
    monkeypatch.setattr(Fingerprints, "_sum", lambda f, s: counts.append(len(s)) or take_sums(f, s))
    with torch.no_grad():
        model(inputs())
    assert counts == [1] * DEPTH


@pytest.mark.parametrize("change", ["two rows trade places", "two weights trade a word"])
def test_no_write_hides_in_the_sum_of_several_weights(on_gpu, change):
    """For some of these sizes, the words that move stay in their column of the joint sum."""
    for width in (29, 31, 37, 41, 43):
        for rest_words in range(128, 1024, 64):
            words, memo = torch.arange(64 * width + rest_words, device=on_gpu), {}
            first, second = words.split([64 * width, rest_words])
            spans = [(part.data_ptr(), part.nbytes) for part in (first, second)]
            before = Fingerprints(spans, words.device, memo).read()
            if change == "two rows trade places":
                first[width : 3 * width] = first[width : 3 * width].roll(width)
            else:
                first[50], second[50] = second[50].clone(), first[50].clone()
            assert Fingerprints(spans, words.device, memo).read()[0] != before[0]


class Towers(Net):
    """The parent calls the blocks' layers, under a checkpoint of its own."""

    def pair(self, first, second, x):
        return x + second.down(first.up(x.detach()).sin() * second.up(x)) + first.adapter(x)

    def forward(self, x):
        for first, second in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            x = torch.utils.checkpoint.checkpoint(self.pair, first, second, x, use_reentrant=False)
        return self.blocks[0](x)


@pytest.mark.parametrize("policy", ["none", "full"])
def test_parent_may_call_the_layers_of_blocks(place, policy):
    model = Towers()
    place.apply(model, policy=policy)
    assert differences(record_of(model), record_of(unmanaged(Towers))) == []


def test_replay_of_a_layer_that_the_parent_called_outlasts_another_pass(gpu_place):
    class Frozen(Towers):
        def pair(self, first, second, x):
            return x * second.down(first.up(x.detach()).sin()) + first.adapter(x)

    def run(model):
        def loss_at(step):
            result = model(inputs(step))
            with torch.no_grad():
                target = model(inputs(9))
            return (result - target).square().mean()

        return train(model, loss_at, 4)

    model = Frozen()
    gpu_place.apply(model, budget="min")
    assert differences(run(model), run(unmanaged(Frozen))) == []


def test_hook_that_reads_a_weight_leaves_no_copy_on_the_device(gpu_place):
    model, peaks = Net(), []
    gpu_place.apply(model)
    for block in model.blocks:
        block.register_forward_hook(lambda b, _, result: result * b.up.weight.max().item())
    record_of(model, peaks=peaks)
    assert peaks[-1] < 3 * BLOCK_BYTES


def test_models_that_share_blocks_both_stream(place):
    def build():
        base, control = Net(), Net(depth=4, seed=1)
        control.blocks[0], control.blocks[1] = base.blocks[:2]
        return nn.Sequential(control, base)

    both, plain = build(), unmanaged(build)
    control, base = (place.apply(model) for model in both)
    assert differences(record_of(both), record_of(plain)) == []
    assert [len(homes_of(model)) for model in both] == [8, 2 * DEPTH]
    control.remove()
    assert differences(record_of(both), record_of(plain)) == []
    assert base.stats().streamed_bytes >= (2 * DEPTH - 2) * BLOCK_BYTES


def test_shared_block_still_streams_after_a_move_of_a_model_that_streams_nothing(gpu_place):
    base, control = Net(), Net(depth=2, seed=1)
    control.blocks[0] = base.blocks[0]
    recoup.apply(base.cuda())
    gpu_place.apply(control)
    for _ in range(2):
        record_of(control, 1), record_of(base.cpu().cuda(), 1)
    record_of(control, 1)
    assert len(homes_of(control)) == 4


def test_average_may_be_swapped_in_between_forward_and_backward(place):
    def run(model):
        weights = [block.up.weight for block in model.blocks]
        others = [weight * 0.5 for weight in weights]

        def swap():
            for number, weight in enumerate(weights):
                others[number], weight.data = weight.data, others[number]

        def loss_at(step):
            result = model(inputs(step))
            swap()
            with torch.no_grad():
                target = model(inputs(step))
            swap()
            return (result - target).square().mean()

        return train(model, loss_at) | dict(enumerate(others))

    model = Net()
    place.apply(model)
    assert differences(run(model), run(unmanaged())) == []
    assert len(homes_of(model)) == 2 * DEPTH


@pytest.mark.parametrize("given", ["own data", "tensors", "parameters"])
@pytest.mark.parametrize("policy", ["none", "full"])
def test_functional_call_may_come_between_forward_and_backward(place, given, policy):
    def run(model):
        others = dict((model if given == "own data" else unmanaged(seed=1)).named_parameters())
        others = {name: p if given == "parameters" else p.detach() for name, p in others.items()}

        def loss_at(step):
            result = model(inputs(step))
            with torch.no_grad():
                target = torch.func.functional_call(model, others, inputs(step + 1))
            return (result - target).square().mean()

        return train(model, loss_at)

    model = Net()
    place.apply(model, policy=policy)
    assert differences(run(model), run(unmanaged())) == []
    assert len(homes_of(model)) == 2 * DEPTH


def with_jvp(model, x, direction):
    return torch.func.jvp(model, (x,), (direction,))


def with_duals(model, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction)))


def with_vmap(model, x, direction):
    return torch.vmap(model)(torch.stack([x, direction]))


def with_jvp_of_vmap(model, x, direction):
    return with_jvp(torch.vmap(model), x, direction)


def with_vmap_of_jvp(model, x, direction):
    return torch.vmap(functools.partial(with_jvp, model))(x, direction)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "transform", [with_jvp, with_duals, with_vmap, with_jvp_of_vmap, with_vmap_of_jvp]
)
def test_backward_of_a_transformed_forward_has_its_weights(gpu_place, transform):
    def run(model):
        def loss_at(step):
            result, tangent = transform(model, inputs(step).detach(), inputs(9).detach())
            return (result - tangent).square().mean()

        return train(model, loss_at, 2)

    model = Net()
    gpu_place.apply(model)
    assert differences(run(model), run(unmanaged())) == []
    assert len(homes_of(model)) == 2 * DEPTH


def tied_net():
    net = Net()
    net.blocks[4].up.weight = net.blocks[1].up.weight
    net.head = nn.Linear(4 * DIM, DIM)
    net.head.weight = net.blocks[2].down.weight
    return net


def test_tied_weights_stay_on_the_device(gpu_place):
    model = tied_net()
    gpu_place.apply(model)
    assert differences(record_of(model), record_of(unmanaged(tied_net))) == []
    held = [name for name, p in model.named_parameters() if is_resident(p)]
    assert [name for name in held if name.endswith(("up.weight", "down.weight"))] == [
        "blocks.1.up.weight",
        "blocks.2.down.weight",
    ]


@pytest.mark.parametrize("order", [range(DEPTH), [5, 0, 0, 3, 1, 3]])
def test_blocks_may_be_called_without_the_model(place, order):
    def run(model):
        def loss_at(step):
            x = inputs(step)
            for number in order:
                x = model.blocks[number](x)
            return x.square().mean()

        return train(model, loss_at)

    model = Net()
    handle = place.apply(model)
    assert differences(run(model), run(unmanaged())) == []
    assert handle.stats().streamed_bytes > 0


def test_compiler_still_traces_the_data_of_a_parameter():
    model = Net(depth=2)
    recoup.apply(model, weights="stream")
    record_of(model, 1)
    weight = model.blocks[0].up.weight

    def scaled(factor):
        factor.data.add_(1)
        return weight.data * factor.data

    compiled = torch.compile(scaled, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(())), weight * 2)


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_model_trains_exactly(place, whole):
    def run(model):
        torch.compiler.reset()
        for part in [model] if whole else model.blocks:
            part.compile(backend="aot_eager")
        return record_of(model)

    model = Net(depth=4)
    handle = place.apply(model, policy="full")
    assert differences(run(model), run(unmanaged(depth=4))) == []
    assert handle.stats().streamed_bytes == 6 * BLOCK_BYTES
