"""The private names of PyTorch that recoup relies on, and whether this release has them."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path

import torch
from torch import nn

from ..errors import RecoupError

_LIBRARIES = Path(torch.__file__).parent / "lib"
#: The tests run on this release. It has every name below, which older releases need not.
DEVELOPED_ON = "2.14"
# C++ names, as each system's compiler spells them. KEY_SYMBOLS read and set a thread's included and
# excluded dispatch keys. ALLOCATOR_SYMBOLS are what python/ext/base/redirect.h needs. An extension
# needs TENSOR_CLASS_SYMBOL to tell that an argument is a tensor.
if sys.platform == "win32":
    C10_LIBRARY, CPU_LIBRARY = (str(_LIBRARIES / f"{name}.dll") for name in ("c10", "torch_cpu"))
    KEY_SYMBOLS = (
        "?tls_is_dispatch_key_included@impl@c10@@YA_NW4DispatchKey@2@@Z",
        "?tls_set_dispatch_key_included@impl@c10@@YAXW4DispatchKey@2@_N@Z",
        "?tls_is_dispatch_key_excluded@impl@c10@@YA_NW4DispatchKey@2@@Z",
        "?tls_set_dispatch_key_excluded@impl@c10@@YAXW4DispatchKey@2@_N@Z",
    )
    ALLOCATOR_SYMBOLS = (
        "??_7DefaultCPUAllocator@c10@@6B@",
        "?allocate@DefaultCPUAllocator@c10@@UEAA?AVDataPtr@2@_K@Z",
        "?raw_deleter@DefaultCPUAllocator@c10@@UEBAP6AXPEAX@ZXZ",
        "?ReportAndDelete@DefaultCPUAllocator@c10@@SAXPEAX@Z",
    )
    TENSOR_CLASS_SYMBOL = b"?THPVariableClass@@3PEAU_object@@EA"
else:
    C10_LIBRARY, CPU_LIBRARY = (str(_LIBRARIES / f"lib{name}.so") for name in ("c10", "torch_cpu"))
    KEY_SYMBOLS = (
        "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
        "_ZN3c104impl29tls_set_dispatch_key_includedENS_11DispatchKeyEb",
        "_ZN3c104impl28tls_is_dispatch_key_excludedENS_11DispatchKeyE",
        "_ZN3c104impl29tls_set_dispatch_key_excludedENS_11DispatchKeyEb",
    )
    ALLOCATOR_SYMBOLS = ("_ZN3c109alloc_cpuEm", "_ZN3c108free_cpuEPv")
    TENSOR_CLASS_SYMBOL = b"THPVariableClass"
#: Settings that change what a kernel computes, as `name` or `getter:setter`.
CUDA_FLAGS = """cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_fp16_accumulation
    cublas_allow_bf16_reduced_precision_reduction blas_preferred_backend"""
CPU_FLAGS = "mkldnn_enabled cpu_allow_fp16_reduced_precision_reduction"
ATTENTION_FLAGS = """flash_sdp_enabled:sdp_use_flash mem_efficient_sdp_enabled:sdp_use_mem_efficient
    math_sdp_enabled:sdp_use_math cudnn_sdp_enabled:sdp_use_cudnn fa3_sdp_enabled:sdp_use_fa3
    math_sdp_allow_fp16_bf16_reduction"""
ATTENTION_ORDER_FLAGS = "sdp_priority_order"


def accessors(flags: str) -> list[tuple[str, str]]:
    """The names in `torch._C` of each flag's getter and setter."""
    pairs = (flag.partition(":")[::2] for flag in flags.split())
    return [(f"_get_{getter}", f"_set_{setter or getter}") for getter, setter in pairs]


