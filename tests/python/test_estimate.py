"""`recoup.estimate` on any module, against arithmetic and against measured steps."""

import copy
import json

import pytest
import torch
from torch import nn

import recoup
from recoup.estimating.longest import greatest
from recoup.profiles import Policy, compare
from support import zoo
from support.commands import json_of
from support.memory import usage_of
from support.small_transformer import WIDTH, Transformer, tokens, train

CPU = torch.device("cpu")
LONG, GIB = 2**16, 2**30


def weightless(layers=4):
    with torch.device("meta"):
        return Transformer(layers)


def estimate(model=None, count=LONG, **options):
    return recoup.estimate(model or weightless(), tokens(count, device="meta"), **options)


def measured_peak_bytes(model, step, **settings):
    handle = recoup.apply(model, **settings)
    for _ in range(2):
        step()
    peak_bytes = usage_of(step, CPU).peak_bytes
    handle.remove()
    return peak_bytes


class WithStem(Transformer):
    def forward(self, x):
        x = x + 1
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize(("kind", "batch", "count"), [(Transformer, 16, 128), (WithStem, 17, 256)])
def test_peaks_are_within_five_percent_of_measured_ones(kind, batch, count):
    model, inputs = kind(), tokens(count, batch)
    budget = f"+{45 * inputs.nbytes}B"
    result = recoup.estimate(
        kind().to("meta"), inputs.to("meta"), gpu="cpu", budget=budget, loss=torch.sum
    )
    peaks = [result.policies[policy].step_bytes for policy in ("full", "auto", "none")]
    assert peaks[0] < peaks[1] < peaks[2]
    for policy, estimated_bytes in zip(("full", "auto", "none"), peaks, strict=True):
        measured_bytes = measured_peak_bytes(
            model, lambda: train(model, inputs), policy=policy, budget=budget
        )
        assert estimated_bytes == pytest.approx(measured_bytes, rel=0.05), policy
        # Recoup's copy of a small input is part of the step, and so are the tape's records.
        assert estimated_bytes >= measured_bytes, policy


@pytest.mark.filterwarnings("ignore:In CPU autocast")
@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_zoo_saves_what_is_estimated(name):
    workload = zoo.MODELS[name]()
    model, inputs = workload.model, workload.inputs(0)
    result = recoup.estimate(model, inputs, gpu="cpu")
    handle = recoup.apply(model, budget="+1GiB")
    for _ in range(2):
        workload.loss(model, inputs).backward()
        model.zero_grad()
    handle.remove()
    saved_bytes = handle.stats().kept_bytes + handle.stats().recomputed_bytes
    assert result.activations_bytes == pytest.approx(saved_bytes, rel=0.02)


def test_the_cpu_s_autocast_is_followed():
    model, inputs = Transformer(2), tokens(16, 1)
    result = recoup.estimate(model, inputs, gpu="cpu", autocast=torch.bfloat16)
    handle = recoup.apply(model, budget="+1GiB")
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(inputs).sum()
        loss.backward()
        model.zero_grad()
    assert result.activations_bytes == handle.stats().kept_bytes
    handle.remove()


def test_attention_takes_memory_in_proportion_to_the_tokens():
    short, long = (estimate(count=count, autocast=torch.bfloat16) for count in (LONG, 2 * LONG))
    assert (short.tokens, long.tokens) == (LONG, 2 * LONG)
    assert long.activations_bytes == pytest.approx(2 * short.activations_bytes, rel=0.01)
    assert long.policies["none"].seconds > 3.5 * short.policies["none"].seconds


def test_time_is_the_arithmetic_at_the_gpu_s_rate():
    result = estimate(gpu="a100", autocast=torch.bfloat16)
    attention_flops = 4 * 2 * LONG * LONG * WIDTH * 4
    plain_seconds = 3.5 * attention_flops / (0.6 * 312e12)
    assert result.policies["none"].seconds == pytest.approx(plain_seconds, rel=0.05)
    assert result.policies["full"].relative_time == pytest.approx(4.5 / 3.5, rel=0.03)


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("adamw", 2), ("AdamW8bit", 0.5), ("sgd_momentum", 1), ("sgd", 0)]
)
def test_weights_gradients_and_state_are_counted(optimizer, copies):
    model = weightless()
    model.blocks[0].requires_grad_(False)
    block_bytes = sum(parameter.nbytes for parameter in model.blocks[0].parameters())
    result = estimate(model, optimizer=optimizer)
    assert (result.weights_bytes, result.gradients_bytes) == (4 * block_bytes, 3 * block_bytes)
    assert result.optimizer_bytes == copies * result.gradients_bytes
    held_bytes = result.weights_bytes + result.optimizer_bytes + result.other_bytes
    assert result.policies["none"].peak_bytes == held_bytes + result.policies["none"].step_bytes


