"""Statistics of a matrix's inputs, and of the gradients at its outputs."""

import copy

import torch
from torch import Tensor

_STRIP = 192
# A language model has a few tokens whose inputs are thousands of times the usual size, and would dominate every sum.
# So a row's squared norm is clipped at this many times the median's.
_MAX_ENERGY = 16


def _clip_factors(x: Tensor, max_energy: float = _MAX_ENERGY) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    usual = norms.where(norms > 0, torch.nan).nanmedian()
    return (max_energy**0.5 * usual / norms).nan_to_num_(1.0).clamp_(max=1)


def clip_outlier_rows(x: Tensor, max_energy: float = _MAX_ENERGY) -> Tensor:
    """The rows, with the few that are far larger than the rest scaled down."""
    return x * _clip_factors(x, max_energy)


class InputStats:
    """Sums over the rows `[K]` that one matrix was multiplied with."""

    def __init__(self) -> None:
        self.rows = 0
        self.extent: Tensor | None = None  # [2, K]: how far each column reaches below zero, and above it.
        self.squares: Tensor | None = None  # [K]
        self.sequences = 0
        self.first_tokens: Tensor | None = None  # [K]: the sum of each sequence's first row.
        # The rest are of rows whose outliers are clipped.
        self.clipped_squares: Tensor | None = None  # [K]
        self.sums: Tensor | None = None  # [K]
        self.hessian: Tensor | None = None  # [K, K]: X.T @ X, of which only the lower triangle counts.
        self.residual_error: Tensor | None = None  # [N, K]: E.T @ X, for the error E in the residual stream.

    @property
    def absmax(self) -> Tensor | None:
        return None if self.extent is None else self.extent.amax(0)

    @staticmethod
    def of(x: Tensor, with_hessian: bool) -> "InputStats":
        stats, rows = InputStats(), clip_outlier_rows(x)
        stats.rows, stats.squares = len(x), x.square().sum(0)
        stats.extent = torch.stack([-x.amin(0), x.amax(0)]).clamp_(min=0)
        stats.sums, stats.clipped_squares = rows.sum(0), rows.square().sum(0)
        stats.hessian = _lower_hessian(rows) if with_hessian else None
        return stats

    def add_first_tokens(self, rows: Tensor) -> None:
        self.sequences += len(rows)
        self.first_tokens = rows.sum(0) if self.first_tokens is None else self.first_tokens + rows.sum(0)

    def add_residual_error(self, x: Tensor, error: Tensor) -> None:
        x = x * _clip_factors(x).square()
        self.residual_error = error.T @ x if self.residual_error is None else self.residual_error.addmm_(error.T, x)

    def add(self, other: "InputStats") -> None:
        """Take in the rows of another, which stays as it is."""
        self.rows += other.rows
        for name in ("extent", "sums", "squares", "clipped_squares", "hessian"):
            own, new, join = getattr(self, name), getattr(other, name), torch.maximum if name == "extent" else torch.add
            if new is not None:
                setattr(self, name, new.clone() if own is None else join(own, new, out=own))

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        assert self.sums is not None and self.clipped_squares is not None
        mean = self.sums / self.rows
        return mean, (self.clipped_squares / self.rows - mean.square()).clamp_(min=0)

    def scaled(self, factors: Tensor) -> "InputStats":
        """Those of the rows times positive factors `[K]`."""
        result = copy.copy(self)
        powers = {"extent": 1, "sums": 1, "first_tokens": 1, "residual_error": 1, "squares": 2, "clipped_squares": 2}
        for name, power in powers.items():
            if (own := getattr(self, name)) is not None:
                setattr(result, name, own * factors**power)
        if self.hessian is not None:
            result.hessian = (self.hessian * factors).mul_(factors[:, None])
        return result


class OutputHessian:
    """G.T @ G for the gradients G at a matrix's outputs, as the blocks along its diagonal."""

    def __init__(self, block: int) -> None:
        self.block, self.rows = block, 0
        self.blocks: Tensor | None = None  # [N / block, block, block]

    def add(self, _: Tensor, gradients: Tensor) -> None:
        """Gradients vary in size far more than inputs do, so each row counts by its norm, and not by the square."""
        gradients = clip_outlier_rows(gradients, 100)
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        self.rows += int(norms.count_nonzero())
        rows = (gradients * norms.rsqrt().nan_to_num_(0.0, 0.0)).unflatten(1, (-1, self.block)).transpose(0, 1)
        self.blocks = rows.mT @ rows if self.blocks is None else self.blocks.baddbmm_(rows.mT, rows)


def _lower_hessian(x: Tensor) -> Tensor:
    """`x.T @ x` in strips that stop at the diagonal, which saves nearly half of the work."""
    hessian = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], _STRIP):
        end = start + _STRIP
        hessian[start:end, :end] = x[:, start:end].T @ x[:, :end]
    return hessian
