"""int8 quantization by `npu_dynamic_quant` and `npu_quantize`: the `quantize` op, and the inputs of matmuls."""

import dataclasses

import torch
from torch import Tensor

from qruntime.backend import Format, Kernel, Op, Packed, Precision, Problem, Quantized, Run
from qruntime_ascend.codes import first_columns, pad_columns


def _vendor_finds_scales(format: Format, dtype: torch.dtype, static_scale: bool) -> bool:
    return not static_scale and format.granularity != "tensor" and dtype != torch.float32


def with_quantizer(precision: Precision, problem: Problem) -> Precision:
    """Add how the vendor's dynamic quantizers differ from the rule, if one of them runs in this problem.

    They multiply by `127 / absmax` or divide by `absmax * (1 / 127)`, and routing may round ties away from zero. Their
    quotient and the rule's are then five roundings of fp32 apart at most, which at 127 is under 2**-14 of a step.
    """
    format = problem.format if problem.op == "quantize" else problem.input_format
    if format is None or not _vendor_finds_scales(format, problem.x_dtype, problem.static_scale):
        return precision
    return dataclasses.replace(precision, scale_ulps=2, tie_width=2.0**-14)


def _codes_at(blocks: Tensor, scales: Tensor) -> Tensor:
    """The vendor leaves NaN undefined and saturates at -128, where the format wants 0 and -127."""
    divisors = torch.where(scales == 0, 1, scales)
    codes: Tensor = torch.ops.npu.npu_quantize(blocks.float().nan_to_num(0.0), divisors, None, torch.qint8, 0, True)
    return codes.clamp(min=-127)


def quantize_int8(x: Tensor, format: Format, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes in x's shape, and scales in the format's, which is by token, tensor or group."""
    inner, grid = x.shape[-1], format.scale_shape(x.shape)
    width = min(format.group_size, inner) if format.group_size else inner
    padded = pad_columns(x, grid[-1] * width)
    blocks = padded.view(-1, width)
    if _vendor_finds_scales(format, x.dtype, scale is not None):
        codes, scale = torch.ops.npu.npu_dynamic_quant(blocks)
    else:
        if scale is None:
            absmax = blocks.abs().amax((0, 1) if format.granularity == "tensor" else 1).float()
            scale = absmax / torch.full_like(absmax, 127)  # Division by a number may become a multiplication.
        codes = _codes_at(blocks, scale.float().view(-1))
    assert scale is not None
    return first_columns(codes.view(padded.shape), inner), scale.view(grid)


def integer_rows(x: Tensor, format: Format, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x `[M, K]`, in float or as codes already, as int8 codes and fp32 scales `[M]`."""
    if _vendor_finds_scales(format, x.dtype, scale is not None):
        rows: tuple[Tensor, Tensor] = torch.ops.npu.npu_dynamic_quant(x)
        return rows
    if scale is None or x.dtype != torch.int8:
        x, scale = quantize_int8(x, format, scale)
    return x, scale.view(-1).expand(x.shape[0]).contiguous()


def bfloat16_rows(x: Tensor, format: Format | None, scale: Tensor | None = None) -> Tensor:
    """x for a weight-only matmul, rounded through an int8 format if it has one."""
    if format is not None:
        if scale is None or x.dtype != torch.int8:
            x, scale = quantize_int8(x, format, scale)
        x = Quantized(format, x, scale).values()
    return x.bfloat16()


def is_float_or_int8(input_format: Format | None) -> bool:
    """The core rounds inputs of any other format, and then asks again without it."""
    return input_format is None or input_format.element == "int8"


class Int8Quantize(Kernel):
    name = "int8_quantize"
    op: Op = "quantize"

    def offers(self, problem: Problem) -> bool:
        return problem.format.element == "int8" and problem.format.granularity in ("channel", "tensor", "group")

    def why_not(self, problem: Problem) -> None:
        return None

    def precision(self, problem: Problem) -> Precision:
        return with_quantizer(Precision(), problem)

    def bind(self, problem: Problem) -> Run:
        return lambda x, scale: Packed(problem.encoding, problem.shape, quantize_int8(x, problem.format, scale))
