"""A data loader's thread never draws a number twice, and a block that draws gets its own again."""

import contextlib
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import recoup
from support.exactness import assert_exact, record_of
from support.hazards import Net, loss_of, sample
from support.training import differences


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, meanwhile):
        meanwhile.run()
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2, None


def draw():
    return random.random(), np.random.rand(), np.random.randn()


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "full"}], ids=str)
def test_a_thread_that_draws_during_replays_and_reruns_repeats_nothing(settings, every):
    drawn, calls = [], []
    with ThreadPoolExecutor(1) as loader:

        def run():
            calls.append(1)
            if len(calls) % every == 0:
                drawn.extend(loader.submit(draw).result())

        meanwhile = types.SimpleNamespace(run=run)
        model = Net(lambda block, x: x + block.mlp(Halve.apply(x.sin(), meanwhile).sin()))
        recoup.apply(model, **settings)
        for _ in range(5):
            loss_of(model(sample())).backward()
    assert len(calls) > 15 or settings != {"policy": "full"}, "nothing was run again"
    assert len(set(drawn)) == len(drawn)


class Holder:
    source = np.random


DRAWS = {
    "random": lambda: random.uniform(0, 1),
    "numpy": lambda: np.random.randn(),
    "through an attribute": lambda: Holder.source.rand(),
}


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize("has_other_thread", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_a_block_that_draws_is_rerun_with_the_same_numbers(name, has_other_thread):
    def body(block, x):
        hidden = block.up(x * DRAWS[name]())
        hidden.data_ptr()
        return x + block.down(hidden.sin())

    def outcome(settings):
        random.seed(0), np.random.seed(0)
        record, handle = record_of(lambda: Net(body), "cpu", settings)
        return record | {"next": torch.tensor(draw(), device="cpu")}, handle

    with contextlib.ExitStack() as stack:
        if has_other_thread:
            stack.callback((stop := threading.Event()).set)
            threading.Thread(target=stop.wait).start()
        (expected, _), (found, handle) = outcome(None), outcome({"policy": "full"})
    assert handle.stats().rerun_calls > 0
    if name == "through an attribute":  # Its first re-run may have drawn afresh, and so moved on.
        found, expected = (
            {key: value for key, value in record.items() if key.startswith("step 0")}
            for record in (found, expected)
        )
    assert differences(found, expected) == []


class RoundAtRandom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            ctx.save_for_backward(x + torch.rand_like(x) / 64)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def test_a_generator_that_ends_where_it_began_is_rewound_too(device):
    def body(block, x):
        return x + block.mlp(RoundAtRandom.apply(torch.nn.functional.dropout(x, 0.125)))

    with ThreadPoolExecutor(1) as loader:
        loader.submit(draw).result()
        assert_exact(lambda: Net(body), device, {"policy": "full"})
