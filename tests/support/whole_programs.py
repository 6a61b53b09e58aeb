"""Training programs drawn from seeds, on a GPU that torch's own checkpoint just fits.

Under the defaults each must train from its first step, and equal one reference throughout. Those
that can gain must together replay at most 0.6 of the FLOPs that torch's checkpoint recomputes.

    PYTHONPATH=tests tests/standin/run -m support.whole_programs 0 500
"""

import argparse
import contextlib
import functools
import gc
import random
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import recoup

from . import gpu
from .training import differences, train

WIDTH, STEPS = 64, 4
SEGMENT_BYTES = 2 * 2**20
MOST_REPLAYED_SHARE = 0.6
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
    #: Whether the pass that retains the graph asks only for the gradient of one weight.
    probes: bool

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
            rng.random() < 0.5,
        )

    @property
    def can_gain(self):
        """By the manual, the others have to run as under torch's checkpoint."""
        relies_on_two_passes = self.layout == "around the model" or bool(
            {"ctx", "gradient mode", "queue"}.intersection(self.features)
        )
        return not (self.is_reentrant and relies_on_two_passes)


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


def scaled_for_gradients(x):
    """A function of its own, as recoup distrusts all code that could ask for the mode."""
    return x * 0.75 if torch.is_grad_enabled() else x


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
        if "gradient mode" in self.features:
            branch = scaled_for_gradients(branch)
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
    if program.retains and program.probes and not program.is_reentrant:
        (slope,) = torch.autograd.grad(loss, model.blocks[1].up.weight, retain_graph=True)
        return loss / (1 + slope.norm())
    if program.retains:
        loss.backward(retain_graph=True)
    return loss


@contextlib.contextmanager
def drawing_thread(drawn):
    stop = threading.Event()

    def draw():
        while not stop.wait(0.002):
            drawn.append(random.random())

    random.seed(0)
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Run(NamedTuple):
    #: Each step's loss, gradients, buffers and random state.
    record: dict[str, torch.Tensor]
    reserved_bytes: int
    #: Of the products in the last step. Only the stand-in counts them.
    flops: float


def count_flops():
    return gpu.standin.counters()["flops"] if gpu.standin else 0


def run(program, way, room_bytes=None):
    torch.manual_seed(0)
    own = functools.partial(checkpoint, use_reentrant=program.is_reentrant)
    model = Model(program, call if way == "plain" else own).cuda()
    buffers, flops_before = {}, []

    def note_buffers(step):
        buffers.update({f"before step {step}: {n}": t.cpu() for n, t in model.named_buffers()})

    def loss_at(step):
        note_buffers(step)
        flops_before.append(count_flops())
        return loss_of(program, model)

    gpu.release_memory()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    with contextlib.ExitStack() as stack:
        if way == "recoup":
            stack.enter_context(gpu.limited(room_bytes))
            stack.callback(recoup.apply(model).remove)
        record = train(model, loss_at, STEPS)
    note_buffers(STEPS)
    return Run(
        {name: tensor.cpu() for name, tensor in record.items()} | buffers,
        torch.cuda.max_memory_reserved() - before_bytes,
        count_flops() - flops_before[-1],
    )


class Outcome(NamedTuple):
    faults: list[str]
    #: Beyond plain training's.
    replayed_flops: float = 0
    torchs_flops: float = 0


def try_out(program):
    drawn = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, torchs = run(program, "plain"), run(program, "torch")
        room_bytes = torchs.reserved_bytes + max(torchs.reserved_bytes // 50, SEGMENT_BYTES)
        try:
            with drawing_thread(drawn) if program.has_thread else contextlib.nullcontext():
                ours = run(program, "recoup", room_bytes)
        except (torch.OutOfMemoryError, recoup.RecoupError) as error:
            return Outcome([f"{type(error).__name__}: {str(error)[:150]}"])
    faults, undisturbed = [], random.Random(0)
    if drawn != [undisturbed.random() for _ in drawn]:
        faults.append("a thread drew other numbers")
    unlike = [differences(ours.record, reference.record) for reference in (plain, torchs)]
    if all(unlike):
        faults.append(f"unlike plain training in {unlike[0][:2]}, and torch in {unlike[1][:2]}")
    return Outcome(faults, ours.flops - plain.flops, torchs.flops - plain.flops)


def replayed_share(outcomes):
    torchs_flops = sum(outcome.torchs_flops for outcome in outcomes)
    return sum(outcome.replayed_flops for outcome in outcomes) / max(torchs_flops, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first_seed", type=int)
    parser.add_argument("end_seed", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each program's FLOPs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    outcomes, gaining = [], []
    for seed in range(arguments.first_seed, arguments.end_seed):
        gc.collect()
        gc.freeze()  # Or each collection would go through all of PyTorch.
        program = Program.draw(seed)
        outcomes.append(outcome := try_out(program))
        gaining += [outcome] * program.can_gain
        notes = [f"replayed {replayed_share([outcome]):.2f}"] * arguments.verbose
        for line in outcome.faults or notes:
            print(f"seed {seed}: {program}: {line}", flush=True)
    fault_count, share = sum(len(outcome.faults) for outcome in outcomes), replayed_share(gaining)
    print(f"{len(outcomes)} programs, {fault_count} faults")
    if gpu.standin:
        print(
            f"the last step replayed {share:.2f} of torch's FLOPs in the {len(gaining)} that can "
            f"gain, and {replayed_share(outcomes):.2f} in all"
        )
    sys.exit(fault_count > 0 or share > MOST_REPLAYED_SHARE)


if __name__ == "__main__":
    main()
