"""Move a weight so that it takes back part of the error that earlier layers left in the residual stream."""

import torch
from torch import Tensor

from qruntime._accuracy.feedback import cholesky, shrunk
from qruntime._accuracy.moments import Moments

# Of the least-squares step. A block's attention and its MLP are moved at once, and both see the same error.
_SHARE = 0.5


def steered(weight: Tensor, moments: Moments) -> Tensor:
    """The matrix `[N, K]` to round in place of `weight`."""
    if moments.drift is None or moments.products is None or (moment := shrunk(moments.products, 0)) is None:
        return weight
    moment.diagonal().mul_(1 + len(moment) / moments.rows)  # Few rows to a column could explain any drift.
    if (factor := cholesky(moment)) is None:
        return weight
    halfway = torch.linalg.solve_triangular(factor, moments.drift.T, upper=False)
    step = torch.linalg.solve_triangular(factor.T, halfway, upper=True).T
    return weight + _SHARE * step.masked_fill_(~weight.any(1, keepdim=True), 0)  # A pruned row stays zero.
