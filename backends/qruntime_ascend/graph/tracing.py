"""On an NPU, compilers trace through qruntime's opaque ops, down to the calls that the chosen kernel makes.

torchair has converters for those calls, so users pass no decompositions. The hook is AOTAutograd's functionalization,
which every compiled graph goes through after Dynamo and before torchair looks for converters.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from qruntime.backend import IMPLEMENTATIONS
from qruntime_ascend.graph.rewrites import OnlyConvertibleOps
from qruntime_ascend.limits import why_not_sizes

_device_types: set[str] = set()


def _goes_to_converter(x: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> bool:
    """Whether this `npu_quant_gmm` is one GroupedMatmul, or has the int8 output that the converter refuses."""
    if options.get("output_dtype") == torch.int8:
        return True
    experts, inner, columns = weight.shape
    fits = experts > 1 and 0 not in (x.shape[0], inner, columns) and why_not_sizes(experts, columns, inner) is None
    lacks_token_scale = options.get("act_type") and options.get("per_token_scale") is None
    return fits and scale.is_floating_point() and not lacks_token_scale


def _trace(mode: FunctionalTensorMode, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if isinstance(args[0], Tensor) else args[0][0]
    stays_whole = first.device.type not in _device_types
    # torch_npu leaves a stand-in under the name "torchair". The real one takes seconds to load, so only users do.
    if "torchair.npu_fx_compiler" in sys.modules:
        from qruntime_ascend.graph.converter import register_converters

        register_converters()
        if op is torch.ops.qruntime.npu_quant_gmm.default:
            stays_whole = stays_whole or _goes_to_converter(*args, **kwargs)
    if stays_whole:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode, OnlyConvertibleOps():
        return IMPLEMENTATIONS[op](*args, **kwargs)


@functools.cache
def _register_rules() -> None:
    # The grouped matmul's gradient reads the group sizes, which a trace does not have.
    for op in IMPLEMENTATIONS.keys() - {torch.ops.qruntime.packed_grouped_gemm_backward.default}:
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, _trace)


def trace_kernels_on(device_type: str) -> None:
    _register_rules()
    _device_types.add(device_type)
