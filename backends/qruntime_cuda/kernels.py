"""The kernels as the core sees them: which problems each takes, and how exact it is."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from qruntime._program.device import is_capturing
from qruntime.backend import Backend, Kernel, Op, Precision, Problem, Run
from qruntime_cuda.experts import bind_grouped_gemm, bind_moe, bind_quant_gmm, moe_matmuls, moe_precision, moe_variant
from qruntime_cuda.gpu import Gpu, GpuOf, installed_gpu
from qruntime_cuda.launch import on_device, precompiled
from qruntime_cuda.layout import Planes
from qruntime_cuda.matmul import Matmul
from qruntime_cuda.method import LONGEST_INT32_SUM, method_for, why_not_in_bytes
from qruntime_cuda.program import CudaExecutor
from qruntime_cuda.rounding import bind_quantize, can_round_to
from qruntime_cuda.scaled_mm import bind_scaled_mm, why_not_scaled_mm
from qruntime_cuda.weights import bind_dequantize

_LONGEST_SIDE = 2**30
"""Addresses have 64 bits, but an index along one axis has 32."""


@dataclass
class CudaKernel(Kernel):
    name: str
    op: Op
    binder: Callable[[Problem, Gpu], Run]
    gpu_of: GpuOf

    def why_not(self, problem: Problem) -> str | None:
        if reason := self.gpu_of(problem.device).why_unsupported():
            return reason
        if max(problem.shape) > _LONGEST_SIDE:
            return f"no axis may be longer than 2**30, got the shape {problem.shape}"
        return None

    def bind(self, problem: Problem) -> Run:
        return on_device(problem, self.binder(problem, self.gpu_of(problem.device)))


class Conversion(CudaKernel):
    def offers(self, problem: Problem) -> bool:
        """The others are rare or happen once, at load, and the reference's torch calls serve."""
        in_scope = can_round_to(problem.format) if self.op == "quantize" else len(problem.shape) in (2, 3)
        return in_scope and 0 not in problem.shape and super().why_not(problem) is None


class MatmulKernel(CudaKernel):
    def why_not(self, problem: Problem) -> str | None:
        if reason := super().why_not(problem):
            return reason
        if self.op == "quant_gmm":
            too_long = problem.shape[1] > LONGEST_INT32_SUM
            return f"int32 sums could overflow with K above {LONGEST_INT32_SUM}" if too_long else None
        return why_not_in_bytes(problem, self.gpu_of(problem.device)) if problem.x_is_quantized else None

    def precision(self, problem: Problem) -> Precision:
        gpu = self.gpu_of(problem.device)
        return moe_precision(problem, gpu) if self.op == "moe" else method_for(problem, gpu).precision

    def variant(self, problem: Problem, rows: int) -> Hashable:
        gpu = self.gpu_of(problem.device)
        return moe_variant(*moe_matmuls(problem, gpu), rows) if self.op == "moe" else Matmul(problem, gpu).variant(rows)

    def bind(self, problem: Problem) -> Run:
        return on_device(problem, precompiled(self.binder(problem, self.gpu_of(problem.device))))


class TritonLinear(MatmulKernel):
    ignores_shapes = True


class ScaledMm(MatmulKernel):
    def offers(self, problem: Problem) -> bool:
        """ROCm's `_scaled_mm` has other rules."""
        in_float8 = all(format and format.kind == "float8" for format in (problem.format, problem.input_format))
        return in_float8 and not self.gpu_of(problem.device).is_amd

    def why_not(self, problem: Problem) -> str | None:
        return super().why_not(problem) or why_not_scaled_mm(problem, self.gpu_of(problem.device))

    def variant(self, problem: Problem, rows: int) -> Hashable:
        """With block scales, rows that are no multiple of 4 go to Triton."""
        return rows % 4 == 0, super().variant(problem, rows)


def _bind_linear(problem: Problem, gpu: Gpu) -> Run:
    return Matmul(problem, gpu).run


def make_backend(gpu_of: GpuOf = installed_gpu, device_type: str = "cuda", note: str = "") -> Backend:
    """The checks that need no GPU pass a made-up one, and the device type "cpu"."""
    kernels = (
        Conversion("triton_quantize", "quantize", bind_quantize, gpu_of),
        Conversion("triton_dequantize", "dequantize", bind_dequantize, gpu_of),
        ScaledMm("scaled_mm", "linear", bind_scaled_mm, gpu_of),
        TritonLinear("triton_linear", "linear", _bind_linear, gpu_of),
        MatmulKernel("triton_grouped_gemm", "grouped_gemm", bind_grouped_gemm, gpu_of),
        MatmulKernel("triton_moe", "moe", bind_moe, gpu_of),
        MatmulKernel("triton_quant_gmm", "quant_gmm", bind_quant_gmm, gpu_of),
    )
    return Backend(
        "cuda",
        api_version=1,
        device_type=device_type,
        kernels=kernels,
        layouts=(Planes(gpu_of),),
        half_inputs=True,
        note=note,
        executor=CudaExecutor(gpu_of),
        can_wait=lambda device: not is_capturing(device),
        compile_options={"options": {"triton.cudagraphs": True}},
    )
