"""Training on a GPU. This file needs only torch, numpy and pytest. bench/gpu.py measures speed."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import recoup
from recoup.checking.reference import Reference
from recoup.errors import RecoupWarning
from support.gpu import leaving_free, standin
from support.sweeps import pairs
from support.training import differences
from support.zoo import build

pytestmark = pytest.mark.usefixtures("gpu")

DEVICE = torch.device("cuda", 0)
#: The stand-in computes on the CPU. On a real GPU, copies must last long enough to overlap.
TOKENS, WIDTH, HEADS, DEPTH = (128, 64, 1, 8) if standin else (4096, 512, 8, 8)
BATCH = 8 if standin else 1
DTYPES = [torch.bfloat16, torch.float16]
DROPOUT = 0.125  # cuDNN's attention takes only sixteenths.
#: Eight hidden states.
SOME_BYTES = 16 * BATCH * TOKENS * WIDTH
LEAN = {
    "min": {"budget": "min"},
    "min_without_host": {"budget": "min", "offload": False},
    "full": {"policy": "full", "verify": "always"},
    "ops": {"policy": "ops"},
    "offload": {"policy": "offload"},
    "full_offload": {"policy": "full_offload"},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(F.gelu(self.up(self.norms[1](x)))), self.dropout)


class Run:
    """A transformer with an optimizer, trained under autocast."""

    def __init__(self, device=DEVICE, dtype=DTYPES[0], dropout=0.0):
        self.device, self.dtype = torch.device(device), dtype
        self.model = build(lambda: nn.Sequential(*(Block(dropout) for _ in range(DEPTH))))
        self.model.to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
        self.peaks = []

    def forward(self, tokens=TOKENS):
        x = torch.randn(BATCH, tokens, WIDTH, device=self.device)
        with torch.autocast("cuda", self.dtype):
            return self.model(x).float().square().mean()

    def outcome(self, seed):
        torch.manual_seed(seed)
        self.model.zero_grad()
        loss = self.forward()
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in self.model.parameters())]

    def train(self, lengths=(TOKENS,) * 4, around_forward=contextlib.nullcontext):
        torch.manual_seed(0)
        record = {}
        for step, tokens in enumerate(lengths):
            with recoup.measure_peak(self.device) as peak:
                with around_forward():
                    loss = self.forward(tokens)
                    scaled = self.scaler.scale(loss)
                scaled.backward()
            self.peaks.append(peak.bytes)
            record[f"step {step}: loss"] = loss.detach().cpu()
            record[f"step {step}: RNG state"] = torch.cuda.get_rng_state(self.device)
            for name, parameter in self.model.named_parameters():
                record[f"step {step}: {name}"] = parameter.grad.cpu()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return record


@pytest.fixture
def small_workspaces():
    """Flash attention's deterministic backward takes a buffer for each of the GPU's processors."""
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        yield


def check(settings, options=None, **how):
    """Trains plainly, then under recoup. Returns the second run and its last step's statistics."""
    expected = Run(**options or {}).train(**how)
    run = Run(**options or {})
    handle = recoup.apply(run.model, **settings)
    assert differences(run.train(**how), expected) == []
    handle.remove()
    stats = handle.stats()
    assert stats.recomputed_bytes + stats.offloaded_bytes > 0
    return run, stats


@pytest.mark.parametrize(("lean", "dtype"), pairs(LEAN, DTYPES))
def test_autocast_scaler_and_dropout_match_plain_training(lean, dtype):
    check(LEAN[lean], {"dtype": dtype, "dropout": DROPOUT})


