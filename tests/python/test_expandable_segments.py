"""Expandable segments are turned on only where they work, and the user has set nothing."""

import json
import os
import platform
import subprocess
from unittest import mock

import pytest
import torch
from torch import nn

import recoup
from recoup._devices import expandable_segments
from recoup._pytorch import allocator_settings
from support.gpu import limited, release_memory, run_on_standin

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
ON, OFF = "expandable_segments:True", "expandable_segments:False"
WSL = "5.15.167.4-microsoft-standard-WSL2"
DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetAttribute(int *has, int attribute, int device) {
    *has = attribute == 102 && !(device == 1 && getenv("IS_VIRTUAL"));
    return 0;
}
"""


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in (VARIABLE, "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    expandable_segments._ask_driver.cache_clear()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.mark.parametrize(
    ("environment", "release", "is_on"),
    [
        ({}, "6.8.0", True),
        ({VARIABLE: ""}, "6.8.0", False),
        ({VARIABLE: OFF}, "6.8.0", False),
        ({VARIABLE: f"max_split_size_mb:64, {ON}"}, WSL, True),
        ({"PYTORCH_ALLOC_CONF": f"backend:cudaMallocAsync,{ON}"}, "6.8.0", False),
        ({"IS_VIRTUAL": "1"}, "6.8.0", False),
        ({"RECOUP_CUDA_DRIVER": "missing.so"}, "6.8.0", True),
        ({}, WSL, False),
    ],
    ids=["nothing", "empty", "off", "on", "async", "virtual_gpu", "no_driver", "wsl"],
)
def test_what_an_estimate_assumes(monkeypatch, driver, environment, release, is_on):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(platform, "release", lambda: release)
    with mock.patch.dict(os.environ, {"RECOUP_CUDA_DRIVER": driver} | environment):
        result = recoup.estimate(blocks("meta"), torch.empty(2**20, 64, device="meta"))
        assert ("without expandable segments" not in str(result)) is is_on


def blocks(device):
    return nn.Sequential(*(nn.Linear(64, 64, device=device) for _ in range(2)))


def train(**settings):
    model = blocks("cuda")
    handle = recoup.apply(model, blocks=nn.Linear, **settings)
    model(torch.ones(4, 64, device="cuda")).sum().backward()
    return handle


def is_expandable(tensor):
    (segment,) = (
        segment
        for segment in torch.cuda.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    )
    return segment["is_expandable"]


def large():
    return torch.empty(2**27, dtype=torch.uint8, device="cuda")


@pytest.fixture
def untouched(gpu, monkeypatch):
    """An allocator that neither the user nor a model of an earlier test has set up."""
    earlier = allocator_settings.read()
    monkeypatch.setattr(expandable_segments, "_users", type(expandable_segments._users)())
    for settings in (OFF, ""):
        allocator_settings.write(settings)
    release_memory()
    yield
    for settings in (OFF, earlier):
        allocator_settings.write(settings)


@pytest.mark.parametrize("settings", [{}, {"budget": "min"}, {"policy": "full"}], ids=str)
def test_they_are_on_from_the_first_step_until_the_last_handle_is_removed(untouched, settings):
    idle = recoup.apply(blocks("cuda"), blocks=nn.Linear)
    assert not is_expandable(large())
    first, second = train(**settings), train()
    assert is_expandable(large())
    assert VARIABLE not in os.environ  # Workers that the trainer starts keep their own settings.
    for handle in (idle, first):
        handle.remove()
        assert is_expandable(large())
    second.remove()
    assert not is_expandable(large())
    assert allocator_settings.read() == ""


@pytest.mark.parametrize("settings", [OFF, ON, "max_split_size_mb:256"])
@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
def test_settings_that_the_user_makes_in_the_process_prevail(untouched, settings, is_late):
    handle = train() if is_late else None
    allocator_settings.write(settings)
    handle = handle or train()
    assert allocator_settings.read() == settings
    handle.remove()
    assert allocator_settings.read() == settings


def test_they_wait_until_there_is_room_for_their_pages(untouched):
    model = blocks("cuda")
    handle = recoup.apply(model, blocks=nn.Linear)
    for room_bytes, is_on in ((2**29, False), (2**31, True)):
        with limited(room_bytes):
            model(torch.ones(4, 64, device="cuda")).sum().backward()
            assert is_expandable(large()) is is_on
    handle.remove()


def test_they_stay_off_under_wsl(untouched, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: WSL)
    handle = train()
    assert not is_expandable(large())
    assert not expandable_segments.would_be_on()
    handle.remove()


PINNED_SEGMENTS = """
import json, torch, recoup, standin

class Block(torch.nn.Module):
    def forward(self, x):
        torch.empty(self.workspace_bytes, dtype=torch.uint8, device="cuda")
        return x.sin()

model = torch.nn.Sequential(*(Block() for _ in range(8)))
for number, block in enumerate(model):
    block.workspace_bytes = 2**30 + number * 2**27
standin.set_memory(7 * 2**29 + 2**28)
recoup.apply(model, policy="none", blocks=Block)
try:
    model(torch.ones(2**24, device="cuda", requires_grad=True)).sum().backward()
    print(json.dumps("trains"))
except torch.OutOfMemoryError:
    print(json.dumps("runs out"))
"""


@pytest.mark.parametrize(
    ("variables", "outcome"), [({}, "trains"), ({VARIABLE: OFF}, "runs out")], ids=["auto", "off"]
)
def test_a_step_that_gaps_would_stop_trains(variables, outcome):
    done = run_on_standin("--hollow", "-c", PINNED_SEGMENTS, **variables)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == outcome
