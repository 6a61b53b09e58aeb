"""Prints as JSON, for each case, the peak of a plain step as estimated and as the GPU allocates it.

    python -m support.estimated_peaks kernels|presets

Its sizes are real ones, so on the stand-in it needs `--hollow`.
"""

import functools
import json
import sys
import warnings

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import recoup
from recoup.estimating.families import PRESETS
from recoup.estimating.kernels import Kernels
from recoup.estimating.meta_device import Meter
from recoup.estimating.sketch import long_lists
from recoup.estimating.video_model import VideoModel
from support.gpu import peak_of, release_memory, standin

HALF = torch.bfloat16
TOKENS, ROWS = 4096, 65536
empty = functools.partial(torch.empty, device="meta", dtype=HALF)


def attention(tokens=TOKENS, heads=(16, 16), width=64, dtype=HALF, mask=None, **options):
    """`mask` is its dtype and its first three sizes. Heads are split off as models do it."""

    def attend(query, key, value, *masks):
        split = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return functional.scaled_dot_product_attention(*split, *masks, **options)

    tensors = [empty(1, tokens, count, width, dtype=dtype) for count in (*heads, heads[1])]
    masks = [empty(*mask[1:], tokens, dtype=mask[0])] if mask else []
    return attend, tensors, masks, None


def under_autocast(function, *shapes):
    return function, [empty(shape) for shape in shapes or [(ROWS, 2048)]], [], HALF


def rms_norm(weight_dtype, autocast):
    tensors = [empty(ROWS, 2048), empty(2048, dtype=weight_dtype)]
    return lambda x, weight: functional.rms_norm(x, (2048,), weight), tensors, [], autocast


ODD = TOKENS + 1
#: A function, the tensors that need a gradient, its other arguments, and autocast's dtype.
KERNELS = {
    "attention": attention(),
    "attention, causal": attention(is_causal=True),
    "attention, dropout": attention(dropout_p=0.125),
    "attention, fp32": attention(dtype=torch.float32),
    "attention, heads of 60": attention(width=60),
    "attention, heads of 320": attention(width=320),
    "attention, grouped": attention(heads=(16, 4), enable_gqa=True),
    "attention, mask": attention(mask=(torch.bool, 1, 1, TOKENS)),
    "attention, odd mask": attention(ODD, mask=(torch.bool, 1, 1, ODD)),
    "attention, odd bias": attention(ODD, mask=(HALF, 1, 16, ODD)),
    "attention, odd mask of keys": attention(ODD, mask=(torch.bool, 1, 1, 1)),
    "attention, mask and heads of 60": attention(width=60, mask=(torch.bool, 1, 1, 1)),
    "attention, mask and groups": attention(
        heads=(16, 4), mask=(torch.bool, 1, 1, 1), enable_gqa=True
    ),
    "rms_norm": rms_norm(HALF, None),
    "rms_norm, fp32 weight": rms_norm(torch.float32, None),
    "rms_norm, autocast": rms_norm(HALF, HALF),
    "layer_norm, transposed": under_autocast(lambda x: functional.layer_norm(x.T, (ROWS,))),
    "group_norm, permuted": under_autocast(
        lambda x: functional.group_norm(x.permute(0, 3, 2, 1), 32), (4, 128, 128, 128)
    ),
    "softmax, transposed": under_autocast(lambda x: x.T.softmax(-1)),
    "normalize": under_autocast(functional.normalize),
    "sum": under_autocast(lambda x: x * x.sum(-1, keepdim=True).to(HALF)),
    "reciprocal": under_autocast(lambda x: 1 / x),
    "addcmul": under_autocast(lambda x: torch.addcmul(x, x, x[0].float())),
    "dropout": under_autocast(lambda x: functional.dropout(x, 0.5)),
    "interpolate": under_autocast(
        lambda x: functional.interpolate(x, scale_factor=2).sin(), (4, 64, 128, 128)
    ),
    "product, strided": under_autocast(
        lambda x, y: x[::2, ::2] @ y, (2 * TOKENS, 4096), (2048, 64)
    ),
    "convolution, permuted": under_autocast(
        lambda x, weight: functional.conv2d(x.transpose(2, 3), weight),
        (4, 128, 128, 128),
        (16, 128, 1, 1),
    ),
}


class Passing(TorchDispatchMode):
    """Under any mode, as under an estimate's, autograd adds gradients up out of place."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def loss_of(output):
    results = (t for t in tree_leaves(output) if torch.is_tensor(t) and t.requires_grad)
    return sum((result * result).mean() for result in results)


def on_gpu(tensor):
    if not tensor.is_meta:
        return tensor.cuda()
    return torch.ones_like(tensor, device="cuda").requires_grad_(tensor.requires_grad)


def step(function, casting, leaves):
    with casting:
        loss = loss_of(function())
    torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad], allow_unused=True)


def peak_on_gpu(function, autocast, leaves):
    casting = torch.autocast("cuda", autocast, enabled=autocast is not None)
    release_memory()
    return peak_of(lambda: step(function, casting, leaves))


def kernel_peaks(name):
    function, trained, others, autocast = KERNELS[name]
    meter = Meter(is_gpu=True, most_followed_bytes=0)
    metas = [*(meter.adopt(t).requires_grad_() for t in trained), *map(meter.adopt, others)]
    with meter.counting():
        step(lambda: function(*metas), Kernels(is_gpu=True).under(autocast), metas)
    reals = list(map(on_gpu, metas))
    with Passing():
        return meter.read()[1], peak_on_gpu(lambda: function(*reals), autocast, reals)


def preset_peaks(name):
    """Two blocks of each list, at a quarter of the standard clip."""
    video = VideoModel(name, HALF)
    for blocks in long_lists(video.module).values():
        del blocks[2:]
    video.add_lora(32)
    clip = video.standard_clip
    inputs = video.inputs(video.latent_of(clip._replace(frames=clip.frames // 4)), 1)
    estimate = recoup.estimate(video.module, inputs, gpu="4090", autocast=HALF, loss=loss_of)
    model, inputs = (
        video.module.to_empty(device="cuda"),
        tree_map_only(torch.Tensor, on_gpu, inputs),
    )
    for module in model.modules():  # Qwen-Image's rotary tables are neither buffers nor weights.
        tables = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
        vars(module).update(tree_map_only(torch.Tensor, on_gpu, tables))
    true_bytes = peak_on_gpu(lambda: model(**inputs), HALF, list(model.parameters()))
    return estimate.policies["none"].step_bytes, true_bytes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if standin:
        standin.set_memory(80 * 2**30)
    names, peaks = {"kernels": (KERNELS, kernel_peaks), "presets": (PRESETS, preset_peaks)}[
        sys.argv[1]
    ]
    print(json.dumps({name: peaks(name) for name in names}))
