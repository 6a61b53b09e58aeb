import gc
import os
import signal

import pytest

# Read when CUDA starts, so it is set before torch is imported.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers would fetch kernels for a GPU.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch

from support import devices
from support.gpu import forget_models, make_workspaces, release_memory, standin, unexpected_problems

# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

GPU = torch.device("cuda", 0)
NO_GPU = "there is no GPU: tests/standin/run -m pytest ... provides a stand-in"


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where tests that take `device` train; cuda leaves out tests that use no device",
    )
    parser.addoption(
        "--sweep", action="store_true", help="also run the tests marked `sweep` or `gpu_sweep`"
    )


def pytest_configure(config):
    torch.set_num_threads(1)
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(NO_GPU)


def pytest_report_header():
    if not torch.cuda.is_available():
        return "GPU: none"
    return "GPU: the stand-in" if standin else f"GPU: {torch.cuda.get_device_name()}"


def _is_marked(item, *names):
    return any(item.get_closest_marker(name) for name in names)


def _runs_on_gpu(item):
    on_cuda = item.config.getoption("--device") == "cuda" and not _is_marked(item, "cpu_only")
    return _is_marked(item, "gpu") or (on_cuda and "device" in item.fixturenames)


def _is_selected(item):
    on_cpu = item.config.getoption("--device") == "cpu"
    sweeps = ["sweep"] if on_cpu else ["sweep", "gpu_sweep"]
    if _is_marked(item, *sweeps) and not item.config.getoption("--sweep"):
        return False
    return on_cpu or _runs_on_gpu(item)


def _fills_the_card(item):
    """What other tests cache leaves gaps in the allocator's segments, which a tight card feels.
    So these tests run first, and under `pytest -n --dist loadgroup` in one worker, in one order."""
    names = {*item.function.__code__.co_names, *item.fixturenames}
    return not names.isdisjoint({"leaving_free", "limited", "on_gpu", "card"})


@pytest.hookimpl(tryfirst=True)  # So that `-m` sees the marks that are added here.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames or _is_marked(item, "standin", "real_gpu", "whole_gpu"):
            item.add_marker("gpu")
        if _fills_the_card(item):
            item.add_marker(pytest.mark.xdist_group("card"))
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item)])
    items[:] = sorted(filter(_is_selected, items), key=lambda item: not _fills_the_card(item))


def pytest_collection_finish(session):
    if session.config.getoption("--device") == "cuda":
        gc.freeze()  # Or the collection in each `gpu` fixture would go through all of PyTorch.


def pytest_runtest_setup(item):
    if _is_marked(item, "gpu") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    if _is_marked(item, "standin") and not standin:
        pytest.skip("needs the stand-in GPU")
    if _is_marked(item, "real_gpu") and standin:
        pytest.skip("needs a real GPU")
    if _is_marked(item, "whole_gpu") and not standin and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run `-m whole_gpu` without -n")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    before = unexpected_problems()
    result = yield
    if problems := unexpected_problems() - before:
        pytest.fail("The stand-in GPU reports:\n" + "\n".join(problems), pytrace=False)
    return result


@pytest.fixture(scope="session")
def device(request):
    """The CPU, or with `--device cuda` the GPU."""
    if request.config.getoption("--device") == "cpu":
        return torch.device("cpu")
    make_workspaces()  # Or they would count as part of some test's first step.
    return GPU


@pytest.fixture
def gpu():
    """The real GPU or the stand-in, with nothing left in its cache by earlier tests."""
    release_memory()
    return GPU


@pytest.fixture
def on_device(device):
    """Has the models and inputs of `support` made on `device`."""
    with devices.using(device):
        yield device


@pytest.fixture
def on_gpu(gpu):
    with devices.using(gpu):
        yield gpu


@pytest.fixture(autouse=True)
def deterministic_on_gpu(request, monkeypatch):
    """Gradients are compared bit for bit, which kernels with atomics would not allow."""
    before = torch.are_deterministic_algorithms_enabled()
    if _runs_on_gpu(request.node):
        torch.use_deterministic_algorithms(True)
        # Filling would hide the results that kernels leave unwritten in real training.
        monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    yield
    if _runs_on_gpu(request.node):
        torch.use_deterministic_algorithms(before)


@pytest.fixture(autouse=True)
def no_models_left_on_gpu(request):
    """They would pass on to the next test what they learned of the card, and its segments' kind."""
    yield
    if _runs_on_gpu(request.node):
        forget_models()


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RECOUP_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def one_rank_group(tmp_path):
    torch.distributed.init_process_group(
        "gloo", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()
