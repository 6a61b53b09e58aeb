"""Weights and caches that change between forward and backward, in ways that PyTorch's checkpoint
trains through, give its gradients in its memory. Other changes are errors, and never silent."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import recoup
from recoup._tape import comparisons
from support import devices
from support.gpu import standin
from support.training import differences, train

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:.* is run again in backward from now on"),
]

WIDTH, TOKENS, DEPTH = 256, 1100, 4  # Weights pass 128 KiB, and activations 1 MiB.
SETTINGS = {"auto": {}, "min": {"budget": "min", "offload": False}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.norm = nn.LayerNorm(WIDTH).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH))

    def forward(self, x):
        return x + self.adapter(F.gelu(self.base(self.norm(x)))).tanh()


class Model(nn.Module):
    def __init__(self, kind=Block, *, checkpoints=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(kind() for _ in range(DEPTH))
        self.to(devices.current())
        self.call = functools.partial(checkpoint, use_reentrant=False) if checkpoints else call

    def forward(self, x, caches=None, *rest):
        for index, block in enumerate(self.blocks):
            x = self.call(block, x, *((caches[index], *rest) if caches else ()))
        return x

    def loss(self, step=0):
        return (
            self(torch.randn(TOKENS, WIDTH, requires_grad=True, device=devices.current()))
            .square()
            .mean()
        )


def call(block, *args):
    return block(*args)


def ring_of_parameters(model, slot_in_backward):
    masters = [block.base.weight.detach().clone() for block in model.blocks]
    ring = [
        nn.Parameter(torch.empty(WIDTH, WIDTH, device=devices.current()), False) for _ in range(2)
    ]
    for index, block in enumerate(model.blocks):

        @torch.no_grad()
        def load(slot, *_, block=block, master=masters[index]):
            if not torch.equal(ring[slot], master):
                ring[slot].copy_(master)
            block.base.weight = ring[slot]

        block.register_forward_pre_hook(
            lambda *_, load=load, slot=index % 2: load(slot) if model.is_in_forward else None
        )
        block.register_full_backward_pre_hook(functools.partial(load, slot_in_backward(index)))
    model.register_forward_pre_hook(lambda *_: setattr(model, "is_in_forward", True))
    model.register_forward_hook(lambda *_: setattr(model, "is_in_forward", False))


def loaded_by_forward_hooks(modules, absent):
    """Nothing brings the weights back for backward, but for a second forward."""
    for module in modules:
        homes = [(p, p.data.clone()) for p in module.parameters() if not p.requires_grad]

        def load(*_, homes=homes):
            for parameter, home in homes:
                parameter.data = home.clone()

        def evict(*_, homes=homes):
            for parameter, home in homes if torch._C._current_graph_task_id() < 0 else ():
                parameter.data = absent(home)

        module.register_forward_pre_hook(load)
        module.register_forward_hook(evict)
        evict()


def one_slot_filled_through_data(model, owner=None):
    """With an `owner`, that block's own memory is the slot, for it and all after it."""

    def fill(master, layer, _):
        layer.weight.data.copy_(master)

    slot = torch.empty(WIDTH, WIDTH, device=devices.current())
    slot = slot if owner is None else model.blocks[owner].base.weight.data
    for block in model.blocks[owner:]:
        master, block.base.weight.data = block.base.weight.data.clone(), slot
        block.base.register_forward_pre_hook(functools.partial(fill, master))


def emptied_in_place(model):
    """No weight moves, and no version counter. Only a checksum shows this."""

    def fill(master, layer, _):
        layer.weight.data.copy_(master)

    def empty(layer, *_):
        if torch._C._current_graph_task_id() < 0:
            layer.weight.data.zero_()

    for block in model.blocks:
        block.base.register_forward_pre_hook(functools.partial(fill, block.base.weight.clone()))
        block.base.register_forward_hook(empty)


SWAPPERS = {
    "in_place": emptied_in_place,
    "ring": lambda m: ring_of_parameters(m, lambda index: index % 2),
    "ring_with_other_slots": lambda m: ring_of_parameters(m, lambda index: (index + 1) % 2),
    "per_layer": lambda m: loaded_by_forward_hooks(
        [b.base for b in m.blocks], lambda _: torch.empty(0, device=devices.current())
    ),
    "per_block_to_disk": lambda m: loaded_by_forward_hooks(m.blocks, torch.zeros_like),
    "one_slot": one_slot_filled_through_data,
    "a_blocks_own_slot": lambda m: one_slot_filled_through_data(m, owner=1),
}


