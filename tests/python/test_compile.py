"""Compiled code stays compiled under recoup, with the same gradients and within the budget."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recoup
from support import devices
from support.gpu import skip_on_standin
from support.training import differences, train

pytestmark = pytest.mark.usefixtures("on_device")

WIDTH, DEPTH, STEPS = 32, 6, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.to(devices.current())

    def forward(self, x):
        x = x.sin()
        for block in self.blocks:
            x = block(x)
        return x


class Backend:
    """Compiles with AOTAutograd, and counts the activations that compiled code computes."""

    def __init__(self):
        self.activations = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        count = sum(node.target is F.gelu for node in graph.graph.nodes)

        def run(*arguments):
            self.activations += count
            return compiled(*arguments)

        return run


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def blocks_wrapped(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def forwards_replaced(model, **options):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, **options)
    return model


def model_in_place(model, **options):
    model.compile(**options)
    return model


def model_wrapped(model, **options):
    return torch.compile(model, **options)


PER_BLOCK = [blocks_in_place, blocks_wrapped, forwards_replaced]
WHOLE = [model_in_place, model_wrapped]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def build():
    torch.manual_seed(0)
    return Model()


def record_of(model, steps=STEPS, peaks=None):
    def loss_at(step):
        x = torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(step))
        return model(x.to(devices.current()).requires_grad_()).square().mean()

    return train(model, loss_at, steps, peaks)


@pytest.fixture(scope="module")
def plain(device):
    """AOTAutograd's eager kernels give what eager mode gives, however the graph is cut."""
    peaks = []
    with devices.using(device):
        return record_of(build(), peaks=peaks), max(peaks)


def check(model, backend, plain, budget_bytes):
    peaks = []
    assert differences(record_of(model, peaks=peaks), plain[0]) == []
    assert backend.activations >= STEPS * DEPTH
    assert max(peaks) <= budget_bytes


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("way", "fullgraph"),
    [*((way, True) for way in PER_BLOCK + WHOLE), *((w, False) for w in WHOLE)],
)
def test_compiled_model_is_exact_within_its_budget(way, fullgraph, order, plain):
    model, backend, budget_bytes = build(), Backend(), int(0.7 * plain[1])
    if order == "after":
        recoup.apply(model, budget=f"+{budget_bytes}B")
    model = way(model, backend=backend, fullgraph=fullgraph)
    if order == "before":
        recoup.apply(model, budget=f"+{budget_bytes}B")
    warns = pytest.warns(recoup.RecoupWarning, match="Each block is compiled as one graph")
    with warns if fullgraph and way in WHOLE else contextlib.nullcontext():
        check(model, backend, plain, budget_bytes)
    assert recoup.handle_of(model).stats().kept_bytes > DEPTH * 512 * WIDTH * 4


@pytest.mark.parametrize("way", [blocks_in_place, *WHOLE])
def test_apply_takes_effect_on_a_model_that_has_run_compiled(way, plain):
    backend = Backend()
    model = way(build(), backend=backend)
    record_of(model, steps=1)
    model.load_state_dict(way(build(), backend=backend).state_dict())
    backend.activations = 0
    recoup.apply(model, policy="full")
    check(model, backend, plain, 0.5 * plain[1])
    assert backend.activations == 2 * STEPS * DEPTH


def test_what_a_compiled_block_saves_can_go_to_the_disk(plain, tmp_path):
    backend = Backend()
    model = blocks_in_place(build(), backend=backend)
    handle = recoup.apply(model, budget="min", offload_dir=tmp_path)
    check(model, backend, plain, 0.5 * plain[1])
    assert handle.stats().offloaded_bytes > 0


def test_compiled_part_of_an_eager_block_stays_compiled(plain):
    model, backend = build(), Backend()

    @torch.compile(backend=backend)
    def activation(x):
        return F.gelu(x)

    for block in model.blocks:
        block.forward = lambda x, b=block: x + b.down(F.dropout(activation(b.up(b.norm(x))), 0.1))
    recoup.apply(model, policy="full")
    check(model, backend, plain, 0.5 * plain[1])


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its message cannot give a reason")
def test_one_graph_around_the_model_fails_with_the_remedy():
    model = build()
    recoup.apply(model)
    step = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="recoup has to run between a model's blocks"):
        step(torch.randn(4, WIDTH, device=devices.current()))


class Attending(Block):
    def forward(self, x):
        heads = self.up(self.norm(x)).view(1, -1, 4, WIDTH).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return x + self.down(F.gelu(attended).transpose(1, 2).flatten(2)[0])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_rerun_is_handed_its_attention_and_does_not_compile_again(backend, device):
    if backend == "inductor":
        skip_on_standin(device, "the values of Triton's kernels")

    def compiled():
        torch.manual_seed(0)
        model = Model()
        model.blocks = nn.ModuleList(Attending() for _ in range(DEPTH)).to(device)
        return blocks_in_place(model, backend=backend, fullgraph=True)

    expected, model = record_of(compiled()), compiled()
    handle = recoup.apply(model, policy="full")
    record_of(model, 1)
    attention_flops = DEPTH * 4 * 512**2 * 4 * WIDTH
    assert handle.stats().replay_flops >= attention_flops
    model = compiled()
    handle = recoup.apply(model, policy="ops")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert differences(record_of(model), expected) == []
    assert handle.stats().rerun_calls == DEPTH
    assert handle.stats().replay_flops < attention_flops / DEPTH
