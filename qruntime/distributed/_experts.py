"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results travel back."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from qruntime._api import experts as local
from qruntime._api.operands import as_rows
from qruntime._ops.checks import check_inner_size, check_is_tensor
from qruntime._ops.moe import check_routing
from qruntime.distributed._collectives import exchanged, group_of
from qruntime.distributed._shards import cut_points

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From tokens, ids of this rank's experts and weights, to the weighted sums. Other ids add nothing."""


def _dispatch(
    run_experts: RunExperts, points: list[int], group: ProcessGroup, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Rank r holds the experts `points[r]:points[r + 1]`. A token goes once to a rank, however many it wants there."""
    is_wanted = torch.stack([((ids >= first) & (ids < end)).any(1) for first, end in itertools.pairwise(points)])
    tokens = is_wanted.nonzero()[:, 1]  # In the order of their destinations.
    counts, one_each = is_wanted.sum(1), [1] * group.size()
    sent, received = torch.stack([counts, exchanged(counts, one_each, one_each, group)]).tolist()

    rows, ids, weights = (exchanged(t[tokens], sent, received, group) for t in (x, ids.long(), weights.float()))
    results = run_experts(rows, ids - points[group.rank()], weights)
    results = exchanged(results.to(x.dtype), received, sent, group)

    y = x.new_zeros(x.shape, dtype=torch.float32)
    # One rank's rows name each token at most once, so the sums have one order on every device.
    for owners, part in zip(tokens.split(sent), results.split(sent), strict=True):
        y.index_add_(0, owners, part.float())
    return y.to(x.dtype)


def experts_forward(
    forward: RunExperts, points: list[int], group: ProcessGroup, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """The forward pass of a module of experts that holds only this rank's."""
    rows, ids, weights = map(as_rows, (x, topk_ids, topk_weights))
    check_routing(rows, ids, weights)
    return _dispatch(forward, points, group, rows, ids, weights).view(x.shape)


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    mesh: DeviceMesh,
    experts: int,
    **options: Any,
) -> Tensor:
    """`qruntime.moe` with the experts spread over a mesh. Every rank calls it, with its own tokens or with none.

    Args:
        x: This rank's tokens `[T, H]`.
        gate_up: This rank's experts, as `shard(gate_up, 0, rank, world_size)` cuts them; so are `down` and biases.
        down: This rank's experts.
        topk_ids: `[T, k]`, from 0 to `experts - 1`. Any other id adds nothing.
        topk_weights: `[T, k]`.
        mesh: A DeviceMesh of one dimension.
        experts: The number of experts on all ranks together.
        options: `activation`, `gate_up_bias`, `down_bias` and `input_format`, as for `qruntime.moe`.
    """
    group = group_of(mesh)
    for name, tensor in (("x", x), ("gate_up", gate_up), ("topk_ids", topk_ids)):
        check_is_tensor(name, tensor)
    check_routing(x, topk_ids, topk_weights)
    check_inner_size(x.shape, gate_up.shape)
    points = cut_points(experts, 1, group.size(), "a stack of experts")
    share = points[group.rank() + 1] - points[group.rank()]
    if gate_up.shape[0] != share:
        raise ValueError(
            f"rank {group.rank()} of {group.size()} holds {share} of {experts} experts, "
            f"but gate_up has the shape {tuple(gate_up.shape)}"
        )

    def run_experts(rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return local.moe(rows, gate_up, down, ids, weights, **options)

    return _dispatch(run_experts, points, group, x, topk_ids, topk_weights)
