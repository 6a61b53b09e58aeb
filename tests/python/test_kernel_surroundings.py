"""What lies around a kernel in forward is there again in a replay or a re-run."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import recoup
from recoup._pytorch import operators, private
from recoup._tape import drawing
from recoup._tape.global_state import KernelSettings
from support.exactness import assert_exact, record_of
from support.hazards import DIM, Net, chain


@torch.library.custom_op("surroundings::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Like bitsandbytes' 4-bit product, it leaves its dtype to autocast."""
    return F.linear(x, weight)


def under(context):
    def route(blocks, x):
        with context():
            return chain(blocks, x)

    return route


def test_a_rerun_has_forwards_default_device(gpu):
    def body(block, x):
        hidden = block.up(x * torch.linspace(0, 1, DIM))
        hidden.data_ptr()  # As Triton's launcher does, so that only a re-run can make it again.
        return x + block.down(hidden.sin())

    stats = assert_exact(lambda: Net(body, under(lambda: gpu)), gpu, {"policy": "full"})
    assert stats.rerun_calls > 0


def test_another_librarys_operator_is_replayed_under_forwards_autocast(device):
    def body(block, x):
        return x + project(x.detach(), block.table).float() * x

    def build():
        route = under(lambda: torch.autocast(device.type, torch.bfloat16))
        return Net(body, route, table=lambda: torch.eye(DIM))

    recoup.declare_repeatable(project)
    stats = assert_exact(build, device, {"policy": "full", "verify": "always"}, batch=1)
    assert stats.rerun_calls == 0 < stats.recomputed_bytes


@contextlib.contextmanager
def flipped(name):
    matmul = torch.backends.cuda.matmul
    setattr(matmul, name, not getattr(matmul, name))
    try:
        yield
    finally:
        setattr(matmul, name, not getattr(matmul, name))


CHANGES = {
    name: lambda name=name: flipped(name)
    for name in (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    )
    if hasattr(torch._C, f"_get_cublas_{name}")
}
CHANGES["priority"] = lambda: sdpa_kernel(
    [getattr(SDPBackend, name) for name in ("MATH", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")]
    + [SDPBackend.FLASH_ATTENTION],
    set_priority=True,
)


@pytest.mark.parametrize("name", CHANGES)
def test_settings_that_choose_a_gpus_kernel_are_put_back(name):
    forward = KernelSettings([*private.kernel_settings("cuda"), *private.ATTENTION_ORDER])
    with CHANGES[name]():
        assert forward.have_changed()
        with forward.imposed():
            assert not forward.have_changed()
        assert forward.have_changed()
    assert not forward.have_changed()


def test_a_rerun_has_the_order_of_kernels_that_the_first_attention_has_set():
    orders = []

    def body(block, x):
        get, put = private.ATTENTION_ORDER[0]
        if not orders:  # As PyTorch does on an H100.
            put(get()[::-1])
        orders.append(get())
        hidden = block.up(x)
        hidden.data_ptr()
        return x + block.down(hidden.sin())

    with contextlib.ExitStack() as stack:
        stack.callback(private.ATTENTION_ORDER[0][1], private.ATTENTION_ORDER[0][0]())
        record_of(lambda: Net(body), "cpu", {"policy": "full"}, steps=1)
    assert orders == [orders[0]] * 6


def test_topk_is_not_replayed_since_its_ties_can_vary():
    assert not operators.describe("aten::topk").traits & operators.Trait.IS_REPEATABLE


def test_a_device_without_an_index_draws_from_the_current_one(gpu):
    generator = drawing.generator_of({"device": torch.device("cuda")})
    assert generator is torch.cuda.default_generators[gpu.index]
