"""A quick share of `make bench-simulated`: what fits by an estimate trains."""

import copy
import dataclasses
import json

import pytest

import simulated
from support.gpu import run_on_standin

#: Four blocks of Wan 14B, which with the rest are 3.1 GiB of weights.
WAN = {
    "_class_name": "WanTransformer3DModel",
    "num_layers": 4,
    "num_attention_heads": 40,
    "ffn_dim": 13824,
}
#: Its attention has a mask for each pair of tokens.
HUNYUAN = {
    "_class_name": "HunyuanVideo15Transformer3DModel",
    "num_layers": 3,
}


@pytest.fixture
def run(tmp_path):
    run_on_standin("-c", "")  # It skips the test where the stand-in cannot serve.

    def run(config, flags, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config))
        case = simulated.parse_case("wan-1.3b@4090")
        words = (*case.flags, "--model", str(tmp_path), "--size", "480x848", *flags.split())
        case = dataclasses.replace(case, flags=words, **changes)
        return case, simulated.run(case, verbose=False)

    return run


@pytest.mark.parametrize(
    ("config", "allocator"),
    [(WAN, ""), (WAN, "expandable_segments:False"), (HUNYUAN, "")],
    ids=["wan", "wan_without_expandable_segments", "hunyuan"],
)
def test_the_longest_clip_that_an_estimate_allows_trains(run, config, allocator):
    case, result = run(config, "--gpu-memory 10GiB --ram 24GiB --longest", allocator=allocator)
    row, passes = simulated.judge(case, result)
    assert passes, row
    assert not result["estimate"]["policies"]["full"]["fits"]
    assert not any(step["ooms"] for step in result["recoup"]["steps"])
    # The estimate is not safe merely by being timid.
    assert simulated.most(result["recoup"], "reserved_bytes") > 7 * simulated.GIB


def test_shapes_in_turn_after_an_earlier_peak_and_that_the_benchmark_can_fail(run):
    clips = "--frames 33 --before 9x480x832 25x544x720"
    case, result = run(WAN, f"--gpu-memory 16GiB --earlier-peak 12 {clips}", most_ratio=0.88)
    row, passes = simulated.judge(case, result)
    assert passes, row

    last_step = result["recoup"]["steps"][-1]
    for change, cause in (
        ({"steps": [*result["recoup"]["steps"][:-1], last_step | {"seconds": 1e3}]}, "TOO SLOW"),
        ({"ram_bytes": 1}, "OUT OF RAM"),
        ({"failure": "step 3: OutOfMemoryError"}, "FAILS"),
    ):
        worse = copy.deepcopy(result)
        worse["recoup"] |= change
        row, passes = simulated.judge(case, worse)
        assert cause in row and not passes
