"""Whole training runs in which no step is like the last, each drawn from a seed.

A run is trained under torch's full checkpointing, whose highest peak then is recoup's budget.

    python -m support.irregular --runs 500
    python -m support.irregular --runs 100 --gpu
"""

import argparse
import contextlib
import gc
import random
import sys
import warnings
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import recoup
from recoup._devices.cpu import RECORD_BYTES

from . import devices, gpu

WIDTH, HEADS, RANK = 64, 1, 4
LEAST_TOKENS, MOST_TOKENS = 8, 240
STEPS = 40
IN_FORWARD = "ran out of memory in forward"
#: Operations and saved tensors of one call of a block, at the most.
RECORDS_PER_CALL = 36
SEGMENT_BYTES, MOST_SEGMENTS = 2 * 2**20, 64


class Linear(nn.Linear):
    def __init__(self, inputs, outputs, lora):
        super().__init__(inputs, outputs)
        self.adapter = None
        if lora:
            self.requires_grad_(False)
            self.adapter = nn.Sequential(nn.Linear(inputs, RANK), nn.Linear(RANK, outputs))

    def forward(self, x):
        y = super().forward(x)
        return y if self.adapter is None else y + self.adapter(x)


class Block(nn.Module):
    def __init__(self, lora):
        super().__init__()
        self.qkv, self.out = Linear(WIDTH, 3 * WIDTH, lora), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        for part in (self.out, self.up, self.down):
            part.requires_grad_(not lora)

    def forward(self, x):
        heads = self.qkv(functional.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.layer_norm(x, (WIDTH,)))))


def _checkpoint(block, x):
    return checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


class Model(nn.Module):
    def __init__(self, layers, lora):
        super().__init__()
        self.embed, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8)
        self.embed.requires_grad_(not lora)
        self.blocks = nn.ModuleList(Block(lora) for _ in range(layers))
        self.checkpoints = False

    def forward(self, x, dropped=()):
        x = self.embed(x)
        for number, block in enumerate(self.blocks):
            if number not in dropped:
                x = _checkpoint(block, x) if self.checkpoints else block(x)
        return self.head(x)


@dataclass(frozen=True)
class Pass:
    tokens: int
    with_gradients: bool
    dropped: frozenset[int]
    through_critic: bool
    #: The loss spreads each token over this many hidden states' worth of classes.
    loss_weight: int


@dataclass(frozen=True)
class Step:
    passes: tuple[Pass, ...]
    clears_gradients: bool


@dataclass(frozen=True)
class Run:
    layers: int
    lora: bool
    steps: tuple[Step, ...]


def draw(seed, steps=STEPS):
    rng = random.Random(seed)
    layers = rng.randint(3, 5)
    has = {
        name: rng.random() < 0.4
        for name in ("buckets", "mixed", "teacher", "drop", "critic", "loss", "accumulation")
    }
    most_calls = rng.choice((1, 2, 4, 8))

    def any_tokens():
        return round(LEAST_TOKENS * (MOST_TOKENS / LEAST_TOKENS) ** rng.random())

    buckets = [any_tokens() for _ in range(3)]

    def draw_pass(tokens, with_gradients):
        dropped = {n for n in range(layers) if has["drop"] and rng.random() < 0.2}
        return Pass(
            tokens=any_tokens() if has["mixed"] else tokens,
            with_gradients=with_gradients,
            dropped=frozenset(sorted(dropped)[: layers - 1]),
            through_critic=has["critic"] and rng.random() < 0.4,
            loss_weight=rng.choice((2, 4, 12)) if has["loss"] and rng.random() < 0.25 else 0,
        )

    def draw_step():
        tokens = rng.choice(buckets) if has["buckets"] else any_tokens()
        calls = rng.randint(1, most_calls) if rng.random() < 0.4 else 1
        passes = [draw_pass(tokens, True) for _ in range(calls)]
        if has["teacher"] and rng.random() < 0.5:
            passes.insert(rng.randint(1, calls), draw_pass(tokens, False))
        return Step(tuple(passes), not has["accumulation"] or rng.random() < 0.4)

    return Run(layers, rng.random() < 0.5, tuple(draw_step() for _ in range(steps)))


