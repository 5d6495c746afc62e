"""The collectives that the parallel layers need, each with its gradient."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from qruntime._torch_internals import needs_grad

Step = Callable[[Tensor], Tensor]


def group_of(mesh: DeviceMesh) -> ProcessGroup:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, as init_device_mesh returns, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, got the shape {tuple(mesh.shape)}; pick one, as in mesh["tp"]')
    return mesh.get_group()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.backward_step = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_step(grad), None, None


def _exchange(x: Tensor, forward: Step, backward: Step) -> Tensor:
    y: Tensor = _Exchange.apply(x, forward, backward) if needs_grad(x) else forward(x)
    return y


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)


def _all_reduce(group: ProcessGroup, x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _own_columns(points: Sequence[int], group: ProcessGroup, x: Tensor) -> Tensor:
    return x[..., points[group.rank()] : points[group.rank() + 1]].contiguous()


def _all_columns(points: Sequence[int], group: ProcessGroup, x: Tensor) -> Tensor:
    widths = [stop - start for start, stop in itertools.pairwise(points)]
    padded = F.pad(x, (0, max(widths) - x.shape[-1])).contiguous()  # Not every backend gathers uneven pieces.
    pieces = [torch.empty_like(padded) for _ in widths]
    dist.all_gather(pieces, padded, group=group)
    return torch.cat([piece[..., :width] for piece, width in zip(pieces, widths, strict=True)], -1)


def _all_to_all(sent: list[int], received: list[int], group: ProcessGroup, rows: Tensor) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


def replicated(x: Tensor, group: ProcessGroup) -> Tensor:
    """Mark an input that every rank has whole: its gradient is the sum of theirs."""
    return _exchange(x, _unchanged, partial(_all_reduce, group)) if needs_grad(x) else x


def summed(x: Tensor, group: ProcessGroup) -> Tensor:
    return _exchange(x, partial(_all_reduce, group), _unchanged)


def gathered(x: Tensor, points: Sequence[int], group: ProcessGroup) -> Tensor:
    """Join the ranks' pieces of the last axis, which was cut at `points`."""
    return _exchange(x, partial(_all_columns, points, group), partial(_own_columns, points, group))


def scattered(x: Tensor, points: Sequence[int], group: ProcessGroup) -> Tensor:
    """The inverse of `gathered`."""
    return _exchange(x, partial(_own_columns, points, group), partial(_all_columns, points, group))


def exchanged(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """Send the next `sent[r]` rows to each rank r, and return the `received[r]` rows from each, in rank order."""
    return _exchange(rows, partial(_all_to_all, sent, received, group), partial(_all_to_all, received, sent, group))
