"""What a random block is made of. Each instruction takes two square matrices and gives one."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from .. import devices
from ..hazards.opaque_kernels import NumpyTanh, jitter


@dataclass(frozen=True)
class Instruction:
    run: Callable
    #: Which of the operands `a` and `b`, and the result `r`, autograd may save.
    saves: str = ""
    aliases: bool = False  # the result shares the memory of `a`
    writes: bool = False  # to `a`
    overlaps: bool = False  # the result cannot be written to
    opaque: bool = False


def fresh(run, saves=""):
    return Instruction(run, saves)


def view(run, overlaps=False):
    return Instruction(run, aliases=True, overlaps=overlaps)


def write(run, saves="", opaque=False):
    def then_return_it(m, a, b):
        if b.untyped_storage() is a.untyped_storage():
            b = b.clone()
        run(m, a, b)
        return a

    return Instruction(then_return_it, saves, aliases=True, writes=True, opaque=opaque)


def kernel(run, saves=""):
    return Instruction(run, saves, opaque=True)


class PointerCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        with (
            devices.bytes_at(out.data_ptr(), x.nbytes, x.device) as to,
            devices.bytes_at(x.data_ptr(), x.nbytes, x.device) as source,
        ):
            to[:] = source
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        gate = b.sigmoid()
        ctx.save_for_backward(a, gate)
        return a * gate

    @staticmethod
    def backward(ctx, grad):
        a, gate = ctx.saved_tensors
        return grad * gate, grad * a * gate * (1 - gate)


def fill_blank(m, a, b):
    out = torch.empty_like(a)
    out[:, ::2], out[:, 1::2] = a[:, ::2], b[:, 1::2]
    return out


def rotate(m, a, b):
    turned = torch.complex(a, b).conj() * torch.polar(torch.ones_like(m.angles), m.angles)
    return turned.conj().imag


def attend(m, a, b):
    return F.scaled_dot_product_attention(*(t[None, None] for t in (a, b, b)))[0, 0]


def without_gradient(m, a, b):
    with torch.no_grad():
        shift = b.sin() + m.bias
    return a + shift


def inner_gradient(m, a, b):
    leaf = b.detach().clone().requires_grad_()
    return a + torch.autograd.grad(leaf.sin().exp().sum(), leaf)[0]


def survive_failure(m, a, b):
    with contextlib.suppress(RuntimeError):
        a.detach().add_(b.detach()[None].expand(2, -1, -1))


def count_calls(m, a, b):
    m.calls += 1
    return a * (1 + m.calls / 64)


def keep_feature(m, a, b):
    m.feature = a
    return a + b


def update_table(m, a, b):
    shifted = a + m.table
    m.table.lerp_(b.detach(), 0.25)
    return shifted


def update_weight(m, a, b):
    shifted = a + m.drift
    m.drift.data.mul_(0.75)
    return shifted + m.drift


def clip_through_numpy(m, a, b):
    with devices.array_of(a) as array:
        array.clip(-0.5, 0.5, out=array)


def halve_through_dlpack(m, a, b):
    if a.is_cuda:  # numpy takes only the host's memory.
        torch.from_dlpack(a.detach()).mul_(0.5)
    elif (array := np.from_dlpack(a.detach())).flags.writeable:
        array *= 0.5


def clear_through_storage(m, a, b):
    with devices.bytes_at(a.untyped_storage().data_ptr(), 8, a.device) as span:
        span[:] = 0


def from_scratch_array(m, a, b):
    with devices.array_of(b) as array:
        m.scratch[:] = array
    return a + torch.from_numpy(m.scratch).to(a.device)


def in_half_precision(m, a, b):
    with torch.autocast(a.device.type, torch.bfloat16):
        return F.linear(a[:2], m.weight).float().repeat(len(a) // 2, 1)


INSTRUCTIONS = {
    "add": fresh(lambda m, a, b: a + b),
    "scale": fresh(lambda m, a, b: a * m.factor),
    "bias": fresh(lambda m, a, b: a + m.bias),
    "multiply": fresh(lambda m, a, b: a * b, "ab"),
    "sin": fresh(lambda m, a, b: a.sin(), "a"),
    "tanh": fresh(lambda m, a, b: a.tanh(), "r"),
    "matmul": fresh(lambda m, a, b: a @ b / len(a), "ab"),
    "linear": fresh(lambda m, a, b: F.linear(a, m.weight, m.bias), "a"),
    "norm": fresh(lambda m, a, b: F.layer_norm(a, a.shape[1:], m.bias), "a"),
    "batch_norm": fresh(lambda m, a, b: m.batch_norm(a), "a"),
    "softmax": fresh(lambda m, a, b: a.softmax(0), "r"),
    "attend": fresh(attend, "abr"),
    "clone": fresh(lambda m, a, b: a.clone()),
    "cast": fresh(lambda m, a, b: a.half().float()),
    "cat": fresh(lambda m, a, b: torch.cat([a, b, a], 1)[:, 1::3]),
    "where": fresh(lambda m, a, b: torch.where(b > 0, a, b)),
    "sort": fresh(lambda m, a, b: a.sort(1).values),
    "cumsum": fresh(lambda m, a, b: a.cumsum(1) / len(a)),
    "index": fresh(lambda m, a, b: a[b[0].argsort()]),
    "masked": fresh(lambda m, a, b: a + b[b > 0].sum() / b.numel()),
    "branch": fresh(lambda m, a, b: a.cos() if b[0, 0] > 0 else -a, "a"),
    "literal": fresh(lambda m, a, b: a + a.new_tensor([0.5] * len(a)).mul_(3)),
    "bits": fresh(lambda m, a, b: a + (b.detach().view(torch.int32) & 3)),
    "out": fresh(lambda m, a, b: a + torch.sin(b.detach(), out=a.new_empty(0))),
    "blank": fresh(fill_blank),
    "rotate": fresh(rotate, "ab"),
    "autocast": fresh(in_half_precision),
    "no_grad": fresh(without_gradient),
    "inner_gradient": fresh(inner_gradient),
    "dropout": fresh(lambda m, a, b: F.dropout(a, 0.3)),
    "noise": fresh(lambda m, a, b: a + torch.randn_like(a)),
    "generator": fresh(
        lambda m, a, b: a + torch.rand(a.shape, generator=m.generator, device=a.device)
    ),
    "shuffle": fresh(lambda m, a, b: a[torch.randperm(len(a), device=a.device)]),
    "count_calls": fresh(count_calls),
    "keep_feature": fresh(keep_feature),
    "update_table": fresh(update_table),
    "update_weight": fresh(update_weight),
    "transpose": view(lambda m, a, b: a.t()),
    "detach": view(lambda m, a, b: a.detach()),
    "data": view(lambda m, a, b: a.data),
    "reshape": view(lambda m, a, b: a.reshape(-1).view(a.shape)),
    "expand": view(lambda m, a, b: a[1].expand_as(a), overlaps=True),
    "add_": write(lambda m, a, b: a.add_(b)),
    "scale_": write(lambda m, a, b: a.mul_(0.75)),
    "relu_": write(lambda m, a, b: a.relu_(), "a"),
    "row_": write(lambda m, a, b: a[1].copy_(b[:, 0])),
    "columns_": write(lambda m, a, b: a[:, ::2].sub_(b[:, 1::2])),
    "zero_": write(lambda m, a, b: a[:2].zero_()),
    "mask_": write(lambda m, a, b: a.masked_fill_(b > 1, 0.25)),
    "put_": write(lambda m, a, b: a.index_put_((torch.tensor([0, 2]),), b[:2])),
    "dropout_": write(lambda m, a, b: F.dropout(a, 0.3, inplace=True)),
    "uniform_": write(lambda m, a, b: a.detach()[0].uniform_()),
    "data_": write(lambda m, a, b: a.data.add_(b.data)),
    "out_": write(lambda m, a, b: torch.cos(b.detach(), out=a.detach())),
    "foreach_": write(lambda m, a, b: torch._foreach_mul_([a.detach()[0], a.detach()[1]], 0.5)),
    "failure_": write(survive_failure),
    "numpy_": write(clip_through_numpy, opaque=True),
    "dlpack_": write(halve_through_dlpack, opaque=True),
    "storage_": write(clear_through_storage, opaque=True),
    "numpy_function": kernel(lambda m, a, b: NumpyTanh.apply(a), "r"),
    "pointer_function": kernel(lambda m, a, b: PointerCopy.apply(a)),
    "function": kernel(lambda m, a, b: Gate.apply(a, b), "a"),
    "custom_op": kernel(lambda m, a, b: a + jitter(b.detach())),
    "scratch_array": kernel(from_scratch_array),
}