class Trainer:
    def __init__(self, run):
        torch.manual_seed(0)
        self.models = Model(run.layers, run.lora), Model(2, lora=False)
        for model in self.models:
            model.to(devices.current())
        trained = [p for model in self.models for p in model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.SGD(trained, lr=1e-3)
        self._data = torch.randn(1, 4, MOST_TOKENS, 8).to(devices.current())
        self._classes = torch.randn(8, 12 * WIDTH).to(devices.current())

    def inputs_for(self, step):
        return [self._data[0, :, : one.tokens].clone() for one in step.passes]

    def loss_of(self, step, inputs):
        model, critic = self.models
        total = 0
        for one, x in zip(step.passes, inputs, strict=True):
            with torch.set_grad_enabled(one.with_gradients):
                y = model(x, one.dropped)
                y = critic(y) if one.through_critic else y
                if one.loss_weight:
                    y = (y @ self._classes[:, : one.loss_weight * WIDTH]).log_softmax(-1)
                loss = y.mean()
                del y
            total = total + loss
        return total

    def finish(self, step):
        """Returns a digest of the gradients."""
        gradients = [p.grad for m in self.models for p in m.parameters() if p.grad is not None]
        digest = hash(tuple(g.cpu().numpy().tobytes() for g in gradients))
        if step.clears_gradients:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return digest


def block_calls(run, step):
    passes = [one for one in step.passes if one.with_gradients]
    return sum(run.layers - len(one.dropped) + 2 * one.through_critic for one in passes)


def checkpoint_flops(run, step):
    """What torch's checkpoint recomputes. It stops early, before the last product."""
    flops = 0
    for one in step.passes:
        rows = 4 * one.tokens
        block = 2 * rows * 8 * WIDTH**2 + 4 * rows * one.tokens * WIDTH
        adapter = 2 * rows * 4 * WIDTH * RANK * run.lora
        flops += one.with_gradients * (
            (run.layers - len(one.dropped)) * (block + adapter) + 2 * block * one.through_critic
        )
    return flops


def first_sights(run):
    """The steps whose loss is larger than any before."""
    largest, found = 0, set()
    for number, step in enumerate(run.steps):
        size = max(one.tokens * one.loss_weight for one in step.passes)
        if size > largest:
            largest = size
            found.add(number)
    return found


@dataclass
class Outcome:
    #: What went wrong, by the number of the step.
    faults: dict[int, str] = field(default_factory=dict)
    excused_steps: int = 0
    replay_flops: float = 0
    checkpoint_flops: float = 0


def on_cpu(run):
    """Each step may add what full checkpointing adds at the most, and the tape's records."""
    gc.collect()
    trainer, budget_bytes, digests = Trainer(run), 0, []
    for model in trainer.models:
        model.checkpoints = True
    for step in run.steps:
        inputs = trainer.inputs_for(step)
        with recoup.measure_peak("cpu") as peak:
            trainer.loss_of(step, inputs).backward()
        digests.append(trainer.finish(step))
        record_bytes = RECORDS_PER_CALL * RECORD_BYTES * block_calls(run, step)
        budget_bytes = max(budget_bytes, peak.bytes + record_bytes)

    trainer = Trainer(run)
    handles = [recoup.apply(model, budget=f"+{budget_bytes}B") for model in trainer.models]

    def train(step):
        inputs = trainer.inputs_for(step)
        with recoup.measure_peak("cpu") as peak:
            trainer.loss_of(step, inputs).backward()
        share = max(peak.bytes, handles[0].stats().peak_bytes) / budget_bytes
        return f"took {share:.3f} of the budget" if share > 1 else None

    return _judge(run, trainer, handles, digests, train)


def _checkpoint_within(run, free_bytes):
    """The digests of full checkpointing's gradients, or None if it runs out of memory."""
    trainer, digests = Trainer(run), []
    for model in trainer.models:
        model.checkpoints = True
    gpu.release_memory()
    with gpu.leaving_free(free_bytes), contextlib.suppress(torch.OutOfMemoryError):
        for step in run.steps:
            trainer.loss_of(step, trainer.inputs_for(step)).backward()
            digests.append(trainer.finish(step))
        return digests
    return None


def _least_for_checkpointing(run):
    """In whole segments of the allocator. Returns the digests too."""
    too_few, enough, digests = 0, MOST_SEGMENTS, None
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        if found := _checkpoint_within(run, count * SEGMENT_BYTES):
            enough, digests = count, found
        else:
            too_few = count
    return enough * SEGMENT_BYTES, digests


def on_gpu(run, **settings):
    """The device has just what full checkpointing needs, and recoup has its defaults."""

    def train(step):
        loss = None
        try:
            loss = trainer.loss_of(step, trainer.inputs_for(step))
            loss.backward()
        except torch.OutOfMemoryError:
            return IN_FORWARD if loss is None else "ran out of memory in backward"
        return None

    with devices.using("cuda"):
        needed_bytes, digests = _least_for_checkpointing(run)
        trainer = Trainer(run)
        gpu.release_memory()
        with gpu.leaving_free(needed_bytes):
            handles = [recoup.apply(model, **settings) for model in trainer.models]
            return _judge(run, trainer, handles, digests, train)


def _judge(run, trainer, handles, digests, train):
    outcome, excuses, is_comparable = Outcome(), first_sights(run), True
    for number, step in enumerate(run.steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", recoup.RecoupWarning)
            fault = train(step) or next((str(warning.message) for warning in caught), None)
        is_comparable &= fault is None or "memory" not in fault
        if trainer.finish(step) != digests[number] and is_comparable:
            outcome.faults[number] = "gave other gradients"
        elif fault is not None and number in excuses and fault != IN_FORWARD:
            outcome.excused_steps += 1
        elif fault is not None:
            outcome.faults[number] = fault
        outcome.replay_flops += stats.replay_flops if (stats := handles[0].stats()) else 0
        outcome.checkpoint_flops += checkpoint_flops(run, step)
    for handle in handles:
        handle.remove()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--gpu", action="store_true", help="a real one, or the stand-in")
    parser.add_argument("--no-offload", action="store_true", help="on the GPU")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(arguments.gpu)
    outcomes = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        run, offload = draw(seed, arguments.steps), False if arguments.no_offload else "auto"
        outcomes.append(on_gpu(run, offload=offload) if arguments.gpu else on_cpu(run))
        gc.freeze()  # Or each collection would go through all of PyTorch.
        for number, fault in outcomes[-1].faults.items():
            print(f"seed {seed}, step {number}: {fault}", flush=True)
    faults = sum(len(outcome.faults) for outcome in outcomes)
    excused = sum(outcome.excused_steps for outcome in outcomes)
    print(f"{faults} faults; {excused} steps passed the budget at the first sight of a loss")
    print(f"replayed {replayed_share(outcomes):.2f} of full checkpointing's FLOPs")
    sys.exit(bool(faults))


def replayed_share(outcomes):
    return sum(o.replay_flops for o in outcomes) / sum(o.checkpoint_flops for o in outcomes)


if __name__ == "__main__":
    main()
