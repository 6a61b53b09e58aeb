"""CPU kernels for the operators that PyTorch has only on CUDA, under the same schemas.

Half-precision arguments arrive in fp32. A result that is None is left unwritten, as on a GPU.
"""

import torch
from torch.nn import functional

aten = torch.ops.aten
_library = torch.library.Library("standin", "FRAGMENT")
_set_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def twin(function):
    def kernel(*args, **kwargs):
        compiler = _set_compiler(None)
        try:
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        finally:
            _set_compiler(compiler)

    _library.define(str(getattr(aten, function.__name__).default._schema).removeprefix("aten::"))
    _library.impl(function.__name__, kernel, "CPU")
    return function


def _kept(shape, p, seed):
    return (
        torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32) >= p
    )


@twin
def native_dropout(x, p, train):
    p = 0.0 if train is False else p
    mask = _kept(x.shape, p, torch.ops.standin.seed())
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


# --- Attention: backward really uses the saved result, log-sum-exp and seed ----------------------


def _scores(q, k, bias, is_causal, scale):
    scores = (q * scale) @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores


def _attend(q, k, v, bias, p, is_causal, scale):
    scores = _scores(q, k, bias, is_causal, scale or q.shape[-1] ** -0.5)
    sums = scores.logsumexp(-1).nan_to_num(nan=torch.nan, neginf=0.0)
    weights, seed = scores.sub_(sums[..., None]).exp_(), None
    if p:
        seed = torch.tensor(torch.ops.standin.seed())
        weights *= _kept(weights.shape, p, int(seed)) / (1 - p)
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1), sums, seed


def _attend_backward(grad, q, k, v, bias, out, sums, seed, p, is_causal, scale):
    scale, group = scale or q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    sums = sums.flatten(2)[..., : q.shape[2], None]
    weights = _scores(q, k, bias, is_causal, scale).sub_(sums).exp_()
    kept = _kept(weights.shape, p, int(seed.view(torch.int64).flatten()[0])) / (1 - p) if p else 1
    scores_grad = (grad @ v.repeat_interleave(group, 1).mT).mul_(kept)
    scores_grad.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
    k_grad, v_grad = scores_grad.mT @ q * scale, weights.mul_(kept).mT @ grad
    k_grad, v_grad = (g.unflatten(1, (-1, group)).sum(2) for g in (k_grad, v_grad))
    return scores_grad @ k.repeat_interleave(group, 1) * scale, k_grad, v_grad, scores_grad


@twin
def _scaled_dot_product_flash_attention(
    q, k, v, p=0.0, is_causal=False, debug=False, *, scale=None
):
    out, sums, seed = _attend(q, k, v, None, p, is_causal, scale)
    state = None if seed is None else seed.repeat(2).view(torch.uint64)
    return out, sums, None, None, 0, 0, state, None, None


@twin
def _scaled_dot_product_flash_attention_backward(
    grad, q, k, v, out, sums, _q, _k, _max_q, _max_k, p, is_causal, seed, _offset, *, scale=None
):
    return _attend_backward(grad, q, k, v, None, out, sums, seed, p, is_causal, scale)[:3]


@twin
def _scaled_dot_product_efficient_attention(
    q, k, v, bias, _, p=0.0, is_causal=False, *, scale=None
):
    out, sums, seed = _attend(q, k, v, bias, p, is_causal, scale)
    return out, functional.pad(sums, (0, -sums.shape[-1] % 32), value=torch.inf), seed, seed


@twin
def _scaled_dot_product_efficient_attention_backward(
    grad, q, k, v, bias, out, sums, seed, _offset, p, _wanted, is_causal=False, *, scale=None
):
    return _attend_backward(grad, q, k, v, bias, out, sums, seed, p, is_causal, scale)


@twin
def _scaled_dot_product_cudnn_attention(
    q, k, v, bias, _, p=0.0, is_causal=False, debug=False, *, scale=None
):
    out, sums, seed = _attend(q, k, v, bias, p, is_causal, scale)
    return out, sums, None, None, 0, 0, seed, seed, None


@twin
def _scaled_dot_product_cudnn_attention_backward(
    grad,
    q,
    k,
    v,
    out,
    sums,
    seed,
    _offset,
    bias,
    _q,
    _k,
    _max_q,
    _max_k,
    p,
    is_causal,
    *,
    scale=None,
):
    return _attend_backward(grad, q, k, v, bias, out, sums, seed, p, is_causal, scale)[:3]


# --- Convolutions and norms ----------------------------------------------------------------------


@twin
def cudnn_convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(
        x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
    )


@twin
def cudnn_convolution_transpose(x, weight, padding, extra, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@twin
def _conv_depthwise2d(x, weight, _size, bias, stride, padding, dilation):
    return functional.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1])


@twin
def conv_depthwise3d(x, weight, _size, bias, stride, padding, dilation):
    return functional.conv3d(x, weight, bias, stride, padding, dilation, x.shape[1])


@twin
def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    return *aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), None


@twin
def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, _):
    return aten.native_batch_norm_backward(
        grad, x, weight, mean, variance, saved_mean, saved_scale, True, eps, [True] * 3
    )


@twin
def _fused_rms_norm(x, shape, weight, eps):
    squares = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@twin
def _fused_rms_norm_backward(grad, x, shape, scale, weight, _wanted):
    normed, inner = x * scale, grad * (1 if weight is None else weight)
    along = (inner * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    return (inner - normed * along) * scale, (grad * normed).reshape(-1, *shape).sum(0)


# --- 4-bit weights: the packed shape and dtype are CUDA's, but the order within is the plain one --


@twin
def _convert_weight_to_int4pack(pairs, _inner_tiles):
    return pairs.contiguous().view(torch.int32)


@twin
def _weight_int4pack_mm(x, packed, group_size, scales_and_zeros):
    pairs = packed.view(torch.uint8).reshape(scales_and_zeros.shape[1], -1)
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
    scales, zeros = scales_and_zeros.float().repeat_interleave(group_size, 0).unbind(-1)
    return x.float() @ ((codes.T - 8.0) * scales + zeros)
