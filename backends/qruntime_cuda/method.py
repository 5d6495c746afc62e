"""How a matmul is computed: on which tensor cores, where its scales apply, and how exact that is."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from qruntime.backend import Precision, Problem
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.tiles import Family
from qruntime_cuda.weights import group_size

LONGEST_INT32_SUM = 2**17 - 1
"""A product of two int8 reaches 2**14."""
FP8_PRECISION = Precision(sums=2.0**-13, sum_length=128)
"""fp8 tensor cores keep about 14 bits of a sum, and truncate."""

_TENSOR_CORE_SUMS = 2.0**-23  # fp32, truncated.
_SPLIT_FP32_MATMUL = 2.0**-21  # Three products in TF32, or six in bf16.
_LONGEST_RUN = 128
_SHORTEST_RUNS = {8: 128, 4: 64}
"""By the weight's bits. Rescaling the sums more often than this costs more than the 16-bit matmul does."""


@dataclass(frozen=True)
class Method:
    in_bytes: bool
    """Whether the 8-bit tensor cores run it."""
    scaling: Literal["result", "weights", "sums"]
    family: Family
    precision: Precision
    run: int = 0
    """For 8-bit x: columns that have one scale in each operand, and are summed at once."""
    code_unit: float = 1.0
    """What a product of 1 on the tensor cores stands for. See jit/codes.py."""
    int8_in_pairs: bool = False
    """For 16-bit x: whether int8 codes become floats two at a time."""


def why_not_in_bytes(problem: Problem, gpu: Gpu) -> str | None:
    """Why x and the weight cannot meet on the 8-bit tensor cores. Then x is rounded through its format instead."""
    weight, inputs, columns = problem.format, problem.input_format, problem.shape[-1]
    if inputs is None:
        return "8-bit tensor cores need an input format"
    if weight.bits == 4 and not weight.table:
        if inputs.kind == "float8" and "e4m3" not in inputs.element:
            return f"4-bit codes do not all fit in {inputs.element}"
        if columns % _SHORTEST_RUNS[4]:
            return f"4-bit weights by 8-bit inputs need K in multiples of {_SHORTEST_RUNS[4]}, got {columns}"
    elif weight.bits != 8 or weight.kind != inputs.kind:
        return f"8-bit tensor cores take weights like their {inputs} inputs, or 4-bit integers, got {weight}"
    elif gpu.is_rdna and weight.element != inputs.element:
        return f"Triton cannot multiply {inputs.element} by {weight.element} on {gpu.arch_name}"
    shortest = _SHORTEST_RUNS[weight.bits]
    for format in (weight, inputs):
        if format.kind == "float8" and not gpu.float8_operand(format.element):
            return f"{gpu.arch_name} cannot multiply {format.element}"
        if group_size(format, columns) % shortest:
            return f"rescaling 8-bit sums pays only for groups that are multiples of {shortest}, got {format}"
    if problem.x_is_quantized and inputs.kind == "float8" and not gpu.reads_float8(inputs.element):
        return f"{gpu.arch_name} multiplies {inputs.element} inputs only where it rounds them itself"
    return None


def _in_bytes(problem: Problem, gpu: Gpu) -> Method:
    weight, inputs, columns = problem.format, problem.input_format, problem.shape[-1]
    assert inputs is not None
    groups = (group_size(weight, columns), group_size(inputs, columns))
    in_int32 = inputs.kind == "int" and not any(groups) and columns <= LONGEST_INT32_SUM
    precision = FP8_PRECISION if inputs.kind == "float8" else Precision()
    float8s = [format.element for format in (weight, inputs) if format.kind == "float8"]
    unit = 2.0 ** sum(not gpu.reads_float8(element) for element in float8s)  # e4m3 read as fnuz is halved.
    if weight.bits == 8:
        family: Family = "int8" if in_int32 else "rescaled"
        return Method(True, "result" if in_int32 else "sums", family, precision, _LONGEST_RUN, unit)
    if inputs.kind == "float8":  # The codes count its smallest subnormal.
        unit *= 2.0**10 if gpu.reads_float8("float8_e4m3fnuz") else 2.0**9
    elif weight.kind == "int":  # They lie in the high half of their bytes.
        unit /= 16
    if weight.kind == "uint":
        precision = Precision(_SPLIT_FP32_MATMUL, max(precision.sums, _TENSOR_CORE_SUMS), precision.sum_length)
    run = math.gcd(_SHORTEST_RUNS[4] if gpu.is_rdna else _LONGEST_RUN, columns, *groups)  # Longer ones spill there.
    if in_int32:
        return Method(True, "result", "nibbles", precision, run, unit)
    return Method(True, "sums", "rescaled nibbles", precision, run, unit)


def _in_floats(problem: Problem, gpu: Gpu) -> Method:
    format, columns, dtype = problem.format, problem.shape[-1], problem.x_dtype
    group = group_size(format, columns)
    scales_weights = bool(group) or format.kind == "uint"
    # Without wgmma, x is in registers too, and zero points would spill them in the longer steps.
    short_steps = format.bits == 8 or (problem.encoding.has_zero_point and gpu.arch != 90)
    family: Family = "bytes" if short_steps else "packed"
    if dtype == torch.float32 or group % 16 or columns % 16:
        family = "general"
    if dtype == torch.float32:
        precision = Precision(_SPLIT_FP32_MATMUL, _TENSOR_CORE_SUMS)
    elif scales_weights or format.table or problem.input_format:
        precision = Precision(torch.finfo(dtype).eps / 2, _TENSOR_CORE_SUMS)
    else:
        precision = Precision(sums=_TENSOR_CORE_SUMS)
    if format.element == "int8" and not group and dtype != torch.float32 and not gpu.is_amd:
        return Method(False, "result", family, precision, code_unit=64.0, int8_in_pairs=True)
    return Method(False, "weights" if scales_weights else "result", family, precision)


def method_for(problem: Problem, gpu: Gpu) -> Method:
    if problem.op == "quant_gmm":  # Its weights turn in registers, so it needs the smaller tiles too.
        return Method(True, "result", "rescaled", Precision(), _LONGEST_RUN)
    return _in_floats(problem, gpu) if why_not_in_bytes(problem, gpu) else _in_bytes(problem, gpu)
