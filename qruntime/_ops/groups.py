"""Which rows belong to which expert: group lists, and sorting tokens into groups."""

import itertools

import torch
from torch import Tensor

from qruntime._ops.checks import INDEX_DTYPES, check_is_tensor, check_operand
from qruntime._ops.registration import dense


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
    clamped = group_list.clamp(0, rows)
    return clamped.cumsum(0).clamp(max=rows) if group_list_type else clamped.cummax(0).values


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For ids `[T, k]`: the flat slots in expert order, invalid ids last; and each expert's running total."""
    flat = ids.flatten()
    flat = torch.where((flat >= 0) & (flat < experts), flat, experts)
    # Distinct keys give the order of a stable sort, which not every graph compiler has.
    count = flat.shape[0]
    keys, slots = (flat.long() * count + torch.arange(count, device=ids.device)).sort()
    return slots, torch.searchsorted(keys, torch.arange(1, experts + 1, device=ids.device) * count)
