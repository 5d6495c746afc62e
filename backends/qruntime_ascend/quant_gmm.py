"""`quant_gmm`, which for 16-bit output is one call of `npu_grouped_matmul`."""

import torch
from torch import Tensor

from qruntime.backend import ACTIVATIONS, Kernel, Op, Precision, Problem, Run
from qruntime_ascend.grouped import Groups
from qruntime_ascend.limits import BFLOAT16, why_not_sizes

_ACT_TYPES = {None: 0, "relu": 1, "gelu_tanh": 2, "quick_gelu": 4, "silu": 5}


def _is_fused(problem: Problem) -> bool:
    """The vendor's int8 output takes no per-token scale or activation, and keeps only 11 bits of each scale."""
    return problem.shape[0] > 1 and problem.out_dtype != torch.int8


def _fused(
    problem: Problem, x: Tensor, w: Tensor, scale: Tensor, tokens: Tensor | None, bias: Tensor | None, groups: Groups
) -> Tensor:
    if tokens is None and problem.activation:  # An activation is documented only with per-token scales.
        tokens = scale.new_ones(x.shape[0])
    scale = scale.bfloat16() if problem.out_dtype == torch.bfloat16 else scale
    act_type = _ACT_TYPES[problem.activation]
    return groups.matmul(x, w, problem.out_dtype, act_type, scale=scale, per_token_scale=tokens, bias=bias)


def _from_sums(
    problem: Problem, x: Tensor, w: Tensor, scale: Tensor, tokens: Tensor | None, bias: Tensor | None, groups: Groups
) -> Tensor:
    if groups.is_single:
        bias = None if bias is None else bias[0]
        y: Tensor = torch.ops.npu.npu_quant_matmul(x, w[0], scale[0], bias=bias, output_dtype=torch.int32) * scale
    else:
        y = groups.matmul(x, w, torch.int32, bias=bias) * groups.for_each_row(scale)
    if tokens is not None:
        y = y * tokens.unsqueeze(1)
    if problem.activation:
        y = ACTIVATIONS[problem.activation](y)
    if problem.out_dtype == torch.int8:
        y = y.nan_to_num(0.0).clamp(-128, 127).round()
    return y.to(problem.out_dtype)


class NpuQuantGmm(Kernel):
    name = "quant_gmm"
    op: Op = "quant_gmm"

    def why_not(self, problem: Problem) -> str | None:
        experts, inner, columns = problem.shape
        return why_not_sizes(experts, columns, inner)

    def precision(self, problem: Problem) -> Precision:
        return BFLOAT16 if _is_fused(problem) and problem.out_dtype == torch.bfloat16 else Precision()

    def bind(self, problem: Problem) -> Run:
        matmul = _fused if _is_fused(problem) else _from_sums

        def run(
            x: Tensor, w: Tensor, scale: Tensor, tokens: Tensor | None, bias: Tensor | None, group_list: Tensor
        ) -> Tensor:
            groups = Groups.clamped(group_list, problem.group_list_type, x.shape[0])
            return groups.clear_unwritten(matmul(problem, x, w, scale, tokens, bias, groups))

        return run
