"""What other libraries, callers and the blocks themselves do beside the block's own work."""

import gc
import weakref

import pytest
import torch

import recoup
from support.exactness import assert_exact
from support.hazards import Net, loss_of, sample
from support.hazards.opaque_kernels import unlisted_tanh


def wrap(block):
    """As diffusers registers a hook. Returns what takes it away, with all that lies on top."""
    found = block.forward
    block.forward = lambda x: found(x)
    return lambda: setattr(block, "forward", found)


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_blocks_stay_managed_when_an_older_forward_is_put_back(wrapped_first):
    model = Net()
    undoings = [wrap(block) for block in model.blocks if wrapped_first]
    handle = recoup.apply(model, policy="full")
    for _ in range(3):
        undoings = undoings or [wrap(block) for block in model.blocks]
        for is_undone in (False, True):
            while is_undone and undoings:
                undoings.pop()()
            loss_of(model(sample())).backward()
            recomputed = [block.recomputed_bytes for block in handle.stats().blocks]
            assert recomputed == [recomputed[0]] * 3 and recomputed[0] > 0
    assert handle.stats().steps == 6


def test_a_wrapper_that_was_taken_away_is_not_kept_alive():
    model = Net()
    recoup.apply(model)
    undo, wrapper = wrap(model.blocks[0]), weakref.ref(model.blocks[0].forward)
    model(sample())
    undo()
    model(sample())
    gc.collect()
    assert wrapper() is None


@pytest.mark.parametrize("batch", [2, 40])
@pytest.mark.parametrize(
    "settings", [{"policy": "offload"}, {"policy": "full_offload"}, {"budget": "min"}, {}], ids=str
)
@pytest.mark.parametrize("through_data", [False, True])
def test_the_caller_may_write_to_a_blocks_input(through_data, settings, batch, gpu):
    def route(blocks, x):
        for block in blocks:
            if through_data:
                x, used = x + block(x), x
                used.data.zero_()
            else:
                x += block(x)
        return x

    assert_exact(lambda: Net(lambda b, x: b.mlp(x + 1), route), gpu, settings, batch=batch)


def test_a_block_that_takes_a_slower_way_for_good_says_so_once_with_the_cause():
    def body(block, x):
        block.cache[: len(x)] = x.detach()
        return x + block.mlp(x + block.cache[: len(x)])

    model = Net(body, cache=lambda: torch.zeros(64, 128, 64))
    recoup.apply(model)
    with pytest.warns(recoup.RecoupWarning, match="blocks.0 .* part of a large tensor") as caught:
        for _ in range(3):
            loss_of(model(sample())).backward()
    assert len(caught) == 1


def append(block, rows):
    block.queue[block.at : block.at + len(rows)] = rows
    block.at += len(rows)


def add(block, rows):
    block.queue[: len(rows)] += rows


def roll(block, rows):
    block.queue.copy_(block.queue.roll(len(rows), 0))
    block.queue[: len(rows)] = rows


def append_and_count(block, rows):
    append(block, rows)
    block.queue[-1] += 1


def append_later(block, rows):
    if block.statistics.num_batches_tracked > 2:
        append(block, rows)


def with_queue(write, activate):
    def body(block, x):
        hidden = block.statistics(x.flatten(0, 1))
        write(block, hidden.detach())
        return x + block.down(activate(block.up(hidden.view_as(x))).sin())

    extras = {"queue": lambda: torch.zeros(8192, 64), "at": lambda: 0}
    return lambda: Net(body, statistics=lambda: torch.nn.BatchNorm1d(64), **extras)


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "full"}], ids=str)
@pytest.mark.parametrize("activate", [torch.tanh, unlisted_tanh])
@pytest.mark.parametrize("write", [append, add, roll, append_and_count, append_later])
def test_a_block_that_writes_to_a_large_buffer_has_its_effects_once(
    write, activate, settings, device
):
    assert_exact(with_queue(write, activate), device, settings)


@pytest.mark.filterwarnings("ignore:.* is run again in backward from now on")
@pytest.mark.parametrize(("activate", "is_rerun"), [(torch.tanh, False), (unlisted_tanh, True)])
def test_a_queue_that_is_only_written_is_not_copied_and_is_rerun_only_for_opaque_values(
    activate, is_rerun, device
):
    stats = assert_exact(with_queue(append, activate), device, {"budget": "min"})
    assert (stats.rerun_calls > 0) == is_rerun
    assert stats.kept_bytes + stats.offloaded_bytes < 8192 * 64 * 4


def test_one_hidden_state_that_two_blocks_get_does_not_keep_all_the_others_on_the_device(tmp_path):
    def route(blocks, x):
        x = blocks[0](x) + blocks[0](x)
        for block in [*blocks] * 3:
            x = block(x)
        return x

    settings = {"budget": "min", "offload_dir": tmp_path}
    stats = assert_exact(lambda: Net(route=route), "cpu", settings, batch=8)
    assert stats.offloaded_bytes >= 7 * 8 * sample().nbytes // 2