def test_ranks_share_the_weights_but_not_the_activations():
    one, four = estimate(), estimate(ranks=4)
    for name in ("weights_bytes", "gradients_bytes", "optimizer_bytes"):
        assert getattr(four, name) == getattr(one, name) // 4
    assert four.activations_bytes == one.activations_bytes
    assert four.other_bytes - one.other_bytes == one.weights_bytes  # two blocks and their gradients


def test_accumulated_gradients_are_held_at_the_peak():
    fresh, accumulating = estimate(), estimate(accumulate=True)
    more_bytes = accumulating.policies["none"].peak_bytes - fresh.policies["none"].peak_bytes
    assert more_bytes == pytest.approx(fresh.gradients_bytes, rel=0.25)


def wide():
    """Eight blocks of 128 MiB each."""
    with torch.device("meta"):
        return nn.Sequential(
            *(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))) for _ in range(8))
        )


def in_full(**options):
    model = wide()
    inputs = torch.empty(1024, 2048, device="meta")
    return recoup.estimate(model, inputs, gpu="rtx-4090", blocks=list(model), **options)


def test_state_goes_to_ram_first_and_only_as_far_as_the_budget_asks():
    roomy = in_full()
    assert not any(roomy.trained_in_ram.values()) and roomy.update_seconds == 0
    some, more = (in_full(budget=budget) for budget in ("5GiB", "4.5GiB"))
    for each in (some, more):
        weights_bytes, gradients_bytes, state_bytes = each.trained_in_ram.values()
        assert weights_bytes == gradients_bytes == 0 < state_bytes < each.optimizer_bytes
        assert each.policies["auto"].fits and each.policies["auto"].peak_bytes <= each.budget_bytes
    added_bytes = more.trained_in_ram["optimizer_bytes"] - some.trained_in_ram["optimizer_bytes"]
    assert added_bytes == pytest.approx(GIB / 2, rel=0.1)
    assert not in_full(budget="5GiB", trained="keep").policies["auto"].fits


@pytest.mark.parametrize("accumulate", [False, True])
def test_all_gradients_and_state_go_to_ram_before_any_weight(accumulate):
    tight, tighter = (in_full(budget=budget, accumulate=accumulate) for budget in ("3GiB", "2GiB"))
    for each in (tight, tighter):
        assert each.trained_in_ram["optimizer_bytes"] == each.optimizer_bytes
        assert each.trained_in_ram["gradients_bytes"] == pytest.approx(GIB, rel=0.01)
        assert each.policies["auto"].fits and each.policies["auto"].peak_bytes <= each.budget_bytes
        assert each.policies["auto"].host_bytes >= sum(each.trained_in_ram.values())
    assert tight.trained_in_ram["weights_bytes"] == 0 < tighter.trained_in_ram["weights_bytes"]
    assert "Add: recoup" in str(tight) and 'device="cuda"' in str(tighter)


def test_the_floor_with_trained_weights_in_ram_is_the_least_budget_that_fits():
    floor_bytes = in_full().floor_bytes
    assert floor_bytes < 2 * GIB < in_full(trained="keep").floor_bytes
    assert in_full(budget=floor_bytes).policies["auto"].fits
    assert not in_full(budget=floor_bytes - 2**24).policies["auto"].fits


