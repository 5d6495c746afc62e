"""The reference backend: plain torch on any device. It defines the rounding rules, and is the fallback."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qruntime._program import TorchExecutor
from qruntime.backend import Backend, Kernel, Op, Problem, Run, hookimpl
from qruntime_reference.matmuls import conv, dequantize, grouped_gemm, linear, moe, quant_gmm
from qruntime_reference.rounding import quantize


@dataclass
class ReferenceKernel(Kernel):
    name: str
    op: Op
    function: Callable[..., Any]

    def why_not(self, problem: Problem) -> None:
        return None

    def bind(self, problem: Problem) -> Run:
        return functools.partial(self.function, problem)


@hookimpl
def qruntime_backend() -> Backend:
    functions: dict[Op, Callable[..., Any]] = {
        "quantize": quantize,
        "dequantize": dequantize,
        "linear": linear,
        "grouped_gemm": grouped_gemm,
        "moe": moe,
        "quant_gmm": quant_gmm,
        "conv": conv,
    }
    kernels = [ReferenceKernel(op, op, function) for op, function in functions.items()]
    return Backend(
        "reference",
        api_version=1,
        device_type=None,
        kernels=kernels,
        note="plain torch, on any device",
        executor=TorchExecutor(),
        sub_scales=True,
    )
