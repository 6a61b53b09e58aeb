"""Trained weights leave the device under DDP, and are left to FSDP."""

import warnings

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import recoup
from support.loops import Loop
from support.ranks.setups import SETUPS
from support.streaming import Net, is_resident, loss_of
from support.training import differences


def compare(options):
    def run(streams):
        model = Net(seed=dist.get_rank()).requires_grad_(True)
        if streams:
            recoup.apply(model, trained="stream")
        wrapped = DistributedDataParallel(model, **options)
        loop = Loop(model, lambda n: loss_of(wrapped, n + dist.get_rank()), "adamw", "accumulation")
        for number in range(4):
            loop.step(number)
        return loop.record(), is_resident(model.blocks[0].up.weight)

    (record, is_kept), (expected, _) = run(True), run(False)
    return differences(record, expected), is_kept


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}])
def test_ddp_trains_alike(ranks, options):
    assert ranks.run(compare, options) == [([], False)] * 2


def shard():
    model = Net().requires_grad_(True)
    handle = recoup.apply(model, trained="stream")
    wrapped = SETUPS["fsdp2"].wrap(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss_of(wrapped).backward()
    stats = handle.stats()
    return stats.streamed_bytes + stats.offloaded_state_bytes, [str(w.message) for w in caught]


def test_sharded_weights_are_left_to_fsdp(ranks):
    counts, messages = zip(*ranks.run(shard), strict=True)
    assert counts == (0, 0)
    assert any("its weights are moved by FSDP" in text for texts in messages for text in texts)
