"""An operation that runs out of memory is run again only where that leaves no trace."""

import pytest
import torch

import recoup
from recoup._pytorch import cudnn
from support.exactness import assert_exact
from support.gpu import failed_allocations, leaving_free
from support.hazards import DIM, Net, chain, loss_of

calls = []


def run_out_once(like):
    calls.append(1)
    if len(calls) == 1:
        torch.empty(2**45, dtype=torch.uint8, device=like.device)


@torch.library.custom_op("retries::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter.add_(1)
    run_out_once(counter)


@torch.library.custom_op("retries::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    run_out_once(x)
    return 2 * x


def with_kept_values(gpu, place, action):
    """Calls `action` in a step that keeps values, so that there is something to shed."""
    is_due = []

    def body(block, x):
        if is_due and place == "inside" and block is model.blocks[-1]:
            action()
        return x + block.mlp(x)

    model = Net(body).to(gpu)
    recoup.apply(model)
    for step in range(8):
        is_due[:] = [True] * (step == 7)
        calls.clear()
        loss = loss_of(model(torch.randn(8, 128, DIM, device=gpu)))
        if is_due and place == "outside":
            action()
        loss.backward()


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_an_operator_that_has_written_is_not_run_again_when_shedding_cannot_help(place, gpu):
    counter = torch.zeros(1, device=gpu)
    with pytest.raises(torch.OutOfMemoryError):
        with_kept_values(gpu, place, lambda: count(counter))
    assert counter.item() == 1


@torch.library.custom_op("retries::count_with_scratch", mutates_args=("counter",))
def count_with_scratch(counter: torch.Tensor) -> None:
    counter.add_(1)
    scratch = torch.ones(2**16, device=counter.device)
    counter.add_((scratch + scratch)[0], alpha=5)


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_an_operator_that_has_written_gets_its_memory_and_writes_once(place, gpu):
    counter, failures = torch.zeros(1, device=gpu), failed_allocations()

    def action():
        with leaving_free(0):
            count_with_scratch(counter)

    with_kept_values(gpu, place, action)
    assert failed_allocations() > failures
    assert counter.item() == 11


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_an_operator_that_writes_nothing_is_run_again(place, gpu):
    results = []
    with_kept_values(gpu, place, lambda: results.append(double(torch.ones(1, device=gpu))))
    assert (len(calls), results[0].item()) == (2, 2)


def swallowing(error, result):
    """Does what PyTorch does when an engine's workspace cannot be allocated."""

    def kernel(x):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**45, dtype=torch.uint8, device=x.device)
        if error:
            raise RuntimeError(error)
        return result

    return cudnn.watched(kernel)


def test_no_engine_for_lack_of_memory_is_running_out_of_memory(gpu):
    with pytest.raises(torch.OutOfMemoryError, match="unable to find an engine"):
        swallowing("GET was unable to find an engine", None)(torch.ones(1, device=gpu))
    with pytest.raises(RuntimeError) as caught:
        cudnn.watched(lambda x: x.view(3))(torch.ones(1, device=gpu))
    assert type(caught.value) is RuntimeError


def test_convolutions_are_not_replayed_once_cudnn_has_changed_engines(gpu, monkeypatch):
    def build():
        def body(block, x):
            return x + block.mlp(block.conv(x.mT).mT.sin())

        return Net(body, chain, conv=lambda: torch.nn.Conv1d(DIM, DIM, 3, padding=1))

    monkeypatch.setattr(cudnn, "short_of_workspace", set())
    replayed = assert_exact(build, gpu, {"policy": "full"})
    with pytest.warns(recoup.RecoupWarning, match="chose another algorithm"):
        assert swallowing(None, 7)(torch.ones(1, device=gpu)) == 7
    kept = assert_exact(build, gpu, {"policy": "full"})
    assert kept.kept_bytes >= 2 * replayed.kept_bytes
