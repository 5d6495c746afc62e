"""The table that tells each program of a matmul over experts what to do.

It is int32 `[row tiles, 3]`: a tile's expert, its first row, and the end of that expert's rows. A tile whose first
row is not below that end is idle. The rows that no expert takes come last, and their expert is -1.
"""

import triton
import triton.language as tl


@triton.jit
def first_tile(group: tl.tensor, start: tl.tensor, height: tl.tensor) -> tl.tensor:
    """Where the tiles of a group that starts at this row go, whatever the sizes of the groups before it.

    Each of the two bounds grows by at least a group's tiles from one group to the next, so the lesser does too.
    """
    return tl.minimum(start, start // height + group)


@triton.jit
def write_tiles(
    tiles: tl.tensor, group: tl.tensor, experts: tl.tensor, start: tl.tensor, end: tl.tensor, height: tl.tensor
) -> None:
    """Fill the table from this group's first tile to the next group's."""
    first = first_tile(group, start, height)
    count = first_tile(group + 1, end, height) - first
    for done in range(0, count, 256):
        index = done + tl.arange(0, 256)
        entries = tiles + (first + index).to(tl.int64) * 3
        tl.store(entries, tl.where(group < experts, group, -1), index < count)
        tl.store(entries + 1, start + tl.minimum(index * height, end - start), index < count)
        tl.store(entries + 2, end, index < count)


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    entry = tiles + index.to(tl.int64) * 3
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