def trained(model, settings=None):
    peaks = []
    handle = None if settings is None else recoup.apply(model, **settings)
    record = train(model, model.loss, 4, peaks, devices.measure_requested)
    if handle:
        handle.remove()
    return record, peaks, handle and handle.stats()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", SWAPPERS)
def test_swapped_weights_train_as_under_pytorchs_checkpoint(name, setting):
    reference, model = Model(), Model()
    for swapped in (reference, model):
        SWAPPERS[name](swapped)
    expected, their_peaks, _ = trained(reference)
    record, peaks, stats = trained(model, SETTINGS[setting])
    assert differences(record, expected) == []
    # A re-run goes on to the block's result, to check it, where PyTorch's stops at the last save.
    result_bytes = 0 if name == "ring" else TOKENS * WIDTH * 4
    assert setting == "auto" or max(peaks[1:]) <= 1.01 * max(their_peaks[1:]) + result_bytes
    assert (stats.rerun_calls == 0) == (name == "ring")


@pytest.mark.parametrize("weights", ["auto", "keep"])
def test_a_slot_that_is_first_used_in_a_later_step_is_noticed(weights):
    def record_of(settings):
        model = Model()
        if settings:
            recoup.apply(model, **settings)
        train(model, model.loss, 3)
        one_slot_filled_through_data(model)
        return train(model, model.loss, 2)

    assert differences(record_of({"weights": weights}), record_of(None)) == []


@pytest.mark.parametrize("name", SWAPPERS)
def test_a_swapper_may_begin_after_the_plan_has_settled(name):
    def record_of(is_managed):
        model = Model()
        if is_managed:
            recoup.apply(model)
        train(model, model.loss, 8)
        SWAPPERS[name](model)
        return train(model, model.loss, 4)

    if name == "in_place" and devices.current().type == "cuda":  # Its checksums are read late.
        with pytest.raises(recoup.RecoupError, match="given other values since forward"):
            record_of(True)
    else:
        assert differences(record_of(True), record_of(False)) == []


@pytest.mark.standin
def test_comparisons_that_are_put_off_share_their_kernels(gpu):
    checksums, mismatches = [torch.full((31,), n, device=gpu) for n in range(40)], []
    handlers = [functools.partial(mismatches.append, name) for name in ("same", "changed")]
    with standin.counting() as counted:
        for number, expected in enumerate(checksums):
            found = checksums[0] if number == 21 else expected
            comparison = comparisons.Comparison(expected, found, handlers[number % 2])
            comparisons.before_backward(comparison)
        comparisons.read_before_backward()
    assert mismatches == ["changed"]
    assert counted["launches"] <= 10


@pytest.mark.standin
def test_comparisons_on_two_streams_do_not_race(gpu):
    streams, mismatches = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for number in range(6):
        stream = streams[number % 2]
        stream.wait_stream(streams[(number + 1) % 2])
        with torch.cuda.stream(stream):
            expected = torch.full((31,), number, device=gpu)
            handler = functools.partial(mismatches.append, number)
            comparison = comparisons.Comparison(expected, expected + (number == 2), handler)
            comparisons.before_backward(comparison)
    torch.cuda.current_stream().wait_stream(stream)
    comparisons.read_before_backward()
    assert mismatches == [2]


CHUNK, CACHE_TOKENS = 256, 8192


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, cache, start):
        keys = cache["k"] if isinstance(cache, dict) else cache
        if isinstance(cache, dict):
            cache["end"].fill_(start + CHUNK)
        keys[:, :, start : start + CHUNK] = self.k(x)
        window = keys[:, :, : start + CHUNK]
        return x + F.scaled_dot_product_attention(self.q(x), window, window)


def in_dict(keys):
    return {"k": keys, "end": torch.zeros(1, dtype=torch.int64, device=devices.current())}


class Rollout(Model):
    def __init__(self, wrap, tokens):
        super().__init__(CausalBlock)
        self.caches = [
            torch.zeros(1, 1, tokens, 64, device=devices.current()) for _ in range(DEPTH)
        ]
        self.wrap = wrap

    def loss(self, step=0):
        caches, loss = [self.wrap(cache.detach().zero_()) for cache in self.caches], 0
        for start in range(0, 3 * CHUNK, CHUNK):
            chunk = self(torch.randn(1, 1, CHUNK, 64, device=devices.current()), caches, start)
            loss = loss + chunk.square().mean()
            with torch.no_grad():
                self(chunk, caches, start)
        return loss


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("tokens", [3 * CHUNK, CACHE_TOKENS], ids=["small", "large"])
@pytest.mark.parametrize("wrap", [in_dict, lambda k: k], ids=["in_dict", "bare"])
def test_rollout_over_a_cache_trains_as_under_pytorchs_checkpoint(wrap, tokens, setting):
    reference = Rollout(in_dict, tokens)  # PyTorch's refuses a bare one.
    expected, their_peaks, _ = trained(reference)
    record, peaks, _ = trained(Rollout(wrap, tokens), SETTINGS[setting])
    assert differences(record, expected) == []
    assert setting == "auto" or tokens != CACHE_TOKENS or max(peaks) <= 1.05 * max(their_peaks)


class SpectralBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.u, self.v = (nn.Parameter(torch.randn(WIDTH), False) for _ in range(2))

    def forward(self, x):
        self.v.data = F.normalize(self.weight.data.T @ self.u.data, dim=0)
        self.u.data = F.normalize(self.weight.data @ self.v.data, dim=0)
        return x + F.gelu(F.linear(x, self.weight / self.u.dot(self.weight.mv(self.v))))


@pytest.mark.parametrize("settings", [*SETTINGS.values(), {"policy": "none"}], ids=str)
def test_spectral_norm_called_twice_has_plain_trainings_gradients(settings):
    plain, model = Model(SpectralBlock, checkpoints=False), Model(SpectralBlock)
    recoup.apply(model, **settings)
    records = [train(m, lambda _, m=m: m.loss() - m.loss()) for m in (plain, model)]
    assert differences(*records) == []


def clear_one_element(tensor):
    with devices.array_of(tensor) as array:
        array[7, 7] = 0


WRITES = {
    "weight": lambda model, shift: model.blocks[1].base.weight.data[100, 100:102].zero_(),
    "weight_by_numpy": lambda model, shift: clear_one_element(model.blocks[1].base.weight),
    "shared_input": lambda model, shift: shift.data[500, 7].add_(1),
}


@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("name", WRITES)
def test_partial_write_that_pytorch_does_not_track_is_an_error(name, earlier_steps):
    shift = torch.randn(TOKENS, WIDTH, device=devices.current())
    model = Model(checkpoints=False)
    for block in model.blocks:
        block.norm.register_forward_pre_hook(lambda _, args: args[0] + shift)
    recoup.apply(model, policy="full")
    train(model, model.loss, earlier_steps)
    loss = model.loss()
    WRITES[name](model, shift)
    with pytest.raises(recoup.RecoupError, match=r"blocks\.\d: .*(\.data|changed in place)"):
        loss.backward()


def step_by_hand(weight):
    def step(parameter):
        parameter.data.sub_(parameter.grad)

    weight.register_post_accumulate_grad_hook(step)


def step_in_a_hook_of_its_node(weight):
    optimizer = torch.optim.SGD([weight], lr=1)
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: optimizer.step())
    return node


@pytest.mark.parametrize("is_thawed", [False, True])
@pytest.mark.parametrize("make_it_step", [step_by_hand, step_in_a_hook_of_its_node])
def test_no_weight_is_updated_in_backward_from_a_wrong_gradient(make_it_step, is_thawed):
    model = Model(checkpoints=False)
    weight = model.blocks[0].adapter[0].weight.requires_grad_(not is_thawed)
    recoup.apply(model, policy="full")
    train(model, model.loss, 4)
    before = weight.requires_grad_().detach().clone()
    _kept = make_it_step(weight)
    loss = model.loss()
    WRITES["weight"](model, None)
    with pytest.raises(recoup.RecoupError, match=r"blocks\.1: "):
        loss.backward()
    assert torch.equal(weight, before)


def test_saved_tensor_that_the_block_itself_overwrites_stays_an_error():
    class Careless(Block):
        def forward(self, x):
            return self.adapter(x).exp().add_(x)

    model = Model(Careless, checkpoints=False)
    recoup.apply(model, budget="min")
    with pytest.raises(recoup.RecoupError, match="modified by an inplace operation"):
        model.loss().backward()


def test_caller_may_write_to_what_a_checkpoint_inside_a_block_returns():
    class Inner(Block):
        def forward(self, x):
            h = checkpoint(lambda t: self.adapter(t).relu(), x, use_reentrant=False)
            h += x
            return h

    expected, _, _ = trained(Model(Inner, checkpoints=False))
    assert differences(trained(Model(Inner, checkpoints=False), {})[0], expected) == []


def test_changed_weight_is_an_error_when_the_result_is_an_object_too():
    class Wrapping(Block):
        def forward(self, x):
            return types.SimpleNamespace(hidden=super().forward(x))

    model = Model(Wrapping)
    model.call = lambda block, x: block(x).hidden
    recoup.apply(model, policy="full")
    loss = model.loss()
    WRITES["weight"](model, None)
    with pytest.raises(recoup.RecoupError, match="other values through"):
        loss.backward()
