"""Turn a tile of any weight into numbers, in registers. layout.py describes the planes.

`w` is a `Weight` and `C` its `Coding`. A tile is the int64 rows `n` of one expert, and `BK` columns from `k0`.
What lies outside the matrix is not read, and comes out finite.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from qruntime_cuda.jit.numbers import as_float, decode_float8, magnitude_bits


@triton.jit
def _plane_words(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """int32 `[rows, blocks, 4]`: the blocks of one plane that hold the tile."""
    BLOCK: tl.constexpr = 128 // WIDTH
    BLOCKS: tl.constexpr = (BK + BLOCK - 1) // BLOCK
    wider_planes = ((BITS & 4) > WIDTH) * tl.cdiv(w.K, 32) + ((BITS & 2) > WIDTH) * tl.cdiv(w.K, 64)
    word = tl.arange(0, 4 * BLOCKS)[None, :]
    first = k0 // BLOCK
    mask = n[:, None] < w.N
    if RAGGED:
        mask &= first + word // 4 < tl.cdiv(w.K, BLOCK)
    pointers = w.codes + expert * w.code_expert_stride + ((word // 4).to(tl.int64) * w.N + n[:, None]) * 4 + word % 4
    words = tl.load(pointers + tl.cast(wider_planes + first, tl.int64) * w.N * 4, mask, 0)
    return words.reshape(n.shape[0], BLOCKS, 4)


@triton.jit
def _code_pairs(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """int32 `[rows, BK / 2]`, with an even column's code in the low half and the next column's in the high one."""
    pairs = tl.zeros((n.shape[0], BK // 2), tl.int32)
    for plane in tl.static_range(3):
        if BITS & (4 >> plane):
            words = _plane_words(w, expert, n, k0, BK, RAGGED, BITS, 4 >> plane)
            pairs |= _plane_pairs(words, k0, BK, BITS, 4 >> plane)
    return pairs


@triton.jit
def _plane_pairs(
    words: tl.tensor, k0: tl.tensor, BK: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """One plane's share of `_code_pairs`."""
    BLOCK: tl.constexpr = 128 // WIDTH
    LOWEST_BIT: tl.constexpr = BITS - BITS % (2 * WIDTH)
    if BK < BLOCK:
        words >>= k0 % BLOCK // 8 * WIDTH
    shifts = tl.arange(0, BK // words.shape[1] // 8) * WIDTH
    fields = (words[:, :, None, :] >> shifts[None, None, :, None]) & (((1 << WIDTH) - 1) * 0x10001)
    return fields.reshape(words.shape[0], BK // 2) << LOWEST_BIT


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Read each int32 as two 16-bit numbers. This costs no instruction."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.reshape(pairs.shape[0], 2 * pairs.shape[1]).to(HALF, bitcast=True)


@triton.jit
def _table_byte(nibbles: tl.tensor, C: tl.constexpr, BYTE: tl.constexpr) -> tl.tensor:
    """One byte of the values of four codes, from a table held in registers.

    Byte i of `byte_perm(a, b, s)` is the one of a and b's eight that the low 3 bits of s's nibble i name.
    """
    below_8 = libdevice.byte_perm(C.table[4 * BYTE], C.table[4 * BYTE + 1], nibbles)
    from_8 = libdevice.byte_perm(C.table[4 * BYTE + 2], C.table[4 * BYTE + 3], nibbles)
    return libdevice.byte_perm(below_8, from_8, ((nibbles >> 1) & 0x4444) | 0x3210)


@triton.jit
def _table_pairs(words: tl.tensor, C: tl.constexpr, BYTE: tl.constexpr) -> tl.tensor:
    """Like `_code_pairs`, but each half holds bytes `BYTE` and `BYTE + 1` of the code's value."""
    even, odd = words[:, :, None, :], words[:, :, None, :] >> 16
    # Interleave the even and odd columns' bytes for two pairs at a time, then the low and high bytes for one.
    j = tl.arange(0, 4)[None, None, :, None]
    selector = 0x5140 + 0x2222 * (j // 2)
    low = libdevice.byte_perm(_table_byte(even, C, BYTE), _table_byte(odd, C, BYTE), selector)
    high = libdevice.byte_perm(_table_byte(even, C, BYTE + 1), _table_byte(odd, C, BYTE + 1), selector)
    return libdevice.byte_perm(low, high, 0x5140 + 0x2222 * (j % 2)).reshape(words.shape[0], 16 * words.shape[1])


@triton.jit
def code_values(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    C: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, BK]`: what the codes stand for before scaling. Exact in any `DTYPE`, but for a table in 16 bits."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    if C.bits == 8:
        k = tl.arange(0, BK)[None, :]
        mask = n[:, None] < w.N
        if RAGGED:
            mask &= k0 + k < w.K
        pointers = w.codes + expert * w.code_expert_stride + n[:, None] * w.code_row_stride
        pointers += k.to(tl.int64) * w.code_column_stride
        values = tl.load(pointers + tl.cast(k0, tl.int64) * w.code_column_stride, mask, 0.0)
        if C.kind == "float8" and DTYPE.primitive_bitwidth > 8:
            values = decode_float8(values, C)
    elif C.kind == "table":
        words = _plane_words(w, expert, n, k0, BK, RAGGED, 4, 4)
        if tl.float32 == DTYPE:
            low, high = _halves(_table_pairs(words, C, 0), tl.uint16), _halves(_table_pairs(words, C, 2), tl.uint16)
            values = as_float(low.to(tl.uint32) | (high.to(tl.uint32) << 16))
        else:
            values = _halves(_table_pairs(words, C, 0), DTYPE)
    elif C.kind == "e2m1":
        # With sign, exponent and mantissa moved to their places, only the bias is off.
        pairs = _code_pairs(w, expert, n, k0, BK, RAGGED, 4)
        moved = ((pairs & 0x70007) << (HALF.fp_mantissa_width - 1)) | ((pairs & 0x80008) << 12)
        values = _halves(moved, HALF) * tl.full((), 2.0 ** (HALF.exponent_bias - 1), HALF)
    else:
        # From 128 in bf16, and 1024 in fp16, floats are one apart: a code put in the mantissa is added to that.
        ZERO: tl.constexpr = (1 << HALF.fp_mantissa_width) + (C.kind == "int") * (1 << (C.bits - 1))
        pairs = _code_pairs(w, expert, n, k0, BK, RAGGED, C.bits)
        values = _halves(pairs | w.base_pair, HALF) - tl.full((), ZERO, HALF)
    return values.to(DTYPE)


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
    return tl.load(w.global_scale + (expert * w.N + n) * w.global_scale_stride, n < w.N, 0.0)


@triton.jit
def load_groups(w: tl.tuple, expert: tl.tensor, n: tl.tensor, k: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The scales and shifts of the columns `k`, as stored: `[rows, columns]`. Without shifts, the scales twice."""
    group = k // C.group if C.group else k * 0
    offsets = _grid_offsets(w, expert, n[:, None], group[None, :], C)
    mask = (n[:, None] < w.N) & (k[None, :] < w.K)
    scales = tl.load(w.scale + offsets, mask, 0)
    return scales, tl.load(w.shift + offsets, mask, 0) if C.shift is not None else scales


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
