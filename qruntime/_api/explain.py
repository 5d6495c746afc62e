"""`explain`: which kernel a call would run, without running it."""

import torch
from torch import Tensor

from qruntime._api.operands import autocast_input, check_input, input_operand, weight_operand
from qruntime._api.transformed import moved_input
from qruntime._dispatch.selection import Explanation, describe
from qruntime._ops.checks import check_is_tensor
from qruntime._ops.matmuls import matmul_problem
from qruntime._quant.format import Format


def explain(
    x: Tensor,
    w: Tensor,
    scale: Tensor | float | None = None,
    *,
    input_format: Format | str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Explanation:
    """Name the backend and kernel for `linear`, or for `grouped_gemm` if w is a stack, and say why others declined."""
    check_is_tensor("x", x)
    check_is_tensor("the weight", w)
    x, grouped = autocast_input(x), w.dim() == 3
    packed, transform = weight_operand(w, scale, "E, N, K" if grouped else "N, K")
    check_input(x, packed)
    dtype, ends = x.dtype if out_dtype is None else out_dtype, None
    if grouped and transform:
        ends = torch.zeros(packed.shape[0], dtype=torch.int64, device=x.device)
    operand = input_operand(
        moved_input(transform, x, ends), None if input_format is None else Format.parse(input_format), input_scale
    )
    rest = (operand.format_name, operand.scale, dtype, 0 if grouped else None)
    return describe(matmul_problem(operand.rows, packed, None, *rest), len(operand.rows))
