"""Sort moe's slots by expert, in one launch and with no atomics."""

import triton
import triton.language as tl


@triton.jit
def _experts_of(ids: tl.tensor, slot: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """E for an id that is no expert, and E + 1 past the end."""
    chosen = tl.load(ids + slot, slot < count, 0)
    expert = tl.where((chosen >= 0) & (chosen < experts), chosen, experts).to(tl.int32)
    return tl.where(slot < count, expert, experts + 1)


@triton.jit(do_not_specialize=["count", "experts"])
def route(
    slots: tl.tensor, sizes: tl.tensor, ids: tl.tensor, count: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr
) -> None:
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
    tl.store(sizes + expert, end - start, expert < experts)
