"""A block that communicates is re-run on all ranks or on none, however the ranks differ."""

import contextlib
import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

import recoup
from recoup._ranks import votes
from support.ranks import setups
from support.ranks.toys import Mix, Stack, loss_of, reruns_of
from support.ranks.training import train
from support.training import STEPS, differences

#: For 512 tokens: above the peak with re-runs, and below the peak without.
TIGHT = {"budget": "+1500KiB"}
ROOMY = {"budget": "+1GiB"}


def compile_blocks(model):
    torch.compiler.reset()  # PyTorch 2.6 would reuse code from a block with another exchange.
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend="eager")
    return setups.ddp(model)


def split_layers(model):
    for block in model.blocks:
        plan = {"up": ColwiseParallel(output_layouts=Replicate())}
        parallelize_module(block, setups.mesh(2), plan)
    return model


def compare(settings, tokens=(512, 512), fused=True, wrap=None, late_rank=None, mixes=False):
    """Each pair has one entry for each rank. Returns the differences and the count of re-runs."""
    rank = dist.get_rank()

    def record(settings):
        stack = Stack(exchange=Mix.apply if mixes or wrap is None else None, fused=fused)
        model = stack if wrap is None else wrap(stack)
        if settings is not None:
            recoup.apply(model, **settings)
        if settings is not None and rank == late_rank:
            stack.blocks[0].down.register_forward_hook(lambda *_: time.sleep(0.3))
        found, _ = train(model, functools.partial(loss_of, model, tokens=tokens[rank]))
        return found, reruns_of(stack, STEPS)

    expected, _ = record(None)
    found, reruns = record(settings[rank])
    return differences(found, expected), reruns


def impatiently(function, *args, **kwargs):
    with mock.patch.multiple(votes, PATIENCE_SECONDS=0.1, SHORT_PATIENCE_SECONDS=0.1):
        return function(*args, **kwargs)


def reruns_in(outcomes):
    (first_differences, first_reruns), (second_differences, second_reruns) = outcomes
    assert first_differences == second_differences == []
    assert first_reruns == second_reruns
    return first_reruns


@pytest.mark.parametrize(
    "other", [TIGHT, ROOMY, {"budget": "min"}, {"policy": "full"}, {"policy": "ops"}], ids=str
)
def test_one_rank_in_need_makes_all_rerun(ranks, other):
    assert reruns_in(ranks.run(compare, (TIGHT, other))) > 0


def test_a_rank_with_a_shorter_clip_reruns_too(ranks):
    assert reruns_in(ranks.run(compare, (TIGHT, TIGHT), tokens=(8, 512))) > 0


def test_a_rank_that_offloads_reruns_too(ranks, tmp_path):
    other = {"budget": "min", "offload_dir": tmp_path}
    assert reruns_in(ranks.run(compare, (TIGHT, other))) > 0


def test_a_late_rank_is_waited_for(ranks):
    assert reruns_in(ranks.run(compare, (TIGHT, ROOMY), late_rank=1)) > 0


@pytest.mark.parametrize("settings", [ROOMY, {"budget": "min"}, {"policy": "full"}], ids=str)
def test_without_need_no_collective_is_repeated(ranks, settings):
    assert reruns_in(ranks.run(compare, (settings, settings))) == 0


@pytest.mark.parametrize("wrap", [setups.fsdp1_by_layer, setups.fsdp2_by_layer])
def test_blocks_with_nested_units_are_rerun_together(ranks, wrap):
    assert reruns_in(ranks.run(compare, (TIGHT, ROOMY), wrap=wrap)) > 0


def test_blocks_whose_collectives_dtensor_hides_are_rerun_together(ranks):
    assert reruns_in(ranks.run(compare, (TIGHT, ROOMY), wrap=split_layers)) > 0


def test_compiled_blocks_are_rerun_together(ranks):
    settings = ({"policy": "full"}, ROOMY)
    outcomes = ranks.run(compare, settings, fused=False, wrap=compile_blocks, mixes=True)
    assert reruns_in(outcomes) > 0


def test_compiled_blocks_without_collectives_are_rerun_by_each_rank_as_it_needs(ranks):
    settings = ({"policy": "full"}, ROOMY)
    outcomes = ranks.run(compare, settings, fused=False, wrap=compile_blocks)
    assert outcomes == [([], 6 * STEPS), ([], 0)]


