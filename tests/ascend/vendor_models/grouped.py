"""The grouped matmuls, and SwiGLU alone and fused."""

import itertools

import torch
import torch.nn.functional as F

from tests.ascend.vendor_models import rules
from tests.ascend.vendor_models.dense import antiquant_matmul, integer_sums
from tests.ascend.vendor_models.quantizers import after_int4_swiglu, by_division, quantize_rows
from tests.ascend.vendor_models.rules import (
    BF16,
    BIAS_DTYPES,
    DTYPES,
    F16,
    F32,
    I8,
    I32,
    I64,
    is_950,
    is_nz,
    model,
    need,
    need_operand,
    unwritten,
    weight_values,
)

_ACTIVATIONS = {
    0: lambda y: y,
    1: F.relu,
    2: lambda y: F.gelu(y, approximate="tanh"),
    4: lambda y: y * torch.sigmoid(1.702 * y),
    5: F.silu,
}


def _grouped_int8(x, weight, dtype, act_type, bias=None, scale=None, per_token_scale=None):
    experts, _, columns = weight.shape
    need(dtype in (BF16, F16, I32), f"{dtype} output is not modelled, or not offered")
    need(act_type in _ACTIVATIONS, f"act_type cannot be {act_type}")
    need(not act_type or per_token_scale is not None, "an activation needs per-token scales")
    need_operand("bias", bias, (I32,), (experts, columns), optional=True)
    if dtype == I32:
        need(scale is None and per_token_scale is None, "int32 output takes no scales")
    else:
        need_operand("scale", scale, (BF16 if dtype == BF16 else F32,), (experts, columns))
        need_operand("per_token_scale", per_token_scale, (F32,), (len(x),), optional=True)

    def matmul(expert, rows):
        sums = integer_sums(x[rows], weight[expert], None if bias is None else bias[expert])
        if dtype == I32:
            return sums
        y = sums.float() * scale[expert].float() * (1 if per_token_scale is None else per_token_scale[rows, None])
        return _ACTIVATIONS[act_type](y)

    return matmul


def _grouped_int4(x, codes, bias=None, scale=None, per_token_scale=None):
    """x is cut into two nibbles. Each one's sums are scaled, and added up over the groups, in fp16."""
    experts, inner, columns = codes.shape
    need(not is_950(), "the 950 has no int8 by int4")
    need(inner % 64 == 0 and inner <= 18432, "K must be a multiple of 64, and at most 18432")
    need_operand("scale", scale, (I64,), (experts, 1, columns), (experts, inner / 256, columns))
    need_operand("bias", bias, (F32,), (experts, columns))
    need_operand("per_token_scale", per_token_scale, (F32,), (len(x),))
    need(not (scale >> 32).any(), "the high half of a scale holds an offset and flags")
    scale, groups = (scale.int() & -(1 << 13)).view(F32), scale.shape[1]

    def half_sums(nibbles, expert):
        total = torch.zeros(len(nibbles), columns, dtype=F16)
        for part, matrix, factor in zip(
            nibbles.chunk(groups, 1), codes[expert].chunk(groups), scale[expert], strict=True
        ):
            total += (integer_sums(part, matrix, None) * factor).half()
        return total.float()

    def matmul(expert, rows):
        high, low = half_sums(x[rows] >> 4, expert), half_sums((x[rows] & 15) - 8, expert)
        return (16 * high + low + bias[expert]) * per_token_scale[rows, None]

    return matmul


