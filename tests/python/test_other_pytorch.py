"""On a PyTorch that has changed, recoup refuses clearly, or stays right and says what is lost."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import recoup
import support
from recoup._pytorch import checkpointing, dense, names, private, selftest

REQUIRED = [
    " ".join(f"{owner}.{name}" for name in entry.split("|"))
    for owner, entries in names.REQUIRED.items()
    for entry in entries.split()
]


def without(entries):
    script = Path(support.__file__).parent / "scripts" / "without_names.py"
    output = subprocess.check_output([sys.executable, script, *entries], text=True)
    outcomes = dict(map(json.loads, output.splitlines()))
    assert list(outcomes) == entries
    return outcomes


def test_release_without_a_required_name_is_refused_by_that_name():
    for entry, outcome in without(REQUIRED).items():
        assert entry.split()[0] in outcome["refusal"]


@pytest.mark.skipif(torch.__version__ < names.DEVELOPED_ON, reason="it need not have them all")
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.sweep)])
def test_release_without_an_optional_name_trains_exactly_and_says_so_once(stride):
    entries = [*list(names.OPTIONAL)[::stride], "libtorch_cpu.aoti_torch_get_strides"]
    *named, slower = without(entries).items()
    for entry, outcome in named:
        assert outcome["is_exact"] and len(outcome["warnings"]) == 1
        assert entry in outcome["warnings"][0]
    assert slower[1]["is_exact"] and "read through Python" in slower[1]["warnings"][0]


def test_names_that_have_a_stand_in_are_not_missed():
    entries = ["", "torch._C._storage_Use_Count", "torch._C._nn.gelu"]
    assert list(without(entries).values()) == [{"warnings": [], "is_exact": True}] * 3


def test_count_of_a_storages_users_is_not_believed_untried(monkeypatch):
    monkeypatch.setattr(private, "storage_use_count", lambda _: 2)
    with pytest.raises(recoup.RecoupError, match="how many tensors share a storage"):
        selftest.run.__wrapped__()


@pytest.mark.parametrize(
    ("module", "name", "value", "loss"),
    [
        (checkpointing, "_TARGET", "renamed", "cannot be taken over"),
        (dense, "_MOST_IMPL_WORDS", 1, "read through Python"),
    ],
)
def test_what_has_moved_is_noticed(module, name, value, loss, monkeypatch):
    monkeypatch.setattr(module, name, value)
    with pytest.warns(recoup.RecoupWarning, match=loss):
        selftest.run.__wrapped__()


def test_each_private_name_in_the_source_is_listed():
    listed = {part for entry in (*REQUIRED, *names.OPTIONAL) for part in re.split("[ .]", entry)}
    listed.add("_accelerator_getAllocatorSettings")  # A snapshot tells the same.
    listed.add("_snapshot")
    used = set()
    for file in Path(recoup.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            is_private = isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
            if is_private and re.fullmatch(r"(torch|_C|_FRAMES)[\w.]*", ast.unparse(node)):
                used.add(node.attr)
    assert len(used) > 50 and used <= listed
