"""Trains a program with and without recoup, and compares all that can be seen of the two."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

import recoup

from .. import devices
from .instructions import INSTRUCTIONS


class Block(nn.Module):
    def __init__(self, lines, size):
        super().__init__()
        self.lines = lines
        self.step = self.calls = 0
        self.factor = 0.5
        self.feature = None
        self.generator = torch.Generator(devices.current()).manual_seed(1)
        self.weight = nn.Parameter(torch.randn(size, size) / size**0.5)
        self.bias = nn.Parameter(torch.randn(size))
        self.drift = nn.Parameter(torch.randn(size))
        self.batch_norm = nn.BatchNorm1d(size)
        self.register_buffer("table", torch.randn(size, size))
        self.angles = torch.randn(size, size).to(devices.current())
        self.scratch = np.zeros((size, size), np.float32)

    def forward(self, x, context):
        registers = [x, context]
        for line in self.lines:
            a, b = registers[line.a], registers[line.b]
            is_due = self.step >= line.from_step
            registers.append(INSTRUCTIONS[line.name].run(self, a, b) if is_due else a)
        return registers[-1]


class Net(nn.Module):
    """Has a set of blocks for each size, and calls those that fit its input."""

    def __init__(self, program):
        super().__init__()
        self.sizes = sorted(set(program.sizes))
        self.blocks = nn.ModuleList(Block(b, size) for size in self.sizes for b in program.bodies)
        self.to(devices.current())

    def forward(self, x, context, route):
        x = first = x.clone()
        context = context.clone()
        for block in (block for block in self.blocks if len(block.bias) == len(x)):
            if route == "add_in_place":
                x += block(x, context)
            elif route == "scale_in_place":
                x = block(x, context).mul_(0.5)
            elif route == "residual":
                x = x + block(x, context)
            elif route == "twice":
                x = block(block(x, context), context)
            else:
                x = block(x, first.clone() if route == "skip" else context)
        return x


@dataclass
class Outcome:
    steps: list[dict] = field(default_factory=list)
    error: Exception | None = None
    stats: list = field(default_factory=list)
    #: For each step in which plain training read a saved tensor that had changed, and so went
    #: wrong, what it should have given. Looked for only if the two outcomes differ.
    corrected: dict[int, dict] = field(default_factory=dict)


def trial(program, folder):
    """Returns the outcomes of plain training and of recoup."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, managed = _train(program, None), _train(program, folder)
        if fault_in(plain, managed):
            managed.corrected = _correct_changed_saves(program, plain)
        return plain, managed


def _correct_changed_saves(program, plain):
    """Autograd refuses such a step, unless the write went through `.data` or a pointer."""
    outcome, steps = Outcome(), set()

    def unpack(packed):
        now, as_saved = packed
        if now.isclose(as_saved, 0, 0, equal_nan=True).all():
            return now
        steps.add(len(outcome.steps))
        return as_saved

    with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.detach(), t.data.clone()), unpack):
        _train(program, None, outcome)
    # Batch norm saves its statistics and then updates them, which changes no gradient.
    pairs = enumerate(zip(plain.steps, outcome.steps, strict=False))
    return {step: right for step, (got, right) in pairs if step in steps and got != right}


def _train(program, folder, outcome=None):
    devices.seed(program.seed)
    net, outcome, handle = Net(program), outcome or Outcome(), None
    for block in net.blocks:
        block.weight.requires_grad_(not program.frozen)
    if folder is not None:
        policy = program.settings.get("policy", "auto")
        uses_tiers = "offload" in policy or (program.disk and policy == "auto")
        handle = recoup.apply(
            net,
            blocks=Block,
            offload=uses_tiers and "auto",
            offload_dir=folder if uses_tiers else None,
            **program.settings,
        )
    for step in range(len(program.sizes)):
        try:
            outcome.steps.append(_step_within_budget(program, net, step, handle))
        except RuntimeError as error:
            outcome.error = error
            break
        if handle is not None:
            outcome.stats.append(handle.stats())
    if handle is not None:
        handle.remove()
    return outcome


def _step_within_budget(program, net, step, handle):
    size = program.sizes[step]
    inputs = [torch.randn(size, size).to(devices.current()).requires_grad_() for _ in range(2)]
    if handle is not None and program.shares and (stats := handle.stats()) is not None:
        saved_bytes = stats.kept_bytes + stats.recomputed_bytes + stats.offloaded_bytes
        budget = stats.peak_bytes + int(program.shares[step] * saved_bytes)
        handle.set_budget("+1GiB" if program.shares[step] > 1 else f"+{budget}B")
    try:
        return _step(program, net, step, inputs)
    except recoup.BudgetError:
        handle.set_budget("min")
        return _step(program, net, step, inputs)


def _step(program, net, step, inputs):
    route = program.route if step >= program.route_from_step else "chain"

    def loss_of(factor):
        for block in net.blocks:
            block.step, block.factor, block.feature = step, factor, None
        loss = net(*inputs, route).square().mean()
        features = [block.feature for block in net.blocks if block.feature is not None]
        for block in net.blocks:
            block.factor, block.feature = 0.0, None
        return sum((feature.mean() for feature in features), loss)

    net.zero_grad()
    loss = loss_of(0.5)
    if program.backward == "abandoned" and step % 2:
        loss = loss_of(0.75)
    elif program.backward == "two_forwards":
        loss = loss + loss_of(0.75)
    elif program.backward == "retained":
        loss.backward(retain_graph=True)
    elif program.backward == "second_order":
        grads = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        loss = sum((grad.square().mean() for grad in grads if grad is not None), loss)
    loss.backward()

    seen = {"loss": loss, "random state": devices.rng_state(devices.current())}
    seen |= {f"input {i}": x.grad for i, x in enumerate(inputs)}
    seen |= {name: parameter.grad for name, parameter in net.named_parameters()}
    seen |= dict(net.named_buffers())
    record = {name: t.detach().cpu().numpy().tobytes() for name, t in seen.items() if t is not None}
    record["python state"] = [(b.calls, b.factor, b.feature) for b in net.blocks]
    record["generators"] = [b.generator.get_state().numpy().tobytes() for b in net.blocks]
    return record


def is_refused(managed):
    """recoup may raise only where plain training's own gradient is wrong."""
    return len(managed.steps) in managed.corrected and "was changed in place" in str(managed.error)


def fault_in(plain, managed):
    """What recoup did that plain training did not, or None."""
    for step, (expected, actual) in enumerate(zip(plain.steps, managed.steps, strict=False)):
        if actual == managed.corrected.get(step):
            continue
        if differing := [key for key in expected | actual if expected.get(key) != actual.get(key)]:
            return f"step {step} is silently wrong in {differing}"
    if len(managed.steps) > len(plain.steps):
        return f"step {len(plain.steps)} ran, although plain training raised {plain.error!r}"
    if len(managed.steps) < len(plain.steps) and not is_refused(managed):
        return f"step {len(managed.steps)} raised {managed.error!r}"
    return None
