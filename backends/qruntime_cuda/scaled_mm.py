"""fp8 by fp8 through `torch._scaled_mm`, wherever CUDA's version of it takes the operands."""

import functools
from typing import Literal

import torch
from torch import Tensor

from qruntime.backend import Packed, Problem, Run
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.matmul import Matmul
from qruntime_cuda.method import why_not_in_bytes
from qruntime_cuda.weights import group_size

Mode = Literal["tensor", "row", "block"]


def _mode(problem: Problem) -> Mode | None:
    assert problem.input_format is not None
    weight, inputs = problem.format, problem.input_format
    if weight.block == (128, 128) and inputs.block == (1, 128):
        return "block"
    if weight.granularity == "block" or any(group_size(format, problem.shape[1]) for format in (weight, inputs)):
        return None
    return "tensor" if {weight.granularity, inputs.granularity} <= {"tensor", "expert"} else "row"


def broken_rule(problem: Problem, gpu: Gpu) -> str | None:
    """The rule of CUDA's `_scaled_mm` that the problem breaks. Neither its CPU nor its meta version checks them all."""
    if reason := why_not_in_bytes(problem, gpu):
        return reason
    assert problem.input_format is not None
    (rows, columns), mode = problem.shape, _mode(problem)
    elements = {problem.format.element, problem.input_format.element}
    if elements == {"float8_e5m2"}:
        return "it cannot multiply e5m2 by e5m2"
    if rows % 16 or columns % 16:
        return f"N and K must be multiples of 16, got {rows} and {columns}"
    if problem.encoding.scale_dtype != torch.float32:
        return f"scales must be fp32, got {problem.encoding.scale_dtype}"
    if problem.bias_dtype and (problem.bias_dtype != problem.out_dtype or problem.out_dtype == torch.float32):
        return f"a bias must have the result's 16-bit dtype, got {problem.bias_dtype} for {problem.out_dtype}"
    if mode is None:
        return f"scales must be by tensor, by row, or 1x128 by 128x128, got {problem.input_format} by {problem.format}"
    if mode != "tensor" and "float8_e5m2" in elements:
        return "e5m2 needs one scale for each operand"
    if mode == "block" and (gpu.arch != 90 or gpu.cuda_version < (12, 9)):
        return "block scales need sm_90 and CUDA 12.9"
    if mode == "block" and (rows % 128 or columns % 512 or problem.bias_dtype):
        return "block scales need N in multiples of 128, K in multiples of 512, and no bias"
    return None


def _multiply(
    mode: Mode, x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if mode == "block":  # x's scales go column by column, and the weight's are transposed with it.
        x_scale, w_scale = x_scale.t().contiguous().t(), w_scale.t()
    elif mode == "row":  # The two modes do not mix, so a single scale is repeated.
        x_scale, w_scale = x_scale.expand(len(x), 1).contiguous(), w_scale.expand(len(w), 1).contiguous().view(1, -1)
    return torch._scaled_mm(x, w.t(), x_scale, w_scale, bias=bias, out_dtype=dtype, use_fast_accum=False)


@functools.cache
def _refusal(
    device: torch.device, mode: Mode, x_dtype: torch.dtype, w_dtype: torch.dtype, dtype: torch.dtype, bias: bool
) -> str | None:
    """Try a small call once: support varies with the GPU and the build of torch, beyond what the rules say."""
    x_grid, w_grid = {"tensor": ((1, 1), (1, 1)), "row": ((16, 1), (256, 1)), "block": ((16, 4), (2, 4))}[mode]
    x, w = (torch.zeros((rows, 512), dtype=torch.uint8, device=device) for rows in (16, 256))
    x_scale, w_scale = (torch.ones(grid, dtype=torch.float32, device=device) for grid in (x_grid, w_grid))
    addend = torch.zeros(256, dtype=dtype, device=device) if bias else None
    try:
        _multiply(mode, x.view(x_dtype), x_scale, w.view(w_dtype), w_scale, addend, dtype)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return "this torch refused a trial call: " + str(error).partition("\n")[0]
    return None


def why_not_scaled_mm(problem: Problem, gpu: Gpu) -> str | None:
    if reason := broken_rule(problem, gpu):
        return reason
    assert problem.input_format is not None
    dtypes = (problem.input_format.code_dtype, problem.format.code_dtype, problem.out_dtype)
    return _refusal(problem.device, _mode(problem), *dtypes, problem.bias_dtype is not None)


def bind_scaled_mm(problem: Problem, gpu: Gpu) -> Run:
    mode, in_triton = _mode(problem), Matmul(problem, gpu)
    assert mode is not None
    quantizer = in_triton.quantizer

    def linear(x: Tensor, w: Packed, bias: Tensor | None, x_scale: Tensor | None) -> Tensor:
        # cuBLAS wants every pointer on 16 bytes, and with block scales every column of x's scales too.
        misaligned = any(t is not None and t.data_ptr() % 16 for t in (x, *w.parts, bias, x_scale))
        # Meta tensors ask for whatever a later call could need to be compiled.
        if misaligned or (mode == "block" and (len(x) % 4 or x.is_meta)):
            return in_triton.run(x, w, bias, x_scale)
        if quantizer:
            x, x_scale, _ = quantizer(x, x_scale)
        assert x_scale is not None
        return x if x.is_meta else _multiply(mode, x, x_scale, w.parts[0], w.parts[1], bias, problem.out_dtype)

    return linear