@pytest.mark.parametrize(
    ("options", "crossings"),
    [
        ({}, 2 + 4),  # Clipping's two passes; then weights, gradients and two moments come in.
        ({"optimizer": "adafactor"}, 2 + 2),
        ({"optimizer": "sgd", "step_in_backward": True}, 1),
    ],
)
def test_the_update_crosses_the_link(options, crossings):
    streamed, kept = (in_full(trained=trained, **options) for trained in ("stream", "keep"))
    assert streamed.update_seconds == pytest.approx(crossings * GIB / 24e9, rel=0.1)
    auto = streamed.policies["auto"]
    assert auto.seconds > kept.policies["none"].seconds + streamed.update_seconds
    # The rival updates too, on the card.
    rival_seconds = streamed.policies["full"].seconds - kept.policies["full"].seconds
    assert 0 < rival_seconds < streamed.update_seconds / 5
    assert 'recoup.apply(model, device="cuda", trained="stream")' in str(streamed)


def test_stepping_in_backward_keeps_no_gradients():
    usual, early = (in_full(optimizer="sgd", step_in_backward=each) for each in (False, True))
    saved_bytes = usual.policies["full"].peak_bytes - early.policies["full"].peak_bytes
    assert early.gradients_bytes == 0
    assert 0.8 * usual.gradients_bytes < saved_bytes < usual.gradients_bytes


@pytest.mark.parametrize("trained", ["auto", "stream"])
def test_a_refusal_names_the_ram_that_trained_weights_lack(trained):
    for room in ({"host_budget": "3.5GiB"}, {"ram": "8GiB"}):
        result = in_full(budget="2GiB", trained=trained, **room)
        assert not result.policies["auto"].fits and "need 4.0 GiB of RAM" in str(result)
    assert in_full(budget="2GiB", trained=trained, ram="10GiB").policies["auto"].fits


def test_a_plan_that_replays_pays_for_reading_frozen_weights_twice():
    model = weightless().requires_grad_(False)
    inputs = tokens(256, device="meta").requires_grad_()
    roomy = recoup.estimate(model, inputs, host_budget=0)
    tight = recoup.estimate(model, inputs, host_budget=0, budget="min")
    planned = compare.outcome(tight._profile, Policy(), tight._budget())
    check_seconds = tight.policies["auto"].seconds - planned.seconds
    assert check_seconds == pytest.approx(2 * tight.weights_bytes / (0.8 * 3350e9), rel=0.05)
    assert roomy.policies["auto"].seconds == roomy.policies["none"].seconds


def test_auto_meets_the_budgets_that_are_not_below_the_floor():
    roomy = estimate()
    assert all(outcome.fits for outcome in roomy.policies.values())
    assert roomy.policies["auto"].relative_time == 1
    tight = estimate(budget=roomy.floor_bytes)
    assert tight.policies["auto"].fits and not tight.policies["none"].fits
    assert tight.policies["auto"].peak_bytes <= tight.budget_bytes == roomy.floor_bytes
    below_bytes = roomy.floor_bytes - tight.policies["auto"].step_bytes // 50
    assert not estimate(budget=below_bytes).policies["auto"].fits


@pytest.mark.parametrize(("budget", "warns"), [("20GiB", 0), ("30GiB", 1), ("+23.5GiB", 1)])
def test_a_budget_beyond_the_gpu_is_pointed_out(budget, warns):
    result = estimate(gpu="rtx-3090", budget=budget)
    assert len(result.to_dict()["warnings"]) == str(result).count("device's 24.0 GiB") == warns


def test_host_memory_is_capped():
    capped = estimate(budget="min", host_budget="100MiB")
    assert 0 < max(outcome.host_bytes for outcome in capped.policies.values()) <= 100 * 2**20
    assert not any(o.host_bytes for o in estimate(budget="min", host_budget=0).policies.values())


def test_the_model_and_the_random_state_are_left_alone():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in "ab")
    )
    handle = recoup.apply(model, policy="full", blocks=list(model))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    recoup.estimate(model, torch.ones(4, 8), gpu="cpu", blocks=list(model))
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert recoup.handle_of(model) is handle and handle.stats() is None
    handle.remove()


class Truncating(Transformer):
    def forward(self, x, mask):
        return super().forward(x[:, : int(mask.sum())])


def test_a_real_mask_is_read_and_a_meta_one_is_named_as_the_cause():
    model, mask = Truncating(), torch.arange(256) < 100
    assert recoup.estimate(model, {"x": tokens(), "mask": mask}).tokens == 100
    with pytest.raises(recoup.RecoupError, match="pass that input as a real tensor"):
        recoup.estimate(model, (tokens(), mask.to("meta")))


