"""Cut a tensor into one piece for each rank, where no value is parted from its scale."""

import math

from torch import Tensor

from qruntime._ops.checks import check_is_tensor
from qruntime._quant.slicing import scale_span
from qruntime._tensor.qtensor import QTensor


def cut_points(size: int, unit: int, ranks: int, what: str) -> list[int]:
    """Rank r gets `points[r]:points[r + 1]`: whole units, as evenly as possible, the last of which may be partial."""
    units = -(-size // unit)
    if units < ranks:
        steps = f", which can only be cut at multiples of {unit}," if unit > 1 else ""
        raise ValueError(f"{what} of size {size}{steps} is too small for {ranks} ranks")
    return [min(-(-units * rank // ranks) * unit, size) for rank in range(ranks + 1)]


def _span(q: QTensor, dim: int) -> int:
    """Cuts have to fall on multiples of this."""
    if q._arrangement.kind not in ("plain", "transposed"):
        raise ValueError("the quantized weight of a convolution cannot be sharded")
    axis, transform = q._arrangement.stored_axis(dim % q.dim() - q.dim()), q._contents.transform
    if axis == -1 and transform.permutation is not None:
        raise ValueError("this weight reorders its inputs, so it cannot be sharded along them")
    return math.lcm(scale_span(q.format, axis), (axis == -1 and transform.rotation) or 1)


def piece(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """A slice in memory of its own, so that the whole can be freed."""
    part = tensor.detach().narrow(dim, start, stop - start)
    assert isinstance(part, QTensor) == isinstance(tensor, QTensor), "an aligned slice stays quantized"
    return part.clone() if isinstance(part, QTensor) else part.clone().contiguous()


def shard(tensor: Tensor, dim: int, rank: int, world_size: int, *, multiple_of: int = 1) -> Tensor:
    """One rank's piece of a QTensor or a plain tensor. Codes and scales are copied, never requantized.

    Pieces are as even as whole groups and blocks allow. No process group is needed.

    Args:
        tensor: Such as a weight `[N, K]` or a stack of experts `[E, N, K]`.
        dim: The axis to cut: -2 for rows, -1 for columns, 0 for a stack's experts.
        rank: From 0 to `world_size - 1`.
        world_size: The number of pieces.
        multiple_of: Cut only at multiples of this too, such as a head's size or the next layer's group size.
    """
    check_is_tensor("the tensor to shard", tensor)
    for name, value in (("dim", dim), ("rank", rank), ("world_size", world_size), ("multiple_of", multiple_of)):
        if not isinstance(value, int):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no dim {dim}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank {rank} of {world_size}")
    if multiple_of < 1:
        raise ValueError(f"multiple_of must be positive, got {multiple_of}")
    span = _span(tensor, dim) if isinstance(tensor, QTensor) else 1
    points = cut_points(tensor.shape[dim], math.lcm(span, multiple_of), world_size, f"dim {dim}")
    return piece(tensor, dim, points[rank], points[rank + 1])
