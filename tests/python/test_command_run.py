import json
import os
import re
import runpy
import signal
import subprocess
import sys
import textwrap
import venv
import zipapp
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState, GradientState

from recoup import profiles
from recoup.cli import main

SCRIPTS = Path(__file__).parents[1] / "support" / "scripts"
RUN = ["-m", "recoup", "run"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
UNUSED = "made no call of checkpoint"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def python(*argv, status=0):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize(
    ("script", "launcher", "model"),
    [
        ("transformers_trainer.py", [], "GPT2LMHeadModel"),
        ("accelerate_loop.py", ACCELERATE, "WanTransformer3DModel"),
    ],
)
def test_unmodified_script_has_the_same_losses(script, launcher, model, tmp_path, monkeypatch):
    files = tmp_path / "plain.json", tmp_path / "managed.json"
    monkeypatch.setattr(sys, "argv", [script, str(files[0])])
    try:  # Here, where its libraries are already imported.
        runpy.run_path(str(SCRIPTS / script))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    stderr = python(*launcher, *RUN, "--budget", "min", SCRIPTS / script, files[1]).stderr
    plain, managed = (json.loads(file.read_text()) for file in files)
    assert managed["losses"] == plain["losses"] != []
    assert managed["calls"] == plain["calls"] / 2  # no block's Python ran again in backward
    assert f"recoup: managing 3 blocks of {model}, with budget min." in stderr
    assert UNUSED not in stderr


def test_checkpoints_of_any_style_join_and_each_model_is_accounted_for(tmp_path, monkeypatch):
    files, script = (tmp_path / "plain.json", tmp_path / "managed.json"), SCRIPTS / "many_styles.py"
    monkeypatch.setattr(sys, "argv", [script.name, str(files[0])])
    runpy.run_path(str(script))
    stderr = python(*RUN, "--budget", "min", "--offload-dir", tmp_path, script, files[1]).stderr
    plain, managed = (json.loads(file.read_text()) for file in files)
    assert managed["losses"] == plain["losses"]
    assert plain["runs"] == {
        "Inside": 10,
        "Reentrant": 8,
        "Segments": 6,
        "Harness": 8,
        "Forgotten": 4,
    }
    assert managed["runs"] == {
        "Inside": 5,
        "Reentrant": 4,
        "Segments": 4,
        "Harness": 4,
        "Forgotten": 4,
    }
    said, summary = stderr.split("recoup: summary, with budget min\n")
    taken = ["Inside", "checkpointed functions outside any model", "Reentrant", "Segments"]
    taken.append("NeverCalled")
    assert re.findall(r"managing (?:4 blocks of )?(.*), with budget min", said) == taken
    assert re.findall(rf"recoup: (.*) has {UNUSED}", said) == ["Forgotten"]
    assert re.findall(r"  (.*): 2 steps.*offloaded", summary) == taken
    assert "Forgotten: not managed" in summary


SHOW = """
import atexit, os, pickle, signal, sys, threading, time
import neighbour
class Config: pass
def save(when):
    print(when, type(pickle.loads(pickle.dumps(Config()))) is Config, flush=True)
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sys.argv, sys.orig_argv[-1], sys.path, sys.flags, sys.warnoptions, sys._xoptions)
print(sys.stdout.write_through, signal.getsignal(signal.SIGPIPE), sorted(globals()))
print("torch" in sys.modules, sys.modules["sitecustomize"].__file__)
atexit.register(save, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("in a thread"))).start()
exec(os.environ["ENDING"])
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The same program as a script, a module, a folder and a zip file."""
    for folder in ("", "package", "site"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "neighbour.py").write_text("")
    for name in ("train.py", "-train.py", "package/__main__.py"):
        (tmp_path / name).write_text(SHOW)
    (tmp_path / "site" / "sitecustomize.py").write_text("print('the user has one too')")
    zipapp.create_archive(tmp_path / "package", tmp_path / "app.zip")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("ENDING", "")


def assert_as_under_python(*argv, options=()):
    plain, managed = (
        subprocess.run([sys.executable, *options, *run, *argv], capture_output=True, text=True)
        for run in ([], [*RUN, "--budget", "22G"])
    )
    assert "in a thread True\nat exit True" in plain.stdout, plain.stderr
    # Python starts twice: for the launcher, and then for the script.
    assert managed.stdout.replace("the user has one too\n", "") == plain.stdout.partition("\n")[2]
    assert "the user has one too" in managed.stdout
    assert (managed.returncode, managed.stderr) == (plain.returncode, plain.stderr)
    return plain.returncode


@pytest.mark.parametrize(
    "target",
    ["train.py", "./train.py", "-- -train.py", "-m train", "-m package", "package", "app.zip"],
)
def test_script_sees_what_python_would_show_it(project, target):
    assert assert_as_under_python(*target.split(), "--budget", "22", "--", "-m") == 0


def test_pythons_own_options_reach_the_script(project):
    assert_as_under_python("train.py", options=["-uOO", "-W", "once", "-Xutf8", "-BXfaulthandler"])


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("sys.exit('no data')", 1),
        ("import torch; open('missing.json')", 1),
        ("from recoup import RecoupError; raise RecoupError('its own')", 1),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    ],
)
def test_script_ends_as_under_python(project, monkeypatch, ending, status):
    monkeypatch.setenv("ENDING", ending)
    assert assert_as_under_python("train.py") == status