#: Names without which recoup refuses to run, by the object that has them. `a|b` means either.
REQUIRED = {
    "torch": """_disable_dynamo _neg_view _guards._TLS library._defs
        autograd.function._SingleLevelFunction autograd.Variable._execution_engine
        autograd.forward_ad._current_level overrides._get_current_function_mode_stack""",
    "torch._C": """DisableTorchFunction DispatchKey DispatchKeySet StorageBase.data_ptr TensorBase
        _AutoDispatchBelowAutograd _DisableAutocast _DisableFuncTorch _EnableTorchFunction
        _ExcludeDispatchKeyGuard _FunctionBase _SetExcludeDispatchKeyGuard
        _are_functorch_transforms_active _construct_storage_from_data_pointer
        _current_autograd_node _current_graph_task_id
        _disabled_torch_dispatch_impl _dispatch_find_schema_or_throw _dispatch_get_all_op_names
        _dispatch_get_registrations_for_dispatch_key _dispatch_has_backend_fallback
        _dispatch_has_kernel_for_dispatch_key _dispatch_key_parse _dispatch_keys
        _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_is_dispatch_key_included
        _functorch.get_unwrapped _functorch.is_batchedtensor
        _functorch.is_functorch_wrapped_tensor _has_storage _is_fwd_grad_enabled _is_tracing
        _len_torch_dispatch_stack _len_torch_function_stack _pop_torch_dispatch_stack
        _push_on_torch_dispatch_stack _will_engine_execute_node _VariableFunctions _nn""",
    "torch._C._autograd": """_get_current_graph_task_keep_graph _get_sequence_nr
        _pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks
        _saved_tensors_hooks_is_enabled""",
    "torch._C._dynamo": """eval_frame.set_eval_frame guards._reinterpret_tensor
        eval_frame.set_code_exec_strategy|eval_frame.skip_code
        eval_frame._FrameAction|eval_frame.skip_code
        eval_frame._FrameExecStrategy|eval_frame.skip_code""",
    "torch._ops": "OpOverload _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS _higher_order_ops",
    "torch.utils._python_dispatch": """TorchDispatchMode _get_current_dispatch_mode_stack
        is_traceable_wrapper_subclass""",
    "torch.ops.aten": """_scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu _to_copy""",
    "torch.Tensor": """_base _cdata _is_zerotensor _lazy_clone _make_subclass
        _post_accumulate_grad_hooks _version""",
    "torch.UntypedStorage": "_cdata",
    "Module": """_apply _backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl
        _forward_hooks _forward_pre_hooks _load_from_state_dict _modules _parameters""",
    "OpOverload": "_op _schema",
    "libc10": " ".join(KEY_SYMBOLS),
}
if torch.distributed.is_available():
    REQUIRED["torch.distributed"] = "distributed_c10d._get_default_store"
if torch.backends.cuda.is_built():
    REQUIRED["torch._C"] += """ _cuda_getCurrentRawStream
        _accelerator_setAllocatorSettings|_cuda_cudaCachingAllocator_set_allocator_settings"""

_FLAGS = " ".join((CUDA_FLAGS, CPU_FLAGS, ATTENTION_FLAGS, ATTENTION_ORDER_FLAGS))
#: What is lost without each of these.
OPTIONAL = {
    "torch._C._autograd._top_saved_tensors_default_hooks": (
        "the results of an autograd.Function are kept or offloaded, and not recomputed"
    ),
    **{
        f"torch._C.{name}": "that setting must stay the same from forward to backward"
        for pair in (
            *accessors(_FLAGS),
            ("_get_fp32_precision_getter", "_set_fp32_precision_setter"),
        )
        for name in pair
    },
}


@functools.cache
def _roots() -> dict[str, object]:
    return {
        "torch": torch,
        "Module": nn.Module(),
        "OpOverload": torch.ops.aten.add.Tensor,
        "libc10": ctypes.CDLL(C10_LIBRARY),
    }


def has(name: str) -> bool:
    root, *attributes = name.split(".")
    try:
        functools.reduce(getattr, attributes, _roots()[root])
    except AttributeError:
        return False
    return True


def refusal(cause: str) -> RecoupError:
    return RecoupError(
        f"recoup cannot run on PyTorch {torch.__version__}: {cause}. Install a newer recoup or "
        f"PyTorch {DEVELOPED_ON}, or train with the model's own gradient checkpointing."
    )


def require_all() -> None:
    missing = [
        f"{owner}.{entry.partition('|')[0]}"
        for owner, entries in REQUIRED.items()
        for entry in entries.split()
        if not any(has(f"{owner}.{name}") for name in entry.split("|"))
    ]
    if missing:
        raise refusal(f"it has no {', '.join(missing)}")
