"""An estimate allocates what PyTorch's CUDA code does: results, casts, copies and workspaces."""

import json
import re
from pathlib import Path

import pytest
import torch

from recoup._pytorch import private
from recoup.estimating.autocast import CUDA_OPERATORS, Cast
from support.gpu import run_on_standin

TESTS = str(Path(__file__).parents[1])
MACROS = {
    Cast.LOWER: ["LOWER_PRECISION_FP"],
    Cast.FP32: ["FP32"],
    Cast.FP32_RESULT: ["FP32_SET_OPT_DTYPE", "DIFFERENT_REDISPATCH_SIGNATURE"],
    Cast.WIDEST: ["PROMOTE"],
}


@pytest.mark.parametrize("cast", Cast)
def test_autocasts_lists_are_those_of_the_installed_pytorch(cast):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macros = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", header.replace("\\\n", "")))
    bodies = " ".join(macros[name] for name in MACROS[cast])
    expected = set(re.findall(r"\b_\((?:ADD_NS\()?(\w+)", bodies))
    assert set(CUDA_OPERATORS[cast].split()) & private.cuda_autocast_operators() == expected


def ratios(what, card):
    """Of the estimated peak to the true one."""
    done = run_on_standin(
        "--hollow", "-m", "support.estimated_peaks", what, STANDIN_CARD=card, PYTHONPATH=TESTS
    )
    assert done.returncode == 0, done.stderr
    return {name: peaks[0] / peaks[1] for name, peaks in json.loads(done.stdout).items()}


def outside(found, least, most):
    assert len(found) > 10
    return {name: ratio for name, ratio in found.items() if not least <= ratio <= most}


def test_each_kernel_takes_what_it_takes_on_cuda():
    assert outside(ratios("kernels", "4090"), 0.98, 1.02) == {}


def test_cudnns_attention_takes_no_more():
    assert outside(ratios("kernels", "h100"), 0.98, float("inf")) == {}


def test_each_presets_step_takes_what_it_takes_on_cuda():
    assert outside(ratios("presets", "4090"), 0.99, 1.06) == {}
