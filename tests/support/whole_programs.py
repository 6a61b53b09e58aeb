"""Training programs drawn from seeds, on a GPU that torch's own checkpoint just fits.

Under the defaults each must train from its first step, and equal one reference throughout.

    PYTHONPATH=tests tests/standin/run -m support.whole_programs 0 500
"""

import contextlib
import functools
import gc
import random
import sys
import threading
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import recoup

from . import gpu
from .training import differences, train

WIDTH, STEPS = 64, 4
SEGMENT_BYTES = 2 * 2**20
LAYOUTS = ("around", "inside", "closure", "nested", "chunked loss", "around the model")
FEATURES = ("ctx", "in place", "gradient mode", "statistics", "queue", "dropout")


@dataclass(frozen=True)
class Program:
    layout: str
    is_reentrant: bool
    features: tuple[str, ...]
    depth: int
    tokens: int
    retains: bool
    has_thread: bool

    @staticmethod
    def draw(seed):
        rng = random.Random(seed)
        return Program(
            rng.choice(LAYOUTS),
            rng.random() < 0.4,
            tuple(feature for feature in FEATURES if rng.random() < 0.25),
            rng.choice([4, 6, 8]),
            rng.choice([256, 512, 768]),
            rng.random() < 0.2,
            rng.random() < 0.3,
        )


class KeptSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x.cos()


class Halve(torch.autograd.Function):
    """As Triton's rotary kernels do, it works in place on `x.contiguous()`."""

    @staticmethod
    def forward(ctx, x):
        y = x.contiguous()
        if y is x:
            ctx.mark_dirty(x)
        return y.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


class Block(nn.Module):
    def __init__(self, features, inner_checkpoint):
        super().__init__()
        self.features, self.inner_checkpoint = features, inner_checkpoint
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm = (nn.BatchNorm1d if "statistics" in features else nn.LayerNorm)(WIDTH)
        self.register_buffer("queue", torch.zeros(4200 * ("queue" in features), WIDTH))
        self.at = 0

    def forward(self, x):
        return self.inner_checkpoint(self.work, x)

    def work(self, x):
        hidden = self.up(self.norm(x))
        hidden = KeptSine.apply(hidden) if "ctx" in self.features else functional.gelu(hidden)
        branch = self.down(hidden)
        if "in place" in self.features:
            branch = Halve.apply(hidden[:, :WIDTH]) + Halve.apply(branch)
        if "gradient mode" in self.features and torch.is_grad_enabled():
            branch = branch * 0.75
        if "queue" in self.features:
            self.queue[self.at : self.at + 8] = branch[:8].detach()
            self.at += 8
        return x + functional.dropout(branch, 0.125 * ("dropout" in self.features))


def call(function, *args):
    return function(*args)


class Model(nn.Module):
    def __init__(self, program, checkpoint):
        super().__init__()
        self.layout, self.checkpoint = program.layout, checkpoint
        inner = checkpoint if self.layout == "inside" else call
        self.blocks = nn.ModuleList(Block(program.features, inner) for _ in range(program.depth))

    def forward(self, x):
        if self.layout != "nested":
            return self.run(x, 0, len(self.blocks))
        for start in range(0, len(self.blocks), 2):
            x = self.checkpoint(self.run, x, start, start + 2)
        return x

    def run(self, x, start, end):
        for index in range(start, end):
            if self.layout == "closure":
                x = self.checkpoint(lambda x, index=index: self.blocks[index](x), x)
            else:
                x = (call if self.layout == "inside" else self.checkpoint)(self.blocks[index], x)
        return x


def loss_of(program, model):
    x = torch.randn(program.tokens, WIDTH, device="cuda", requires_grad=True)
    if program.layout == "around the model":
        for _ in range(2):
            x = model.checkpoint(model, x)
    else:
        x = model(x)
    if program.layout == "chunked loss":
        wide = lambda part: part.repeat(1, 16).sin().square().mean()  # noqa: E731
        loss = sum(model.checkpoint(wide, part) for part in x.chunk(4))
    else:
        loss = x.square().mean()
    if program.retains:
        loss.backward(retain_graph=True)
    return loss


@contextlib.contextmanager
def drawing_thread(drawn):
    stop = threading.Event()

    def draw():
        while not stop.wait(0.002):
            drawn.append(random.random())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def run(program, way, room_bytes=None):
    """The record of the steps with the buffers, and the most that the allocator reserved."""
    torch.manual_seed(0)
    own = functools.partial(checkpoint, use_reentrant=program.is_reentrant)
    model = Model(program, call if way == "plain" else own).cuda()
    gpu.release_memory()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    with contextlib.ExitStack() as stack:
        if way == "recoup":
            stack.enter_context(gpu.limited(room_bytes))
            stack.callback(recoup.apply(model).remove)
        record = train(model, lambda _: loss_of(program, model), STEPS)
    reserved_bytes = torch.cuda.max_memory_reserved() - before_bytes
    record = {name: t.cpu() for name, t in (record | dict(model.named_buffers())).items()}
    return record, reserved_bytes


def faults_of(seed):
    program, drawn = Program.draw(seed), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (plain, _), (torchs, need_bytes) = run(program, "plain"), run(program, "torch")
        room_bytes = need_bytes + max(need_bytes // 50, SEGMENT_BYTES)
        try:
            with drawing_thread(drawn) if program.has_thread else contextlib.nullcontext():
                found, _ = run(program, "recoup", room_bytes)
        except (torch.OutOfMemoryError, recoup.RecoupError) as error:
            return [f"{program}: {type(error).__name__}: {str(error)[:150]}"]
        finally:
            gc.collect()
    faults = [] if len(set(drawn)) == len(drawn) else [f"{program}: a thread's numbers repeat"]
    unlike = [differences(found, reference) for reference in (plain, torchs)]
    if all(unlike):
        faults.append(f"{program}: unlike plain training in {unlike[0][:2]}, torch {unlike[1][:2]}")
    return faults


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    count = 0
    for seed in range(*map(int, sys.argv[1:])):
        for fault in faults_of(seed):
            print(f"seed {seed}: {fault}", flush=True)
            count += 1
    sys.exit(f"{count} faults" if count else 0)
