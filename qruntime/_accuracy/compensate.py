"""Error compensation: round one column at a time, and let the other columns make up for its error.

The first sweep is GPTQ (Frantar et al., 2022), in the form that needs a single Cholesky factor (LDLQ; Chee et al.,
2023). Later sweeps round each column again, now knowing the errors of all the others. Columns go in order of
importance, but every group's scale is fixed first, so the result needs no permutation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._accuracy.grid import Grid, reciprocal, snap_

# Errors reach the columns of their own batch one by one, and all other columns in one product.
_BATCH = 64
_LATER_SWEEPS = 2
# Added to each input's mean square, as a share of their median, so that a dead channel still counts for something.
_DAMPING = 1e-3


def _cholesky(matrix: Tensor) -> Tensor | None:
    """The lower factor, made on the matrix's device. None if the matrix is not positive definite."""
    if matrix.device.type not in ("cpu", "cuda"):
        return _cholesky_from_products(matrix)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else factor


def _cholesky_from_products(matrix: Tensor) -> Tensor | None:
    """An NPU sends `cholesky_ex` to the host. Its `cholesky` stops at 8192 columns, and aborts where it fails."""
    upper = torch.zeros_like(matrix)  # The factor's transpose, so that each step works on a contiguous row.
    for start in range(0, len(matrix), _BATCH):
        batch = slice(start, start + _BATCH)
        rows = torch.addmm(matrix[batch, start:], upper[:start, batch].T, upper[:start, start:], alpha=-1)
        for index, row in enumerate(rows):
            if index:
                row.addmv_(rows[:index].T, rows[:index, index], alpha=-1)
            row.div_(row[index].sqrt())
        upper[batch, start:] = rows.triu()
    return upper.T if (upper.diagonal() > 0).all() else None  # A pivot that is not positive leaves NaN.


@dataclass(frozen=True, eq=False)
class Feedback:
    """How errors are passed on, for inputs with a given second moment. Column k takes on `shares[k, j]` of j's."""

    order: Tensor  # [K]: the columns, most important first.
    first_shares: Tensor  # [K, K] in that order, for the first sweep: zero from the diagonal on.
    later_shares: Tensor  # Likewise, with zeros on the diagonal only.
    importance: Tensor  # [K], in the weight's order: the cost of an error that is left after compensating.

    @staticmethod
    def from_moment(moment: Tensor, shrinkage: float, certain: Tensor | None = None) -> "Feedback | None":
        """Reads the lower triangle. None if no input was ever active, or if rounding has spoilt the matrix.

        `shrinkage` is the share of the correlations that is put down to chance. What is left is a positive
        semidefinite matrix plus a share of its diagonal, so even singular statistics have a Cholesky factor.
        `certain` is one more row of input, whose correlations are kept whole.
        """
        diagonal = moment.diagonal()
        if not diagonal.any():
            return None
        diagonal = diagonal + _DAMPING * diagonal[diagonal > 0].median()
        moment = moment.tril(-1).mul_(1 - shrinkage)
        moment = moment + moment.T
        moment.diagonal().copy_(diagonal)
        if certain is not None:
            moment.addr_(certain, certain)
        rising = moment.diagonal().argsort(stable=True)
        deviation = moment.diagonal()[rising].sqrt()
        correlation = moment.index_select(0, rising).index_select(1, rising).div_(deviation[:, None]).div_(deviation)
        del moment
        factor = _cholesky(correlation)
        if factor is None:
            return None
        pivots = factor.mul_(deviation[:, None]).diagonal().clone()
        return Feedback(
            rising.flip(0),
            factor.div_(pivots).mT.flip(0, 1).tril(-1).contiguous(),
            correlation.mul_(deviation).div_(deviation[:, None]).fill_diagonal_(0).flip(0, 1),
            torch.empty_like(pivots).index_copy_(0, rising, pivots.square()),
        )


def compensated_levels(weight: Tensor, grid: Grid, feedback: Feedback) -> Tensor:
    """The levels for an fp32 matrix `[N, K]`. Below, everything is `[K, N]`, with the columns in their new order."""
    format, order = grid.format, feedback.order
    steps, offsets = grid.per_group(weight.shape)
    inverses, groups = reciprocal(steps), order // (format.group_size or len(order))
    exact = weight.T.contiguous().index_select(0, order).sub_(offsets[groups])
    errors, levels = torch.zeros_like(exact), torch.empty_like(exact)
    for sweep, shares in enumerate([feedback.first_shares] + [feedback.later_shares] * _LATER_SWEEPS):
        for start in range(0, len(order), _BATCH):
            batch, known = slice(start, start + _BATCH), slice(None if sweep else start)
            own, near = errors[batch], shares[batch, batch]
            wanted = torch.addmm(exact[batch], shares[batch, known], errors[known]).addmm_(near, own, alpha=-1)
            columns, rows = own.T, (wanted, own, exact[batch], near, steps[groups[batch]], inverses[groups[batch]])
            for level, error, value, share, step, inverse in zip(*rows, strict=True):
                snap_(level.addmv_(columns, share).mul_(inverse), format)
                torch.addcmul(value, level, step, value=-1, out=error)
            levels.index_copy_(0, order[batch], wanted)
    return levels.T
