"""`weights="auto"`: which blocks stay, under which budget."""

import pytest
import torch

import recoup
from recoup._devices.device import Room
from recoup._devices.registry import device_for
from recoup._model.placement import Placement
from support.gpu import failed_allocations, gaps_filled, leaving_free, limited, traced_peak_of
from support.streaming import (
    BLOCK_BYTES,
    DEPTH,
    Net,
    homes_of,
    inputs,
    is_resident,
    loss_of,
    record_of,
    unmanaged,
)
from support.training import differences, train

MODEL_BYTES = DEPTH * BLOCK_BYTES
#: Blocks of a model that fills several of the allocator's segments, which have 2 MiB.
DEEP = 24
TABLE_BYTES = 12 << 20


def heavy(depth=DEPTH):
    """Its weights count beside CUDA's context and the allocator's rounding."""
    model = Net(depth=depth)
    for block in model.blocks:
        block.table = torch.nn.Parameter(torch.zeros(TABLE_BYTES // 4096, 1024), False)
    return model


def held_bytes():
    """What a total budget counts."""
    return device_for(torch.device("cuda", 0)).room().held_bytes


def steps_within(budget_bytes, step, count=4):
    for _ in range(count):
        assert held_bytes() + traced_peak_of(step) <= budget_bytes


def step_of(model, tokens=16):
    def step():
        loss_of(model, tokens=tokens).backward()
        model.zero_grad()

    return step


def test_model_larger_than_the_gpu_trains_with_nothing_but_device(pinned):
    model, expected = Net(depth=DEEP), record_of(unmanaged(depth=DEEP), 4)
    failures = failed_allocations()
    with leaving_free(DEEP * BLOCK_BYTES * 2 // 3):
        handle = pinned.apply(model, weights="auto")
        record = record_of(model, 4)
    assert differences(record, expected) == []
    assert handle.stats().streamed_bytes > 0
    assert failed_allocations() == failures


def test_model_that_fits_stays_once_it_has_been_measured(pinned):
    model, expected = Net(), record_of(unmanaged())
    handle = pinned.apply(model, weights="auto")
    assert differences(record_of(model), expected) == []
    assert handle.stats().streamed_bytes == 0
    assert all(map(is_resident, model.parameters()))


def test_data_that_was_swapped_out_while_it_streamed_can_be_swapped_back(gpu_place):
    def run(model):
        weights = [block.up.weight for block in model.blocks]
        others, record = [weight * 0.5 for weight in weights], {}
        for turn in range(2):
            for number, weight in enumerate(weights):
                others[number], weight.data = weight.data, others[number]
            record |= {(turn, name): value for name, value in record_of(model).items()}
        return record

    model = Net()
    gpu_place.apply(model, weights="auto")
    assert differences(run(model), run(unmanaged())) == []
    assert all(map(is_resident, model.parameters()))


@pytest.fixture
def no_gaps(gpu):
    """For budgets of a few segments, which the gaps that earlier tests have left would distort."""
    with gaps_filled():
        yield


@pytest.mark.usefixtures("no_gaps")
def test_blocks_stay_as_far_as_the_budget_allows_behind_a_slow_link(pinned, monkeypatch):
    monkeypatch.setattr(Placement, "link", lambda _: (1e6, 0.0, 0.0))
    model, traffic, start_bytes = Net(depth=12), [], held_bytes()
    handle = pinned.apply(
        model, weights="auto", budget=start_bytes + 6 * BLOCK_BYTES, offload=False
    )
    for blocks in (6, 10, 16, 6):
        handle.set_budget(start_bytes + blocks * BLOCK_BYTES)
        step_of(model)()
        steps_within(start_bytes + blocks * BLOCK_BYTES, step_of(model), 3)
        traffic.append(handle.stats().streamed_bytes)
    assert traffic[0] > traffic[1] > traffic[2] == 0
    assert traffic[3] > traffic[1]


@pytest.mark.parametrize("budget", ["min", "+1MiB", MODEL_BYTES + 2 * BLOCK_BYTES])
def test_weights_on_the_device_are_left_alone_while_the_budget_is_met(pinned, budget):
    budget = budget if isinstance(budget, str) else held_bytes() + budget
    model = unmanaged()
    before = [parameter.data_ptr() for parameter in model.parameters()]
    handle = recoup.apply(model, budget=budget)
    steps_within(2**40, step_of(model))
    assert [parameter.data_ptr() for parameter in model.parameters()] == before
    assert handle.stats().streamed_bytes == 0


@pytest.mark.parametrize("excess_bytes", [-2 * BLOCK_BYTES, BLOCK_BYTES // 4])
def test_weights_on_the_device_leave_it_when_the_budget_needs_that(pinned, excess_bytes):
    model = unmanaged()
    budget_bytes = held_bytes() + excess_bytes
    handle = recoup.apply(model, budget=budget_bytes)
    step_of(model, 64)()
    step_of(model, 64)()
    steps_within(budget_bytes, step_of(model, 64))
    assert handle.stats().streamed_bytes > 0
    handle.set_budget(budget_bytes + MODEL_BYTES)
    step_of(model, 64)()
    assert handle.stats().streamed_bytes == 0


def test_larger_input_gets_its_room_before_it_runs(pinned):
    model = Net()
    budget_bytes = held_bytes() + MODEL_BYTES + 2 * BLOCK_BYTES
    handle = pinned.apply(model, weights="auto", budget=budget_bytes)
    steps_within(budget_bytes, step_of(model, 16))
    assert handle.stats().streamed_bytes == 0
    for tokens in (200, 16, 200):
        assert traced_peak_of(step_of(model, tokens)) + held_bytes() <= budget_bytes
        assert handle.stats().streamed_bytes > 0


def test_step_that_is_tried_again_after_running_out_of_memory_streams(pinned):
    model = unmanaged(heavy, 12)
    handle = pinned.apply(model, weights="auto", device=None)
    with leaving_free(TABLE_BYTES):
        with pytest.raises(torch.OutOfMemoryError):
            step_of(model, 2048)()
        for _ in range(3):
            step_of(model, 2048)()
            assert handle.stats().streamed_bytes > 0


@pytest.mark.parametrize("through", ["an operator", "the allocator"])
def test_weights_that_stay_give_way_between_steps(pinned, through, monkeypatch):
    """As to a VAE. Only an operator can be run again, so the allocator has to fail first."""

    def decodes():
        try:
            if through == "an operator":
                torch.ones(4 * TABLE_BYTES, dtype=torch.uint8, device="cuda")
            else:
                torch.UntypedStorage(4 * TABLE_BYTES, device="cuda")
        except torch.OutOfMemoryError:
            return False
        return True

    monkeypatch.setattr(Placement, "link", lambda _: (1e6, 0.0, 0.0))
    model, outcomes = heavy(depth=10), []
    with limited(9 * TABLE_BYTES):
        pinned.apply(model, weights="auto", offload=False)
        step_of(model)(), step_of(model)()
        for _ in range(4):
            step_of(model)()
            outcomes.append(decodes())
    assert (outcomes[0], outcomes[-1]) == (through == "an operator", True)


def test_teacher_gives_way_too(pinned, monkeypatch):
    monkeypatch.setattr(Placement, "link", lambda _: (1e6, 0.0, 0.0))
    student, teacher = heavy(depth=8), heavy(depth=8)
    with limited(13 * TABLE_BYTES):
        for model in (student, teacher):
            pinned.apply(model, weights="auto")
        for _ in range(3):
            with torch.no_grad():
                teacher(inputs())
            step_of(student)()
        torch.ones(8 * TABLE_BYTES, dtype=torch.uint8, device="cuda")


def sample(model):
    def take_room(*_):
        torch.ones(4 * TABLE_BYTES, dtype=torch.uint8, device="cuda")

    with model.blocks[4].up.register_forward_hook(take_room), torch.inference_mode():
        return model(inputs())


def merge(model):
    for block in model.blocks:
        block.table.data = torch.cat([block.table] * 2)[: len(block.table)] + 1
    return torch.stack([block.table.max() for block in model.blocks])


def cast(model):
    return model.double().float().blocks[0].table[0, 0]


@pytest.mark.parametrize(
    ("gpu_place", "action"),
    [("pinned", sample), ("disk", sample), ("pageable", merge), ("pinned", cast)],
    indirect=["gpu_place"],
)
@pytest.mark.gpu
def test_weights_that_stay_give_way_to_work_on_their_own_model(gpu_place, action, monkeypatch):
    def run(model):
        return record_of(model) | {"result": action(model).clone(), "loss": loss_of(model).detach()}

    monkeypatch.setattr(Placement, "link", lambda _: (1e6, 0.0, 0.0))
    expected, model = run(unmanaged(heavy, 16)), heavy(depth=16)
    with limited(13 * TABLE_BYTES):
        gpu_place.apply(model, weights="auto")
        record = run(model)
    assert differences(record, expected) == []


def test_integrated_gpu_has_no_homes_in_ram(pinned, monkeypatch):
    monkeypatch.setattr(device_for(pinned.device), "is_integrated", True)
    model = Net()
    pinned.apply(model, weights="auto")
    assert homes_of(model) == []
    pinned.apply(model)
    assert differences(record_of(model), record_of(unmanaged())) == []
    assert homes_of(model) == ["DISK"] * 2 * DEPTH


def test_refusal_says_what_streaming_would_do_and_how_to_allow_it(pinned):
    model = unmanaged(heavy)
    recoup.apply(model, budget=held_bytes(), weights="keep")
    with pytest.raises(
        recoup.BudgetError, match=r"would lower it to \d+\.\d+ .iB: pass weights='auto'"
    ):
        record_of(model)


def test_cpu_streams_to_a_disk_only_where_one_is_given(monkeypatch, tmp_path):
    model, expected = Net(), record_of(unmanaged())

    def room():
        """Resident memory, without the noise of a process that runs other tests."""
        return Room(MODEL_BYTES - len(homes_of(model)) * BLOCK_BYTES // 2 + BLOCK_BYTES, 2**30)

    monkeypatch.setattr(device_for(torch.device("cpu")), "room", room)
    recoup.apply(model, budget=MODEL_BYTES)
    with pytest.raises(recoup.BudgetError, match=r"Streaming the frozen .*: pass offload_dir="):
        step_of(model)(), step_of(model)()
    handle = recoup.apply(model, budget=MODEL_BYTES, offload_dir=tmp_path)
    assert differences(record_of(model), expected) == []
    assert handle.stats().streamed_bytes > 0


def test_two_experts_and_a_teacher_share_one_budget(pinned):
    def run(models):
        *experts, teacher = models

        def loss_at(step):
            with torch.no_grad():
                target = teacher(inputs(step))
            return (experts[step // 2 % 2](inputs(step)) - target).square().mean()

        return train(torch.nn.ModuleList(experts), loss_at, 8)

    expected = run([unmanaged(depth=DEEP, seed=seed) for seed in range(3)])
    models = [Net(depth=DEEP, seed=seed) for seed in range(3)]
    with leaving_free(DEEP * BLOCK_BYTES * 4 // 3):
        for model in models:
            pinned.apply(model, weights="auto")
        record = run(models)
    assert differences(record, expected) == []


def test_teacher_stays_too_where_there_is_room(pinned):
    student, teacher = Net(), Net()
    for model in (student, teacher):
        pinned.apply(model, weights="auto")
    for _ in range(3):
        with torch.no_grad():
            teacher(inputs())
        step_of(student)()
    assert homes_of(student) == homes_of(teacher) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": "streem"}, "did you mean 'stream'"),
        ({"device": "gpu"}, "such as 'cuda'"),
        ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        ({"device": "meta"}, "no memory"),
    ],
)
def test_mistake_names_its_cause(settings, cause):
    with pytest.raises(recoup.RecoupError, match=cause):
        recoup.apply(Net(), **settings)
