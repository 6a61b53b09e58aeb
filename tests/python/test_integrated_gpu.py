"""On a DGX Spark or a Jetson, the GPU's memory is the host's RAM."""

import types

import pytest
import torch

from recoup._devices import registry
from recoup._devices.cuda import Cuda
from support.exactness import assert_exact
from support.hazards import Net

GIB = 2**30


@pytest.fixture
def integrated(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        properties = types.SimpleNamespace(is_integrated=1)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        device = Cuda(gpu)
    with registry.standing_in(device):
        yield device


def test_nothing_is_offloaded_to_the_same_memory(integrated):
    stats = assert_exact(Net, integrated.device, {"budget": "min"}, batch=8)
    assert stats.offloaded_bytes == 0 < stats.recomputed_bytes


def test_the_disk_is_still_a_tier(integrated, tmp_path):
    settings = {"policy": "offload", "offload_dir": tmp_path}
    assert assert_exact(Net, integrated.device, settings).offloaded_bytes > 0


def test_room_is_the_available_ram_less_a_share_for_the_host(integrated, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB, 16 * GIB))  # A full page cache.
    monkeypatch.setenv("RECOUP_FREE_RAM_BYTES", str(12 * GIB))
    idle_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert integrated.room().free_bytes == 10 * GIB + idle_bytes
