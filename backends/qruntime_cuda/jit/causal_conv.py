"""A depthwise convolution along each sequence, whose earlier rows are in a slot. `C` is a `ConvShape`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import activate
from qruntime_cuda.jit.operands import load_operand


@triton.jit
def _earlier(
    x: tl.tuple, held: tl.tensor, row: tl.tensor, offset: tl.tensor, back: tl.tensor, column: tl.tensor,
    C: tl.constexpr, AT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input of `back` tokens ago: a row of this step, or one that the slot holds."""
    mask = column < C.width
    new = load_operand(x, row - back, column, mask & (back <= offset), AT, 2)
    return new + tl.load(held + (C.length + offset - back) * C.width + column, mask & (back > offset), 0.0)


@triton.jit(do_not_specialize=["slices"])
def causal_conv(
    y: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, slots: tl.tensor, offsets: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, slices: tl.tensor, pitch: tl.tensor, C: tl.constexpr, AT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is tokens by blocks of columns. No token's target is any token's source."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * C.block + tl.arange(0, C.block)
    mask, offset, target = column < C.width, tl.load(offsets + row), tl.load(targets + row).to(tl.int64)
    held = slots + tl.load(sources + row).to(tl.int64) * (C.length * C.width)
    total = tl.load(bias + column, mask, 0.0).to(tl.float32) if bias is not None else tl.zeros(mask.shape, tl.float32)
    for tap in range(C.taps):
        earlier = _earlier((x, slices, pitch), held, row, offset, (C.taps - 1 - tap) * C.dilation, column, C, AT)
        total += earlier * tl.load(weight + column * C.taps + tap, mask, 0.0).to(tl.float32)
    if C.function is not None:
        total = activate(total, tl.constexpr(C.function))
    tl.store(y + row * C.width + column, total, mask)
    if target > 0:
        for i in range(C.length):
            kept = _earlier((x, slices, pitch), held, row, offset, C.length - 1 - i, column, C, AT)
            tl.store(slots + (target * C.length + i) * C.width + column, kept, mask)
