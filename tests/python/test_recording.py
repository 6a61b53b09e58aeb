"""Recording changes nothing that PyTorch computes, and sees all that a block does."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import recoup
from support.hazards import DEPTH, DIM, Net, heads, loss_of, sample
from support.training import differences, train

pytestmark = pytest.mark.usefixtures("on_device")

SETTINGS = {"auto": {}, "min": {"budget": "min"}, "full": {"policy": "full"}}
#: Under any dispatch mode PyTorch takes another branch in each of these.
BRANCHING = {
    "matmul": lambda b, x: (x.transpose(0, 1) @ b.mix).transpose(0, 1),
    "linear": lambda b, x: (
        F.linear(x[:, :4].bfloat16().transpose(0, 1), b.up.weight[:DIM].bfloat16(), b.up.bias[:DIM])
        .float()
        .mean()
        + x
    ),
    "matrix_norm": lambda b, x: x / torch.linalg.matrix_norm(b.up.weight.detach(), 2),
    "svdvals": lambda b, x: x * torch.linalg.svdvals(b.up.weight.detach()),
    "eigvalsh": lambda b, x: x * torch.linalg.eigvalsh(b.mix[0] + b.mix[0].T),
}


def record_of(first, settings=None, steps=4):
    torch.manual_seed(0)
    model = Net(lambda b, x: x + b.mlp(first(b, x)), mix=lambda: torch.randn(1, DIM, DIM) / 8)
    handle = None if settings is None else recoup.apply(model, **settings)
    return train(model, lambda _: loss_of(model(sample())), steps), handle


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", BRANCHING)
def test_arithmetic_is_plain_trainings_in_every_step(name, setting):
    record, _ = record_of(BRANCHING[name], SETTINGS[setting])
    assert differences(record, record_of(BRANCHING[name])[0]) == []


def test_what_factories_make_is_replayed():
    def first(block, x):
        table = x.new_zeros(x.shape)
        table[..., ::2] = (
            torch.arange(DIM // 2, device=x.device)
            * torch.randn(x.shape[:2], device=x.device)[..., None]
        )
        return x * table

    record, handle = record_of(first, {"policy": "full"})
    assert differences(record, record_of(first)[0]) == []
    assert (handle.stats().kept_bytes, handle.stats().rerun_calls) == (DEPTH * sample().nbytes, 0)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="PyTorch's checkpoint fails on it too")
@pytest.mark.parametrize("setting", ["min", "full"])
def test_higher_order_operator_trains_exactly(setting):
    def first(block, x):
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))

    record, _ = record_of(first, SETTINGS[setting], steps=2)
    assert differences(record, record_of(first, steps=2)[0]) == []


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_trains_exactly(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # It wants a GPU.

    def first(block, x):
        out = flex_attention.flex_attention(
            *[heads(x)] * 3, lambda score, b, h, q, k: score + q - k
        )
        return out.transpose(1, 2).flatten(2)

    record, _ = record_of(first, {"budget": "min"}, steps=2)
    assert differences(record, record_of(first, steps=2)[0]) == []


def test_operator_defined_inside_a_block_runs_its_backends_kernel():
    library = torch.library.Library("recording", "FRAGMENT")

    def first(block, x):
        if not hasattr(torch.ops.recording, "late"):
            library.define("late(Tensor x) -> Tensor")
            library.impl("late", lambda x: x * 0, "CompositeExplicitAutograd")
            library.impl("late", lambda x: x * 2, x.device.type.upper())
        return x + torch.ops.recording.late(x.detach())

    record, _ = record_of(first, {"policy": "full"}, steps=1)
    assert differences(record, record_of(lambda b, x: x + 2 * x.detach(), steps=1)[0]) == []


def test_result_of_atomics_is_kept_and_its_block_is_not_run_again():
    def first(block, x):
        return x.index_add(1, torch.arange(x.shape[1], device=x.device) % 8, x)

    record, handle = record_of(first, {"policy": "full"})
    assert differences(record, record_of(first)[0]) == []
    assert (handle.stats().kept_bytes, handle.stats().rerun_calls) == (
        2 * DEPTH * sample().nbytes,
        0,
    )


def test_model_in_a_folder_named_like_pytorchs_keeps_its_source_lines(tmp_path):
    scope = {}
    filename = f"{torch.__path__[0]}titan/model.py"
    exec(compile("def first(block, x):\n    return x.sin()", filename, "exec"), scope)
    _, handle = record_of(scope["first"], {"policy": "full"}, steps=1)
    handle.save_profile(tmp_path / "profile.json")
    assert "model.py:2" in (tmp_path / "profile.json").read_text()


@pytest.mark.cpu_only
def test_without_its_dispatch_key_recoup_reruns_blocks_and_then_leaves_pytorch_as_it_was():
    program = """
        import torch, recoup

        other = torch.library.Library("aten", "IMPL")
        other.impl("cauchy_", lambda *args, **kwargs: None, "CustomRNGKeyId")
        x = torch.randn(64, 8, requires_grad=True)
        expected, = torch.autograd.grad(x.sin().exp().sum(), x)
        calls = []
        loss = recoup.checkpoint(lambda x: calls.append(1) or x.sin().exp(), x).sum()
        assert torch.equal(torch.autograd.grad(loss, x)[0], expected) and len(calls) == 2
        del loss
        assert "data_ptr" not in vars(torch.Tensor)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)
