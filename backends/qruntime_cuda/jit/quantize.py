"""Measure, divide and round to int8 or fp8 in one kernel, to the reference's bits. `R` is a `Rounding`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import as_float, decode_float8, encode_float8, magnitude_bits, to_int8_values


@triton.jit
def _store_rounded(pointers: tl.tensor, mask: tl.tensor, x: tl.tensor, scale: tl.tensor, R: tl.constexpr) -> None:
    """Store the codes; or, through a pointer to floats, the values that they stand for."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    scaled = tl.math.div_rn(x.to(tl.float32), tl.where(scale == 0, 1.0, scale))  # `/` is approximate.
    codes = to_int8_values(scaled, -127.0) if R.float8 is None else encode_float8(scaled, R)
    if DTYPE.primitive_bitwidth > 8:
        codes = (codes if R.float8 is None else decode_float8(codes, R).to(tl.float32)) * scale
    tl.store(pointers, codes.to(DTYPE), mask)


@triton.jit(do_not_specialize=["rows", "maxima_count"])
def quantize(
    y: tl.tensor, scales: tl.tensor, x: tl.tensor, maxima: tl.tensor, maxima_count: tl.tensor,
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
    column = tl.arange(0, R.block)[None, :]
    if R.single_step:
        values = tl.load(x + start + column, live & (column < size), 0.0)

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
                block = tl.load(x + start + k + column, live & (k + column < size), 0.0)
                sizes = tl.maximum(sizes, magnitude_bits(block))
        scale = tl.math.div_rn(as_float(tl.max(sizes, 1, keep_dims=True)), R.largest)
        tl.store(scale_pointers, scale, (segment == 0) if R.one_scale else live)

    if R.single_step:
        _store_rounded(y + start + column, live & (column < size), values, scale, R)
    else:
        for k in range(0, length, R.block):
            mask = live & (k + column < size)
            _store_rounded(y + start + k + column, mask, tl.load(x + start + k + column, mask, 0.0), scale, R)
