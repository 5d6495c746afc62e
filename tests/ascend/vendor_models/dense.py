"""The matmuls of one matrix."""

import torch

from tests.ascend.vendor_models.rules import (
    BF16,
    BIAS_DTYPES,
    DTYPES,
    F16,
    F32,
    I8,
    I32,
    is_950,
    is_nz,
    is_transposed,
    model,
    need,
    need_operand,
    weight_values,
)


def integer_sums(x, weight, bias):
    return (x.double() @ weight.double()).long().add(0 if bias is None else bias).to(I32)


def antiquant_matmul(x, codes, scale, offset, bias, group):
    """The weight is rounded to x's dtype at each step, which is the coarsest reading of the formula."""
    inner, columns = codes.shape
    rows = torch.arange(inner) // (group or inner)
    weight = codes.to(x.dtype) + (0 if offset is None else offset.view(-1, columns)[rows])
    return x.float() @ (weight * scale.view(-1, columns)[rows]).float() + (0 if bias is None else bias)


@model
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=1):
    need(x1.dtype == x2.dtype == I8, "x1 and x2 must be int8")
    weight, dtype = weight_values(x1, x2, 2), DTYPES[output_dtype]
    rows, columns = len(x1), weight.shape[1]
    need(dtype in (BF16, F16, I32), f"{dtype} output is not modelled, or not offered")
    need(dtype != F16 or pertoken_scale is not None, "in graph mode, fp16 output needs per-token or encoded scales")
    need(dtype != I32 or pertoken_scale is None, "int32 output takes no per-token scale")
    need_operand("scale", scale, (F32,) if dtype == F16 else (F32, BF16), (1,), (columns,))
    need_operand("pertoken_scale", pertoken_scale, (F32,), (rows,), optional=True)
    need_operand("bias", bias, (I32,) if dtype == I32 else (I32, F32, dtype), (columns,), optional=True)
    is_late = bias is not None and bias.dtype != I32
    sums = integer_sums(x1, weight, None if is_late else bias)
    if dtype == I32:
        return sums
    y = sums.float() * scale.float() * (1 if pertoken_scale is None else pertoken_scale.unsqueeze(1))
    return (y + bias if is_late else y).to(dtype)


def _as_read(grid, weight):
    """2-D scales are taken to lie in memory as the weight does. Only the 950 checks that of a transposed weight."""
    if grid is None or grid.dim() == 1:
        return grid
    if not is_transposed(weight):
        need(grid.is_contiguous(), "scales and offsets must be contiguous if the weight is")
        return grid
    need(is_transposed(grid) or not is_950(), "scales and offsets must be transposed if the weight is")
    return grid.as_strided(grid.shape, (1, len(grid))).contiguous()


@model
def npu_weight_quant_batchmatmul(
    x, weight, scale, offset=None, quant_scale=None, quant_offset=None, bias=None, group=0
):
    need(quant_scale is None and quant_offset is None, "int8 output is not modelled")
    need(x.dtype in (F16, BF16) and weight.dtype in (I8, I32), f"cannot multiply {x.dtype} by {weight.dtype}")
    codes = weight_values(x, weight, 2)
    inner, columns = codes.shape
    need(group == 0 or (group % 32 == 0 and 32 <= group < inner), f"the group size cannot be {group}")
    need(not (group and is_nz(weight)), "int8 with groups cannot be NZ")
    scale, offset = _as_read(scale, weight), _as_read(offset, weight)
    shapes = [(-(-inner // group), columns)] if group else [(columns,), (1, columns)]
    need_operand("antiquant_scale", scale, (x.dtype,), *shapes)
    need_operand("antiquant_offset", offset, (x.dtype,), tuple(scale.shape), optional=True)
    need_operand("bias", bias, (BIAS_DTYPES[x.dtype],), (columns,), (1, columns), optional=True)
    return antiquant_matmul(x, codes, scale, offset, bias, group).to(x.dtype)
