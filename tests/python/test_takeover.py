"""The checkpoints that a model already has join its plan, and it takes the path that it took."""

import contextlib
import functools
import inspect
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    OffloadWrapper,
    offload_wrapper,
)

import recoup
from recoup._devices.registry import device_for
from recoup._model import hooks
from recoup._pytorch import checkpointing
from support import checkpointing as styles
from support import devices, hazards, language_models
from support.checkpointing import INPUT_BYTES, STYLES, checkpoint, own_record, record, reentrant
from support.hazards.opaque_kernels import unlisted_tanh
from support.training import Training, differences, plain_record, train

pytestmark = pytest.mark.usefixtures("on_device")
needs_top_hooks = pytest.mark.skipif(torch.__version__ < "2.8", reason="save_on_cpu cannot be seen")


def runs_in_two_steps(style):
    """On average. A reentrant checkpoint is left to torch for the first."""
    return 1.5 if "reentrant" in style else 1


def trial_bytes(style):
    """A step that is left to torch has its peak, and recoup's few small tensors besides."""
    return INPUT_BYTES // 64 if "reentrant" in style else 0


@pytest.mark.parametrize("style", STYLES)
def test_same_gradients_with_one_forward_in_less_memory(style):
    if style == "on_cpu_inside" and torch.__version__ < "2.8":
        pytest.skip("save_on_cpu cannot be seen")
    model = STYLES[style]()
    recoup.apply(model, budget="min")
    (found, peaks, runs), (expected, own_peaks, _) = record(model), own_record(style)
    assert differences(found, expected) == []
    assert runs == runs_in_two_steps(style)
    assert peaks[1] < own_peaks[1]
    # Other work or further blocks show only once the function has run, and kept their inputs.
    inputs_kept_once = {"with_more_work": 2, "nested": 1}.get(style, 0)
    assert peaks[0] < own_peaks[0] + inputs_kept_once * INPUT_BYTES + trial_bytes(style)


@pytest.mark.parametrize("style", ["around", "reentrant", "inside", "on_cpu", "nested"])
def test_on_a_gpu_the_inputs_leave_the_device(style, on_gpu):
    expected, own_peaks, _ = own_record(style)
    model = STYLES[style]()
    handle = recoup.apply(model, budget="min")
    found, peaks, runs = record(model)
    assert differences(found, expected) == []
    assert runs == runs_in_two_steps(style)
    assert handle.stats().offloaded_bytes >= INPUT_BYTES
    assert max(peaks) < own_peaks[1]


@needs_top_hooks
def test_save_on_cpu_is_left_to_torch_where_the_plan_cannot_offload(on_gpu):
    model = STYLES["on_cpu"]()
    recoup.apply(model, offload=False)
    found, _, runs = record(model)
    assert differences(found, own_record("on_cpu")[0]) == []
    assert runs == 2


@pytest.mark.parametrize("style", ["around", "inside", "nested"])
def test_with_room_nothing_is_recomputed(style):
    model = STYLES[style]()
    handle = recoup.apply(model, budget="+1GiB")
    record(model, steps=5)
    assert handle.stats().recomputed_bytes == 0 < handle.stats().kept_bytes


def test_free_function_in_place_of_the_models_forward():
    model = STYLES["closure"]()
    recoup.apply(model, budget="min")
    found, _, runs = record(model, styles.denoise)
    assert (differences(found, own_record("closure")[0]), runs) == ([], 1)


def test_model_takes_its_checkpointed_branch():
    def call(model, index, x, text):
        if model.gradient_checkpointing:
            return checkpoint(model.blocks[index], x, text)
        return model.blocks[index](x, text.detach())

    models = styles.Model(call), styles.Model(call)
    for model in models:
        model.gradient_checkpointing = True
    recoup.apply(models[1], budget="min")
    assert differences(*(record(model, steps=1)[0] for model in models)) == []
    assert models[1].gradient_checkpointing


