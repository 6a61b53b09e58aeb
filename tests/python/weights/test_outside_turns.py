"""Uses of a streamed weight by other threads, by other blocks and past the dispatcher."""

import ctypes
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from recoup._pytorch import moving, private
from recoup._tape import raw_access
from recoup._weights import touch
from support.gpu import expecting_problems, peak_of
from support.streaming import DEPTH, DIM, Block, Net, homes_of, inputs, record_of, unmanaged
from support.training import differences, train

needs_hooks = pytest.mark.skipif(
    moving._hook_offsets() is None, reason="this PyTorch does not tell who takes an address"
)


def past_the_dispatcher(weight):
    """A view that recoup knows nothing of, as an extension has that is called directly."""
    view = weight.detach()
    moving.set_mark(view, False)
    return view


def test_only_operators_outside_a_weights_turn_pass_through_python(place, monkeypatch):
    place.apply(model := Net(), policy="none")
    record_of(model, 2)
    operators, run = [], touch._run
    monkeypatch.setattr(touch, "_run", lambda *args: (operators.append(args[0]), run(*args))[1])
    model(inputs()).sum().backward()
    assert operators == []
    model.blocks[2].up.weight.neg()
    assert operators == [torch.ops.aten.neg.default]


def test_the_views_that_the_extension_makes_of_a_weight_are_marked(place):
    place.apply(model := Net(), policy="none")
    record_of(model, 2)
    weight = model.blocks[2].up.weight
    view = private.restride(weight, (weight.numel(),), (1,), 0).view(torch.int32)
    assert moving.is_marked(view)
    assert torch.equal(view, unmanaged().blocks[2].up.weight.flatten().view(torch.int32))


# --- Other threads -------------------------------------------------------------------------------


@torch.library.custom_op("recoup_test::slow_copy", mutates_args=())
def slow_copy(weight: torch.Tensor) -> torch.Tensor:
    before = private.storage_pointer(weight.untyped_storage())
    slow_copy.pause()
    assert private.storage_pointer(weight.untyped_storage()) == before
    return weight.clone()


@torch.library.custom_op("recoup_test::double_in_a_thread", mutates_args=["weight"])
def double_in_a_thread(weight: torch.Tensor) -> None:
    pool = ThreadPoolExecutor(1)
    pool.submit(lambda: weight.data.mul_(2).sum().item()).result(timeout=30)
    pool.shutdown()


@pytest.fixture
def weight(place):
    model = Net()
    place.apply(model)
    record_of(model, 1)
    yield model.blocks[2].up.weight


def test_an_operator_may_hand_a_weight_to_a_thread_of_its_own(weight):
    expected = weight * 2
    double_in_a_thread(weight)
    assert torch.equal(weight, expected)


def test_a_subclass_that_is_its_own_detach_is_still_fetched_after_new_tensor(weight):
    class Packed(nn.Parameter):
        def detach(self):
            return self

    expected, weight.__class__ = weight + 1, Packed
    assert weight.new_tensor([1.0]).device == weight.device
    assert moving.is_marked(weight)
    assert torch.equal(weight + 1, expected)


def test_a_storage_still_takes_its_source_by_keyword(weight):
    copy = torch.empty_like(weight)
    copy.untyped_storage().copy_(src=weight.untyped_storage())
    assert torch.equal(copy, weight)


def test_the_tape_may_wrap_the_methods_that_streaming_has_wrapped(weight):
    streamings = touch._Method(touch._lend, torch._C.TensorBase.data_ptr)
    tapes = raw_access._Exposing(streamings)
    assert tapes(weight) == weight.data_ptr()
    assert tapes in {torch._C.TensorBase.data_ptr}


def by_operator(weight, pause):
    slow_copy.pause = pause
    return slow_copy(weight)


def by_save(weight, pause):
    class Slow(io.BytesIO):
        def write(self, data):
            if len(data) == weight.nbytes:
                pause()
            return super().write(data)

    torch.save(weight, file := Slow())
    return torch.load(io.BytesIO(file.getvalue()))


def by_numpy(weight, pause):
    array = weight.cpu().numpy()
    pause()
    return torch.tensor(array)


def by_address(weight, pause):
    """As safetensors does."""
    address = (weight := weight.cpu()).data_ptr()
    pause()
    data = bytearray(ctypes.string_at(address, weight.nbytes))
    return torch.frombuffer(data, dtype=weight.dtype).view(weight.shape)


@pytest.mark.parametrize("read", [by_operator, by_save, by_numpy, by_address])
def test_thread_that_begins_to_read_in_a_blocks_turn_gets_the_weight(place, read):
    model, has_begun, is_over, reading = Net(), threading.Event(), threading.Event(), []
    expected = model.blocks[1].up.weight.clone()
    place.apply(model)
    record_of(model, 1)
    weight = model.state_dict()["blocks.1.up.weight"]

    def pause():
        has_begun.set()
        is_over.wait(0.5)  # The block may have to wait for this thread instead.

    def begin(*_):
        reading.append(pool.submit(read, weight, pause))
        reading[0].add_done_callback(lambda _: has_begun.set())
        has_begun.wait()

    with ThreadPoolExecutor(1) as pool, model.blocks[1].down.register_forward_hook(begin):
        with torch.no_grad():
            model(inputs())
        is_over.set()
        assert torch.equal(reading[0].result().cpu(), expected)


