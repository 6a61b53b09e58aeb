"""What GPUs' kernels, counters and compilers do differently."""

import atexit
import contextlib
import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import recoup
from recoup._devices import registry
from recoup._devices.device import around_collections
from recoup._devices.rocm import Rocm
from recoup.errors import RecoupWarning
from support import checkpointing, hazards
from support.gpu import peak_of, standin, traced_peak_of
from support.training import Training


@pytest.mark.parametrize("is_tuned", [False, True])
def test_convolution_is_not_run_again_while_cudnn_times_its_algorithms(
    is_tuned, on_gpu, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_tuned)
    model = hazards.Net(
        lambda block, x: block.mlp(block.convolve(x)), convolve=lambda: nn.Conv1d(128, 128, 1)
    )
    handle = recoup.apply(model, policy="full")
    for _ in range(2):
        loss = model(hazards.sample()).sum()
        with torch.profiler.profile() as profiler:
            loss.backward()
        assert any(e.name == "aten::convolution" for e in profiler.events()) != is_tuned
    assert handle.stats().recomputed_bytes > 0


def test_forked_worker_does_not_read_the_device_when_it_collects_garbage(monkeypatch):
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    notes = []
    around_collections(notes.append)
    try:
        gc.collect()
        monkeypatch.setattr(os, "getpid", os.getppid)
        gc.collect()
    finally:
        gc.callbacks.pop()
    assert notes == [True, False]


@pytest.mark.parametrize(("name", "variant"), [("wan", "lora"), ("hunyuan_video", "full")])
def test_budget_holds_and_is_used_after_a_far_higher_peak(name, variant, on_gpu):
    training = Training(name, variant, on_gpu)
    torch.empty(2**30, dtype=torch.uint8, device=on_gpu)

    def peak_of_step():
        peak_bytes = traced_peak_of(lambda: training.loss().backward())
        training.model.zero_grad()
        return peak_bytes

    plain_bytes = peak_of_step()
    training.model.enable_gradient_checkpointing()
    full_bytes = peak_of_step()
    training.model.disable_gradient_checkpointing()
    for budget_bytes in (full_bytes, (full_bytes + plain_bytes) // 2):
        handle = recoup.apply(training.model, budget=f"+{budget_bytes}B", offload=False)
        peaks = [peak_of_step() for _ in range(4)]
        handle.remove()
        assert max(peaks) <= budget_bytes
        assert peaks[-1] >= 0.75 * budget_bytes


def test_rocm_keeps_and_recomputes_without_nvidias_driver(on_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("RECOUP_CUDA_DRIVER", str(tmp_path / "missing"))
    model = hazards.Net(hazards.noisy)

    x = hazards.sample()

    def step():
        model.zero_grad()
        torch.manual_seed(0)
        hazards.loss_of(model(x.detach())).backward()

    budget_bytes = int(0.8 * traced_peak_of(step))
    expected = [parameter.grad for parameter in model.parameters()]
    with registry.standing_in(Rocm(on_gpu)):
        with pytest.raises(recoup.RecoupError, match="cannot offload"):
            recoup.apply(model, offload_dir=tmp_path)
        handle = recoup.apply(model, budget=f"+{budget_bytes}B")
        for _ in range(4):
            model.zero_grad()
            assert traced_peak_of(step) <= budget_bytes
            assert all(map(torch.equal, (p.grad for p in model.parameters()), expected))
    assert handle.stats().recomputed_bytes > 0
    assert handle.stats().kept_bytes > 0


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_apply_refuses_a_model_on_another_kind_of_device(kind):
    class Elsewhere(nn.Parameter):
        device = torch.device(kind, 0)

    model = hazards.Net(hazards.noisy)
    for parameter in model.parameters():
        parameter.__class__ = Elsewhere
    with pytest.raises(recoup.RecoupError, match=f"is on {kind}:0"):
        recoup.apply(model)
    assert recoup.handle_of(model) is None


@pytest.mark.parametrize(("hip", "name"), [(None, "Cuda"), ("6.4", "Rocm")])
def test_gpu_is_served_by_its_makers_class(hip, name, monkeypatch):
    served = SimpleNamespace(is_host=False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(registry, name, lambda _: served)
    with mock.patch.dict(registry._devices):
        assert registry.device_for(torch.device("cuda", 7)) is served


def test_inductor_is_told_to_skip_cuda_graphs_only_for_training_beside_recoup(on_gpu, monkeypatch):
    from torch._inductor.output_code import CompiledFxGraph

    def is_skipped(cudagraph_info="asked for", **kind):
        graph = SimpleNamespace(
            fx_kwargs=kind, cudagraph_info=cudagraph_info, disabled_cudagraphs_reason=None
        )
        reason = CompiledFxGraph.post_compile(graph)
        assert graph.disabled_cudagraphs_reason is None
        return reason is not None

    monkeypatch.setattr(CompiledFxGraph, "post_compile", lambda g: g.disabled_cudagraphs_reason)
    assert not is_skipped()
    model = hazards.Net(hazards.noisy)
    handle = recoup.apply(model)
    with pytest.warns(RecoupWarning, match="CUDA graphs"):
        assert is_skipped()
    assert not is_skipped(is_inference=True)
    assert not is_skipped(cudagraph_info=None)
    handle.remove()
    assert not is_skipped()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its checkpoint cannot be captured")
@pytest.mark.parametrize("checkpoints_itself", [False, True])
def test_captured_step_neither_copies_nor_waits_nor_keeps_everything(checkpoints_itself, on_gpu):
    """CUDA refuses a wait during a capture."""
    model = checkpointing.STYLES["around"]() if checkpoints_itself else checkpointing.Model()
    plain, x = checkpointing.Model(), torch.randn(4096, checkpointing.WIDTH, device=on_gpu)
    plain_bytes = peak_of(lambda: plain(x).square().mean().backward())
    handle = recoup.apply(model, budget="min")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(x).square().mean().backward()
    model.zero_grad()
    warns = pytest.warns(RecoupWarning, match="captured")
    with (
        contextlib.nullcontext() if checkpoints_itself else warns,
        torch.cuda.graph(graph, stream=stream),
        standin.counting() if standin else contextlib.nullcontext() as counted,
    ):
        peak_bytes = peak_of(lambda: model(x).square().mean().backward())
    graph.replay()
    assert peak_bytes < 0.7 * plain_bytes
    assert handle.stats().steps == 1
    assert not standin or counted["bytes_out"] == 0
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.sweep
def test_gpu_benchmark_runs_in_its_tiny_mode(monkeypatch, capsys):
    import gpu

    monkeypatch.setattr("sys.argv", ["gpu.py", "--tiny", "--steps", "1"])
    assert gpu.main() == 0
    assert capsys.readouterr().out.count("The budgets held.") == 2


def test_a_loss_that_cannot_fit_after_shedding_runs_out_of_memory(on_gpu):
    model = hazards.Net()
    recoup.apply(model)
    result = model(hazards.sample())
    with pytest.raises(torch.OutOfMemoryError):
        result.new_zeros(2**40)
    hazards.loss_of(result).backward()
    assert all(p.grad is not None for p in model.parameters())
