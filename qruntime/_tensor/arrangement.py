"""How the shape that a QTensor shows relates to the matrix that it stores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

Kind = Literal[
    "plain",
    "transposed",
    "conv",
    "conv_transposed",
    "conv_channels_last",
    "conv_transposed_channels_last",
    "conv_by_taps",
    "stacked",
    "stacked_transposed",
]


@dataclass(frozen=True)
class Arrangement:
    """
    | kind            | shown                       | stored                       |
    |-----------------|-----------------------------|------------------------------|
    | plain           | [..., N, K]                 | the same                     |
    | transposed      | [..., K, N]                 | [..., N, K]                  |
    | conv            | [out, in / groups, *kernel] | [out, in / groups * kernel]  |
    | conv_transposed | [in, out / groups, *kernel] | [out, in / groups * kernel]  |

    With `_channels_last`, a convolution is stored as `[out, kernel * in / groups]`, so that a scale can cover a group
    of channels at one position of the kernel. `conv_by_taps` is stored so too, and alone among convolutions applies its
    input format: the others may carry one, from their checkpoint, that they have never applied.

    `stacked` shows a stack `[groups, N, K]` as `[groups * N, K]`, and `stacked_transposed` as `[groups * K, N]`.
    """

    kind: Kind = "plain"
    groups: int = 1

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind) or self.groups < 1:
            raise ValueError(f"unknown arrangement {self.kind!r} with {self.groups} groups")

    @property
    def unstacked(self) -> "Arrangement | None":
        """For a stack that is shown as one matrix, that of its view with three axes."""
        return {"stacked": PLAIN, "stacked_transposed": TRANSPOSED}.get(self.kind)

    def stored_shape(self, shown: Sequence[int]) -> tuple[int, ...]:
        if unstacked := self.unstacked:
            rows, columns = shown
            return unstacked.stored_shape((self.groups, rows // self.groups, columns))
        if self.kind == "plain":
            return tuple(shown)
        if self.kind == "transposed":
            return (*shown[:-2], shown[-1], shown[-2])
        if "transposed" not in self.kind:
            return shown[0], math.prod(shown[1:])
        return shown[1] * self.groups, shown[0] // self.groups * math.prod(shown[2:])

    def stored_axis(self, axis: int) -> int:
        """Where an axis of a plain or transposed tensor is stored. Both count from the end, so -1 is the last."""
        return -3 - axis if self.kind == "transposed" and axis >= -2 else axis

    def store(self, shown: Tensor) -> Tensor:
        if unstacked := self.unstacked:
            return unstacked.store(shown.unflatten(0, (self.groups, -1)))
        if self.kind == "plain":
            return shown
        if self.kind == "transposed":
            return shown.mT
        by_output = shown
        if "transposed" in self.kind:
            by_output = shown.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        if self.kind.endswith(("channels_last", "by_taps")):
            by_output = by_output.movedim(1, -1)
        return by_output.reshape(self.stored_shape(shown.shape))

    def show(self, stored: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `store`."""
        if unstacked := self.unstacked:
            return unstacked.show(stored, shape).flatten(0, 1)
        if self.kind == "plain":
            return stored
        if self.kind == "transposed":
            return stored.mT
        if self.kind.endswith(("channels_last", "by_taps")):
            stored = stored.unflatten(1, (math.prod(shape[2:]), -1)).mT
        if "transposed" not in self.kind:
            return stored.reshape(shape)
        return stored.reshape(self.groups, shape[1], shape[0] // self.groups, *shape[2:]).transpose(1, 2).reshape(shape)

    @property
    def is_convolution(self) -> bool:
        return self.kind.startswith("conv")

    def factored_shape(self, stored: Sequence[int], shown: Sequence[int] | None) -> tuple[int, ...]:
        """What low-rank factors multiply to: the stored shape, or a convolution's `weight.flatten(1)`."""
        return (shown[0], math.prod(shown[1:])) if shown is not None and self.is_convolution else tuple(stored)

    def show_factored(self, product: Tensor, shape: Sequence[int]) -> Tensor:
        return product.reshape(shape) if self.is_convolution else self.show(product, shape)

    def show_scales(self, grid: Tensor, rank: int) -> Tensor:
        """Scales follow a transposition. A convolution's stay `[out, groups]`, with axes of 1 up to its rank."""
        if grid.dim() < 2 or self.kind == "plain":
            return grid
        if unstacked := self.unstacked:
            return unstacked.show_scales(grid, 3).flatten(0, 1)
        return grid.mT if self.kind == "transposed" else grid.reshape(*grid.shape, *[1] * (rank - 2))


PLAIN = Arrangement()
TRANSPOSED = Arrangement("transposed")
BY_TAPS = Arrangement("conv_by_taps")
