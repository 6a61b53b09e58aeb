"""Streamed weights under DDP, and left alone under FSDP."""

import warnings

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import recoup
from support.streaming import (
    BLOCK_BYTES,
    DEPTH,
    GPU_PLACES,
    Net,
    loss_of,
    place_named,
    record_of,
    unmanaged,
)
from support.training import differences, train


def train_on_own_data(model):
    return train(model, lambda step: loss_of(model, 2 * step + dist.get_rank()))


def under_ddp(where, applied_first):
    """Each rank begins with other weights, and has to end up with rank 0's."""
    seed = dist.get_rank()
    with place_named(where) as place:
        expected = train_on_own_data(DistributedDataParallel(nn.Sequential(unmanaged(seed=seed))))
        model = Net(seed=seed)
        if applied_first:
            place.apply(model)
        wrapped = DistributedDataParallel(nn.Sequential(model))
        handle = recoup.handle_of(model) or place.apply(model)
        return differences(train_on_own_data(wrapped), expected), handle.stats().streamed_bytes


ON_GPU = [pytest.param(where, marks=pytest.mark.gpu) for where in GPU_PLACES]


@pytest.mark.parametrize("where", ["cpu", *ON_GPU])
def test_ddp_trains_exactly(ranks, where):
    expected = ([], (2 * DEPTH - 2) * BLOCK_BYTES)
    for applied_first in (True, False) if where == "cpu" else (True,):
        assert ranks.run(under_ddp, where, applied_first) == [expected] * 2


def after_broadcasts(where):
    """As DeepSpeed begins."""
    with place_named(where) as place:
        model = Net(seed=dist.get_rank())
        place.apply(model)
        loss_of(model)
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
        return differences(record_of(model), record_of(unmanaged()))


@pytest.mark.parametrize("where", ["cpu", *ON_GPU])
def test_broadcast_reaches_streamed_weights(ranks, where):
    assert ranks.run(after_broadcasts, where) == [[]] * 2


def under_fsdp():
    def losses(model):
        for part in (*model.blocks, model):
            fully_shard(part)
        return {key: value for key, value in train_on_own_data(model).items() if "loss" in key}

    expected, model = losses(Net()), Net()
    handle = recoup.apply(model, weights="stream")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        problems = differences(losses(model), expected)
    said = [w for w in caught if "moved by FSDP" in str(w.message)]
    return problems, handle.stats().streamed_bytes, len(said)


def test_fsdp_keeps_charge_of_its_weights(ranks):
    assert sorted(ranks.run(under_fsdp)) == [([], 0, 0), ([], 0, 1)]
