"""Autocast for the meta device, which has none: which functions cast their tensors, and to what."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

import torch

from .._pytorch import private

#: The device type whose autocast state stands in for the meta device's.
AUTOCAST_TYPE = "cpu"


class Cast(enum.Enum):
    LOWER = enum.auto()
    FP32 = enum.auto()
    #: The function is passed `dtype=torch.float32`, unless the caller has named a dtype.
    FP32_RESULT = enum.auto()
    WIDEST = enum.auto()


#: The operators that CUDA's autocast knows, as in the lists of ATen/autocast_mode.h.
CUDA_OPERATORS = {
    Cast.LOWER: """
        _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
        conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
        addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
        scaled_dot_product_attention
    """,
    Cast.FP32: """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
        layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
        cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d
        _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    """,
    Cast.FP32_RESULT: """
        prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
    """,
    Cast.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """,
}
#: Python's functions that call an operator of another name.
_ALIASES = {
    "__matmul__": "matmul",
    "__rmatmul__": "matmul",
    "__pow__": "pow",
    "__rpow__": "pow",
    "square": "pow",
    "__rdiv__": "reciprocal",
    "cross_entropy": "nll_loss",
    "interpolate": "upsample_nearest2d",
    "grid_sample": "grid_sampler",
}
#: The operators that CPU autocast runs in fp32, as far as diffusion models use them.
_FP32_ON_CPU = "mse_loss l1_loss smooth_l1_loss huber_loss nll_loss kl_div prod"


def casts(is_gpu: bool) -> dict[str, Cast]:
    """By the `__name__` of a function of PyTorch, for the release that is installed."""
    lists = CUDA_OPERATORS
    if not is_gpu:
        lists = {Cast.LOWER: CUDA_OPERATORS[Cast.LOWER], Cast.FP32: _FP32_ON_CPU}
    found = {
        name: cast
        for cast, names in lists.items()
        for name in names.split()
        if name in private.cuda_autocast_operators()
    }
    return found | {alias: found[name] for alias, name in _ALIASES.items() if name in found}


@contextlib.contextmanager
def on_meta(dtype: torch.dtype | None) -> Iterator[None]:
    """Models switch autocast off for `x.device.type`, and PyTorch refuses "meta" there."""
    original = torch.autocast.__init__

    def initialise(
        self: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type == "meta":
            device_type = AUTOCAST_TYPE
            if dtype == torch.float32:  # A GPU's way to switch it off, which the CPU warns of.
                dtype, enabled = None, False
        original(self, device_type, dtype, enabled, cache_enabled)

    torch.autocast.__init__ = initialise  # type: ignore[method-assign]
    try:
        with torch.autocast(AUTOCAST_TYPE, dtype=dtype, enabled=dtype is not None):
            yield
    finally:
        torch.autocast.__init__ = original  # type: ignore[method-assign]
