"""A block with opaque kernels is run again only as the last resort, and then as in forward."""

import contextlib
import contextvars
import gc
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import recoup
from support import devices
from support.hazards import DIM, TOKENS, Block, attend, chain, loss_of, sample
from support.hazards.opaque_kernels import unlisted_tanh
from support.training import differences, train

pytestmark = pytest.mark.usefixtures("on_device")

DEPTH, STEPS = 6, 3
GAIN = contextvars.ContextVar("gain", default=1.0)
forward_context = {"gain": 1.0}


class Model(nn.Module):
    """Every block ends in an operator that recoup may not replay."""

    def __init__(self, first=lambda block, x: x, **extras):
        super().__init__()
        self.calls = 0

        def body(block, x):
            self.calls += 1
            h = block.up(block.norm(first(block, x)))
            return x + block.down(unlisted_tanh(h))

        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(body, DIM, extras) for _ in range(DEPTH))
        self.to(devices.current())

    def forward(self, x):
        return chain(self.blocks, x.clone())


def record_of(model, around=contextlib.nullcontext, peaks=None):
    random.seed(0)
    np.random.seed(0)

    def loss_at(step):
        with around():
            return loss_of(model(sample()))

    return train(model, loss_at, STEPS, peaks) | dict(model.named_buffers())


@contextlib.contextmanager
def global_gain(value):
    before, forward_context["gain"] = forward_context["gain"], value
    yield
    forward_context["gain"] = before


@contextlib.contextmanager
def variable_gain(value):
    token = GAIN.set(value)
    yield
    GAIN.reset(token)


def reads_global(block, x):
    return (x * forward_context["gain"]).sin()


def test_opaque_model_fits_where_full_checkpointing_does():
    checkpointed, model, their_peaks, peaks = Model(), Model(), [], []
    for block in checkpointed.blocks:
        block.forward = lambda x, b=block: checkpoint(b.body, b, x, use_reentrant=False)
    gc.collect()  # Freeing an earlier test's garbage would lower a peak.
    expected = record_of(checkpointed, peaks=their_peaks)
    recoup.apply(model, budget="min")
    assert differences(record_of(model, peaks=peaks), expected) == []
    assert max(peaks) <= 1.1 * max(their_peaks)


@pytest.mark.parametrize("room", ["memory", "disk"])
def test_block_is_not_run_again_where_there_is_room(room, tmp_path):
    model = Model()
    recoup.apply(model, budget="+1GiB" if room == "memory" else "min", offload_dir=tmp_path)
    assert differences(record_of(model), record_of(Model())) == []
    model.calls = 0
    loss_of(model(sample())).backward()
    assert model.calls == DEPTH


def differentiates(block, x):
    leaf = x.detach().requires_grad_()
    return x + torch.autograd.grad(leaf.sin().exp().sum(), leaf)[0]


def writes_large_table(block, x):
    block.table.add_(1)
    return x * block.table[0]


