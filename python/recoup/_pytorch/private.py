"""Private functions of PyTorch, under names of recoup's own.

Where releases differ, the difference ends here. names.py must list each private name that is used.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch._guards
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from . import names

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_FRAMES: Any = _C._dynamo.eval_frame
_OWN_HOOK = "_recoup_hook"


def cuda_stream() -> Callable[[int], int]:
    """A function from GPU index to the current raw stream. Backward runs on forward's stream."""
    found: Callable[[int], int] = _C._cuda_getCurrentRawStream
    return found


# --- Tensors and storages ------------------------------------------------------------------------

make_alias: Callable[..., Tensor] = Tensor._make_subclass
storage_pointer: Callable[[Any], int] = _C.StorageBase.data_ptr
negative_view: Callable[[Tensor], Tensor] = torch._neg_view
#: Inductor's `as_strided`, which skips the dispatcher. Its offset counts from the tensor's own.
restride: Callable[..., Tensor] = _C._dynamo.guards._reinterpret_tensor
TENSOR_ATTRIBUTES = {
    "version_name": "_version",
    "base_name": "_base",
    "pointer_name": "_cdata",
    "is_zero_name": "_is_zerotensor",
}
_NO_DISPATCH = _C._disabled_torch_dispatch_impl


def _read_use_count(storage: int) -> int:
    """Reads the count that follows the vtable pointer, since CPU builds of 2.6 have no getter.

    selftest.py checks that before anything relies on it.
    """
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


storage_use_count: Callable[[int], int] = getattr(_C, "_storage_Use_Count", _read_use_count)


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors view the storage. Its Python object holds one more reference."""
    return storage_use_count(storage._cdata) - 1


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else int(tensor._version)


def has_own_dispatch(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH


def is_stand_in(kind: type) -> bool:
    """Fake and functional tensors belong to a mode of PyTorch's own, and have no real storage."""
    return kind.__module__.startswith("torch._subclasses.")


def inner_tensors(tensor: Any) -> tuple[list[str], Any] | None:
    """The attributes that a wrapper subclass keeps its tensors in, and what else rebuilds it."""
    if tensor.is_nested:  # Its shape depends on the identity of its offsets tensor.
        return None
    if not _python_dispatch.is_traceable_wrapper_subclass(tensor):
        return None
    # Its memory may still be being written, until something waits for it.
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return None
    attributes, context = tensor.__tensor_flatten__()
    return list(attributes), context


# --- The dispatcher ------------------------------------------------------------------------------

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
# Without `DispatchMode.__enter__`, whose process-wide flags threads would garble.
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack
no_autocast = _C._DisableAutocast
no_torch_function = _C.DisableTorchFunction
below_autograd = _C._AutoDispatchBelowAutograd
VIEW_KEY = _C.DispatchKey.ADInplaceOrView
#: The first lies below autograd, autocast and tensor subclasses, and the second above everything.
TAPE_KEYS = {
    name: _C._dispatch_key_parse(name) for name in ("CustomRNGKeyId", "TESTING_ONLY_GenericMode")
}
_WATCHING_KEYS = functools.reduce(
    _C.DispatchKeySet.__or__,
    map(_C.DispatchKeySet, filter(None, (*TAPE_KEYS.values(), _C.DispatchKey.Python))),
    _C.DispatchKeySet(_C.DispatchKey.PythonTLSSnapshot),
)
#: Hides operations from the tape, from dispatch modes and from tensor subclasses.
no_dispatch = functools.partial(_C._ExcludeDispatchKeyGuard, _WATCHING_KEYS)
CAST = torch.ops.aten._to_copy.default
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
HAS_FUSED_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


@functools.cache
def cuda_autocast_operators() -> frozenset[str]:
    """The aten operators that CUDA autocast handles, by bare name. Works without CUDA too."""
    names = _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return frozenset(name[6:].partition(".")[0] for name in names if name.startswith("aten::"))


def is_inside_operator() -> bool:
    """Whether this is the Python kernel of an operator, which runs below autograd."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality))


def has_function_modes() -> bool:
    """Whether a torch function mode is active, other than `torch.set_default_device`'s."""
    return bool(_C._len_torch_function_stack()) and any(
        type(mode).__name__ != "DeviceContext"
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def default_device() -> torch.device | None:
    """What `torch.set_default_device` or `with device:` has set. Backward does not inherit it."""
    if not _C._len_torch_function_stack():
        return None
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if type(mode).__name__ == "DeviceContext"), None)


def without_modes_guards(operator: Any) -> tuple[Any, Any, Any]:
    """Guards that turn back on the dispatch keys that a mode turns off and kernels rely on.

    The keys resolve lazy conjugation and negation, and bump versions in a foreach operator.
    """
    guard, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    is_foreach = operator.__name__.startswith("_foreach_")
    last = guard(VIEW_KEY, False) if is_foreach else contextlib.nullcontext()
    return guard(keys.Conjugate, False), guard(keys.Negative, False), last


