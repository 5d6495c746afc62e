"""What is known of a matrix's inputs, and of how much its outputs matter."""

import copy

import torch
from torch import Tensor

_STRIP = 192
# A language model has a few tokens whose inputs are thousands of times the usual size, and would drown all the others.
# So no row counts for more than this many times the median's energy.
_LOUDEST = 16


def _taming(x: Tensor, loudest: float = _LOUDEST) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    usual = norms.where(norms > 0, torch.nan).nanmedian()
    return (loudest**0.5 * usual / norms).nan_to_num_(1.0).clamp_(max=1)


def tamed(x: Tensor, loudest: float = _LOUDEST) -> Tensor:
    """The rows, with the few that are far larger than the rest scaled down."""
    return x * _taming(x, loudest)


class Moments:
    """Sums over the rows `[K]` that one matrix was multiplied with."""

    def __init__(self) -> None:
        self.rows = 0
        self.absmax: Tensor | None = None  # [K]
        self.squares: Tensor | None = None  # [K]
        self.sequences = 0
        self.firsts: Tensor | None = None  # [K]: the sum of each sequence's first row.
        # The rest are of `tamed` rows.
        self.usual_squares: Tensor | None = None  # [K]
        self.sums: Tensor | None = None  # [K]
        self.products: Tensor | None = None  # [K, K], of which only the lower triangle counts.
        self.drift: Tensor | None = None  # [N, K]: products with what the residual stream lacks of the float model's.

    @staticmethod
    def of(x: Tensor, with_products: bool) -> "Moments":
        moments, rows = Moments(), tamed(x)
        moments.rows, moments.absmax, moments.squares = len(x), x.abs().amax(0), x.square().sum(0)
        moments.sums, moments.usual_squares = rows.sum(0), rows.square().sum(0)
        moments.products = _lower_products(rows) if with_products else None
        return moments

    def add_firsts(self, rows: Tensor) -> None:
        self.sequences += len(rows)
        self.firsts = rows.sum(0) if self.firsts is None else self.firsts + rows.sum(0)

    def add_drift(self, x: Tensor, lacking: Tensor) -> None:
        x = x * _taming(x).square()
        self.drift = lacking.T @ x if self.drift is None else self.drift.addmm_(lacking.T, x)

    def add(self, other: "Moments") -> None:
        """Take in the rows of another, which stays as it is."""
        self.rows += other.rows
        for name in ("absmax", "sums", "squares", "usual_squares", "products"):
            own, new, join = getattr(self, name), getattr(other, name), torch.maximum if name == "absmax" else torch.add
            if new is not None:
                setattr(self, name, new.clone() if own is None else join(own, new, out=own))

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        assert self.sums is not None and self.usual_squares is not None
        mean = self.sums / self.rows
        return mean, (self.usual_squares / self.rows - mean.square()).clamp_(min=0)

    def scaled(self, factors: Tensor) -> "Moments":
        """Those of the rows times positive factors `[K]`."""
        result = copy.copy(self)
        powers = {"absmax": 1, "sums": 1, "firsts": 1, "drift": 1, "squares": 2, "usual_squares": 2}
        for name, power in powers.items():
            if (own := getattr(self, name)) is not None:
                setattr(result, name, own * factors**power)
        if self.products is not None:
            result.products = (self.products * factors).mul_(factors[:, None])
        return result


class OutputMoments:
    """Sums of products of the gradients `[N]` at a matrix's outputs, within blocks of neighbouring outputs."""

    def __init__(self, block: int) -> None:
        self.block, self.rows = block, 0
        self.products: Tensor | None = None  # [N / block, block, block]

    def add(self, gradients: Tensor) -> None:
        """Their sizes vary far more than inputs' do, so each row counts by its norm, and not by the square."""
        gradients = tamed(gradients, 100)
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        self.rows += int(norms.count_nonzero())
        blocks = (gradients * norms.rsqrt().nan_to_num_(0.0, 0.0)).unflatten(1, (-1, self.block)).transpose(0, 1)
        self.products = blocks.mT @ blocks if self.products is None else self.products.baddbmm_(blocks.mT, blocks)


def _lower_products(x: Tensor) -> Tensor:
    """`x.T @ x` in strips that stop at the diagonal, which saves nearly half of the work."""
    products = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], _STRIP):
        end = start + _STRIP
        products[start:end, :end] = x[:, start:end].T @ x[:, :end]
    return products
