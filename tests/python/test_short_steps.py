"""Where the GPU waits for the host, blocks go without a tape, and results stay what they were."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import recoup
from recoup._tape.call import Call
from recoup._tape.steadiness import Way
from support.gpu import failed_allocations, leaving_free, peak_of
from support.training import Training, differences, train

pytestmark = pytest.mark.usefixtures("on_gpu")

WIDTH, TOKENS, DEPTH, SETTLED, STEPS = 64, 1024, 6, 6, 9
INPUT_BYTES = WIDTH * TOKENS * 4
SETTINGS = {Way.KEEP: {}, Way.CHECKPOINT: {"policy": "full"}}
both_ways = pytest.mark.parametrize("way", SETTINGS, ids=lambda way: way.name)
outside = {"scale": 1.0}


def take_host_time():
    """The stand-in's clock moves only with launches, so a few stand for the host's work."""
    for _ in range(5):
        torch.zeros(1, device="cuda")
    return contextlib.nullcontext()


def apply(model, **settings):
    return recoup.apply(model, contexts=[take_host_time], **settings)


@pytest.fixture
def ways(monkeypatch):
    """Of all calls so far."""
    found, finish = [], Call.finish

    def noting(call, results):
        found.append(call.way)
        finish(call, results)

    monkeypatch.setattr(Call, "finish", noting)
    outside["scale"] = 1.0
    return found


def inputs(tokens=TOKENS):
    return torch.randn(tokens, WIDTH, device="cuda", requires_grad=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(3))
        self.adapter = nn.Linear(WIDTH, WIDTH)
        self.scale, self.extra = 1.0, nn.Identity()

    def forward(self, x, *_):
        h = x
        for layer in self.layers:
            h = F.gelu(layer(h) * self.scale * outside["scale"])
        return x + self.extra(F.dropout(self.adapter(h), 0.25)).tanh()


class Model(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.call = call
        self.cuda()

    def forward(self, x, *rest):
        for block in self.blocks:
            x = self.call(block, x, *rest)
        return x

    def loss(self, _step=0, *rest, tokens=TOKENS):
        return self(inputs(tokens), *rest).square().mean()


def checkpointed():
    return Model(functools.partial(checkpoint, use_reentrant=False))


def plain():
    return Model(lambda block, *args: block(*args))


def assert_trains_alike(reference, settings, loss_of=Model.loss, prepare=lambda model: None):
    records, model = [], checkpointed()
    for each in (reference, model):
        prepare(each)
        if each is model:
            apply(model, **settings)
        record = train(each, functools.partial(loss_of, each), STEPS)
        records.append(record | dict(each.named_buffers()))
    assert differences(*records) == []
    return recoup.handle_of(model).stats()


@both_ways
def test_settled_steps_go_without_a_tape(way, ways):
    stats = assert_trains_alike(plain(), SETTINGS[way])
    assert ways[-DEPTH:] == [way] * DEPTH
    assert stats.rerun_calls == DEPTH * (way == Way.CHECKPOINT)
    held_bytes = stats.kept_bytes if way == Way.KEEP else stats.recomputed_bytes
    assert held_bytes > 5 * DEPTH * INPUT_BYTES


@pytest.mark.standin
def test_a_gpu_that_is_never_idle_keeps_its_tapes(ways):
    recoup.apply(model := checkpointed(), policy="full")
    train(model, model.loss, STEPS)
    assert set(ways) == {Way.TAPE}


def test_a_block_that_the_program_does_not_checkpoint_is_not_run_twice(ways):
    apply(model := plain(), policy="full")
    train(model, model.loss, STEPS)
    assert set(ways) == {Way.TAPE}


@pytest.mark.parametrize("offload", [False, True])
def test_a_budget_is_held_by_a_mix_of_ways(offload, ways):
    model, budget_bytes = checkpointed(), 36 * INPUT_BYTES
    apply(model, budget=f"+{budget_bytes}B", offload=offload)
    peaks = []
    for _ in range(STEPS):
        peaks.append(peak_of(lambda: model.loss().backward()))
        model.zero_grad()
    assert max(peaks[1:]) <= budget_bytes
    assert set(ways[-DEPTH:]) == {Way.KEEP, Way.CHECKPOINT}


@both_ways
@pytest.mark.parametrize(
    "name",
    [
        "wan",
        pytest.param("flux", marks=pytest.mark.sweep),
        pytest.param("sdxl_unet", marks=pytest.mark.sweep),
    ],
)
def test_real_models_have_plain_trainings_gradients(name, way, ways, gpu):
    records = []
    for is_managed in (False, True):
        training = Training(name, "lora_dropout", gpu)
        if is_managed:
            training.model.enable_gradient_checkpointing()
            apply(training.model, **SETTINGS[way])
        records.append(train(training.model, training.loss, SETTLED))
    assert differences(*records) == []
    assert way in ways


def scaled_in_forward(put, first_step):
    """As diffusers does with a LoRA's scale, which it takes out again before backward."""

    def loss_of(model, step):
        put(model, 0.5 if step >= first_step else 1.0)
        loss = model.loss()
        put(model, 1.0)
        return loss

    return loss_of