MODEL = """
import sys, types, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32).requires_grad_(False), nn.Linear(32, 16)
    def forward(self, x):
        return x + self.down(self.up(x).tanh())

class Net(nn.Module):
    def __init__(self, call=lambda block, x: checkpoint(block, x, use_reentrant=False)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(Block() for _ in range(3)), call
    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x

def backward(net):
    net(torch.randn(8, 16)).square().mean().backward()

def direct(block, x):
    return block(x)
"""


@pytest.fixture
def said_by(tmp_path):
    """What `recoup run` says of a script that has MODEL in it."""

    def run(source, *flags, before="", status=0):
        script = tmp_path / "train.py"
        script.write_text(before + MODEL + textwrap.dedent(source))
        return python(*RUN, *flags, script, status=status).stderr

    return run


def test_variables_that_the_script_sets_before_importing_torch_take_effect(said_by, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = "import os, recoup\nos.environ['OMP_NUM_THREADS'] = '1'\n"
    source = """
        assert torch.get_num_threads() == 1
        assert not {"torch._dynamo", "torch._inductor", "recoup.estimating"} & set(sys.modules)
        backward(Net())
    """
    assert "managing 3 blocks of Net" in said_by(source, before=before)


@pytest.mark.parametrize("line", ["from recoup import apply", "import recoup.fsdp"])
def test_torch_may_first_be_imported_by_recoup_itself(said_by, line):
    assert "managing 3 blocks of Net" in said_by("backward(Net())", before=line)


def test_spawned_ranks_are_managed_and_only_the_first_speaks(said_by, tmp_path):
    said = said_by(
        f"""
        def train(rank):
            import recoup
            torch.distributed.init_process_group(
                "gloo", "file://{tmp_path}/store", rank=rank, world_size=2
            )
            backward(net := Net())
            assert recoup.handle_of(net) is not None
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
        """,
        "--budget=22GiB",
    )
    assert said.count("managing 3 blocks of Net, with budget 22.0 GiB") == 1
    assert said.count("summary") == 1
    assert UNUSED not in said


def test_a_forked_child_does_not_repeat_the_summary(said_by):
    said = said_by("import os\nbackward(net := Net())\nif os.fork(): assert os.wait()[1] == 0")
    assert said.count("summary") == 1
    assert UNUSED not in said


def test_a_command_that_starts_python_is_reached(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(MODEL + "backward(Net())")
    (tmp_path / "start").write_text(
        f'#!/bin/sh\ncd /\n"{sys.executable}" {tmp_path}/train.py\nexit 3'
    )
    (tmp_path / "start").chmod(0o755)
    (tmp_path / "disk").mkdir()
    monkeypatch.chdir(tmp_path)
    said = python(*RUN, "--offload-dir", "disk", "./start", status=3).stderr
    assert "managing 3 blocks of Net" in said
    assert python(*RUN, "sh", "-c", "echo $0", "word").stdout == "word\n"


def test_a_folder_does_not_hide_the_command_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "sh").mkdir()
    monkeypatch.chdir(tmp_path)
    assert python(*RUN, "sh", "-c", "echo word").stdout == "word\n"


def test_a_python_without_recoup_says_so_only_if_it_has_torch(tmp_path):
    venv.create(tmp_path)
    command = [*RUN, "env", "-C", tmp_path, tmp_path / "bin" / "python", "-c", "print('ran')"]
    assert python(*command).stderr == ""
    (next(tmp_path.glob("lib/*/site-packages")) / "torch.py").write_text("")
    done = python(*command)
    assert done.stdout == "ran\n"
    assert "not installed for" in done.stderr


HELPERS = {
    "holds the forward": """
        class Helper(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def body(self, x):
                return self.inner(x)
            def forward(self, x):
                return checkpoint(self.body, x, use_reentrant=False)
        net = Net(direct)
        for block in net.blocks:
            block.forward = Helper(block.forward).forward
    """,
    "holds the block": """
        class Helper(nn.Module):
            def __init__(self, block):
                super().__init__()
                self.block = block
            def forward(self, x):
                return checkpoint(lambda x: self.block(x), x, use_reentrant=False)
        net = Net(lambda block, x: helpers[block](x))
        helpers = {block: Helper(block) for block in net.blocks}
    """,
}


@pytest.mark.parametrize("layout", HELPERS)
def test_helper_modules_are_not_taken_for_models(said_by, layout, tmp_path):
    source = textwrap.dedent(HELPERS[layout]) + "for _ in range(3): backward(net)"
    said = said_by(source, "--weights", "stream", "--offload-dir", tmp_path)
    assert re.findall("managing (.*), with", said) == ["3 blocks of Net"]
    assert re.search(r"Net: 3 backward passes.*streamed [\d.]*[1-9]", said)


def test_each_model_is_given_its_own_streamed_bytes(said_by, tmp_path):
    source = """
        class Small(Net): pass
        small, large = Small(), Net()
        large.blocks.extend(Block() for _ in range(9))
        for block in (*small.blocks, *large.blocks):
            block.up, block.down = nn.Linear(16, 2**14).requires_grad_(False), nn.Linear(2**14, 16)
        for _ in range(3):
            backward(lambda x: large(small(x)))
    """
    said = said_by(source, "--weights", "stream", "--offload-dir", tmp_path)
    streamed = dict(re.findall(r"  (\w+): .* streamed ([\d.]+) MiB", said))
    # A block has 1.06 MiB of frozen weights, which come at most once in each direction.
    assert 0 < float(streamed["Small"]) <= 6.4
    assert 12 < float(streamed["Net"]) <= 25.5


def test_compiled_checkpoints_are_taken_after_the_first_backward(said_by):
    said = said_by(
        """
        class Layer(nn.Module):
            def __init__(self, block, checkpointing):
                super().__init__()
                self.block, self.checkpointing = block, checkpointing
            def forward(self, x):
                if self.checkpointing:
                    return checkpoint(self.block, x, use_reentrant=False)
                return self.block(x)
        class On(Net): pass
        class Off(Net): pass
        class Whole(Net): pass
        on, off, whole = On(direct), Off(direct), torch.compile(Whole(), backend="aot_eager")
        for net in (on, off):
            for index, block in enumerate(net.blocks):
                net.blocks[index] = Layer(block, net is on)
                net.blocks[index].compile(backend="aot_eager", fullgraph=True)
        for _ in range(3):
            backward(lambda x: on(off(whole(x))))
            print("step", file=sys.stderr)
        """
    )
    first = said.partition("step\n")[0]
    assert sorted(re.findall(r"managing 3 blocks of (\w+)", first)) == ["On", "Whole"]
    assert f"Off has {UNUSED}" in first
    assert "On: 3 backward passes" in said


def test_steps_are_counted_as_the_trainer_counts_them(said_by):
    said = said_by(
        """
        def train(name, passes, prepare):
            net = type(name, (Net,), {})()
            trained = [p for p in net.parameters() if p.requires_grad]
            optimizers = prepare(trained)
            for _ in range(3):
                for _ in range(passes):
                    backward(net)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

        def rebound(trained):
            optimizer = torch.optim.SGD(trained)
            optimizer.step = types.MethodType(lambda self: None, optimizer)
            return [optimizer]

        def in_backward(trained):
            for p in trained:
                optimizer = torch.optim.SGD([p])
                p.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step())
            return []

        train("Rebound", 2, rebound)
        train("Accumulating", 4, lambda trained: [torch.optim.SGD(trained)])
        train("Several", 1, lambda trained: [torch.optim.SGD([p]) for p in trained])
        train("InBackward", 1, in_backward)
        """
    )
    assert dict(re.findall(r"  (\w+): (.*?)\. The last", said)) == {
        "Rebound": "3 steps, of 6 backward passes",
        "Accumulating": "3 steps, of 12 backward passes",
        "Several": "3 steps",
        "InBackward": "3 steps",
    }


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("1 / 0", 1)])
def test_the_missing_flag_is_blamed_only_if_the_script_trained_to_its_end(said_by, ending, status):
    said = said_by(f"backward(nn.Linear(16, 16))\n{ending}", status=status)
    assert (UNUSED in said) == (status == 0)


