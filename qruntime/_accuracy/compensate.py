"""Error compensation: round one column at a time, and let the columns still to come make up for its error.

This is GPTQ (Frantar et al., 2022) in the form that needs a single Cholesky factor (LDLQ; Chee et al., 2023).
Columns go in order of importance, but every group's scale is fixed first, so the result needs no permutation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._accuracy.grid import Grid, reciprocal, snap_

# Errors reach the columns of their own batch one by one, and all later columns in one product.
_BATCH = 64
_DAMPING = 1e-3


@dataclass(frozen=True, eq=False)
class Feedback:
    """How the errors of earlier columns are passed on, for inputs with a given second moment."""

    order: Tensor  # [K]: the columns, most important first.
    shares: Tensor  # [K, K], in that order: column k takes on shares[k, j] of the error of each column j < k.
    importance: Tensor  # [K], in the weight's order: the cost of an error that is left after compensating.

    @staticmethod
    def from_moment(moment: Tensor, shrinkage: float) -> "Feedback | None":
        """Reads the lower triangle. None if no input was ever active, or if rounding has spoilt the matrix.

        `shrinkage` is the share of the correlations that is put down to chance. What is left is a positive
        semidefinite matrix plus a share of its diagonal, so even singular statistics have a Cholesky factor.
        """
        diagonal = moment.diagonal()
        active = diagonal[diagonal > 0]
        if len(active) == 0:
            return None
        diagonal = diagonal + _DAMPING * active.median()
        rising = diagonal.argsort(stable=True)
        deviation = diagonal[rising].sqrt()
        correlation = moment.tril(-1)
        correlation = (correlation + correlation.T).index_select(0, rising).index_select(1, rising)
        correlation.mul_((1 - shrinkage) / deviation[:, None]).div_(deviation).fill_diagonal_(1)
        factor, failed = torch.linalg.cholesky_ex(correlation)
        if failed:
            return None
        factor *= deviation[:, None]
        pivots = factor.diagonal().clone()
        importance = torch.empty_like(pivots).index_copy_(0, rising, pivots.square())
        return Feedback(rising.flip(0), factor.div_(pivots).mT.flip(0, 1).contiguous(), importance)


def compensated_levels(weight: Tensor, grid: Grid, feedback: Feedback) -> Tensor:
    """The levels for an fp32 matrix `[N, K]`. Below, everything is `[K, N]`, with the columns in their new order."""
    format, order, shares = grid.format, feedback.order, feedback.shares
    steps, offsets = grid.per_group(weight.shape)
    inverses = reciprocal(steps)
    groups = order // (format.group_size or len(order))
    errors = weight.T.contiguous().index_select(0, order)  # A column's weights, until it is rounded.
    levels = torch.empty_like(errors)
    for start in range(0, len(order), _BATCH):
        batch = slice(start, start + _BATCH)
        own, step, inverse = errors[batch], steps[groups[batch]], inverses[groups[batch]]
        own -= offsets[groups[batch]]
        wanted = torch.addmm(own, shares[batch, :start], errors[:start])
        # A row of shares is zero from its own column on, so columns that are not yet rounded add nothing.
        columns, rounded = own.T, shares[batch, batch].tril(-1)
        for level, error, share, up, down in zip(wanted, own, rounded, step, inverse, strict=True):
            snap_(level.addmv_(columns, share).mul_(down), format)
            error.addcmul_(level, up, value=-1)
        levels.index_copy_(0, order[batch], wanted)
    return levels.T