def test_model_can_be_saved_in_the_background_while_it_trains(place):
    model, plain, is_over = Net(), unmanaged(), threading.Event()
    place.apply(model)
    record_of(model, 1), record_of(plain, 1)
    expected = {name: t.cpu() for name, t in plain.state_dict().items() if "adapter" not in name}

    def save():
        found = []
        while not is_over.is_set():
            state = model.state_dict()
            torch.save({name: state[name] for name in expected}, file := io.BytesIO())
            found += differences(torch.load(io.BytesIO(file.getvalue()), "cpu"), expected)
        return found

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save)
        try:
            record = record_of(model, 4)
        finally:
            is_over.set()
        assert saving.result() == []
    assert differences(record, record_of(plain, 4)) == []


# --- Writes that no version counts ---------------------------------------------------------------


def through_storage(weight):
    return torch.empty(0, device=weight.device).set_(weight.untyped_storage())


def as_extension(weight):
    private.storage_pointer(weight.untyped_storage())
    return torch.Tensor.data.__get__(past_the_dispatcher(weight)).view(-1)


ALIASES = [through_storage, pytest.param(as_extension, marks=needs_hooks)]


def skip_if_refused(place, alias):
    if alias is as_extension and len(place.settings) > 1:
        pytest.skip("the GPU cannot reach such a home")


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_uncounted_write_to_the_next_block_takes_effect_at_once(place, alias, when):
    def run(model):
        record_of(model, 2)
        spare = model.blocks[3 if when == "forward" else 1].spare

        def write(*_):
            if spare.is_cuda:
                torch.cuda.synchronize()  # The early copy has then been made.
            alias(spare)[:9].add_(1)

        layer = model.blocks[2].up
        register = {"forward": layer.register_forward_hook}
        with register.get(when, layer.register_full_backward_hook)(write):
            return record_of(model, 2) | model.state_dict()

    skip_if_refused(place, alias)
    place.apply(model := Net(WithSpare))
    with expecting_problems():  # The write races with the early copy, which is then made again.
        assert differences(run(model), run(unmanaged(Net, WithSpare))) == []


class WithSpare(Block):
    """Reads a weight in forward and in backward, and does not save it."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.zeros(DIM, DIM), requires_grad=False)

    def forward(self, x):
        y = super().forward(x) + self.spare[0]
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient + self.spare[0])
        return y


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("then", ["read", "write"])
def test_weight_can_be_used_right_after_an_uncounted_write_in_its_turn(place, alias, then):
    def run(model):
        record_of(model, 2)
        weight, seen = model.blocks[2].up.weight, []

        def use(*_):
            seen.append(weight.clone() if then == "read" else alias(weight)[5:20].add_(1).clone())

        with (
            model.blocks[2].up.register_forward_hook(
                lambda *_: [alias(weight)[:9].fill_(0), None][1]
            ),
            model.blocks[3].register_forward_pre_hook(use),
            torch.no_grad(),
        ):
            model(inputs())
        return {"seen": seen[0]} | model.state_dict() | record_of(model, 1)

    skip_if_refused(place, alias)
    place.apply(model := Net())
    assert differences(run(model), run(unmanaged())) == []


# --- Homes that a GPU cannot reach ---------------------------------------------------------------


class Relay(Block):
    """Uses a view of the previous block's weight, and leaves one of its own for the next."""

    def forward(self, x):
        earlier, self.shelf["view"] = self.shelf.get("view"), self.up.weight[:DIM].t()
        return super().forward(x if earlier is None else x @ earlier)


@pytest.mark.parametrize("policy", ["none", "full"])
def test_block_may_hand_a_view_of_its_weight_to_a_later_block(place, policy):
    def run(model):
        shelf = {}
        for block in model.blocks:
            block.shelf = shelf
        return train(model, lambda step: (shelf.clear(), model(inputs(step)).square().mean())[1])

    place.apply(model := Net(Relay), policy=policy)
    assert differences(run(model), run(unmanaged(Net, Relay))) == []
    assert len(homes_of(model)) == 2 * DEPTH


def test_operator_that_is_defined_later_runs_its_devices_kernel_on_the_weight(place):
    place.apply(model := Net())
    weight, name = model.blocks[2].up.weight, f"late_{place.device.type}_{len(place.settings)}"
    operator = torch.library.custom_op(
        f"recoup_test::{name}", torch.zeros_like, mutates_args=(), schema="(Tensor w) -> Tensor"
    )
    operator.register_kernel(place.device.type, lambda w: w * 2)
    assert torch.equal(operator(weight), unmanaged().blocks[2].up.weight * 2)


def test_dispatch_mode_may_be_active(place):
    place.apply(model := Net())
    with FlopCounterMode(display=False):
        result = model.blocks[2].up(inputs())
    assert torch.equal(result, unmanaged().blocks[2].up(inputs()))


@pytest.mark.skipif(moving._allow is None, reason="this PyTorch cannot refuse an address")
def test_code_that_takes_an_address_out_of_reach_is_told_why(pinned):
    pinned.apply(model := Net(), offload=False)
    weight = model.blocks[2].up.weight
    for use in (
        past_the_dispatcher(weight).clone,
        weight.__dlpack__,
        lambda: ctypes.c_void_p(weight.data_ptr()),
        lambda: weight.__cuda_array_interface__,
        lambda: weight.untyped_storage()[:8],
    ):
        with pytest.raises((RuntimeError, BufferError), match="the GPU cannot reach"):
            use()
    assert differences(record_of(model), record_of(unmanaged())) == []


def test_saving_takes_no_room_on_the_card(gpu_place):
    gpu_place.apply(model := Net())
    assert peak_of(lambda: torch.save(model.state_dict(), io.BytesIO())) == 0


def test_weights_that_come_back_are_plain_tensors_again(place):
    handle = place.apply(model := Net())
    record_of(model, 1)
    view = model.blocks[0].up.weight[0]
    handle.remove()
    assert not any(map(moving.is_marked, model.parameters()))
    assert torch.equal(view * view.new_tensor(2), model.blocks[0].up.weight[0] * 2)