@pytest.mark.parametrize("own", [None, "expandable_segments:False"])
def test_on_a_gpu_the_scripts_own_allocator_setting_prevails(said_by, gpu, own, monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    before = f"import os; os.environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', {own!r})" if own else ""
    source = f"""
        torch.set_default_device("cuda")
        backward(Net())
        kept = torch.empty(2**26)
        assert any(s["is_expandable"] for s in torch.cuda.memory_snapshot()) == {own is None}
    """
    assert "Net: 1 backward pass" in said_by(source, before=before)


def test_the_settled_plan_is_told_once_above_the_bar_and_saved(said_by, tmp_path, monkeypatch):
    source = """
        import os, tqdm
        class Second(Net): pass
        os.chdir("/")
        nets = Net(), Second()
        optimizer = torch.optim.SGD([p for net in nets for p in net.parameters()], 0.1)
        for _ in tqdm.trange(7, desc="bar", mininterval=0):
            for net in (*nets, *nets):
                backward(net)
            optimizer.step()
        del nets, net
    """
    monkeypatch.chdir(tmp_path)
    said = said_by(source, "--budget=min", "--log-every=3", "--profile=p.json")
    assert said.count("the plan for Net has settled, with budget min") == 1
    assert len(re.findall(r"predicted to be .* full checkpointing", said)) == 2
    assert re.findall(r"step (\d+) of Net: [\d.e-]+ s a step, peak", said) == ["3", "6"]
    assert not re.search(r"bar.*recoup:", said)
    assert "ended before" not in said
    models = [profiles.load(name).about.model for name in ("p.json", "p-2.json")]
    assert models == ["Net", "Second"]


def test_a_profile_that_cannot_be_written_does_not_end_a_run_without_optimizer(said_by, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    source = f"""
        import multiprocessing, os, tqdm
        os.rmdir("{folder}")
        net = Net()
        for _ in range(2):
            backward(net)
        multiprocessing.set_start_method("spawn")  # tqdm's lock would have chosen one
    """
    said = said_by(source, "--log_every=2", "--profile", folder / "p.json")
    assert said.count("no profile of Net: cannot write") == 1
    assert re.findall(r"step (\d+) of Net", said) == ["2"]
    assert said.endswith("The run ended before the plan had settled.\n")


def test_public_names_load_on_first_use():
    source = """
        import sys, recoup
        assert "torch" not in sys.modules and set(recoup.__all__) < set(dir(recoup))
        recoup.apply, recoup.checkpoint, recoup.compat
        tools = ("estimating", "checking", "report", "commands._adoption")
        assert not {f"recoup.{tool}" for tool in tools} & set(sys.modules)
        from recoup import *
        assert callable(estimate) and recoup.__version__[0].isdigit() and not hasattr(recoup, "x")
    """
    python("-c", textwrap.dedent(source))


def test_under_torchrun_one_rank_says_at_the_first_update_that_the_call_never_came(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys, torch\n"
        "torch.optim.SGD([torch.zeros(1)]).step()\n"
        "sys.stderr.write(f\"rank {os.environ['RANK']} went on\\n\")\n"
    )
    stderr = python(*TORCHRUN, *RUN, "--budget", "22GiB", script).stderr
    assert stderr.count(UNUSED) == 1
    assert stderr.index(UNUSED) < stderr.index("rank 0 went on")
    assert "rank 1 went on" in stderr


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["-m", "missing"], "no module 'missing'"),
        (["--budget", "22", __file__], "did you mean 22GiB?"),
        (["--p", "2", __file__], "between 0 and 1"),
        (["--offload-dir", "missing", __file__], "does not exist"),
        (["--profile", "missing/p.json", __file__], "a folder that exists"),
        (["--log-every", "0", __file__], "from 1 up"),
    ],
)
def test_mistake_is_one_line_and_status_two(argv, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(["run", *argv]))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2
    assert cause in line