#: It wishes for re-runs in the first step, which runs lean, but fits without them.
WISHFUL = {"budget": "+3600KiB"}


def test_the_wishful_budget_does_wish(ranks):
    assert reruns_in(ranks.run(compare, (WISHFUL, WISHFUL))) > 0


@pytest.mark.parametrize("other", [{"policy": "none"}, {"policy": "offload"}], ids=str)
def test_a_rank_that_never_recomputes_prevents_reruns(ranks, other):
    assert reruns_in(ranks.run(compare, (WISHFUL, other))) == 0


def test_ranks_rerun_only_the_blocks_that_all_recompute(ranks):
    half = {"policy": "fraction", "p": "1/2"}
    eager = {"budget": "+2000KiB"}  # It wishes for re-runs of most blocks.
    shared, alone = (reruns_in(ranks.run(compare, (eager, other))) for other in (half, eager))
    assert 0 < shared < alone


def test_a_rank_that_is_later_than_the_others_patience_agrees_with_them(ranks):
    reruns_in(ranks.run(impatiently, compare, (WISHFUL, ROOMY), late_rank=1))


def test_a_rank_without_recoup_prevents_reruns(spent_ranks):
    assert reruns_in(spent_ranks.run(impatiently, compare, (WISHFUL, None))) == 0


def apply_again_on_one_rank():
    stack = Stack(exchange=Mix.apply, fused=True)
    recoup.apply(stack, **TIGHT)
    loss_of(stack, 0).backward()
    if dist.get_rank() == 0:
        recoup.apply(stack, **ROOMY)
    impatiently(lambda: loss_of(stack, 1).backward())
    return reruns_of(stack, 2)


def test_applying_again_on_one_rank_keeps_the_agreement(spent_ranks):
    first, second = spent_ranks.run(apply_again_on_one_rank)
    assert first == second > 0


def report_a_call_without_rerun(on_ranks):
    """After the ranks have agreed to re-run a block. Returns the error, if there is one."""
    vote = votes.RerunVote(votes.Ranks(None, [str(on_ranks)]), "blocks.2", None)
    assert vote.vote(dist.get_rank() == 0)
    try:
        if on_ranks == [0, 1]:
            vote.note_call(False, None)
        else:
            impatiently(vote.note_call, dist.get_rank() not in on_ranks, None)
    except recoup.RecoupError as error:
        return str(error)
    return None


def test_an_agreed_rerun_can_be_dropped_by_all_ranks_but_not_by_one(ranks):
    assert ranks.run(report_a_call_without_rerun, [0, 1]) == [None, None]
    nothing, message = ranks.run(report_a_call_without_rerun, [1])
    assert nothing is None
    assert message.startswith("blocks.2 communicates")


def one_rank_starts_to(deed):
    """One rank does `deed` in the last step. Returns the differences and the count of re-runs."""
    log, steps = torch.zeros(2**19), []

    def act(layer, args, result):
        if dist.get_rank() == 1 and len(steps) == STEPS and deed == "write":
            log.add_(1)
        if dist.get_rank() == 1 and len(steps) == STEPS and deed == "differentiate":
            torch.autograd.grad(result.sin().sum(), result)

    def record(settings):
        stack = Stack(exchange=Mix.apply, fused=True)
        stack.blocks[0].up.register_forward_hook(act)
        if settings is not None:
            recoup.apply(stack, **settings)

        def loss_at(seed):
            steps.append(seed)
            counts = dist.get_rank() == 1 and len(steps) == STEPS and deed == "count FLOPs"
            with FlopCounterMode(display=False) if counts else contextlib.nullcontext():
                return loss_of(stack, seed)

        steps.clear()
        return train(stack, loss_at)[0], reruns_of(stack, STEPS)

    expected, _ = record(None)
    with mock.patch.multiple(votes, PATIENCE_SECONDS=3, SHORT_PATIENCE_SECONDS=3):
        found, reruns = record(TIGHT)
    return differences(found, expected), reruns


@pytest.mark.parametrize("deed", ["write", "differentiate", "count FLOPs"])
def test_a_rank_that_starts_to_do_what_rules_a_rerun_out_reruns_with_the_others(spent_ranks, deed):
    assert reruns_in(spent_ranks.run(one_rank_starts_to, deed)) > 0