def put_in_blocks(model, scale):
    for block in model.blocks:
        block.scale = scale


@both_ways
@pytest.mark.parametrize("first_step", [0, SETTLED])
def test_a_rerun_sees_the_attributes_that_forward_saw(way, first_step, ways):
    assert_trains_alike(plain(), SETTINGS[way], scaled_in_forward(put_in_blocks, first_step))
    assert ways[-DEPTH:] == [way] * DEPTH


def test_a_block_that_depends_on_a_global_keeps_its_tape(ways):
    loss_of = scaled_in_forward(lambda _, scale: outside.update(scale=scale), 0)
    assert_trains_alike(plain(), SETTINGS[Way.CHECKPOINT], loss_of)
    assert set(ways) == {Way.TAPE}


def test_a_global_that_begins_to_change_later_is_an_error(ways):
    """PyTorch's checkpoint gives a wrong gradient there."""
    loss_of = scaled_in_forward(lambda _, scale: outside.update(scale=scale), SETTLED)
    with pytest.raises(recoup.RecoupError, match="gave other values than in forward"):
        assert_trains_alike(plain(), SETTINGS[Way.CHECKPOINT], loss_of)


@both_ways
@pytest.mark.parametrize("first_step", [0, SETTLED])
def test_batch_norm_counts_each_batch_once(way, first_step, ways):
    def loss_of(model, step):
        if step == first_step:
            model.blocks[2].extra = nn.BatchNorm1d(WIDTH, affine=False).cuda()
        return model.loss()

    assert_trains_alike(plain(), SETTINGS[way], loss_of)
    assert way in ways


class Tally:
    count = 0


def test_an_object_among_the_arguments_is_changed_once(ways):
    def count(*_):
        tally.count += 1

    def loss_of(model, step):
        return model.loss(step, tally)

    def watch(model):
        for block in model.blocks:
            block.adapter.register_forward_pre_hook(count)

    tally = Tally()
    assert_trains_alike(plain(), SETTINGS[Way.CHECKPOINT], loss_of, watch)
    assert tally.count == 2 * STEPS * DEPTH


def swap_after_forward(model, step, exchange):
    """A block swapper in the model's own loop, which brings the weights back for backward."""
    loss = model.loss()
    if step >= SETTLED:
        exchange(model.blocks[0], model.blocks[1])
    return loss


def exchange_memory(first, second):
    """Both get their own values in the other's memory."""
    for a, b in zip(first.layers.parameters(), second.layers.parameters(), strict=True):
        values = a.data.clone()
        a.data.copy_(b.data)
        b.data.copy_(values)
        a.data, b.data = b.data, a.data


@both_ways
@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
def test_a_swapper_may_begin_after_the_tape_has_gone(way, ways):
    loss_of = functools.partial(swap_after_forward, exchange=exchange_memory)
    assert_trains_alike(checkpointed(), SETTINGS[way], loss_of)
    assert ways[SETTLED * DEPTH :][:2] == [way, way]


@both_ways
@pytest.mark.parametrize("layer", range(3))
def test_a_weight_that_is_overwritten_before_backward_is_an_error(way, layer, ways):
    def overwrite(first, second):
        first.layers[layer].weight.data.copy_(second.layers[layer].weight.data)

    apply(model := checkpointed(), **SETTINGS[way])
    with pytest.raises(recoup.RecoupError, match=r"blocks\.0"):
        train(model, lambda step: swap_after_forward(model, step, overwrite), SETTLED + 1)
    assert ways[-1] == way


def test_a_weight_that_backward_does_not_need_may_change(ways):
    def add_averages(model):
        for block in model.blocks:
            block.average = nn.Parameter(block.adapter.weight.detach().clone(), False)

    def loss_of(model, step):
        loss = model.loss()
        for block in model.blocks:
            block.average.data.add_(1)
        return loss

    assert_trains_alike(plain(), {}, loss_of, add_averages)
    assert ways[-1] == Way.KEEP


def test_a_write_to_a_kept_tensor_is_made_good_by_a_rerun(ways):
    """PyTorch's checkpoint keeps none of them, so it allows that."""
    made = []

    def loss_of(model, step):
        loss = model.loss()
        with torch.no_grad():
            for tensor in made if step == STEPS - 1 else ():
                tensor.zero_()
        made.clear()
        return loss

    def watch(model):
        model.blocks[1].adapter.register_forward_pre_hook(lambda _, args: made.extend(args))

    assert assert_trains_alike(checkpointed(), {}, loss_of, watch).rerun_calls == 1
    assert ways[-1] == Way.KEEP


