"""What the optional op "conv" takes, beside a `Problem`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Convolution:
    """Each tuple has an item for each of the 1 to 3 spatial axes. The padding is zeros, on both sides.

    The weight is `[outputs, taps * channels]`, where `channels` are one group's. x is rounded as if each group of each
    pixel were a row.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def output_size(self, size: Sequence[int]) -> list[int]:
        axes = zip(size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return [(n + 2 * pad - apart * (taps - 1) - 1) // step + 1 for n, taps, step, pad, apart in axes]


class Finish(NamedTuple):
    """The epilogue of a convolution, which runs in the same pass: `activation(batch_norm(y) + residual)`."""

    channels_last: bool
    """How the result lies in memory."""
    norm: tuple[Tensor | None, Tensor | None, Tensor, Tensor, float] | None = None
    """The weight, bias, mean, variance and epsilon."""
    residual: Tensor | None = None
    """Of the result's shape and dtype, with its channels last."""
    activation: str | None = None