class Unlisted(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint, self.counter = checkpoint, [0]
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(16, 64), nn.Linear(64, 16)
        self.to(devices.current())

    def work(self, x):
        self.counter[0] += 1
        return self.second(F.gelu(self.first(x)).sin())

    def forward(self, x):
        for _ in range(styles.DEPTH):
            x = self.checkpoint(self.work, x)
        return x


def test_model_without_blocks_has_what_it_checkpoints_managed():
    model = Unlisted(checkpoint)
    handle = recoup.apply(model, budget="min")
    (found, peaks, runs), (expected, own_peaks, _) = record(model), record(Unlisted(checkpoint))
    assert (differences(found, expected), runs) == ([], 1)
    assert max(peaks) <= own_peaks[1]
    assert [block.name for block in handle.stats().blocks] == ["Unlisted.work"]


def test_model_with_neither_blocks_nor_checkpoints_is_told_so():
    model = Unlisted(lambda function, x: function(x))
    recoup.apply(model)
    with pytest.warns(recoup.RecoupWarning, match="no repeated blocks in Unlisted"):
        model(torch.randn(2, 16, device=devices.current()))


def test_what_blocks_leaves_out_keeps_torchs_checkpoint():
    model = STYLES["closure"]()
    recoup.apply(model, budget="min", blocks=model.blocks[:3])
    found, _, runs = record(model)
    assert (differences(found, own_record("closure")[0]), runs) == ([], 1.5)


def test_other_models_keep_torchs_checkpoint_even_inside_a_managed_forward():
    other = STYLES["closure"]()
    model = styles.Model()
    model.stem.forward = lambda x: other(x)
    recoup.apply(model, budget="min")
    record(model, steps=1)
    assert other.counter[0] == 2 * styles.DEPTH


def test_threads_each_have_their_own_checkpoints():
    managed, other, results = STYLES["by_index"](), STYLES["by_index"](), []
    recoup.apply(managed, budget="min")

    def train_other(*_):
        loss = other(torch.randn(8, styles.WIDTH, device=devices.current())).sum()
        loss.backward()
        results.append(other.counter[0])

    def meanwhile(*_):
        thread = threading.Thread(target=train_other)
        thread.start()
        thread.join()

    managed.blocks[1].norm.register_forward_hook(meanwhile)
    managed(torch.randn(8, styles.WIDTH, device=devices.current())).sum().backward()
    assert (managed.counter[0], results) == (styles.DEPTH, [2 * styles.DEPTH])


def test_remove_gives_torch_its_checkpoint_back():
    def state():
        inner = vars(checkpointing._definition()).get(checkpointing._TARGET)
        is_ours = getattr(inner, "__module__", "").startswith("recoup")
        return is_ours, OffloadWrapper.forward.__code__.co_name

    for site in list(hooks._sites):  # Models that earlier tests have left alive.
        recoup.handle_of(site._model).remove()
    function = torch.utils.checkpoint.checkpoint
    signature = inspect.signature(OffloadWrapper.forward)
    model = STYLES["around"]()
    handle = recoup.apply(model)
    assert torch.utils.checkpoint.checkpoint is function
    assert inspect.signature(OffloadWrapper.forward) == signature
    assert state() == (True, "_redirected")
    handle.remove()
    assert state() == (False, "forward")
    assert record(model, steps=1)[2] == 2


def test_remove_leaves_torch_as_it_was(device):
    script = Path(styles.__file__).parent / "scripts" / "changes_to_torch.py"
    path = os.pathsep.join([str(script.parents[2]), *sys.path])
    output = subprocess.check_output(
        [sys.executable, script, str(device)], env=os.environ | {"PYTHONPATH": path}
    )
    changed = json.loads(output)
    assert "torch.Tensor.data_ptr" in changed["in_forward"]
    assert changed["after_remove"] == []


def test_offload_wrapper_inside_a_block_hides_nothing_from_the_plan():
    models = styles.Model(), styles.Model()
    for block in models[1].blocks:
        block.down = offload_wrapper(block.down)
    handles = [recoup.apply(model, policy="full") for model in models]
    assert differences(*(record(model, steps=1)[0] for model in models)) == []
    assert handles[0].stats().blocks == handles[1].stats().blocks


# --- Reentrant checkpoints ---


def both(build, loss_of):
    """The gradients under torch's checkpoint, and under recoup."""
    records = []
    for is_managed in (False, True):
        model = build()
        if is_managed:
            recoup.apply(model, budget="min")
        records.append(train(model, lambda _, model=model: loss_of(model), steps=2))
    return records


def small_loss(model):
    return model(torch.randn(64, styles.WIDTH, device=devices.current())).square().mean()


def test_reentrant_sums_in_an_order_of_its_own():
    assert differences(own_record("reentrant")[0], own_record("around")[0]) != []


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_with_inputs_that_need_no_gradient_gives_its_weights_none():
    def call(model, index, x, text):
        x, text = (x, text) if index else (x.detach(), text.detach())
        return reentrant(model.blocks[index], x, text)

    theirs, ours = both(lambda: styles.Model(call), small_loss)
    assert differences(ours, theirs) == []
    assert len(ours) < len(own_record("reentrant")[0])


def test_reentrant_gives_zeros_to_what_feeds_only_an_unused_output():
    def call(model, index, x, text):
        def two_streams(x, text):
            return model.blocks[index](x, text), model.spares[index](x), [x.sin()]

        x, _, (cut_off,) = reentrant(two_streams, x.t().contiguous().t(), text)
        return x + cut_off

    def build():
        model = styles.Model(call)
        model.spares = nn.ModuleList(nn.Linear(styles.WIDTH, 2) for _ in model.blocks)
        return model.to(devices.current())

    assert differences(*both(build, small_loss)) == []


# --- Options ---


def test_dropout_is_right_without_preserve_rng_state():
    def call(checkpoint, model, index, x, text):
        return checkpoint(lambda x: model.blocks[index].work(F.dropout(x), text), x)

    plain = styles.Model(functools.partial(call, lambda function, x: function(x)))
    careless = functools.partial(checkpoint, preserve_rng_state=False)
    model = styles.Model(functools.partial(call, careless))
    recoup.apply(model, budget="min")
    assert differences(record(model, steps=1)[0], record(plain, steps=1)[0]) == []


def test_context_fn_gives_one_context_to_forward_and_the_other_to_a_rerun():
    phase, seen = ["outside"], []

    @contextlib.contextmanager
    def during(name):
        phase.append(name)
        yield
        phase.pop()

    def work(x, text):
        seen.append(phase[-1])
        for _ in range(4):
            x = unlisted_tanh(x * text).sin()
        return x

    model = styles.around(
        functools.partial(checkpoint, context_fn=lambda: (during("forward"), during("again")))
    )
    for block in model.blocks:
        block.work = work
    recoup.apply(model, policy="full")
    record(model, steps=1)
    assert seen == ["forward"] * styles.DEPTH + ["again"] * styles.DEPTH


def test_nest_that_has_to_be_rerun_goes_back_to_torch():
    def build():
        model = STYLES["nested"]()
        for block in model.blocks:
            block.norm.register_forward_hook(lambda _, x, y: unlisted_tanh(unlisted_tanh(y).sin()))
            block.up.register_forward_hook(lambda _, x, y: unlisted_tanh(unlisted_tanh(y).sin()))
        return model

    model = build()
    recoup.apply(model, budget="min")
    (found, peaks, _), (expected, own_peaks, _) = record(model), record(build())
    assert differences(found, expected) == []
    assert peaks[1] <= 1.02 * own_peaks[1]


@pytest.mark.parametrize("style", ["method", "inside", "nested"])
def test_checkpoints_join_while_weights_are_streamed(style, tmp_path):
    model = STYLES[style]()
    plain = STYLES[style]()
    for each in (model, plain):
        each.blocks.requires_grad_(False)
    handle = recoup.apply(model, budget="min", weights="stream", offload_dir=tmp_path)
    found, _, runs = record(model)
    assert (differences(found, record(plain)[0]), runs) == ([], 1)
    assert handle.stats().streamed_bytes > 0


def test_wrong_call_gets_torchs_own_error():
    model = styles.around(functools.partial(reentrant, scale=2))
    recoup.apply(model)
    with pytest.raises(ValueError, match="Unexpected keyword arguments: scale"):
        small_loss(model)


# --- torch.compile ---


@pytest.mark.parametrize("style", ["around", "inside"])
@pytest.mark.parametrize("whole", [True, False])
def test_checkpointed_blocks_stay_compiled(style, whole):
    activations = []

    def backend(graph, inputs):
        graphs = [m.graph for m in graph.modules() if isinstance(m, torch.fx.GraphModule)]
        count = sum(node.target is F.gelu for each in graphs for node in each.nodes)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: (activations.append(count), compiled(*args))[1]

    torch.compiler.reset()
    model = STYLES[style]()
    for block in model.blocks:
        block.up._forward_pre_hooks.clear()
    for part in [model] if whole else model.blocks:
        part.compile(backend=backend)
    handle = recoup.apply(model, budget="+1GiB")
    found = record(model)[0]
    torch.compiler.reset()
    for name, value in own_record(style)[0].items():
        torch.testing.assert_close(found[name], value)
    assert sum(activations) >= 2 * styles.DEPTH
    assert all(block.kept_bytes for block in handle.stats().blocks)


# --- Libraries ---


def runs_per_step(layer, loss):
    calls = []
    with layer.register_forward_pre_hook(lambda *_: calls.append(1)):
        loss().backward()
    return len(calls)


@pytest.mark.parametrize("enabled", ["before", "after"])
def test_diffusers_checkpointing_joins_the_plan_until_remove(enabled, device):
    training = Training("wan", "lora_dropout", device)
    model = training.model
    if enabled == "before":
        model.enable_gradient_checkpointing()
    handle = recoup.apply(model, policy="full")
    if enabled == "after":
        model.enable_gradient_checkpointing()
    assert differences(training.train(), plain_record("wan", "lora_dropout", device)) == []
    assert all(block.recomputed_bytes > 0 for block in handle.stats().blocks)
    assert model.is_gradient_checkpointing
    assert runs_per_step(model.blocks[0].attn1, training.loss) == 1
    handle.remove()
    assert runs_per_step(model.blocks[0].attn1, training.loss) == 2


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("build", [language_models.llama, language_models.gpt2, language_models.t5])
def test_transformers_checkpointing_joins_the_plan(build, use_reentrant):
    def checkpointed():
        torch.manual_seed(0)
        model = build().to(devices.current())
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        return model

    def loss_of(model):
        tokens = torch.arange(16, device=devices.current()).view(2, 8)
        return model(input_ids=tokens, labels=tokens).loss

    assert differences(*both(checkpointed, loss_of)) == []
    model = checkpointed()
    recoup.apply(model)
    layer = next(m for name, m in model.named_modules() if name.endswith(("mlp", "Dense")))
    runs = [runs_per_step(layer, lambda: loss_of(model)) for _ in range(2)]
    assert runs == [1 + use_reentrant, 1]


@pytest.mark.filterwarnings("ignore::recoup.RecoupWarning")
def test_a_nest_that_was_one_block_gives_way_once_its_weights_are_streamed(on_gpu):
    def body(block, x):
        return x + unlisted_tanh(block.mlp(x))

    def route(blocks, x):
        return checkpoint(lambda x: functools.reduce(lambda x, b: checkpoint(b, x), blocks, x), x)

    model = hazards.Net(body, route, dim=512).requires_grad_(False).cuda()
    inputs = [torch.randn(8 + step, 512, device="cuda", requires_grad=True) for step in range(6)]
    expected = [torch.autograd.grad(model(x).sum(), x)[0] for x in inputs]
    handle = recoup.apply(model, offload=False)
    for step, x in enumerate(inputs):
        if step == 3:
            handle.set_budget(device_for(x.device).room().held_bytes - 2**21)
        assert torch.equal(torch.autograd.grad(model(x).sum(), x)[0], expected[step])
    assert handle.stats().streamed_bytes > 0
    assert all(block.kept_bytes for block in handle.stats().blocks[: len(model.blocks)])
