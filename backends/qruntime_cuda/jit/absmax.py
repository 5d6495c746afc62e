"""The first pass of quantizing with one dynamic scale."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import magnitude_bits


@triton.jit(do_not_specialize=["rows"])
def absmax(maxima: tl.tensor, x: tl.tensor, rows: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each program's greatest `magnitude_bits`."""
    size = rows.to(tl.int64) * K
    greatest = tl.zeros((BLOCK,), tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        greatest = tl.maximum(greatest, magnitude_bits(tl.load(x + index, index < size, 0.0)))
    tl.store(maxima + tl.program_id(0), tl.max(greatest))
