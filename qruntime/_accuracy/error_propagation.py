"""Correct a weight so that it cancels part of the error that earlier layers left in the residual stream.

This is the idea of QEP (Arai and Ichikawa, 2025) and GPTAQ (Li et al., 2025).
"""

import torch
from torch import Tensor

from qruntime._accuracy.feedback import cholesky, regularized
from qruntime._accuracy.statistics import InputStats

# Of the least-squares step. A block's attention and its MLP are moved at once, and both see the same error.
_SHARE = 0.5
# A column moves by at most this share of its norm, even if its input was so small that the fit asks for more.
_MAX_MOVE = 0.25


def corrected_weight(weight: Tensor, stats: InputStats) -> Tensor:
    """The matrix `[N, K]` to round in place of `weight`."""
    if stats.residual_error is None or stats.hessian is None or (hessian := regularized(stats.hessian, 0)) is None:
        return weight
    hessian.diagonal().mul_(1 + len(hessian) / stats.rows)  # Few rows to a column could fit any error.
    if (factor := cholesky(hessian)) is None:
        return weight
    halfway = torch.linalg.solve_triangular(factor, stats.residual_error.T, upper=False)
    step = torch.linalg.solve_triangular(factor.T, halfway, upper=True).T
    step.mul_(_SHARE).masked_fill_(~weight.any(1, keepdim=True), 0)  # A pruned row stays zero.
    return weight + step * (_MAX_MOVE * weight.float().norm(dim=0) / step.norm(dim=0)).nan_to_num_(0.0).clamp_(max=1)