@pytest.mark.parametrize("deed", [differentiates, writes_large_table])
@pytest.mark.parametrize("from_call", [DEPTH // 2, 2 * DEPTH], ids=["later_block", "later_step"])
def test_block_that_turns_out_not_to_be_repeatable_keeps_what_it_saved(deed, from_call):
    def build():
        def first(block, x):
            number = block.visits * DEPTH + list(model.blocks).index(block)
            block.visits += 1
            return deed(block, x) if number >= from_call else x

        model = Model(first)
        for block in model.blocks:
            block.visits, block.table = 0, torch.zeros(2**18 + 1, device=devices.current())
        return model

    model = build()
    handle = recoup.apply(model, budget="min", offload=False)
    assert differences(record_of(model), record_of(build())) == []
    assert handle.stats().blocks[-1].kept_bytes >= 3 * sample().nbytes


def counts(block, x):
    block.count += 1
    return x * block.count


def halves_through_numpy(block, x):
    with devices.array_of(x) as array:
        array *= 0.5
    return x


SURROUNDINGS = {
    "dropout": (lambda b, x: F.dropout(x, 0.3), contextlib.nullcontext),
    "python_random": (lambda b, x: x + x.sin() * random.random(), contextlib.nullcontext),
    "numpy_random": (lambda b, x: x + x.sin() * np.random.rand(), contextlib.nullcontext),
    "numpy_normal": (lambda b, x: x + x.sin() * np.random.randn(), contextlib.nullcontext),
    "batch_norm": (lambda b, x: b.batch_norm(x), contextlib.nullcontext),
    "counter": (counts, contextlib.nullcontext),
    "input_written": (lambda b, x: x.mul_(0.9), contextlib.nullcontext),
    "input_written_unseen": (halves_through_numpy, contextlib.nullcontext),
    "context_variable": (lambda b, x: (x * GAIN.get()).sin(), lambda: variable_gain(0.5)),
    "attention_backend": (lambda b, x: attend(x, x), lambda: sdpa_kernel(SDPBackend.MATH)),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_block_runs_again_as_in_forward_and_leaves_no_trace(name):
    first, around = SURROUNDINGS[name]
    plain, model = (
        Model(first, batch_norm=lambda: nn.BatchNorm1d(TOKENS), count=int) for _ in range(2)
    )
    recoup.apply(model, policy="full")
    assert differences(record_of(model, around), record_of(plain, around)) == []
    assert model.calls == 2 * plain.calls
    assert [block.count for block in model.blocks] == [block.count for block in plain.blocks]


def test_block_runs_again_under_forwards_autocast(device):
    def first(block, x):
        return x + block.up(x[:1, :1]).float()[..., :DIM]

    def outside_autocast(block, x):
        seen.append(torch.is_autocast_enabled(device.type))
        x = first(block, x)
        with torch.autocast(device.type, enabled=False):
            return x + block.down(unlisted_tanh(block.up(x)))

    seen, records = [], []
    for managed in (False, True):
        model = Model()
        for block in model.blocks:
            block.body = outside_autocast
        if managed:
            recoup.apply(model, policy="full")
        records.append(record_of(model, lambda: torch.autocast(device.type, torch.bfloat16)))
    assert differences(*records) == []
    assert seen == [True] * (3 * STEPS * DEPTH)


def test_state_that_has_changed_since_forward_is_an_error_that_names_the_remedy():
    model = Model(reads_global)
    recoup.apply(model, policy="full")
    with pytest.raises(recoup.RecoupError, match=r"blocks\.5 was run again.*contexts="):
        record_of(model, lambda: global_gain(0.5))


def test_state_that_changes_only_in_a_later_step_is_an_error_too():
    model = Model(reads_global)
    recoup.apply(model, policy="full")
    record_of(model)
    with pytest.raises(
        recoup.RecoupError, match=r"run again.*gave other values than (in )?forward"
    ):
        record_of(model, lambda: global_gain(0.5))


def test_contexts_bring_that_state_back():
    model = Model(reads_global)
    recoup.apply(model, policy="full", contexts=[lambda: global_gain(forward_context["gain"])])
    expected = record_of(Model(reads_global), lambda: global_gain(0.5))
    assert differences(record_of(model, lambda: global_gain(0.5)), expected) == []
    assert model.calls == 2 * STEPS * DEPTH


launches = itertools.count()


@torch.library.custom_op("rerun::unordered_mean", mutates_args=())
def unordered_mean(x: torch.Tensor, first_odd_launch: int) -> torch.Tensor:
    shift = max(next(launches) - first_odd_launch, 0)
    return x.roll(shift, 1).mean(1, keepdim=True).expand_as(x).clone()


@pytest.mark.parametrize("first_odd_launch", [0, 4 * DEPTH], ids=["at_once", "later"])
def test_block_with_atomics_that_are_not_seen_trains(first_odd_launch):
    def first(block, x):
        return x + 8 * unordered_mean(x.detach(), start + first_odd_launch)

    start = next(launches)
    model = Model(first)
    handle = recoup.apply(model, policy="full")
    record = train(model, lambda _: loss_of(model(sample())), 5)
    assert handle.stats().rerun_calls == DEPTH
    plain = Model(first)
    expected = train(plain, lambda _: loss_of(plain(sample())), 5)
    assert differences(record, expected) != []
    torch.testing.assert_close(record, expected)


class Shape(tuple):
    def __new__(cls, rows, columns):
        return super().__new__(cls, (rows, columns))


def test_rerun_gets_one_tensor_twice_where_forward_did_and_any_container():
    def function(query, key, shape):
        return unlisted_tanh(query.sin() if query is key else query + key).view(shape).exp()

    x = sample(8, 8)
    loss = recoup.checkpoint(function, x, x, Shape(4, 16)).sum()
    expected = torch.autograd.grad(function(x, x, Shape(4, 16)).sum(), x)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected[0])
