"""The quantizers, which round as CANN's kernels do."""

import torch

from tests.ascend.vendor_models.rules import (
    BF16,
    DTYPES,
    F16,
    F32,
    I8,
    I32,
    JUNK,
    model,
    need,
    need_operand,
)


def _in_general(x, absmax):
    factor = torch.full_like(absmax, 127) / absmax
    return (x * factor).round(), 1 / factor


def _in_many_rows(x, absmax):
    return _in_general(x, absmax)[0], absmax * (1 / 127)


def by_division(x, absmax):
    """On the 950, and in the fused SwiGLU of int8 sums."""
    scale = absmax * (1 / 127)
    return (x / scale).round(), scale


def after_int4_swiglu(x, absmax):
    """Rounds twice, first to fp16."""
    scale = absmax / 127
    return (x * (1 / scale)).half().float().round(), scale


def in_routing(x, absmax):
    """Long rows are truncated to fp16, and then rounded with ties away from zero. Short ones have ties go to even."""
    scale = absmax / 127
    truncated = ((x / scale).view(I32) & -(1 << 13)).view(F32)  # fp16 has 13 bits fewer.
    return (truncated + 0.5 * truncated.sign()).trunc(), scale


# `npu_dynamic_quant` has a kernel for each chip and kind of shape. None of them follows qruntime's rule to the bit.
DYNAMIC_QUANT_KERNELS = (_in_general, _in_many_rows, by_division)
dynamic_quant_kernel = _in_general


def quantize_rows(x, kernel):
    """Nothing is promised of the codes where the quotient is NaN, as in a row of zeros."""
    codes, scale = kernel(x.float(), x.float().abs().amax(-1, keepdim=True))
    return codes.clamp(-128, 127).nan_to_num(JUNK).to(I8), scale.squeeze(-1)


@model
def npu_dynamic_quant(x):
    need(x.dtype in (F16, BF16), f"x cannot be {x.dtype}")
    need(x.dim() >= 2 and x.numel(), "x needs two axes, and values")
    return quantize_rows(x, dynamic_quant_kernel)


@model
def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    need(div_mode and zero_points is None and DTYPES[dtype] == torch.qint8, "only x / scales to qint8 is modelled")
    need(x.dtype in (F16, BF16, F32), f"x cannot be {x.dtype}")
    need_operand("scales", scales, (BF16,) if x.dtype == BF16 else (F32,), (1,), (x.shape[axis],))
    quotient = (x.float().movedim(axis, -1) / scales).movedim(-1, axis)
    return quotient.round().clamp(-128, 127).nan_to_num(JUNK).to(I8).contiguous()
