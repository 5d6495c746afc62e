"""Which rows belong to which expert: group lists, and sorting tokens into groups."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.checks import INDEX_DTYPES, check_is_tensor, check_operand
from qruntime._ops.registration import dense
from qruntime._torch_internals import is_intercepted

# An NPU runs `cummax`, `searchsorted`, and `cumsum` and `sort` of int64 on a slow side processor. Up to these sizes,
# comparing every pair and sorting floats serve instead.
_MOST_EXPERTS_IN_A_SQUARE = 1024
_MOST_PAIRS = 1 << 24  # fp32 holds every key up to this.


def _are_few_pairs(rows: int, experts: int) -> bool:
    """Never for a symbolic number of rows, which asking would tie a graph to."""
    return isinstance(rows, int) and rows * experts <= _MOST_PAIRS


def check_group_list(group_list: Tensor, group_list_type: int, experts: int, device: torch.device) -> None:
    if group_list_type not in (0, 1):
        raise ValueError(f"group_list_type must be 0 (running totals) or 1 (counts), got {group_list_type!r}")
    check_is_tensor("group_list", group_list)
    check_operand("group_list", group_list, (experts,), device, INDEX_DTYPES)


def validated_group_list(group_list: Tensor, group_list_type: int, rows: int) -> Tensor:
    """The list as int64. Its values are checked where reading them waits for no device."""
    if group_list.is_cpu and type(group_list) is Tensor:
        values = group_list.tolist()
        ends = list(itertools.accumulate(values)) if group_list_type else values
        if values and min(values) < 0:
            raise ValueError(
                f"group_list must not be negative, got {min(values)} for expert {values.index(min(values))}"
            )
        if ends != sorted(ends):
            expert = next(i for i in range(1, len(ends)) if ends[i] < ends[i - 1])
            raise ValueError(
                f"group_list decreases from {ends[expert - 1]} to {ends[expert]} at expert {expert}; "
                "it holds running totals, unless group_list_type=1 makes it counts"
            )
        if ends and ends[-1] > rows:
            raise ValueError(f"group_list covers {ends[-1]} rows, but x has only {rows}")
    return dense(group_list if group_list.dtype == torch.int64 else group_list.long())


def group_ends(group_list: Tensor, group_list_type: int, rows: int) -> Tensor:
    """Running totals that never decrease and stay within `0..rows`, whatever the list holds. No host sync."""
    clamped, experts = group_list.clamp(0, rows), group_list.shape[0]
    if not 0 < experts <= _MOST_EXPERTS_IN_A_SQUARE:
        return clamped.cumsum(0).clamp(max=rows) if group_list_type else clamped.cummax(0).values
    so_far = clamped.expand(experts, experts).tril()  # Row e has the entries up to e.
    return so_far.sum(1).clamp(max=rows) if group_list_type else so_far.amax(1)


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For ids `[T, k]`: the flat slots in expert order, invalid ids last; and each expert's running total."""
    flat = ids.flatten()
    flat = torch.where((flat >= 0) & (flat < experts), flat, experts)
    # Distinct keys give the order of a stable sort, which not every graph compiler has.
    count = flat.shape[0]
    keys = flat.long() * count + torch.arange(count, device=ids.device)
    firsts = torch.arange(1, experts + 1, device=ids.device) * count  # The least key of each next expert.
    if _are_few_pairs(count, experts + 1):
        return keys.float().sort().indices, (keys < firsts.unsqueeze(1)).sum(1)
    keys, slots = keys.sort()
    return slots, torch.searchsorted(keys, firsts)


def expert_of_each(rows: int, ends: Tensor) -> Tensor:
    """For sorted rows and the running totals of the groups. Rows past the last group count as the last expert's."""
    numbers = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    if _are_few_pairs(rows, ends.shape[0]):
        return (numbers.unsqueeze(1) >= ends[:-1]).sum(1)
    return torch.searchsorted(ends, numbers, right=True).clamp(max=ends.shape[0] - 1)


def float_grouped_gemm(x: Tensor, w: Tensor, ends: Tensor, bias: Tensor | None = None) -> Tensor:
    """`grouped_gemm` for a float stack `[E, N, K]`, in torch's own operators. It never waits for a device."""
    if not (ends.is_cpu and type(ends) is Tensor) or torch.compiler.is_compiling() or is_intercepted():
        return _in_tiles(x, w, ends, bias)
    *groups, unrouted = x.tensor_split(ends.tolist())
    results = [F.linear(rows, w[e], None if bias is None else bias[e]) for e, rows in enumerate(groups) if len(rows)]
    return torch.cat([*results, x.new_zeros(len(unrouted), w.shape[1])])


def _in_tiles(x: Tensor, w: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    """One batched matmul of static shapes: each group is padded to whole tiles, which gather their expert's matrix."""
    (rows, columns), experts = x.shape, w.shape[0]
    if not torch.compiler.is_compiling() and isinstance(rows, int) and rows <= 2 * experts:
        height, tiles = 1, rows
    else:  # Whole tiles number at most E, and each group adds at most one partial tile.
        height, tiles = rows // experts + 2, 2 * experts
    starts = F.pad(ends[:-1], (1, 0))
    counts = (ends - starts + height - 1).int() // height
    tile_ends = counts.cumsum(0, dtype=torch.int32)
    row, owner, tile_owner = (
        torch.arange(rows, device=x.device),
        expert_of_each(rows, ends),
        expert_of_each(tiles, tile_ends),
    )
    is_routed = (row < ends[-1]).unsqueeze(1)
    place = torch.where(row < ends[-1], (tile_ends - counts)[owner] * height + row - starts[owner], 0)
    padded = x.new_zeros(tiles * height, columns).index_add(0, place, torch.where(is_routed, x, 0))
    y = (padded.view(tiles, height, columns) @ w[tile_owner].mT).flatten(0, 1)[place]
    return torch.where(is_routed, y if bias is None else y + bias[owner].to(y.dtype), 0)
