"""Measure, divide and round to int8 or fp8 in one kernel, to the reference's bits. `R` is a `Rounding`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import as_float, decode_float8, encode_float8, magnitude_bits, to_int8_values


@triton.jit
def store_rounded(
    y: tl.tensor, sums: tl.tensor, start: tl.tensor, size: tl.tensor, x: tl.tensor, scale: tl.tensor, R: tl.constexpr
) -> None:
    """Store `size` codes from `start`; or, through a pointer to floats, the values that they stand for."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    if x.dtype.primitive_bitwidth == 8:
        codes = x
    else:
        scaled = tl.math.div_rn(x.to(tl.float32), tl.where(scale == 0, 1.0, scale))  # `/` is approximate.
        codes = to_int8_values(scaled, -127.0) if R.float8 is None else encode_float8(scaled, R)
    values = (codes if R.float8 is None else decode_float8(codes, R)).to(tl.float32)
    if R.sum_run:
        run = tl.arange(0, R.block // R.sum_run)[None, :]
        totals = tl.sum(values.reshape(R.segments, R.block // R.sum_run, R.sum_run), 2)
        tl.store(sums + start // R.sum_run + run, totals * scale, run * R.sum_run < size)
    stored = (values * scale if DTYPE.primitive_bitwidth > 8 else codes).to(DTYPE)
    if R.interleaved:
        stored = stored.reshape(R.segments, R.block // 32, 2, 16).permute(0, 1, 3, 2).reshape(R.segments, R.block)
    column = tl.arange(0, R.block)[None, :]
    tl.store(y + start + column, stored, column < size)


@triton.jit(do_not_specialize=["rows", "maxima_count"])
def quantize(
    y: tl.tensor, scales: tl.tensor, sums: tl.tensor, x: tl.tensor, maxima: tl.tensor, maxima_count: tl.tensor,
    rows: tl.tensor, K: tl.tensor, length: tl.tensor, R: tl.constexpr, MAXIMA: tl.constexpr,
) -> None:  # fmt: skip
    """y and x are `[rows, K]`, in segments of `length`. `scales` is read if they are given, and written otherwise."""
    segment = (tl.program_id(0).to(tl.int64) * R.segments + tl.arange(0, R.segments))[:, None]
    per_row = tl.cdiv(K, length)
    live = segment < rows.to(tl.int64) * per_row
    start, size = segment * length, length
    if R.ragged:
        skipped = segment % per_row * length
        start, size = segment // per_row * K + skipped, tl.minimum(K - skipped, length)
    column, size = tl.arange(0, R.block)[None, :], tl.where(live, size, 0)
    if R.single_step:
        values = tl.load(x + start + column, column < size, 0.0)

    scale_pointers = scales + (segment * 0 if R.one_scale else segment)
    if R.source == "given":
        scale = tl.load(scale_pointers, live, 1.0).to(tl.float32)
    else:
        if R.source == "maxima":
            index = tl.arange(0, MAXIMA)[None, :]
            sizes = tl.load(maxima + index, index < maxima_count, 0)
        elif R.single_step:
            sizes = magnitude_bits(values)
        else:
            sizes = tl.zeros_like(segment + column).to(tl.int32)
            for k in range(0, length, R.block):
                block = tl.load(x + start + k + column, k + column < size, 0.0)
                sizes = tl.maximum(sizes, magnitude_bits(block))
        scale = tl.math.div_rn(as_float(tl.max(sizes, 1, keep_dims=True)), R.largest)
        tl.store(scale_pointers, scale, (segment == 0) if R.one_scale else live)

    if R.single_step:
        store_rounded(y, sums, start, size, values, scale, R)
    else:
        for k in range(0, length, R.block):
            block = tl.load(x + start + k + column, k + column < size, 0.0)
            store_rounded(y, sums, start + k, size - k, block, scale, R)
