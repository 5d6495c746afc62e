"""The private names of torch that we rely on, so that a new release of it breaks this file and no other.

Outside it are only the methods that a subclass of Tensor or Module has to call or override, and `Linear.forward`,
which has no time for a call.
"""

import contextlib
import functools
import gc
import importlib
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import (
    DisableTorchFunctionSubclass,
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdRef

__all__ = ["DisableTorchFunctionSubclass", "OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

F = TypeVar("F", bound=Callable[..., Any])

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
dict_version = torch._C._dynamo.guards.dict_version
"""A number that changes whenever the dict does."""
is_view = Tensor._is_view
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
without_modes = _disable_current_modes
no_torch_function = torch._C._disabled_torch_function_impl
forbid_data_access = torch._C._set_throw_on_mutable_data_ptr
"""Native code that asks for a wrapper's memory then raises, and is not handed a null pointer."""
WEIGHT_NORM = torch.ops.aten._weight_norm_interface.default
without_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowAutograd
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView


def is_intercepted() -> bool:
    """Whether a tracer, mode or transform is watching, and so has to see the op."""
    return bool(
        _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled()


def needs_grad(*tensors: Tensor | None) -> bool:
    """In either mode of autograd."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return True
    return is_forward_ad_on() and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def without_forward_ad() -> Any:
    return forward_ad._set_fwd_grad_enabled(False)


def data_dependence(op: OpOverload) -> RuntimeError:
    """The error of an operator that has to read values, and was given a tracer's tensors."""
    return torch._subclasses.fake_tensor.DataDependentOutputException(op)


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling it, or what it calls, when eager code between two graphs runs it. Imports nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_dynamo_reading_attribute() -> bool:
    """For `__tensor_flatten__`: whether Dynamo calls it to learn which attributes of a graph's value are tensors."""
    return sys._getframe(2).f_code.co_name == "dynamic_getattr"


def dynamo_errors() -> tuple[type[Exception], ...]:
    """Those with which it gives up on a function, before any of that has run."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def capture_settings(most_graphs: int) -> Any:
    """Dynamo would otherwise turn a float that has changed into a tensor, whose value the graph then reads."""
    return torch._dynamo.config.patch(specialize_float=True, recompile_limit=most_graphs)


@contextlib.contextmanager
def forgetting(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Takes them out of the weak dictionaries that Dynamo puts them in meanwhile, and needs only while it traces.

    `Module.to` refuses a QTensor that has a weak reference.
    """
    earlier = {id(each): each for tensor in tensors for each in weakref.getweakrefs(tensor)}
    try:
        yield
    finally:
        references = [each for tensor in tensors for each in weakref.getweakrefs(tensor) if id(each) not in earlier]
        if references:
            with torch._dynamo.convert_frame.compile_lock:  # Another thread may be tracing.
                for each in references:
                    if type(each) is WeakIdRef and each.__callback__ is not None:
                        each.__callback__(each)
            has_plain_ones = any(type(each) is weakref.ref for each in references)
            references.clear()
            if has_plain_ones:  # A trace that has failed leaves them in its garbage.
                gc.collect()


@contextlib.contextmanager
def without_shape_errors_logged() -> Iterator[None]:
    """Dynamo prints a whole traceback for an operator whose arguments do not fit, besides raising."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)


def mark_as_dynamo_would(weight: Tensor) -> None:
    """It sets an attribute on each parameter that it traces."""
    importlib.import_module("torch._dynamo").mark_static_address(weight, guard=False)


def is_out_of_graphs(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_exporting_to_onnx() -> bool:
    """Imports nothing."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@functools.cache
def add_onnx_translations(namespace: str, translation: Callable[[str, int], Callable[..., Any]]) -> None:
    """From an op's name and the opset. An export makes its table before it meets our ops, so every table gets them."""
    from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry

    registered = ONNXRegistry.get_decomps

    def get_decomps(registry: ONNXRegistry, target: Any) -> list[OnnxDecompMeta]:
        if (found := registered(registry, target)) or getattr(target, "namespace", None) != namespace:
            return found
        function = translation(target.name(), registry.opset_version)
        return [OnnxDecompMeta(function, target, None, is_custom=True, skip_signature_inference=True)]

    ONNXRegistry.get_decomps = get_decomps  # type: ignore[assignment]


def is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those of a call that the operator changes in place."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write])


def refuse_as_data(library: torch.library.Library, cls: type) -> None:
    """Make `plain.data = wrapper` raise for this class. torch would take it, and crash on the next read.

    The check is an operator, and only one key that is peculiar to such subclasses comes before its kernel.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, data: Tensor) -> bool:
        if isinstance(data, cls) and not isinstance(tensor, cls):
            return False
        with DisableTorchFunctionSubclass():
            return bool(op.decompose(tensor, data))

    library.impl(op, is_compatible, "PythonTLSSnapshot")


def is_held_elsewhere(leaf: Tensor) -> bool:
    """Whether native code holds a leaf that requires gradients, besides the node that accumulates those."""
    with torch.enable_grad():
        accumulator = torch.autograd.graph.get_gradient_edge(leaf).node
    return accumulator is not None and leaf._use_count() > 2  # type: ignore[attr-defined]


def become(tensor: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, but a compiler's weak references do not stop it, and `tensor` keeps its hooks."""

    def refuse(gradients: Any) -> None:
        raise RuntimeError("a weight of this graph has since become a float tensor; run the forward pass again")

    if tensor.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(refuse)
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, other)
    for name, own in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if own is not None:
            setattr(tensor, name, own)


def state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    """Those that run before one is loaded."""
    return module._load_state_dict_pre_hooks


def registers(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers. Writing to them skips its checks and hooks."""
    return module._parameters, module._buffers


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dicts of those that run before and after."""
    return module._forward_pre_hooks, module._forward_hooks


def global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def count_of_hooks() -> int:
    """How many the process has ever registered."""
    return RemovableHandle.next_id


def count_of_writes(tensor: Tensor) -> int:
    return tensor._version


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_weight_norm(parametrization: nn.Module) -> bool:
    return type(parametrization) is nn.utils.parametrizations._WeightNorm


def has_torchs_conv_forward(conv: Any) -> bool:
    """False for a subclass that changes what `forward` calls."""
    return any(type(conv)._conv_forward is cls._conv_forward for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d))


def conv_padding(conv: Any) -> list[int]:
    """As `F.pad` takes it."""
    return list(conv._reversed_padding_repeated_twice)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


def plain_name(name: str) -> str:
    """Without the words that the wrappers of `torch.compile` and of checkpointing add."""
    return ".".join(word for word in name.split(".") if word not in ("_orig_mod", "_checkpoint_wrapped_module"))


def thread_has_cuda_graph_trees() -> bool:
    """Before torch 2.13, Inductor's CUDA graphs work only in the thread that first imported them."""
    importlib.import_module("torch._inductor.cudagraph_trees")
    return bool(torch.__version__ >= "2.13" or torch._C._is_key_in_tls("tree_manager_containers"))
