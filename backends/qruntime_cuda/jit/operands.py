"""Read the values that pass between a program's kernels.

An operand is a pointer, its number of slices and its pitch. It is `[rows, slices, pitch]`, and its value is the sum of
the slices, so a matmul that splits K needs no launch of its own to finish.
`AT` is a `Columns`, and `N` a `Normalizing`.
"""

import triton
import triton.language as tl

from qruntime_cuda.jit.add_slices import sum_slices


@triton.jit
def load_operand(
    operand: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, AT: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tensor:
    """In fp32, and zero outside the mask."""
    x, slices, pitch = operand
    if AT.run:
        column = AT.start + column // AT.run * AT.stride + column % AT.run
    return sum_slices(x + row.to(tl.int64) * slices * pitch + column, mask, slices, pitch, UNROLL)


@triton.jit
def inverse_rms(runs: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Along the last axis, whose padding is zeros. The norm's own scale is included."""
    return tl.rsqrt(tl.sum(runs * runs, -1, keep_dims=True) / N.size + N.epsilon) * N.scale


@triton.jit
def weighted(x: tl.tensor, weight: tl.tensor, column: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tensor:
    if weight is not None:
        x *= tl.load(weight + column % N.period, mask, 0.0).to(tl.float32) + N.weight_offset
    return x