def operator_named(name: str) -> Any:
    """From the dispatcher's `namespace::name.overload`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def is_factory(name: str) -> bool:
    packet, _, overload = name.partition(".")
    arguments = _C._dispatch_find_schema_or_throw(packet, overload).schema().arguments
    return not any("Tensor" in str(argument.type) for argument in arguments)


def schema(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


#: The commonest operators have bindings that parse their arguments several times faster.
_BINDINGS = {
    f"aten.{name}" if "." in name else f"aten.{name}.default": getattr(owner, name.split(".")[0])
    for owner, operators in {
        _C.TensorBase: """view t transpose.int permute unsqueeze detach add_.Scalar unbind.int
            select.int copy_""",
        _C._VariableFunctions: """mm addmm add.Tensor mul.Tensor sub.Tensor bmm rsqrt mean.dim cat
            pow.Tensor_Scalar native_layer_norm stack neg div.Tensor tanh sigmoid clone empty_like
            native_group_norm convolution _scaled_dot_product_flash_attention_for_cpu""",
        _C._nn: "gelu silu",
    }.items()
    for name in operators.split()
    if hasattr(owner, name.split(".")[0])
}


def kernel(operator: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper, where that does nothing of its own."""
    found: Callable[..., Any] = operator
    if type(operator) is torch._ops.OpOverload:
        found = _BINDINGS.get(str(operator), operator._op)
    return found


def operator_name(operator: Any) -> str | None:
    """`namespace::name` of an overload, its packet, or what `torch.library.custom_op` returns."""
    operator = getattr(operator, "_opoverload", operator)
    found = schema(operator)
    return str(found.name) if found is not None else getattr(operator, "_qualified_op_name", None)


# --- Autograd ------------------------------------------------------------------------------------

#: An `autograd.Function` switches forward gradients off while its `forward` runs.
outside_function: Callable[[], bool] = _C._is_fwd_grad_enabled
#: The number of the backward pass that this thread is in, or -1.
backward_pass: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
#: Autograd numbers the nodes that each thread makes.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
allows_saved_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


apply_function: Callable[..., Any] = vars(_C._FunctionBase)["apply"]
#: The class to patch to see every `Function.apply`. If `apply` is Python, that is the base class.
FUNCTION_BASE: Any = torch.autograd.Function
if vars(FUNCTION_BASE)["apply"] is not apply_function:
    FUNCTION_BASE = torch.autograd.function._SingleLevelFunction


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Turns autograd and `__torch_function__` back on, for Python that a replay calls."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradOther, False),
        _C._SetExcludeDispatchKeyGuard(VIEW_KEY, False),
        _C._EnableTorchFunction(),
    ):
        yield


def is_in_this_backward(node: object) -> bool:
    """Whether the backward pass that this thread is in has run that node, or will."""
    return bool(_C._will_engine_execute_node(node))


def is_in_backward_formula() -> bool:
    """Whether autograd is at a node that computes gradients, and not one that accumulates them."""
    node = _C._current_autograd_node()
    return node is not None and type(node).__name__ != "AccumulateGrad"


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


_VMAP_MODE = _C._dispatch_key_parse("VmapMode")


def guards_against_vmap() -> tuple[Callable[[], Any], ...]:
    """Guards that turn vmap off. Batched backward runs under vmap, which refuses random ops."""
    if _C._are_functorch_transforms_active():
        return (_C._DisableFuncTorch,)
    if _C._dispatch_tls_is_dispatch_key_included(_VMAP_MODE):
        return (lambda: _C._SetExcludeDispatchKeyGuard(_VMAP_MODE, True),)
    return ()


def is_refusal_of_hooks(error: RuntimeError) -> bool:
    return str(error).startswith("torch.func") and "saved tensor hooks" in str(error)


def has_tangents() -> bool:
    """Whether forward-mode autograd is at work."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether tensors stand for something else here, as under `vmap`, tracing or export."""
    return bool(
        _C._are_functorch_transforms_active()
        or not allows_saved_hooks()
        or _C._is_tracing()
        or torch.compiler.is_compiling()
    )


# --- Settings that change what a kernel computes -------------------------------------------------

Setting = tuple[Callable[[], Any], Callable[[Any], None]]


def _flags(flags: str) -> list[Setting]:
    """The getter and setter of each of these flags that this release has."""
    return [
        (getattr(_C, getter), _spreading(getattr(_C, setter)))
        for getter, setter in names.accessors(flags)
        if hasattr(_C, getter) and hasattr(_C, setter)
    ]


def _spreading(put: Callable[..., None]) -> Callable[[Any], None]:
    """Newer releases have two values under the name of a reduced-precision setting."""
    return lambda value: put(*value) if isinstance(value, tuple) else put(value)


def _precision(backend: str, operation: str) -> Setting:
    return (
        lambda: _C._get_fp32_precision_getter(backend, operation),
        lambda value: _C._set_fp32_precision_setter(backend, operation, value),
    )


