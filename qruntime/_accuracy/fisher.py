"""How much a model's output suffers from errors in one weight, or in its inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._accuracy.search import searched
from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._quant.format import Format
from qruntime._quant.rotation import rotate

# A format's error is measured on this share of a weight's rows, and on at least this many.
_SAMPLED_SHARE = 1 / 32
_SAMPLED_ROWS = 48


class WeightFisher:
    """The diagonal of the Fisher information of a matrix `[N, K]` or a stack, as its sums along each axis."""

    def __init__(self) -> None:
        self.rows: Tensor | None = None  # [..., N]
        self.columns: Tensor | None = None  # [..., K]
        self.tempered: Tensor | None = None  # [K]: the same, with each token counted by its gradient's plain norm.

    def _add(self, rows: Tensor, columns: Tensor) -> None:
        self.rows = rows if self.rows is None else self.rows + rows
        self.columns = columns if self.columns is None else self.columns + columns

    def add_tokens(self, x: Tensor, gradient: Tensor) -> None:
        """From a linear layer's inputs `[M, K]` and the gradient `[M, N]` of its outputs."""
        x, gradient = x.square(), gradient.square()
        self._add(x.sum(1) @ gradient, gradient.sum(1) @ x)
        tempered = gradient.sum(1).sqrt() @ x
        self.tempered = tempered if self.tempered is None else self.tempered + tempered

    def add_gradient(self, gradient: Tensor) -> None:
        """From the gradient of the weight itself, which is noisier, but exists for any kind of layer."""
        # One expert at a time, whose squares stay in the CPU's cache.
        squares = (matrix.float().square() for matrix in (gradient if gradient.dim() == 3 else [gradient]))
        rows, columns = map(torch.stack, zip(*((each.sum(-1), each.sum(-2)) for each in squares), strict=True))
        self._add(rows.view(gradient.shape[:-1]), columns.view(*gradient.shape[:-2], -1))

    def is_finite(self) -> bool:
        return self.rows is None or bool(self.rows.sum().isfinite())

    def importance(self) -> Tensor | None:
        """The cost `[..., K]` of a squared error in each column.

        A few tokens have most of the gradient, so the tempered sums generalize better. Experts see few tokens, so they
        share their sums.
        """
        columns = self.columns if self.tempered is None else self.tempered
        if columns is None or not columns.any():
            return None
        own = (columns / columns.mean(-1, keepdim=True)).nan_to_num_(0.0)
        return own + own.mean(0) if own.dim() == 2 else own + 0.01 * own.median()

    def losses(self, weight: Tensor, formats: Sequence[Format]) -> list[float]:
        """The KL divergence that each format would add, from rows that are drawn by how much they matter."""
        if self.rows is None or self.columns is None or not self.rows.any():
            return [0.0] * len(formats)
        totals, importance = self.rows.flatten().cumsum(0), self.columns.reshape(-1, weight.shape[-1]).sum(0)
        count = max(int(_SAMPLED_SHARE * len(totals)), _SAMPLED_ROWS)
        marks = (torch.arange(count, device=totals.device) + 0.5) / count * totals[-1]
        drawn = torch.searchsorted(totals, marks).clamp_(max=len(totals) - 1)
        sample = weight[torch.unravel_index(drawn, self.rows.shape)].float()
        losses = []
        for format in formats:
            is_searched = format.bits < 8 and not format.has_global_scale
            packed = searched(sample, format, importance) if is_searched else quantize_packed(sample, format)
            losses.append((dequantize_packed(packed, torch.float32) - sample).square_().mean(0) @ importance / 2)
        return torch.stack(losses).tolist()


class Rounding(NamedTuple):
    """One way to round a layer's inputs to int8."""

    rotation: int = 0
    group_size: int | None = None
    """None for one scale a token. With a rotation, it must be whole blocks."""


class InputFisher:
    """The KL divergence that int8 inputs would add to one layer, for each of some ways to round them."""

    def __init__(self, roundings: Sequence[Rounding]) -> None:
        self.losses = dict.fromkeys(roundings, 0.0)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """From the inputs `[M, K]` and their gradient. A rounding error has the variance `step**2 / 12`.

        A rotation keeps the norm of each group's gradient, so only the inputs need it.
        """
        rotations, gradient = {each.rotation for each in self.losses}, gradient.square()
        sizes = {rotation: (rotate(x, rotation) if rotation else x).abs() for rotation in rotations}
        for rounding in self.losses:
            size = rounding.group_size or x.shape[1]
            padded = (F.pad(each, (0, -x.shape[1] % size)) for each in (sizes[rounding.rotation], gradient))
            peaks, costs = (each.unflatten(1, (-1, size)) for each in padded)
            self.losses[rounding] += float(((peaks.amax(2) / 127).square() * costs.sum(2)).sum()) / 24