def _grouped_antiquant(x, codes, is_int4, bias=None, antiquant_scale=None, antiquant_offset=None):
    experts, inner, columns = codes.shape
    need(antiquant_scale is not None, "antiquant_scale is required")
    groups = antiquant_scale.shape[1] if antiquant_scale.dim() == 3 else 0
    need(not groups or (is_int4 and inner % groups == 0), "only int4 has groups, and they must divide K")
    need(not (groups and is_950()) or inner // groups in (32, 64, 128, 256), "the 950 has no groups of this size")
    shape = (experts, groups, columns) if groups else (experts, columns)
    need_operand("antiquant_scale", antiquant_scale, (x.dtype,), shape)
    need_operand("antiquant_offset", antiquant_offset, (x.dtype,), shape)
    need(not groups or not antiquant_offset.any(), "asymmetric int4 is per channel only")
    need_operand("bias", bias, (BIAS_DTYPES[x.dtype],), (experts, columns), optional=True)

    def matmul(expert, rows):
        operands = (antiquant_scale[expert], antiquant_offset[expert], None if bias is None else bias[expert])
        return antiquant_matmul(x[rows], codes[expert], *operands, groups and inner // groups)

    return matmul


def _by_group(matmul, shape, dtype, group_list, group_list_type, experts):
    need(2 <= experts <= 1024, "there must be from 2 to 1024 groups")
    need_operand("group_list", group_list, (I64,), (experts,))
    need(group_list_type in (0, 1), f"group_list_type {group_list_type} is not modelled")
    ends = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    need(ends == sorted(ends) and ends[-1] <= shape[0], "group_list is negative, decreases or passes M")
    y = unwritten(shape, dtype)
    for expert, (start, end) in enumerate(itertools.pairwise(ends)):
        if start < end:
            y[start:end] = matmul(expert, slice(start, end))
    return y


@model
def npu_grouped_matmul(
    xs, weights, *, group_list, split_item=0, group_type=None, group_list_type=0, act_type=0, output_dtype=None, **lists
):
    need(split_item in (2, 3) and group_type == 0, "only one output, grouped by rows, is modelled")
    need(all(len(tensors) == 1 for tensors in (xs, weights, *lists.values())), "each list must hold one tensor")
    x, weight, operands = xs[0], weights[0], {name: tensors[0] for name, tensors in lists.items()}
    codes, dtype = weight_values(x, weight, 3), x.dtype if output_dtype is None else DTYPES[output_dtype]
    if x.dtype == I8 and weight.dtype == I32:
        need(dtype in (BF16, F16) and not act_type, "int8 by int4 gives 16-bit floats, with no activation")
        matmul, group_list_type = _grouped_int4(x, codes, **operands), 1  # It reads counts, whatever it is told.
    elif x.dtype == I8:
        matmul = _grouped_int8(x, codes, dtype, act_type, **operands)
    else:
        need(x.dtype in (F16, BF16) and dtype == x.dtype, f"{x.dtype} input cannot give {dtype}")
        need(not is_nz(weight), "an integer weight with float inputs cannot be NZ")
        need(not act_type, "only int8 by int8 takes an activation")
        if weight.dtype in (I8, I32):
            matmul = _grouped_antiquant(x, codes, weight.dtype == I32, **operands)
        else:
            need(weight.dtype == x.dtype and not operands, "a float weight has x's dtype, and no scales")
            matmul = lambda expert, rows: x[rows].float() @ weight[expert].float()  # noqa: E731
    return [_by_group(matmul, (len(x), codes.shape[2]), dtype, group_list, group_list_type, len(codes))]


def _swiglu(y):
    gate, up = y.float().chunk(2, -1)
    return F.silu(gate) * up


@model
def npu_swiglu(x):
    need(x.dtype in (F16, BF16, F32) and x.shape[-1] % 2 == 0, "x must be float, with an even last size")
    return _swiglu(x).to(x.dtype)


@model
def npu_dequant_swiglu_quant(x, *, weight_scale, activation_scale, group_index, activate_left=False, quant_mode=0):
    need(activate_left and quant_mode == 1, "only a gate on the left, and dynamic scales, are modelled")
    rows, columns = x.shape
    need_operand("x", x, (I32,), (rows, columns))
    need(columns % 128 == 0 and columns <= 2 * 10496, "half of N must be a multiple of 64, and at most 10496")
    need_operand("weight_scale", weight_scale, (F32,), (len(group_index), columns))
    need_operand("activation_scale", activation_scale, (F32,), (rows,), (rows, 1))

    def scaled(expert, rows):
        return x[rows].float() * weight_scale[expert] * activation_scale.view(-1, 1)[rows]

    return quantize_rows(_swiglu(_by_group(scaled, x.shape, F32, group_index, 1, len(group_index))), by_division)


@model
def npu_grouped_matmul_swiglu_quant_v2(
    x,
    weights,
    scales,
    x_scale,
    group_list,
    *,
    weight_assist_matrix=None,
    dequant_mode=0,
    dequant_dtype=6,
    group_list_type=0,
):
    (weight,), (scale,) = weights, scales
    codes = weight_values(x, weight, 3)
    experts, _, columns = codes.shape
    need(x.dtype == I8 and weight.is_contiguous(), "only int8 inputs, and a weight [E, K, N], are modelled")
    need(columns % 64 == 0 and columns <= 10240, "N must be a multiple of 64, and at most 10240")
    need(scale.dim() == 2 + dequant_mode, "dequant_mode is 0 for scales by channel, and 1 for scales by group")
    need(not is_950() or DTYPES.get(dequant_dtype) == F32, "the 950 reads dequant_dtype as a dtype, and 0 is uint8")
    if weight.dtype == I32:
        need(rules.release != "7.3.0", "7.3.0 always calls the entry for NZ weights")
        need(rules.release != "26.0", "26.0 takes N from the last axis of the words, so the result is too narrow")
        (assist,) = weight_assist_matrix
        matmul, kernel = _grouped_int4(x, codes, assist, scale.view(experts, -1, columns), x_scale), after_int4_swiglu
    else:
        need(is_nz(weight) != is_950(), "an int8 weight must be NZ on A2, and ND on the 950")
        need(weight_assist_matrix is None, "an int8 weight has no assist matrix")
        matmul, kernel = _grouped_int8(x, codes, F16, 0, scale=scale, per_token_scale=x_scale), by_division
    y = _by_group(matmul, (len(x), columns), F32, group_list, group_list_type, experts)
    return quantize_rows(_swiglu(y), kernel)
