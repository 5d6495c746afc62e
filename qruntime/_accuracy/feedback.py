"""`Feedback`: how one value's rounding error is passed on to those that are rounded after it."""

from dataclasses import dataclass

import torch
from torch import Tensor

_STRIP = 64
_PROBES = 8
# Added to each mean square, as a share of their median, so that a dead channel still counts for something.
_DAMPING = 1e-3


def cholesky(matrix: Tensor) -> Tensor | None:
    """The lower factor, made on the matrix's device. None if the matrix is not positive definite."""
    if matrix.device.type not in ("cpu", "cuda"):
        return _cholesky_from_matmuls(matrix)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else factor


def _cholesky_from_matmuls(matrix: Tensor) -> Tensor | None:
    """An NPU sends `cholesky_ex` to the host. Its `cholesky` stops at 8192 columns, and aborts where it fails."""
    upper = torch.zeros_like(matrix)  # The factor's transpose, so that each step works on a contiguous row.
    for start in range(0, len(matrix), _STRIP):
        strip = slice(start, start + _STRIP)
        rows = torch.addmm(matrix[strip, start:], upper[:start, strip].T, upper[:start, start:], alpha=-1)
        for index, row in enumerate(rows):
            if index:
                row.addmv_(rows[:index].T, rows[:index, index], alpha=-1)
            row.div_(row[index].sqrt())
        upper[strip, start:] = rows.triu()
    return upper.T if (upper.diagonal() > 0).all() else None  # A pivot that is not positive leaves NaN.


def regularized(lower: Tensor, shrinkage: float) -> Tensor | None:
    """A symmetric, damped Hessian from the lower triangle of X.T @ X. None if that is all zeros.

    `shrinkage` is the share of the correlations that is treated as sampling noise and removed. The result is a positive
    semidefinite matrix plus a share of its diagonal, so even singular statistics have a Cholesky factor.
    """
    diagonal = lower.diagonal()
    if not diagonal.any():
        return None
    hessian = lower.tril(-1).mul_(1 - shrinkage)
    hessian = hessian + hessian.T
    hessian.diagonal().copy_(diagonal + _DAMPING * diagonal[diagonal > 0].median())
    return hessian


def falling_order(importance: Tensor, group: int | None = None) -> Tensor:
    """The most important first. The columns of a group stay together, and a partial group stays last."""
    if group is None:
        return importance.argsort(descending=True, stable=True)
    whole = len(importance) // group * group
    groups = importance[:whole].view(-1, group)
    starts = torch.arange(0, whole, group, device=importance.device)
    within = groups.argsort(dim=1, descending=True, stable=True) + starts[:, None]
    return torch.cat([within[falling_order(groups.sum(1))].flatten(), whole + falling_order(importance[whole:])])


@dataclass(frozen=True, eq=False)
class Feedback:
    """For B independent quadratic costs `e @ hessian @ e` of K errors. All but `order` is in that order.

    The cost is also the sum over k of `costs[k] * (e[k] + shares[k, :k] @ e[:k]) ** 2` (LDLQ; Chee et al., 2023).
    """

    order: Tensor  # [B, K]
    hessian: Tensor  # [B, K, K], scaled so that its largest entry is 1.
    shares: Tensor  # [B, K, K], zero from the diagonal on.
    costs: Tensor  # [B, K]

    @staticmethod
    def from_hessian(hessian: Tensor, order: Tensor) -> "Feedback | None":
        """For one symmetric matrix. None if rounding errors have made it indefinite."""
        hessian = hessian.index_select(0, order).index_select(1, order).div_(hessian.diagonal().max())
        deviation = hessian.diagonal().sqrt().flip(0)
        factor = cholesky(hessian.flip(0, 1).div_(deviation[:, None]).div_(deviation))
        if factor is None:
            return None
        pivots = factor.mul_(deviation[:, None]).diagonal().clone()
        shares = factor.div_(pivots).mT.flip(0, 1).tril_(-1).contiguous()
        return Feedback(order[None], hessian[None], shares[None], pivots.square().flip(0)[None])

    def amplification(self) -> float:
        """About how many times its plain rounding error the feedback gives a weight, in the root mean square."""
        noise = torch.randn(self.costs.shape[1], _PROBES, generator=torch.Generator().manual_seed(0), device="cpu")
        noise = noise.to(self.shares)
        errors = torch.linalg.solve_triangular(self.shares[0], noise, upper=False, unitriangular=True)
        return float(errors.norm() / noise.norm())

    @staticmethod
    def joined(each: list["Feedback"]) -> "Feedback":
        if len(each) == 1:
            return each[0]
        return Feedback(*map(torch.cat, zip(*(vars(feedback).values() for feedback in each), strict=True)))

    def correction(self, part: slice, errors: Tensor) -> Tensor:
        """What to add to the values in `part` to make up for the errors `[B, K, M]` of all before them."""
        passed_on = self.shares[:, part, : part.start] @ errors[:, : part.start]
        return torch.linalg.solve_triangular(self.shares[:, part, part], passed_on, upper=False, unitriangular=True)
