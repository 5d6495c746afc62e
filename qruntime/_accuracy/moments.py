"""`Moments`: what is known of a matrix's inputs."""

import torch
from torch import Tensor

_STRIP = 192


class Moments:
    """Sums over the rows `[K]` that one matrix was multiplied with."""

    def __init__(self) -> None:
        self.rows = 0
        self.absmax: Tensor | None = None
        self.squares: Tensor | None = None  # [K]
        self.products: Tensor | None = None  # [K, K], of which only the lower triangle counts.
        self.sequences = 0
        self.firsts: Tensor | None = None  # [K]: the sum of each sequence's first row.

    def add_firsts(self, rows: Tensor) -> None:
        self.sequences += len(rows)
        self.firsts = rows.sum(0) if self.firsts is None else self.firsts + rows.sum(0)

    def add(self, x: Tensor, products: Tensor | None) -> None:
        absmax, squares = x.abs().amax(), x.square().sum(0)
        self.rows += len(x)
        self.absmax = absmax if self.absmax is None else torch.maximum(self.absmax, absmax)
        self.squares = squares if self.squares is None else self.squares + squares
        if products is not None:
            self.products = products.clone() if self.products is None else self.products.add_(products)


def lower_products(x: Tensor) -> Tensor:
    """`x.T @ x` in strips that stop at the diagonal, which saves nearly half of the work."""
    products = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], _STRIP):
        end = start + _STRIP
        products[start:end, :end] = x[:, start:end].T @ x[:, :end]
    return products
