"""What recoup knows of each operator. Schemas do not tell what is safe to replay, so lists do."""

from __future__ import annotations

import enum
import functools
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _engine
from ..errors import ArgumentError
from . import cudnn, private


class Trait(enum.IntFlag):
    """As `operator_trait` in the extension."""

    IS_VIEW = 1
    BUMPS_VERSION = 2
    IS_REPEATABLE = 4
    IS_DECLARED = 8
    MAY_DRAW = 16
    LEAVES_BLANK = 32
    TAKES_DTYPE = 64
    IS_FACTORY = 128
    ADOPTS_MEMORY = 256
    OVERWRITES = 512
    USES_ATOMICS = 1024
    IS_FUNCTION = 2048
    LEAVES_PADDING = 4096
    WRITES_EARLY = 8192
    SEEDS_BACKWARD = 16384
    #: Not PyTorch's own, so it may leave a result unwritten.
    IS_FOREIGN = IS_FUNCTION | IS_DECLARED


class Kind(enum.IntEnum):
    """As `recoup_op_kind` in recoup/plan.h."""

    OTHER = 0
    MATMUL = 1
    ATTENTION = 2
    CONVOLUTION = 3
    COLLECTIVE = 4
    REDUCE_SCATTER = 5
    DYNAMIC = 6


class Description(NamedTuple):
    """As `operator_info` in the extension."""

    operator: Any
    kernel: Callable[..., Any]
    name: int
    traits: int = 0
    kind: int = Kind.OTHER
    written: int = 0
    written_keywords: frozenset[str] = frozenset()
    statistics: int = 0
    training: int = 0
    sized_by: int = -1
    along: int = 0


def aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# They alias their input, although their schemas do not say so.
_UNDECLARED_VIEWS = aten("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
# These may give the tensor other memory, unlike the rest that change a view in place.
_RESIZES = aten("resize_ resize_as_")

# Quantised layers call these outside their Functions too, where no input needs a gradient.
_QUANTISED_MATMULS = ("bitsandbytes::gemm_4bit", "quanto::qbytes_mm")
# For each: the argument, and its dimension, that with the result's size gives the FLOPs.
_MATMULS = {
    "aten::mm": (0, -1),
    "aten::bmm": (0, -1),
    "aten::addmm": (1, -1),
    "aten::addmm_": (1, -1),
    "aten::baddbmm": (1, -1),
    "aten::_scaled_mm": (0, -1),
    "aten::_scaled_mm_v2": (0, -1),
    "aten::_grouped_mm": (0, -1),
    "aten::_int_mm": (0, -1),
    **dict.fromkeys(_QUANTISED_MATMULS, (0, -1)),
}
_CONVOLUTIONS = aten("convolution _convolution cudnn_convolution mkldnn_convolution")
_ATTENTION_HEADS_FIRST = aten(
    """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable"""
)
_ATTENTION_TOKENS_FIRST = aten("_flash_attention_forward _efficient_attention_forward")
# Their forward passes use no atomics, and draw only from PyTorch's generator.
# Builds on the Hub have a hash in their namespace, as in `_flash_attn2_cuda_a511a4c`.
_LIBRARY_ATTENTION = re.compile(
    r"\w*flash_attn\w*::(_flash_attn_forward|_flash_attn_varlen_forward)"
    r"|\w*flash_attn_?3\w*::fwd"
    r"|(xformers_flash|xformers_flash3|mslk_flash)::flash_fwd"
    r"|aten::_efficient_attention_forward"  # xformers calls it inside a Function
)

# Their results hold whatever was in the memory.
_BLANKS = aten("empty empty_like empty_strided new_empty new_empty_strided empty_permuted")
_DRAWS = aten(
    """native_dropout bernoulli bernoulli_ rand rand_like randn randn_like randint randint_like
    normal normal_ uniform_ exponential_"""
)
# In training they write their running statistics without saying so, and do not read them.
_BATCH_NORMS = aten("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_RUNNING_STATISTICS, _TRAINING = 0b11000, 5

_OVERWRITES = aten("copy_ index_copy_")
# On a GPU they add in whatever order their threads arrive, and `topk` may break ties in that way.
_ATOMICS = aten(
    """index_add index_add_ index_reduce index_reduce_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ index_put index_put_ _index_put_impl_ put put_ cumsum cumsum_ bincount histc
    topk"""
)

# These give the same bits each time on every device. `_traits` adds all that are tagged pointwise.
_REPEATABLE = (
    aten(
        # Copies and constants.
        """_to_copy clone copy_ fill_ fill zero_ zeros zeros_like ones ones_like full full_like
        new_zeros new_ones new_full arange linspace scalar_tensor eye _conj_physical """
        # Rearranging.
        """cat stack repeat flip roll constant_pad_nd index index_select gather embedding tril triu
        tril_ triu_ slice_scatter select_scatter pixel_shuffle pixel_unshuffle im2col
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d _unsafe_index complex polar sort """
        # Activations and arithmetic that not every release tags as pointwise.
        """gelu gelu_ silu silu_ mish mish_ relu relu_ elu elu_ celu leaky_relu leaky_relu_ glu
        hardtanh hardtanh_ hardswish hardswish_ hardsigmoid softplus threshold _prelu_kernel where
        masked_fill masked_fill_ rsub floor_divide lerp lerp_ """
        # Reductions and normalisation.
        """sum mean var std var_mean std_mean amax amin max min all any argmax argmin logsumexp
        linalg_vector_norm norm _softmax _log_softmax _safe_softmax native_layer_norm
        native_group_norm _fused_rms_norm _weight_norm_interface
        _native_batch_norm_legit_no_training mv addmv dot """
        # Pooling and resampling, whose atomics are all in backward.
        """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices
        max_pool3d_with_indices upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"""
    )
    | _MATMULS.keys()
    | _CONVOLUTIONS
    | _ATTENTION_HEADS_FIRST
    | _ATTENTION_TOKENS_FIRST
    | _BLANKS
    | _DRAWS
    | _BATCH_NORMS
)

_COLLECTIVE_NAMESPACES = frozenset(
    {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor"}
)
# What runs after these may depend on the data. Indexing is left out, though PyTorch tags it as
# dynamic: only a boolean mask makes it so, and that shows in the result's size.
_DYNAMIC = aten("nonzero masked_select _local_scalar_dense _unique2 unique_dim unique_consecutive")

_declared: set[str] = set()


def declare_repeatable(operator: object) -> None:
    """Allows recoup to replay a custom operator, also inside an `autograd.Function`.

    `operator` is one from `torch.ops`, the result of `torch.library.custom_op`, or a name such as
    `"my_library::fused_norm"`. It must write only what its schema declares, draw only from
    PyTorch's generator, and give the same bits for the same inputs. Replays are still verified.
    """
    name = operator if isinstance(operator, str) else private.operator_name(operator)
    if name is None or not re.fullmatch(r"\w+::\w+", name):
        raise ArgumentError(
            f"cannot declare {operator!r} repeatable: expected an operator from torch.ops or "
            'torch.library.custom_op, or a name such as "my_library::fused_norm".'
        )
    _declared.add(name)
    _engine.forget_operators()


@functools.cache
def _kernel(operator: Any) -> Callable[..., Any]:
    if operator is private.CAST:
        return _engine.to_copy
    name, kernel = private.operator_name(operator), private.kernel(operator)
    is_convolution = name in _CONVOLUTIONS or name == "aten::convolution_backward"
    return cudnn.watched(kernel) if is_convolution else kernel


@private.untraced
def describe(operator: Any) -> Description:
    """`operator` is an overload, the dispatcher's name for an overload, or a `Description`."""
    if isinstance(operator, Description):
        return operator
    if isinstance(operator, str):
        operator = private.operator_named(operator)
    plain = Description(operator, _kernel(operator), zlib.crc32(str(operator).encode()))
    schema = private.schema(operator)
    if schema is None:
        return plain
    name = schema.name
    # `record_stream` only speaks to the allocator, although its schema declares a write.
    if name.startswith(("prim::", "profiler::")) or name == "aten::record_stream":
        return plain._replace(traits=Trait.IS_VIEW)
    if torch.Tag.inplace_view in operator.tags and name not in _RESIZES:
        bumps = Trait(0) if name == "aten::detach_" else Trait.BUMPS_VERSION
        return plain._replace(traits=Trait.IS_VIEW | bumps)
    if name == "aten::lift_fresh":
        return plain._replace(traits=Trait.IS_VIEW | Trait.ADOPTS_MEMORY)
    if name in _UNDECLARED_VIEWS or (operator.is_view and name.startswith("aten::")):
        return plain._replace(traits=Trait.IS_VIEW)
    kind, sized_by, along = _kind(name)
    written = frozenset(a.name for a in schema.arguments if _is_written(name, a))
    return plain._replace(
        traits=_traits(operator, name, schema),
        kind=kind,
        written=sum(1 << i for i, a in enumerate(schema.arguments[:64]) if a.name in written),
        written_keywords=written,
        statistics=_RUNNING_STATISTICS if name in _BATCH_NORMS else 0,
        training=_TRAINING,
        sized_by=sized_by,
        along=along,
    )


@functools.cache
def parameters_of(operator: Any) -> tuple[Callable[..., Any], list[str], dict[str, Any]]:
    """Its kernel, the names of its parameters, and their defaults."""
    parameters = private.schema(operator).arguments
    defaults = {p.name: p.default_value for p in parameters}
    return _kernel(operator), list(defaults), defaults


def arguments_by_name(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> dict[str, Any]:
    _, names, defaults = parameters_of(operator)
    return defaults | dict(zip(names, args, strict=False)) | (kwargs or {})


@functools.cache
def takes_generator(operator: Any) -> bool:
    """Only for aten operators, since a custom operator may draw from other sources too."""
    parameters = private.schema(operator).arguments
    return operator.namespace == "aten" and any(
        p.name == "generator" and p.kwarg_only for p in parameters
    )


def _is_written(name: str, argument: Any) -> bool:
    if name.startswith("c10d::"):  # Their schemas declare no writes at all.
        return "Tensor" in str(argument.type) and not argument.name.startswith("input")
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _traits(operator: Any, name: str, schema: Any) -> Trait:
    traits = Trait(0)
    if name in _declared or name in _QUANTISED_MATMULS or _LIBRARY_ATTENTION.fullmatch(name):
        traits |= Trait.IS_DECLARED | Trait.IS_REPEATABLE | Trait.MAY_DRAW
    if name in _REPEATABLE or (name.startswith("aten::") and torch.Tag.pointwise in operator.tags):
        traits |= Trait.IS_REPEATABLE
    if name in _DRAWS or torch.Tag.nondeterministic_seeded in operator.tags:
        traits |= Trait.MAY_DRAW
    if name == "aten::_grouped_mm":  # The rows beyond its last group.
        traits |= Trait.LEAVES_PADDING
    if name == "aten::ones_like":
        traits |= Trait.SEEDS_BACKWARD
    if name in _BLANKS:
        traits |= Trait.LEAVES_BLANK
    if any(argument.name == "dtype" and argument.kwarg_only for argument in schema.arguments):
        traits |= Trait.TAKES_DTYPE
    if not any("Tensor" in str(argument.type) for argument in schema.arguments):
        traits |= Trait.IS_FACTORY
    if name in _OVERWRITES:
        traits |= Trait.OVERWRITES
    if name in _ATOMICS:
        traits |= Trait.USES_ATOMICS
    # After running out of memory, an operator can be run again only if it has written nothing yet.
    # The aten operators with these two traits allocate first, and then write in one kernel.
    is_known = name.startswith("aten::") and traits & (Trait.IS_REPEATABLE | Trait.USES_ATOMICS)
    if not is_known and any(_is_written(name, argument) for argument in schema.arguments):
        traits |= Trait.WRITES_EARLY
    return traits


def _kind(name: str) -> tuple[Kind, int, int]:
    if name in _MATMULS:
        return (Kind.MATMUL, *_MATMULS[name])
    if name in _CONVOLUTIONS:
        return Kind.CONVOLUTION, 1, 0
    if name in _ATTENTION_HEADS_FIRST:
        return Kind.ATTENTION, 1, -2
    if name in _ATTENTION_TOKENS_FIRST or _LIBRARY_ATTENTION.fullmatch(name):
        return Kind.ATTENTION, 1, -3
    if name.partition("::")[0] in _COLLECTIVE_NAMESPACES:
        return Kind.REDUCE_SCATTER if "reduce_scatter" in name else Kind.COLLECTIVE, -1, 0
    return Kind.DYNAMIC if name in _DYNAMIC else Kind.OTHER, -1, 0
