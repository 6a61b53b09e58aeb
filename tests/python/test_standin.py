"""The stand-in GPU behaves as a real one does, and notices what a real one would punish."""

import copy
import functools
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from support.gpu import expecting_problems, leaving_free, run_on_standin, standin

pytestmark = pytest.mark.standin

KERNELS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]


@pytest.fixture(autouse=True)
def every_kernel_allowed(deterministic_on_gpu):
    torch.use_deterministic_algorithms(False)  # which would rule out cuDNN's attention


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p, self.conv = p, nn.Conv1d(128, 128, 3, padding=1)
        self.norm, self.rms, self.qkv = nn.LayerNorm(128), nn.RMSNorm(128), nn.Linear(128, 384)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=self.p)
        x = x + self.rms(attended.transpose(1, 2).flatten(2).float())
        return x + functional.dropout(functional.gelu(self.conv(x.mT).mT), self.p)


def gradients(model, x, call=lambda block, x: block(x)):
    torch.manual_seed(1)
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        for block in model:
            x = call(block, x)
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(x.square().mean(), list(model.parameters()))]
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_gradients_are_the_cpus(kernel):
    model, x = nn.Sequential(Block(0.0), Block(0.0)), torch.randn(2, 70, 128)
    expected = gradients(model, x)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        found = gradients(copy.deepcopy(model).cuda(), x.cuda()).cpu()
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kernel", KERNELS)
def test_checkpoint_agrees_only_if_it_restores_the_generator(kernel):
    model, x = (
        nn.Sequential(Block(0.125), Block(0.125)).cuda(),
        torch.randn(2, 64, 128, device="cuda"),
    )
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        plain = gradients(model, x)
        for keeps in (True, False):
            call = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=keeps)
            found = gradients(model, x, call)
            assert torch.equal(found, plain) == keeps


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device="cuda")


def test_host_cannot_read_device_memory():
    code = (
        "import ctypes, torch; x = torch.ones(9, device='cuda'); ctypes.string_at(x.data_ptr(), 4)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -11


def test_card_runs_out():
    with pytest.raises(torch.OutOfMemoryError, match="total capacity"):
        torch.empty(2**40, device="cuda")


def test_backward_has_a_thread_of_its_own():
    x, threads = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]


def test_sizes_that_depend_on_values():
    x = torch.arange(9, device="cuda")
    with standin.counting() as counted:
        assert x[x > 6].tolist() == [7, 8]
    assert counted["syncs_stream"] == 2


def shown_as_cuda(pinned):
    address, device = pinned.data_ptr(), torch.device("cuda", 0)
    storage = torch._C._construct_storage_from_data_pointer(address, device, pinned.nbytes)
    return torch.empty(0, device=device).set_(storage)


def fused_sgd(weight, gradient):
    options = {"weight_decay": 0, "momentum": 0, "lr": 1, "dampening": 0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([weight], [gradient], [], **options, **flags)


@pytest.mark.parametrize(
    ("work", "crossings"),
    [
        pytest.param(lambda a, b, card: card.mul_(2), 0, id="on_the_card"),
        pytest.param(lambda a, b, card: a.norm(), 1, id="read"),
        pytest.param(lambda a, b, card: a.zero_(), 1, id="write"),
        pytest.param(lambda a, b, card: a.mul_(2), 1, id="both_directions_at_once"),
        pytest.param(lambda a, b, card: a.add_(b), 2, id="two_reads"),
        pytest.param(lambda a, b, card: torch.add(a, card, out=b), 1, id="out"),
        pytest.param(lambda a, b, card: torch._foreach_zero_([a, b]), 2, id="foreach_write"),
        pytest.param(lambda a, b, card: torch._foreach_mul_([a, b], 2), 2, id="foreach"),
        pytest.param(lambda a, b, card: fused_sgd(a, b), 2, id="fused"),
        pytest.param(lambda a, b, card: a.copy_(card, non_blocking=True), 1, id="copy_out"),
        pytest.param(lambda a, b, card: card.copy_(a, non_blocking=True), 1, id="copy_in"),
        pytest.param(lambda a, b, card: a[::2].copy_(card[::2]), 0.5, id="strided_copy"),
    ],
)
def test_kernel_on_pinned_memory_runs_at_the_rate_of_the_link(work, crossings):
    def seconds_of(work):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    pinned = [torch.zeros(2**22, device="cpu", pin_memory=True) for _ in range(2)]
    tensors = (*map(shown_as_cuda, pinned), torch.zeros(2**22, device="cuda"))
    work(*tensors)  # It may have to allocate.
    link_seconds = seconds_of(lambda: tensors[2].copy_(pinned[0], non_blocking=True))
    assert seconds_of(lambda: work(*tensors)) / link_seconds == pytest.approx(crossings, abs=0.15)


def test_hollow_pinned_memory_takes_no_ram():
    program = """if True:
        import re, torch

        def resident_bytes():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        card, side = torch.zeros(2**27, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        before_bytes = resident_bytes()
        homes = [torch.empty_like(card, device="cpu", pin_memory=True) for _ in range(4)]
        for home in homes:
            view = torch._C._construct_storage_from_data_pointer
            shown = card.new_empty(0).set_(view(home.data_ptr(), card.device, home.nbytes))
            with torch.cuda.stream(side):
                for each in (home, shown):
                    each.copy_(card, non_blocking=True)
                    card.copy_(each, non_blocking=True)
                torch._foreach_mul_([shown.zero_().add_(card)], 2)
        torch.cuda.synchronize()
        assert resident_bytes() - before_bytes < card.nbytes / 4
    """
    done = run_on_standin("--hollow", "-c", program)
    assert done.returncode == 0, done.stderr


def test_captured_graph_replays():
    x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8, 8, 8]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_reuse_of_memory_that_another_stream_reads_is_a_race(is_recorded, gpu):
    side = torch.cuda.Stream()
    x = torch.ones(2**23, device=gpu)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_recorded:
        x.record_stream(side)
    del x
    with expecting_problems() as problems:
        torch.zeros(2**23, device=gpu)
    torch.cuda.synchronize()
    assert bool(problems) != is_recorded


def test_process_may_end_while_autograds_thread_is_still_letting_go_of_a_backward_pass():
    program = """if True:
        import os, torch

        def give_way(_):  # Autograd's thread then runs only while the main one waits.
            os.sched_setaffinity(0, one_core)
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

        one_core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, one_core)
        x = torch.ones(8, device="cuda", requires_grad=True)
        x.register_hook(give_way)
        (x * 2).sum().backward()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_kernel_outside_aten_is_reported_as_having_no_values():
    with expecting_problems() as problems:
        torch.cuda._sleep(1)
    assert [problem.startswith("no values") for problem in problems] == [True]


def test_leaving_free_is_exact(gpu):
    with leaving_free(5 * 2**19):
        held = [torch.empty(2**17, device=gpu) for _ in range(5)]
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1, device=gpu)
        held.pop()
        torch.empty(2**17, device=gpu)
