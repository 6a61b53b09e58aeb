"""Which plan a model ends up with, and how soon."""

import itertools
import random
import re

import pytest
import torch
from torch import nn

import recoup
from support import devices, training, zoo

pytestmark = pytest.mark.usefixtures("on_device")


class Block(nn.Module):
    def __init__(self, width, opaque=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.opaque = opaque

    def forward(self, x):
        hidden = self.up(x).tanh()
        return x + self.down(Doubled.apply(hidden) if self.opaque else hidden).sin()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with devices.array_of(x) as array:
            return torch.from_numpy(2 * array).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def sequence(*modules):
    return nn.Sequential(*modules).to(devices.current())


def sample(*shape):
    return torch.randn(shape, device=devices.current())


def stack(count=6, width=32, **options):
    torch.manual_seed(0)
    return sequence(*(Block(width, **options) for _ in range(count)))


def step(model, x):
    model(x).square().mean().backward()
    model.zero_grad()
    return recoup.handle_of(model).stats()


@pytest.mark.gpu_sweep
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_model_that_fits_recomputes_nothing_from_its_second_step(name):
    run = training.reused(name, "full", devices.current())
    handle = recoup.apply(run.model, budget="+1GiB")
    for seed in (0, 0, 1):
        run.loss(seed).backward()
        run.model.zero_grad()
        assert (handle.stats().recomputed_bytes == 0) == (handle.stats().steps > 1)


def test_blocks_with_an_opaque_kernel_follow_their_plan_at_once():
    model, x = stack(opaque=True), sample(512, 32)
    recoup.apply(model, blocks=Block, budget="+1GiB")
    assert step(model, x).recomputed_bytes > 0
    # The first block's Function was watched in the first step, so its graph is new in the second.
    assert not any(block.recomputed_bytes for block in step(model, x).blocks[1:])
    assert [step(model, x).recomputed_bytes for _ in range(2)] == [0, 0]


def test_frozen_blocks_on_constant_inputs_take_no_part_of_the_budget():
    """A UNet with adapters begins with such blocks."""
    model, x = stack(count=12), sample(4096, 32)
    model[:10].requires_grad_(False)
    recoup.apply(model, blocks=Block, budget="min")
    stats = [step(model, x) for _ in range(3)][-1]
    assert [block.kept_bytes for block in stats.blocks[:10]] == [0] * 10
    assert stats.predicted_peak_bytes < stats.peak_bytes + 2 * x.nbytes


def test_min_is_lean_even_where_an_embeddings_gradient_is_the_peak():
    model = sequence(nn.Embedding(100_000, 32), stack())
    recoup.apply(model, blocks=Block, budget="min", offload=False)
    for _ in range(3):
        stats = step(model, torch.arange(256, device=devices.current()))
        assert stats.recomputed_bytes > stats.kept_bytes
        assert stats.predicted_peak_bytes >= model[0].weight.nbytes


@pytest.mark.parametrize("rows", [700, 1900, 3100])
def test_the_floors_in_a_refusal_are_accepted_as_they_are_printed(rows, tmp_path):
    model, x = stack(count=12), sample(rows, 32)
    recoup.apply(model, blocks=Block, budget="+1KiB", offload=False)
    step(model, x)
    with pytest.raises(recoup.BudgetError) as refusal:
        step(model, x)
    floor = re.search(r"below the (\S+ \S+) that", str(refusal.value))[1]
    lowered = re.search(r"lower the floor to (\S+ \S+)\.", str(refusal.value))[1]
    for budget, tiers in ((floor, {"offload": False}), (lowered, {"offload_dir": tmp_path})):
        recoup.apply(model, blocks=Block, budget=budget, **tiers)
        assert [step(model, x).steps for _ in range(3)] == [1, 2, 3]


def test_shapes_never_seen_are_planned_and_stay_within_the_budget():
    model, budget_bytes = stack(), 6 * 2**20
    shapes = list(itertools.product((1, 2), range(500, 1100, 100)))
    random.Random(0).shuffle(shapes)
    recoup.apply(model, blocks=Block, budget=f"+{budget_bytes}B")
    for number, shape in enumerate(shapes):
        x = sample(*shape, 32)
        with recoup.measure_peak(devices.current()) as peak:
            stats = step(model, x)
        assert peak.bytes <= budget_bytes
        if number and shape[0] == 1:  # There is room to keep more than the blocks' inputs.
            assert stats.kept_bytes > 2 * len(model) * x.nbytes


class Switching(Block):
    does_more = False

    def forward(self, x):
        y = super().forward(x)
        return y.cos() if self.does_more else y


def test_a_model_that_fits_is_learnt_again_when_its_blocks_change():
    model, x = sequence(*(Switching(32) for _ in range(5))), sample(512, 32)
    recoup.apply(model, blocks=Switching, budget="+1GiB")
    for does_more in (False, True):
        for block in model:
            block.does_more = does_more
        assert [step(model, x) for _ in range(3)][-1].recomputed_bytes == 0


def test_smaller_inputs_cure_a_refusal():
    model = stack()
    recoup.apply(model, blocks=Block, budget="+2MiB")
    for rows in (4000, 3000):
        step(model, sample(rows, 32))
        for _ in range(2):
            with pytest.raises(recoup.BudgetError):
                step(model, sample(rows, 32))
    for _ in range(3):
        assert step(model, sample(200, 32)).peak_bytes <= 2 * 2**20


def test_a_large_input_takes_little_of_a_budget_of_what_the_step_adds():
    model, x = sequence(nn.Linear(4096, 32), stack()), sample(512, 4096)
    recoup.apply(model, blocks=Block, budget="+3MiB")
    assert x.nbytes == 8 * 2**20
    assert [step(model, x) for _ in range(3)][-1].peak_bytes > 2 * 2**20


def test_a_generator_whose_backward_comes_after_its_critics_uses_its_budget():
    generator, critic, x = stack(), stack(count=2), sample(2048, 32)
    handles = [recoup.apply(m, blocks=Block, budget="+12MiB") for m in (generator, critic)]
    for _ in range(4):
        fake = generator(x)
        critic(fake.detach()).mean().backward()
        stats = handles[0].stats()
        critic(fake).mean().backward()
        generator.zero_grad()
        critic.zero_grad()
    assert stats.peak_bytes <= 12 * 2**20
    assert stats.kept_bytes > 2 * len(generator) * x.nbytes


class OpaqueNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        with devices.array_of(x) as array:
            return torch.from_numpy(array**2 / 10).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] / 5


class ReadThenExposed(Block):
    def forward(self, x):
        return x.tanh() + OpaqueNorm.apply(x)


def test_an_argument_that_an_opaque_kernel_has_seen_is_still_offloaded(tmp_path):
    model = sequence(nn.Linear(32, 32), *(ReadThenExposed(32) for _ in range(12)))
    x = sample(2048, 32) / 4
    recoup.apply(model, blocks=ReadThenExposed, budget="min", offload_dir=tmp_path)
    assert [step(model, x) for _ in range(3)][-1].peak_bytes < 10 * x.nbytes
