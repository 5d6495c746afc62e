"""Sum partial results in a fixed order, so that the same call gives the same bits."""

import triton
import triton.language as tl

from qruntime_cuda.jit.instructions import wait_for_previous_kernel
from qruntime_cuda.jit.numbers import activate


@triton.jit
def sum_slices(
    pointers: tl.tensor, mask: tl.tensor, slices: tl.tensor, stride: tl.tensor, SLICES: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(mask.shape, tl.float32)
    for first in range(0, slices, SLICES):
        for i in tl.static_range(SLICES):  # Unrolled, so that the loads are in flight together.
            part = tl.load(pointers + tl.cast(first + i, tl.int64) * stride, mask & (first + i < slices), 0.0)
            total += part.to(tl.float32)
    return total


@triton.jit(do_not_specialize=["slices"])
def add_slices(
    y: tl.tensor, parts: tl.tensor, slices: tl.tensor, N: tl.tensor, GATE: tl.constexpr, STARTS_EARLY: tl.constexpr,
    SLICES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """y `[M, N]` from parts `[M, slices, N]`; or, given the `GATE`'s activation, from gate and up `[M, slices, 2N]`."""
    blocks = tl.cdiv(N, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    width = N if GATE is None else 2 * N
    pointers = parts + row * slices * width + column
    if STARTS_EARLY:
        wait_for_previous_kernel()
    total = sum_slices(pointers, column < N, slices, width, SLICES)
    if GATE is not None:
        total = activate(total, GATE) * sum_slices(pointers + N, column < N, slices, width, SLICES)
    tl.store(y + row * N + column, total.to(y.dtype.element_ty), column < N)