@pytest.mark.parametrize("where", ["block", "loss"])
def test_kept_blocks_give_way_when_memory_runs_out(where, ways):
    stack, failures = contextlib.ExitStack(), failed_allocations()

    def fill_the_device(model, step, place):
        if place == where and step == STEPS - 1 and recoup.handle_of(model) and not is_full:
            is_full.append(stack.enter_context(leaving_free(INPUT_BYTES // 2)))

    def loss_of(model, step):
        now[:] = model, step
        result = model(inputs())
        fill_the_device(model, step, "loss")
        loss = result.square().mean()
        stack.close()
        return loss

    def watch(model):
        model.blocks[-1].adapter.register_forward_pre_hook(
            lambda *_: fill_the_device(*now, "block")
        )

    now, is_full = [], []
    stats = assert_trains_alike(plain(), {}, loss_of, watch)
    assert ways[-DEPTH:] == [Way.KEEP] * DEPTH
    assert failed_allocations() > failures
    assert stats.rerun_calls > 0


@both_ways
@pytest.mark.parametrize("change", ["retained", "two passes", "larger", "dropped"])
def test_an_unusual_step_may_follow_settled_ones(way, change, ways):
    def loss_of(model, step):
        is_unusual = step == SETTLED
        loss = model.loss(tokens=TOKENS * (2 if is_unusual and change == "larger" else 1))
        if is_unusual and change == "retained":
            loss.backward(retain_graph=True)
        if is_unusual and change == "two passes":
            loss = loss + model.loss()
        if is_unusual and change == "dropped":
            del loss
            loss = model.loss()
        return loss

    assert_trains_alike(plain(), SETTINGS[way], loss_of)
    assert way in ways


@both_ways
def test_a_smaller_shape_borrows_the_plan_of_a_larger_one(way, ways):
    def loss_of(model, step):
        return model.loss(tokens=TOKENS - 8 * max(step - 1, 0))

    assert_trains_alike(plain(), SETTINGS[way], loss_of)
    assert ways[-4 * DEPTH :] == [way] * 4 * DEPTH


def test_a_larger_shape_is_measured_and_holds_the_budget(ways):
    model, budget_bytes = checkpointed(), 36 * INPUT_BYTES
    apply(model, budget=f"+{budget_bytes}B")
    for eighths in (4, 5, 3, 2, 8, 7, 6):
        loss = functools.partial(model.loss, tokens=TOKENS * eighths // 8)
        ways.clear()
        assert peak_of(lambda loss=loss: loss().backward()) <= budget_bytes
        assert eighths != 8 or set(ways) == {Way.TAPE}
        model.zero_grad()
    assert Way.TAPE not in ways


@both_ways
def test_a_block_that_draws_from_pythons_generator_draws_once(way, ways):
    class Jittering(nn.Module):
        def forward(self, x):
            return x * random.random()

    def prepare(model):
        random.seed(0)
        model.blocks[1].extra = Jittering()

    assert_trains_alike(plain(), SETTINGS[way], prepare=prepare)
    assert ways[-DEPTH:] == [way] * DEPTH


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_block_with_a_generator_of_its_own_keeps_its_tape(kind, ways):
    def prepare(model):
        ours, theirs = torch.Generator("cuda").manual_seed(0), np.random.default_rng(0)

        def add_noise(_, args):
            if kind == "torch":
                return args[0] + torch.rand(WIDTH, device="cuda", generator=ours)
            return args[0] + torch.from_numpy(theirs.random(WIDTH, np.float32)).cuda()

        model.blocks[1].extra.register_forward_pre_hook(add_noise)

    assert_trains_alike(plain(), SETTINGS[Way.CHECKPOINT], prepare=prepare)
    assert ways[-DEPTH:][:2] == [Way.CHECKPOINT, Way.TAPE]


def test_a_rerun_stops_where_pytorchs_checkpoint_does(ways, monkeypatch):
    """So a hook on a block's last layer, as distillation has, fires once."""
    monkeypatch.setattr(Block, "forward", lambda self, x: self.adapter(F.gelu(self.layers[0](x))))
    features = []

    def watch(model):
        for block in model.blocks:
            block.adapter.register_forward_hook(lambda _, __, y: features.append(y.detach()))

    def loss_of(model, step):
        loss = (model(inputs()) - torch.stack(features).mean(0)).square().mean()
        features.clear()
        return loss

    assert_trains_alike(checkpointed(), SETTINGS[Way.CHECKPOINT], loss_of, watch)
    assert ways[-1] == Way.CHECKPOINT


@pytest.mark.parametrize("is_whole", [True, False])
def test_only_the_function_of_an_inner_checkpoint_runs_twice(is_whole, ways, monkeypatch):
    def forward(self, x):
        calls.append(None)
        return checkpoint(
            work, self, x if is_whole else x * torch.ones_like(x), use_reentrant=False
        )

    calls, work, model = [], Block.forward, plain()
    expected = train(reference := plain(), reference.loss, STEPS)
    monkeypatch.setattr(Block, "forward", forward)
    apply(model, budget=f"+{30 * INPUT_BYTES}B")
    assert differences(train(model, model.loss, STEPS), expected) == []
    assert len(calls) == STEPS * DEPTH
    assert (Way.CHECKPOINT in ways) == is_whole


@pytest.mark.parametrize("flags", ["in turn", "later"])
def test_an_argument_may_switch_a_write_on(flags, ways, monkeypatch):
    def forward(self, x, counts):
        self.count.add_(1) if counts else None
        return work(self, x)

    def add_counts(model):
        for block in model.blocks:
            block.register_buffer("count", torch.zeros((), device="cuda"))

    def loss_of(model, step):
        if flags == "later":
            return model.loss(step, step >= SETTLED)
        return model.loss(step, True) + model.loss(step, False)

    work = Block.forward
    monkeypatch.setattr(Block, "forward", forward)
    assert_trains_alike(plain(), SETTINGS[Way.CHECKPOINT], loss_of, add_counts)
    assert ways[-1] == Way.TAPE


def test_a_block_that_is_shed_is_rerun_with_its_hooks_if_need_be(ways):
    def watch(model):
        for number, block in enumerate(model.blocks):
            block.register_forward_pre_hook(lambda *_, n=number: outside.update(scale=1 + n / 8))

    def loss_of(model, step):
        result = model(inputs())
        is_full = step == STEPS - 1 and recoup.handle_of(model)
        with leaving_free(INPUT_BYTES // 2) if is_full else contextlib.nullcontext():
            return result.square().mean()

    assert assert_trains_alike(checkpointed(), {}, loss_of, watch).rerun_calls > 0
    assert ways[-1] == Way.KEEP


@both_ways
@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
def test_a_swapper_in_hooks_may_be_switched_on_later(way, ways):
    def move(where, block, *_):
        for parameter in block.layers.parameters() if is_on else ():
            parameter.data = parameter.data.to(where)

    def watch(model):
        is_on.clear()
        for block in model.blocks:
            block.register_forward_pre_hook(functools.partial(move, "cuda"))
            block.register_forward_hook(functools.partial(move, "cpu"))

    def loss_of(model, step):
        is_on.extend([True] * (step == SETTLED))
        return model.loss()

    is_on = []
    assert_trains_alike(checkpointed(), SETTINGS[way], loss_of, watch)
    assert way in ways


@pytest.mark.filterwarnings("ignore:a step took")
def test_a_block_that_grows_with_the_same_inputs_is_measured_again(ways, monkeypatch):
    def forward(self, x, copies):
        wide = x.repeat(copies, 1).tanh().sin().cos()
        return x + self.adapter(wide.view(copies, -1, WIDTH).mean(0))

    monkeypatch.setattr(Block, "forward", forward)
    apply(model := checkpointed(), budget=f"+{50 * INPUT_BYTES}B", offload=False)
    for step in range(STEPS):
        loss = functools.partial(model.loss, step, 1 if step < SETTLED else 5)
        assert peak_of(lambda loss=loss: loss().backward()) <= 50 * INPUT_BYTES
        model.zero_grad()
    assert Way.KEEP in ways and ways[-1] == Way.TAPE


@both_ways
def test_streamed_weights_need_no_tape(way, ways):
    assert_trains_alike(plain(), SETTINGS[way] | {"weights": "stream"})
    assert ways[-1] == way


@pytest.mark.parametrize(
    ("way", "is_argument"), [(Way.KEEP, True), (Way.KEEP, False), (Way.CHECKPOINT, True)]
)
def test_a_write_to_a_saved_tensor_from_outside_is_an_error(way, is_argument, ways, monkeypatch):
    work, gate = Block.forward, torch.ones(WIDTH, device="cuda")
    monkeypatch.setattr(Block, "forward", lambda self, x, *_: work(self, x) * gate)
    apply(model := checkpointed(), **SETTINGS[way])
    rest = [gate] * is_argument
    train(model, lambda step: model.loss(step, *rest), SETTLED)
    loss = model.loss(0, *rest)
    gate.mul_(2)
    with pytest.raises(recoup.RecoupError, match="modified by an inplace operation"):
        loss.backward()
    assert ways[-1] == way