def kernel_settings(device_type: str) -> Sequence[Setting]:
    settings: list[Setting] = [(torch.get_default_dtype, torch.set_default_dtype)]
    if device_type == "cuda":
        backend = "cuda"
        settings += _flags(names.CUDA_FLAGS)
    else:
        backend = "mkldnn"
        settings += _flags(names.CPU_FLAGS)
        settings.append((torch.get_num_threads, torch.set_num_threads))  # The order of sums.
    if hasattr(_C, "_get_fp32_precision_getter") and hasattr(_C, "_set_fp32_precision_setter"):
        return [*settings, _precision(backend, "matmul"), _precision(backend, "conv")]
    return settings + _flags("float32_matmul_precision cudnn_allow_tf32")


#: They choose the operators behind `scaled_dot_product_attention`, so only Python depends on them.
ATTENTION_SETTINGS: Sequence[Setting] = _flags(names.ATTENTION_FLAGS)
#: The priority of attention's backends. A process's first attention may reorder it for cuDNN.
ATTENTION_ORDER: Sequence[Setting] = _flags(names.ATTENTION_ORDER_FLAGS)

# --- torch.compile -------------------------------------------------------------------------------

#: Sets what compiles the frames that start from now on, None for nothing, and returns the last.
set_frame_compiler: Callable[[Any], Any] = _FRAMES.set_eval_frame
_HAS_STRATEGIES = all(
    hasattr(_FRAMES, n) for n in ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy")
)
FRAME_COMPILER_FILE = "/torch/_dynamo/convert_frame.py"
COMPILED_CALL = "_compiled_call_impl"
CALL_WITH_HOOKS = "_call_impl"
_WHY_NOT_TRACED = (
    "recoup has to run between a model's blocks. Compile the model itself or its blocks, or leave "
    "out fullgraph=True"
)


#: Returns dynamo's thread-local state, whose `compile_context` is set while tracing or compiling.
compiler_state: Callable[[], Any] = functools.partial(vars, torch._guards._TLS)


def needs_one_graph(compiler: object) -> bool:
    """Whether what `set_frame_compiler` returned comes from `fullgraph=True`."""
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        if getattr(getattr(compiler, name, None), "_one_graph", False):
            return True
    return False


def eager(function: Function) -> Function:
    """torch.compile neither inlines nor compiles `function`, but does compile what it calls."""
    if _HAS_STRATEGIES:
        action = _FRAMES._FrameAction
        strategy = _FRAMES._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    else:
        _FRAMES.skip_code(function.__code__)
    vars(function)["_torchdynamo_disable"] = True
    vars(function)["_torchdynamo_disable_msg"] = _WHY_NOT_TRACED
    return function


def untraced(function: Function) -> Function:
    """torch.compile leaves `function` alone, and all that it calls."""
    if not _HAS_STRATEGIES:
        # `torch._disable_dynamo` imports dynamo at the first call, which may come mid-import.
        @functools.wraps(function)
        def without_compiler(*args: Any, **kwargs: Any) -> Any:
            compiler = set_frame_compiler(None)
            try:
                return function(*args, **kwargs)
            finally:
                set_frame_compiler(compiler)

        return cast(Function, eager(without_compiler))
    action = _FRAMES._FrameAction
    strategy = _FRAMES._FrameExecStrategy(action.SKIP, action.SKIP)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(
        function, "_torchdynamo_disable", False
    )


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules and hasattr(module, "dynamo_ctx")


# --- Modules -------------------------------------------------------------------------------------


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def set_children(module: nn.Module, table: dict[str, nn.Module | None]) -> None:
    module._modules = table


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return _as_dict(module._buffers)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return _as_dict(module._parameters)


def _as_dict(table: Any) -> dict[str, Any]:
    """A TorchScript module's table has only a few of a dict's methods."""
    return table if isinstance(table, dict) else dict(table.items())


def own_gradient_hook(hook: Function) -> Function:
    vars(hook)[_OWN_HOOK] = True
    return hook


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether it has a post-accumulate hook besides recoup's. Such hooks may step an optimizer."""
    hooks = parameter._post_accumulate_grad_hooks or {}
    return any(not hasattr(hook, _OWN_HOOK) for hook in hooks.values())


def is_scripting_root() -> bool:
    """Asked by a `__prepare_scriptable__`: whether `torch.jit.script` was given that module."""
    return not sys._getframe(2).f_locals.get("memo")


def flat_parameter(module: nn.Module) -> object:
    """The one parameter of an FSDP1 unit, or None."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def gathered_bytes(unit: nn.Module) -> int:
    """What an FSDP1 unit in its forward has gathered, for itself and ahead for the next unit."""
    state = vars(unit)
    ahead = [handle for handle in state.get("_all_handles", ()) if handle._prefetched]
    flats = [handle.flat_param for handle in {state.get("_handle"), *ahead} if handle is not None]
    return sum(
        flat.untyped_storage().nbytes()
        for flat in flats
        if flat.untyped_storage() is not flat._local_shard.untyped_storage()
    )


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@untraced
def is_in_custom_backward() -> bool:
    """Whether the node that is running is an `autograd.Function`'s, from Python or from C++."""
    node = _C._current_autograd_node()
    return isinstance(node, _C._FunctionBase) or type(node).__name__ == "CppFunction"