def test_a_large_mask_is_read_too():
    assert recoup.estimate(Truncating(), (tokens(), torch.arange(2**21) < 100)).tokens == 100


def test_a_model_may_name_the_device_that_it_is_on():
    class Moving(Transformer):
        def forward(self, x):
            return super().forward(x + torch.randn(x.shape)).to("cpu")

    moving, plain = (recoup.estimate(model, tokens()) for model in (Moving(), Transformer()))
    assert moving.activations_bytes == plain.activations_bytes


def test_a_model_with_no_repeated_blocks_is_one_block():
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    result = recoup.estimate(model, tokens())
    assert result.activations_bytes == pytest.approx(8.5 * tokens().nbytes, rel=0.06)
    assert result.policies["full"].relative_time > 1


class Attention(nn.Module):
    def forward(self, query, key, value):
        grouped = key.shape[1] == 2
        return nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=grouped)


@pytest.mark.parametrize(("gpu", "autocast"), [("cpu", None), ("h100", None), ("h100", torch.half)])
@pytest.mark.parametrize(
    ("heads", "value_width", "is_fused"),
    [
        ((2, 2), 16, torch.__version__ >= "2.9" or "on a GPU"),
        ((1, 4), 16, False),
        ((2, 4), 32, "on a GPU"),
    ],
    ids=["grouped", "broadcast", "wider values"],
)
def test_attention_is_fused_where_its_shapes_allow(gpu, autocast, heads, value_width, is_fused):
    shapes = ((2, 4, LONG, 16), (*heads, LONG, 16), (*heads, LONG, value_width))
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    result = recoup.estimate(Attention(), inputs, gpu=gpu, autocast=autocast)
    is_linear = result.policies["none"].step_bytes < LONG**2
    assert is_linear is (gpu != "cpu" if is_fused == "on a GPU" else is_fused)


def test_its_profile_gives_the_same_plans(tmp_path):
    result = estimate(budget="+1GiB")
    result.save_profile(tmp_path / "p.json")
    assert json_of("plan", tmp_path / "p.json")["policies"] == result.to_dict()["policies"]
    assert json.loads(json.dumps(result.to_dict()))["simulated"] is True
    assert "simulated" in str(result)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu": "h1000"}, "Choose from: rtx-3090"),
        ({"budget": 0.5}, "ambiguous"),
        ({"optimizer": "lamb"}, "Choose from: adamw"),
        ({"trained": "swap"}, "Choose from: keep"),
        ({"trained": "stream", "ranks": 2}, "only for one GPU"),
        ({"step_in_backward": True, "accumulate": True}, "keeps no gradients"),
        ({"ranks": 0}, "ranks=0"),
        ({"autocast": "bf16"}, "must be torch.bfloat16"),
        ({"loss": lambda output: output}, "must be one number"),
        ({"model": weightless().requires_grad_(False)}, "requires_grad=True"),
        ({"model": "wan-14b"}, "must be a torch.nn.Module"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        estimate(**options)


@pytest.mark.parametrize("last", [0, 1, 2, 37, 999, 1000])
@pytest.mark.parametrize("shape", [lambda n: n, lambda n: n**3, lambda n: (n >= 0) - 0.5])
def test_the_search_finds_the_last_length_that_fits(last, shape):
    assert greatest(lambda length: shape(last - length), [2, 21], 1000) == last


def test_a_layer_that_is_already_in_fp8_is_estimated_as_quantize_does():
    def frozen():
        model = weightless().requires_grad_(False)
        model.blocks[0].requires_grad_(True)
        return model

    cast = frozen()
    for layer in cast.blocks[1:].modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)
    told, found, plain = estimate(frozen(), quantize="fp8"), estimate(cast), estimate(frozen())
    assert told.policies == found.policies
    assert told.weights_bytes == found.weights_bytes < 0.5 * plain.weights_bytes
    # The weights that were cast for a product are not saved.
    assert told.activations_bytes == plain.activations_bytes


def test_an_nf4_step_takes_no_more_than_one_unpacked_weight_beyond_an_unquantized_one():
    model = weightless().requires_grad_(False)
    model.blocks[0].requires_grad_(True)
    packed, plain = (estimate(model, quantize=name).policies["none"] for name in ("nf4", None))
    assert packed.step_bytes - plain.step_bytes <= max(p.nbytes for p in model.parameters())
