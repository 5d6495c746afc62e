"""Sum partial results in a fixed order, so that the same call gives the same bits."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["slices", "rows_between_slices", "rows_between_rows"])
def add_slices(
    y: tl.tensor, parts: tl.tensor, N: tl.tensor, slices: tl.tensor, rows_between_slices: tl.tensor,
    rows_between_rows: tl.tensor, SLICES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """y `[M, N]` from parts `[slices, M, N]` or `[M, slices, N]`."""
    blocks = tl.cdiv(N, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, slices, SLICES):
        for i in tl.static_range(SLICES):  # Unrolled, so that the loads are in flight together.
            part = row * rows_between_rows + tl.cast(first + i, tl.int64) * rows_between_slices
            total += tl.load(parts + part * N + column, (column < N) & (first + i < slices), 0.0).to(tl.float32)
    tl.store(y + row * N + column, total.to(y.dtype.element_ty), column < N)
