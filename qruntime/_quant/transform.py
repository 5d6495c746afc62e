"""`Transform`: what a weight applies besides its codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qruntime._quant.rotation import rotate
from qruntime._quant.slicing import Slice
from qruntime._quant.values import FLOAT_DTYPES
from qruntime._torch_internals import without_autocast

TENSORS = ("channel_scale", "permutation", "down", "up")
FILE_NAMES = {
    "channel_scale": "channel_scale",
    "input_permutation": "permutation",
    "low_rank_down": "down",
    "low_rank_up": "up",
}
"""What checkpoints call the tensors of a `Transform`, each with its field."""
_VECTORS = ("channel_scale", "permutation")
_MAX_ROTATION = 4096


@dataclass(frozen=True, eq=False)
class Transform:
    """With it, the stored matrix `[N, K]` of dequantized codes D stands for the map

        y = D @ rotate((x * channel_scale)[permutation]) + up @ down @ x

    Each piece is optional, and a transform with none is false. For a stack, every tensor has the stack's leading axes.
    A convolution's factors multiply to `weight.flatten(1)`, however its codes are arranged.
    """

    channel_scale: Tensor | None = None  # float [K], finite and nowhere zero
    permutation: Tensor | None = None  # int64 [K]: column j of D multiplies input permutation[j]
    rotation: int = 0  # The size of the blocks, a power of 2; or 0
    down: Tensor | None = None  # float [rank, K]
    up: Tensor | None = None  # float [N, rank]

    def __bool__(self) -> bool:
        return self.moves_inputs or self.up is not None or self.down is not None

    @property
    def moves_inputs(self) -> bool:
        return self.channel_scale is not None or self.permutation is not None or self.rotation != 0

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Transform":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed) if changed else self

    def map_stack(self, change: Callable[[Tensor], Tensor]) -> "Transform":
        """Apply a change of the stack's axes, which sees every tensor with two more."""
        changed: dict[str, Any] = {
            name: change(tensor.unsqueeze(-2)).squeeze(-2) if name in _VECTORS else change(tensor)
            for name, tensor in self.tensors.items()
        }
        return replace(self, **changed)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Transform":
        """Apply a selection of rows."""
        return self if self.up is None else replace(self, up=change(self.up))

    def check_shapes(self, shape: Sequence[int], product_shape: Sequence[int]) -> None:
        """Raise ValueError unless it fits codes of `shape`, with factors that multiply to `product_shape`."""
        if type(self.rotation) is not int or self.rotation not in (
            0,
            *(2 << n for n in range(_MAX_ROTATION.bit_length() - 1)),
        ):
            raise ValueError(f"its rotation must be a power of 2 up to {_MAX_ROTATION}, got {self.rotation!r}")
        inputs, order, scale = (*shape[:-2], shape[-1]), self.permutation, self.channel_scale
        if order is not None and (order.shape != inputs or order.dtype != torch.int64):
            raise ValueError(f"its input_permutation is not a permutation of {shape[-1]} inputs")
        if scale is not None and (scale.shape != inputs or scale.dtype not in FLOAT_DTYPES):
            raise ValueError(f"its channel_scale is {scale.dtype} {tuple(scale.shape)}, and not floats {inputs}")
        down, up = self.down, self.up
        if (down is None) != (up is None):
            raise ValueError("it has only one of low_rank_down and low_rank_up")
        if down is not None and up is not None:
            rank = up.shape[-1] if up.dim() else 0
            if (up.shape, down.shape) != ((*product_shape[:-1], rank), (*product_shape[:-2], rank, product_shape[-1])):
                raise ValueError(
                    f"low-rank factors of the shapes {tuple(up.shape)} and {tuple(down.shape)} do not fit it"
                )
            if not (up.is_floating_point() and down.is_floating_point()):
                raise ValueError(f"its low-rank factors must be floats, got {up.dtype} and {down.dtype}")

    def check_values(self) -> None:
        """For one that comes from a file: native code indexes with the permutation."""
        order, scale = self.permutation, self.channel_scale
        if order is not None and not order.is_meta:
            columns = order.shape[-1]
            if not (order.sort().values == torch.arange(columns, device=order.device)).all():
                raise ValueError(f"its input_permutation is not a permutation of {columns} inputs")
        if scale is not None and not scale.is_meta and not (scale.isfinite() & (scale != 0)).all():
            raise ValueError("its channel_scale must be finite, and nowhere zero")

    # Each of these takes rows `[..., M, K]` with the stack's leading axes.

    def moved(self, rows: Tensor) -> Tensor:
        """Inputs as the codes take them; in fp32, unless they are only reordered."""
        if self.channel_scale is not None:
            rows = rows.float() * _for_rows(self.channel_scale)
        if self.permutation is not None:
            order = self.permutation
            rows = (
                rows.index_select(-1, order) if order.dim() == 1 else rows.gather(-1, _for_rows(order).expand_as(rows))
            )
        return _rotated(rows, self.rotation)

    def unmoved(self, rows: Tensor) -> Tensor:
        """The inverse of `moved`."""
        rows = self._in_input_order(rows)
        return rows if self.channel_scale is None else rows / _for_rows(self.channel_scale)

    def from_stored(self, rows: Tensor) -> Tensor:
        """Rows of D as rows of the weight, without the factors."""
        rows = self._in_input_order(rows)
        return rows if self.channel_scale is None else rows * _for_rows(self.channel_scale)

    def to_stored(self, rows: Tensor) -> Tensor:
        """The inverse of `from_stored`."""
        rows = rows if self.channel_scale is None else rows / _for_rows(self.channel_scale)
        return replace(self, channel_scale=None).moved(rows)

    def _in_input_order(self, rows: Tensor) -> Tensor:
        rows = _rotated(rows, self.rotation)
        if self.permutation is None:
            return rows
        return torch.empty_like(rows).scatter(-1, _for_rows(self.permutation).expand_as(rows), rows)

    def low_rank(self) -> Tensor | None:
        """The product of the factors, in fp32."""
        if self.up is None or self.down is None:
            return None
        with without_autocast():
            return self.up.float() @ self.down.float()

    def sliced(self, part: Slice, shape: Sequence[int]) -> "Transform":
        """For a slice of codes of `shape`. Raises ValueError where that would part inputs that belong together."""
        if part.axis < len(shape) - 2:
            return self.map(lambda tensor: tensor[part.index])
        if part.axis == len(shape) - 2:
            return self.map_rows(lambda up: up[part.index])
        if self.permutation is not None:
            raise ValueError("its inputs are reordered, so it cannot be sliced along them")
        if self.rotation and (part.start % self.rotation or (part.stop % self.rotation and part.stop != shape[-1])):
            raise ValueError(f"its inputs are rotated, so it can be sliced only at multiples of {self.rotation}")
        return replace(replace(self, up=None).map(lambda tensor: tensor[..., part.start : part.stop]), up=self.up)


NO_TRANSFORM = Transform()


def _for_rows(vector: Tensor) -> Tensor:
    return vector if vector.dim() == 1 else vector.unsqueeze(-2)


def _rotated(rows: Tensor, size: int) -> Tensor:
    if not size:
        return rows
    with without_autocast():
        return rotate(rows.float(), size)
