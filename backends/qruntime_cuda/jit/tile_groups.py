"""From a group list to the table of row tiles."""

import triton
import triton.language as tl

from qruntime_cuda.jit.row_tiles import write_tiles


@triton.jit
def _rows_in(
    group_list: tl.tensor, groups: tl.tensor, M: tl.tensor, COUNTS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The rows of the first few groups. They never decrease and stay within 0..M, whatever the list holds."""
    rows = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, groups, BLOCK):
        index = first + tl.arange(0, BLOCK)
        listed = tl.minimum(tl.maximum(tl.load(group_list + index, index < groups, 0), 0), M)
        rows = rows + listed if COUNTS else tl.maximum(rows, listed)
    return tl.minimum(tl.sum(rows) if COUNTS else tl.max(rows), M).to(tl.int32)


@triton.jit(do_not_specialize=["M", "experts", "height"])
def tile_groups(
    tiles: tl.tensor, group_list: tl.tensor, M: tl.tensor, experts: tl.tensor, height: tl.tensor,
    COUNTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Program e lists expert e's tiles, and program E those of the rows past the last group.

    The list holds `COUNTS`, or else running totals.
    """
    group = tl.program_id(0)
    start = _rows_in(group_list, group, M, COUNTS, BLOCK)
    end = _rows_in(group_list, tl.minimum(group + 1, experts), M, COUNTS, BLOCK)
    write_tiles(tiles, group, experts, start, tl.where(group < experts, end, M), height)
