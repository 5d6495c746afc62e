"""Sort moe's slots by expert and list both matmuls' row tiles, in one launch and with no atomics."""

import triton
import triton.language as tl

from qruntime_cuda.jit.row_tiles import write_tiles


@triton.jit
def _experts_of(ids: tl.tensor, slot: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """E for an id that is no expert, and E + 1 past the end."""
    chosen = tl.load(ids + slot, slot < count, 0)
    expert = tl.where((chosen >= 0) & (chosen < experts), chosen, experts).to(tl.int32)
    return tl.where(slot < count, expert, experts + 1)


@triton.jit(do_not_specialize=["count", "experts", "first_height", "second_height"])
def route(
    slots: tl.tensor, first_tiles: tl.tensor, second_tiles: tl.tensor, ids: tl.tensor, count: tl.tensor,
    experts: tl.tensor, first_height: tl.tensor, second_height: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Program e counts the slots of the experts before it, then lists its own. Program E lists the invalid ones."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        earlier += (_experts_of(ids, first + tl.arange(0, BLOCK), count, experts) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, count, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        own = _experts_of(ids, slot, count, experts) == expert
        tl.store(slots + end + tl.cumsum(own.to(tl.int32), 0) - 1, slot, own)
        end += tl.sum(own.to(tl.int32))
    write_tiles(first_tiles, expert, experts, start, end, first_height)
    write_tiles(second_tiles, expert, experts, start, end, second_height)
