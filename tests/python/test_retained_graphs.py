"""A backward that retains the graph frees as it goes, and later passes can still make room."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import recoup
from support import devices, hazards
from support.gpu import failed_allocations, leaving_free
from support.hazards.opaque_kernels import unlisted_tanh
from support.training import differences, train

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:.* is run again in backward from now on"),
]

WIDTH, TOKENS, DEPTH = 64, 768, 6
HIDDEN_BYTES = TOKENS * WIDTH * 4


class Replayed(nn.Module):
    activation = staticmethod(functional.gelu)

    def __init__(self):
        super().__init__()
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 4 * WIDTH) for _ in range(3))
        self.downs = nn.ModuleList(nn.Linear(4 * WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(self.activation(up(x)))
        return x


class Rerun(Replayed):
    activation = staticmethod(unlisted_tanh)


class FillsCache(Replayed):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(8 * TOKENS, WIDTH))

    def forward(self, x):
        self.cache[:TOKENS] = x.detach()
        return super().forward(x)


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(kind() for _ in range(DEPTH))
        self.to(devices.current())

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def loss(self):
        return self(torch.randn(TOKENS, WIDTH, device=devices.current())).square().mean()

    def loss_after_probe(self, step):
        loss = self.loss()
        (slope,) = torch.autograd.grad(loss, self.blocks[0].ups[0].weight, retain_graph=True)
        return loss / slope.norm()

    def loss_after_backward(self, step):
        loss = self.loss()
        loss.backward(retain_graph=True)
        return loss


def trained(kind, loss_at, **settings):
    model, peaks = Model(kind), []
    handle = recoup.apply(model, blocks=list(model.blocks), **settings) if settings else None
    record = train(model, lambda step: loss_at(model, step), 3, peaks, devices.measure_requested)
    if handle:
        handle.remove()
    return record, peaks


@pytest.mark.parametrize("loss_at", [Model.loss_after_probe, Model.loss_after_backward])
@pytest.mark.parametrize(("kind", "share"), [(Replayed, 0.85), (Rerun, 1), (FillsCache, 1)])
def test_a_retained_graph_needs_no_more_than_under_pytorchs_checkpoint(kind, share, loss_at):
    expected, their_peaks = trained(kind, loss_at)
    record, peaks = trained(kind, loss_at, budget="min", offload=False)
    assert differences(record, expected) == []
    # A re-run goes on to the block's result, to check it, where PyTorch's stops at the last save.
    assert max(peaks[1:]) <= share * max(their_peaks) + 2 * HIDDEN_BYTES


@pytest.mark.parametrize("offload", ["auto", False])
def test_a_later_pass_sheds_when_it_runs_out_of_memory(offload, gpu):
    def gradients(model):
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    reference, model = Model(Replayed), Model(Replayed)
    handle = recoup.apply(model, budget="+128MiB", offload=offload)
    for _ in range(6):
        model.loss().backward()
    model.zero_grad()
    torch.manual_seed(0)
    loss = model.loss_after_probe(0)
    assert handle.stats().kept_bytes > 16 * DEPTH * HIDDEN_BYTES
    failures = failed_allocations()
    with leaving_free(HIDDEN_BYTES):
        loss.backward()
    assert failed_allocations() > failures
    torch.manual_seed(0)
    reference.loss_after_probe(0).backward()
    assert differences(gradients(model), gradients(reference)) == []


def test_saves_that_nothing_could_make_again_last_for_the_next_pass(device):
    """The block gives up its tape for the cache, and its re-run for the checkpoint on trial."""

    def body(block, x):
        block.cache[: len(x)] = x.detach()
        x = (x * block.cache[: len(x)]).sin()
        return x + checkpoint(block.mlp, x, use_reentrant=True)

    model = hazards.Net(body, cache=lambda: torch.zeros(64, 128, 64)).to(device)
    recoup.apply(model)
    x = torch.randn(2, 128, 64, device=device, requires_grad=True)
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    assert torch.equal(x.grad, 2 * once)
