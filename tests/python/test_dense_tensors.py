"""Ordinary tensors are read without Python, and no others are."""

import itertools

import numpy
import pytest
import torch
from torch import nn

import recoup
from recoup import _engine
from recoup._pytorch import dense
from support.hazards import DIM, Net, loss_of, sample
from support.training import differences, train


class Subclass(torch.Tensor):
    pass


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2)


ORDINARY = {
    "tensor": lambda: torch.ones(2, 3).T,
    "parameter": lambda: nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
    "meta": lambda: torch.ones(2, device="meta"),
    "inference": inference_tensor,
}
OTHERS = {
    "conjugate": lambda: torch.ones(2, dtype=torch.cfloat).conj(),
    "negative": lambda: torch.ones(2, dtype=torch.cfloat).conj().imag,
    "sparse": lambda: torch.eye(2).to_sparse(),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "hollow": lambda: torch._efficientzerotensor(2),
    "subclass": lambda: torch.ones(2).as_subclass(Subclass),
    "no tensor": lambda: 1.5,
}


@pytest.mark.parametrize("name", ORDINARY | OTHERS)
def test_only_ordinary_tensors_are_dense(name):
    assert dense.connect()
    assert _engine.is_dense((ORDINARY | OTHERS)[name]()) == (name in ORDINARY)


def views_that_differ_in_one_thing(block, x):
    y = x.sin()
    halves = y[..., : DIM // 2].exp() * y[..., DIM // 2 :].cos()
    square = y.flatten()[:16].view(4, 4)
    bits = y.view(torch.int32).remainder(3) * y
    deep = y.flatten()[:128].view([2] * 7)
    crossed = (square.exp() * square.T.cos()).mean() + (deep.exp() * deep.mT.cos()).mean()
    return x + block.mlp(bits + halves.repeat(1, 1, 2) + crossed)


def test_a_remembered_geometry_serves_no_other_view():
    def record_of(policy):
        torch.manual_seed(0)
        model = Net(views_that_differ_in_one_thing)
        handle = recoup.apply(model, policy=policy)
        return train(model, lambda _: loss_of(model(sample())), 3), handle.stats()

    record, stats = record_of("full")
    assert stats.replay_flops > 0 and stats.rerun_calls == 0
    assert differences(record, record_of("none")[0]) == []


def test_a_replay_never_reads_a_storage_that_was_emptied():
    table = torch.randn(2**10, 2**10)
    model = Net(lambda block, x: x + block.mlp(x + table[5, :DIM]))
    recoup.apply(model, policy="full", verify="never")
    loss = loss_of(model(sample()))
    table.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        loss.backward()


def test_a_new_storage_at_a_freed_ones_address_is_another_value():
    def body(block, x):
        for factor in range(2, 40):  # Each is freed before the next is made.
            x = x + (torch.from_numpy(numpy.full(DIM, factor, numpy.float32)) / 64).sin()
        return x + block.mlp(x)

    def record_of(policy):
        torch.manual_seed(0)
        model = Net(body)
        recoup.apply(model, policy=policy)
        return train(model, lambda _: loss_of(model(sample())), 3)

    assert differences(record_of("full"), record_of("none")) == []


def test_padding_that_looks_like_the_version_counter_is_passed_over(monkeypatch):
    place, read = dense._version_place(16), dense._word_at
    padding = itertools.cycle((7, 7, 6))  # For a tensor, its alias and its `.data`.
    monkeypatch.setattr(dense, "_word_at", lambda a, w: next(padding) if w == 15 else read(a, w))
    assert None not in place
    assert dense._version_place(16) == place