@pytest.mark.parametrize("dropout", [0.0, DROPOUT])
@pytest.mark.parametrize("policy", ["full", "offload"])
@pytest.mark.parametrize("name", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_kernel_gets_back_what_it_saved(name, policy, dropout):
    if name != "EFFICIENT" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this kernel needs an Ampere card or a later one")
    torch.use_deterministic_algorithms(False)  # which would rule out cuDNN's kernel
    plain, run = Run(dropout=dropout), Run(dropout=dropout)
    with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
        references = [Reference(functools.partial(plain.outcome, seed)) for seed in range(3)]
        handle = recoup.apply(run.model, policy=policy, verify="always")
        for seed, reference in enumerate(references):
            assert reference.judge(run.outcome(seed)).holds
    assert handle.stats().recomputed_bytes + handle.stats().offloaded_bytes > 0
    assert handle.stats().rerun_calls == 0


@pytest.mark.parametrize("offload", ["auto", False])
@pytest.mark.parametrize("share", [0.4, 0.7])
def test_budget_holds_on_every_step_by_pytorchs_own_counter(share, offload, small_workspaces):
    plain = Run()
    plain.train()
    budget_bytes = int(share * plain.peaks[-1])
    run, _ = check({"budget": f"+{budget_bytes}B", "offload": offload})
    assert max(run.peaks) <= budget_bytes


def test_full_checkpointings_peak_is_a_budget_that_holds_and_offloads(small_workspaces):
    full = Run()
    for block in full.model:
        block.forward = lambda x, forward=block.forward: torch.utils.checkpoint.checkpoint(
            forward, x, use_reentrant=False
        )
    full.train()
    run, stats = check({"budget": f"+{full.peaks[-1]}B"})
    assert max(run.peaks) <= full.peaks[-1]
    assert stats.offloaded_bytes > 0


def test_the_floor_of_a_tiny_step_under_autocast_is_below_full_checkpointing(small_workspaces):
    full, run, lengths = Run(), Run(), [256 // BATCH] * 3
    for block in full.model:
        block.forward = functools.partial(
            torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False
        )
    full.train(lengths)
    recoup.apply(run.model, budget="min")
    run.train(lengths)
    assert run.peaks[-1] <= full.peaks[-1]


def test_auto_budget_leaves_room_for_optimizer_state_on_a_small_device(small_workspaces):
    plain = Run()
    plain.train([TOKENS // 2] * 2)
    step_bytes = plain.peaks[-1]
    del plain
    run = Run()
    state_bytes = 2 * sum(p.nbytes for p in run.model.parameters())
    handle = recoup.apply(run.model)
    with leaving_free(state_bytes + 3 * step_bytes // 4):
        run.train([TOKENS // 2] * 8)
    assert handle.stats().recomputed_bytes + handle.stats().offloaded_bytes > 0


def test_host_budget_caps_what_is_offloaded():
    _, stats = check({"budget": "min", "host_budget": SOME_BYTES})
    assert 0 < stats.offloaded_bytes <= SOME_BYTES


def test_full_host_memory_spills_to_the_disk(tmp_path):
    _, stats = check({"policy": "offload", "host_budget": SOME_BYTES, "offload_dir": tmp_path})
    assert stats.offloaded_bytes > SOME_BYTES


def test_shapes_may_change_from_step_to_step():
    check(LEAN["min"], lengths=[TOKENS, TOKENS // 2, TOKENS, TOKENS - 56, TOKENS // 2, TOKENS])


def test_users_peak_counter_is_never_reset():
    run = Run()
    recoup.apply(run.model, budget="min")
    torch.cuda.reset_peak_memory_stats()
    torch.empty(64 * SOME_BYTES, dtype=torch.uint8, device=DEVICE)
    peak_bytes = torch.cuda.max_memory_allocated()
    for _ in range(3):
        run.forward().backward()
    assert torch.cuda.max_memory_allocated() == peak_bytes


@pytest.mark.parametrize("lean", ["min", "offload"])
def test_forward_on_a_side_stream(lean):
    stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def on_side_stream():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        torch.cuda.current_stream().wait_stream(stream)

    check(LEAN[lean], around_forward=on_side_stream)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_other_than_the_current_one():
    _, stats = check(LEAN["min"], {"device": "cuda:1", "dropout": DROPOUT})
    assert stats.offloaded_bytes > 0
    assert torch.cuda.current_device() == 0


def test_settled_step_never_has_pytorch_wait_for_the_device():
    run = Run()
    recoup.apply(run.model, budget="min", verify="never")
    run.train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.forward().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert recoup.handle_of(run.model).stats().offloaded_bytes > 0


@pytest.mark.real_gpu
def test_blocks_that_ask_for_cuda_graphs_train_as_compiled_ones():
    plain, run = Run(), Run()
    for plain_block, block in zip(plain.model, run.model, strict=True):
        plain_block.compile()
        block.compile(mode="reduce-overhead")
    expected = plain.train()
    recoup.apply(run.model, budget="min")
    with pytest.warns(RecoupWarning, match="CUDA graphs"):
        assert differences(run.train(), expected) == []


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its checkpoint cannot be captured")
def test_step_that_is_captured_in_a_cuda_graph_has_plain_gradients():
    plain, run = Run(), Run()
    x = torch.randn(1, TOKENS // 4, WIDTH, device=DEVICE)
    recoup.apply(run.model, budget="min")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run.model(x).square().mean().backward()
    torch.cuda.current_stream().wait_stream(stream)
    run.model.zero_grad()
    with pytest.warns(RecoupWarning, match="captured"), torch.cuda.graph(graph):
        run.model(x).square().mean().backward()
    x.normal_()
    graph.replay()
    plain.model(x).square().mean().backward()
    for ours, theirs in zip(run.model.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
