"""Load a tile's scales and shifts, and apply them. The arguments are those of codes.py."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import as_float, decode_float8, magnitude_bits


@triton.jit
def _grid_offsets(w: tl.tuple, expert: tl.tensor, n: tl.tensor, group: tl.tensor, C: tl.constexpr) -> tl.tensor:
    row = expert * w.scale_expert_stride + n // C.rows_per_scale * w.scale_row_stride
    return row + tl.cast(group, tl.int64) * w.scale_group_stride


@triton.jit
def _decode_scales(stored: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.scale_type == "e8m0":  # An exponent alone. 0 is the subnormal 2**-127, and 255 is NaN.
        exponent = stored.to(tl.int32)
        stored = as_float((exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 0x400000, 0))
    elif C.scale_type == "e4m3":
        stored = decode_float8(stored.to(tl.float8e4nv, bitcast=True) if C.float8.in_hardware else stored, C)
    return stored


@triton.jit
def row_scales(w: tl.tuple, expert: tl.tensor, n: tl.tensor, group: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """fp32 `[rows]`: the scales of one group."""
    return _decode_scales(tl.load(w.scale + _grid_offsets(w, expert, n, group, C), n < w.N, 0), C).to(tl.float32)


@triton.jit
def global_scales(w: tl.tuple, expert: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.load(w.extra + (expert * w.N + n) * w.global_scale_stride, n < w.N, 0.0)


@triton.jit
def load_groups(w: tl.tuple, expert: tl.tensor, n: tl.tensor, k: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The scales and shifts of the columns `k`, as stored: `[rows, columns]`. Without shifts, the scales twice."""
    group = k // C.group if C.group else k * 0
    offsets = _grid_offsets(w, expert, n[:, None], group[None, :], C)
    mask = (n[:, None] < w.N) & (k[None, :] < w.K)
    scales = tl.load(w.scale + offsets, mask, 0)
    return scales, tl.load(w.extra + offsets, mask, 0) if C.shift is not None else scales


@triton.jit
def apply_groups(values: tl.tensor, groups: tl.tuple, gain: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Scale and shift a tile by what `load_groups` gave, in the tile's dtype. `gain` is None or `[rows]`."""
    scale, shift = _decode_scales(groups[0], C), groups[1]
    if gain is not None:
        scale = scale.to(tl.float32) * gain[:, None]
        if C.shift == "offset":
            shift = shift.to(tl.float32) * gain[:, None]
    runs = values.reshape(scale.shape[0], scale.shape[1], values.shape[1] // scale.shape[1])
    if C.shift == "zero_point":
        runs -= shift.to(values.dtype)[:, :, None]
    runs *= scale.to(values.dtype)[:, :, None]
    if C.shift == "offset":
        runs += shift.to(values.dtype)[:, :, None]
    return runs.reshape(values.shape)


@triton.jit
def fp16_gain(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k_start: tl.tensor, k_end: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Each row's power of two that brings its weights just under 2**15, and the inverse.

    Unscaled, large weights would overflow fp16 and small ones would lose their bits.
    """
    GROUP: tl.constexpr = C.group if C.group else 1
    first = k_start // GROUP if C.group else 0
    end = tl.cdiv(k_end, GROUP) if C.group else 1
    reach = tl.zeros((n.shape[0], 16), tl.int32)
    for group in range(first, end, 16):
        stored, shift = load_groups(w, expert, n, tl.minimum(group + tl.arange(0, 16), end - 1) * GROUP, C)
        scale = tl.abs(_decode_scales(stored, C).to(tl.float32))
        size = scale * C.largest
        if C.shift is not None:
            size += tl.abs(shift.to(tl.float32)) * (scale if C.shift == "zero_point" else 1.0)
        reach = tl.maximum(reach, magnitude_bits(size))
    exponent = tl.maximum(tl.max(reach, 1) >> 23, 15) - 14
    return as_float((254 - exponent) << 23), as_float(exponent << 23)
