"""What happens to a row between two matmuls: the residual sum and its norms, or a GLU, and then input quantizing."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import activate, as_float, magnitude_bits
from qruntime_cuda.jit.operands import inverse_rms, load_operand, weighted
from qruntime_cuda.jit.quantize import store_rounded


@triton.jit
def _norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, mask: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    runs = x.reshape(x.shape[0] // N.block, N.block)
    if N.centered:
        runs = tl.where(mask.reshape(runs.shape), runs - tl.sum(runs, 1, keep_dims=True) / N.size, 0.0)
    y = weighted((runs * inverse_rms(runs, N)).reshape(x.shape), weight, column, mask, N)
    if bias is not None:
        y += tl.load(bias + column % N.period, mask, 0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["x_slices", "other_slices"])
def row_ops(
    x: tl.tensor, other: tl.tensor, first_weight: tl.tensor, first_bias: tl.tensor, last_weight: tl.tensor,
    last_bias: tl.tensor, total: tl.tensor, y: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor,
    x_slices: tl.tensor, other_slices: tl.tensor, x_pitch: tl.tensor, other_pitch: tl.tensor,
    P: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    """`P` is a `RowRecipe`, and `R` a `Rounding`. The grid is rows by blocks. Any of the results may be None."""
    X_AT: tl.constexpr = P.x_columns
    OTHER_AT: tl.constexpr = P.other_columns
    FIRST_NORM: tl.constexpr = P.first_norm
    LAST_NORM: tl.constexpr = P.last_norm
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * P.block
    column = first + tl.arange(0, P.block)
    mask, start = column < P.width, row * P.width
    value = load_operand((x, x_slices, x_pitch), row, column, mask, X_AT, P.unroll)
    if FIRST_NORM is not None:
        value = _norm(value, first_weight, first_bias, column, mask, FIRST_NORM)
    if other is not None:
        second = load_operand((other, other_slices, other_pitch), row, column, mask, OTHER_AT, P.unroll)
        if P.function is None:
            value = second + value * P.scale
        else:
            value *= activate(second, tl.constexpr(P.function))
    elif P.function is not None:
        value = activate(value, tl.constexpr(P.function))
    if total is not None:
        tl.store(total + start + column, value, mask)
    if LAST_NORM is not None:
        value = _norm(tl.where(mask, value, 0.0), last_weight, last_bias, column, mask, LAST_NORM)
    if y is not None:
        tl.store(y + start + column, value.to(y.dtype.element_ty), mask)
    if codes is not None:
        segments = tl.where(mask, value, 0.0).reshape(R.segments, R.block)
        skipped = first + tl.arange(0, R.segments)[:, None] * R.block
        scale = tl.math.div_rn(as_float(tl.max(magnitude_bits(segments), 1, keep_dims=True)), R.largest)
        tl.store(scales + row * ((P.width + R.block - 1) // R.block) + skipped // R.block, scale, skipped < P.width)
        store_rounded(codes, sums, start + skipped, P.width - skipped, segments, scale, R)
