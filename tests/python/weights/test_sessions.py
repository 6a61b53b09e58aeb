"""Whole sessions drawn from seeds give the bits that they give without recoup."""

import copy
import gc
import io
import random

import pytest
import torch
from torch import nn

import recoup
from support.streaming import BLOCK_BYTES, DIM, Net, homes_of, inputs
from support.training import differences

ACTION_COUNT, DEPTH = 30, 4
#: For each of the three kinds of home.
QUICK_SEEDS, ALL_SEEDS = 4, 100


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each session goes through Python's objects many times."""
    gc.freeze()
    yield
    gc.unfreeze()


class Session:
    """Each public method is an action, and returns the tensors that the user would see."""

    def __init__(self, seed, path, place):
        self._draw, self._path, self._place = random.Random(seed), path, place
        torch.save(Net(depth=DEPTH).state_dict(), path)
        self._model = Net(depth=DEPTH, seed=1)
        self._model.load_state_dict(torch.load(path, mmap=True), assign=True)
        self._control = Net(depth=3, seed=2)
        self._control.blocks[0] = self._model.blocks[1]
        self._dtype, self._held, self._averages = torch.float32, [], None
        self._manage(self._model), self._manage(self._control)

    def _manage(self, model):
        policy = self._draw.choice(["auto", "none", "full"])
        weights = self._draw.choice(["stream", "stream", "auto"])
        if self._place is None:
            model.to("cuda")
        else:
            self._place.apply(model, weights=weights, policy=policy)

    def _input(self):
        return inputs(self._draw.randrange(99), self._draw.choice([2, 6])).to(self._dtype)

    def _block(self):
        return self._draw.choice(self._model.blocks)

    def _matrices(self):
        return [layer.weight for block in self._model.blocks for layer in (block.up, block.down)]

    def _learn(self, result):
        result.square().mean().backward()
        parameters = nn.ModuleList([self._model, self._control]).parameters()
        trained = [p for p in parameters if p.grad is not None]
        gradients = [p.grad for p in trained]
        with torch.no_grad():
            for parameter in trained:
                parameter.sub_(parameter.grad.clamp(-1, 1), alpha=0.01).grad = None
        return [result, *gradients]

    def step(self):
        return self._learn(self._model(self._input()))

    def step_on_two_forwards(self):
        return self._learn(self._model(self._model(self._input())))

    def step_through_shared_block(self):
        return self._learn(self._model(self._control(self._input())))

    def step_on_blocks(self):
        return self._learn(self._block()(self._block()(self._input())))

    def step_on_layers(self):
        return self._learn(self._model(self._block().down(self._block().up(self._input()))))

    def sample_with_a_hook_that_writes(self):
        def reset(layer, _):
            layer.weight.data[0].fill_(0.01)

        with self._block().up.register_forward_pre_hook(reset), torch.no_grad():
            return [self._model(self._input())]

    def step_with_a_write_in_backward(self):
        def reset(layer, *_):
            torch.empty(0, device="cuda").set_(layer.weight.untyped_storage())[:9].fill_(0)

        with self._block().up.register_full_backward_hook(reset):
            return self.step()

    def step_with_unfrozen_layer(self):
        layer = self._block().down.requires_grad_(True)
        seen = self.step()
        layer.requires_grad_(False)
        return seen

    def fail(self):
        def raise_error(*_):
            raise KeyboardInterrupt

        layer = self._block().down
        register = self._draw.choice(
            [layer.register_forward_hook, layer.register_full_backward_hook]
        )
        with register(raise_error), pytest.raises(KeyboardInterrupt):
            self.step()
        # Autograd's thread drops a failed pass a moment later, which ends its fetches. It works in
        # order, so after another pass it has. A fetch that is still running is thrown away.
        inputs().sum().backward()
        self._model.zero_grad()
        return []

    def sample(self):
        with self._draw.choice([torch.no_grad, torch.inference_mode])():
            return [self._model(self._input())]

    def step_around_a_functional_call(self):
        result = self._model(self._input())
        halves = {name: value * 0.5 for name, value in self._model.state_dict().items()}
        with torch.no_grad():
            target = torch.func.functional_call(self._model, halves, self._input())
        return [target, *self._learn(result)]

    def merge(self):
        is_in_place = self._draw.random() < 0.5
        for block in self._model.blocks:
            delta = (block.adapter[1].weight @ block.adapter[0].weight).repeat(4, 1) / 64
            if is_in_place:
                block.up.weight.data += delta
            else:
                block.up.weight.data = block.up.weight.data + delta
        return []

    def cast(self):
        self._dtype = torch.float64 if self._dtype == torch.float32 else torch.float32
        self._model.to(self._dtype), self._control.to(self._dtype)
        self._averages = None
        return []

    def move(self):
        if self._draw.random() < 0.5:
            self._model.cpu()
        self._model.to("cuda")
        return []

    def load(self):
        self._model.load_state_dict(torch.load(self._path, mmap=True, map_location="cpu"))
        return []

    def save_over_source(self):
        with self._path.open("wb") as file:
            torch.save(self._model.state_dict(), file)
        return list(torch.load(self._path).values())

    def copy(self):
        if self._draw.random() < 0.5:
            other = copy.deepcopy(self._model)
        else:
            torch.save(self._model, file := io.BytesIO())
            other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        other.blocks[0].up.weight.mul_(0.5)
        return [other(self._input())]

    def hold_views(self):
        self._held = [*self._model.state_dict().values(), self._block().up.weight.data[DIM:]]
        return []

    def write_through_views(self):
        return [view.mul_(0.9375) for view in self._held]

    def swap_average(self):
        weights = self._matrices()
        self._averages = self._averages or [weight.detach() * 0.5 for weight in weights]
        for number, weight in enumerate(weights):
            if number % 2:
                self._averages[number], weight.data = weight.data, self._averages[number]
            else:
                self._averages[number].data, weight.data = weight.data, self._averages[number].data
        return []

    def update_average(self):
        pairs = zip(self._averages or (), self._matrices(), strict=False)
        return [average.lerp_(weight.data, 0.25) for average, weight in pairs]

    def apply_again(self):
        if self._draw.random() < 0.5 and self._place is not None:
            recoup.handle_of(self._model).remove()
        self._manage(self._model)
        return []

    def _run(self):
        names = [name for name in vars(Session) if not name.startswith("_")]
        record = {}
        for turn, name in enumerate(self._draw.choices(names + ["step"] * 4, k=ACTION_COUNT)):
            for number, tensor in enumerate(getattr(self, name)()):
                record[turn, name, number] = tensor.detach().cpu()
        return record | {name: value.cpu() for name, value in self._model.state_dict().items()}


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[pytest.mark.sweep] * (s >= QUICK_SEEDS)) for s in range(ALL_SEEDS)],
)
def test_session_gives_the_same_bits(gpu_place, seed, tmp_path):
    seed = f"{seed} {sorted(gpu_place.settings)}"
    expected = Session(seed, tmp_path / "plain.pt", None)._run()
    session = Session(seed, tmp_path / "streamed.pt", gpu_place)
    assert len(homes_of(session._model)) == 2 * DEPTH
    assert differences(session._run(), expected) == []


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.sweep] * (s >= 2)) for s in range(10)]
)
def test_session_over_ram_and_a_drive_gives_the_same_bits(pinned, seed, monkeypatch, tmp_path):
    monkeypatch.setattr(recoup._engine, "weights_pace", lambda _: (1e15, 0))
    pinned.settings |= {"host_budget": 3 * BLOCK_BYTES, "offload_dir": tmp_path}
    expected = Session(seed, tmp_path / "plain.pt", None)._run()
    assert differences(Session(seed, tmp_path / "streamed.pt", pinned)._run(), expected) == []
