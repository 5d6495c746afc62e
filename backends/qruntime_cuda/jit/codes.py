"""Turn a tile of any weight into numbers, in registers. layout.py describes the planes.

`w` is a `Weight` and `C` its `Coding`. A tile is the int64 rows `n` of one expert, and `BK` columns from `k0`.
What lies outside the matrix is not read, and comes out finite.
"""

import triton
import triton.language as tl

from qruntime_cuda.jit.instructions import byte_perm, flip_bytes
from qruntime_cuda.jit.numbers import as_float, decode_float8


@triton.jit
def _plane_words(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """int32 `[rows, blocks, 4]`: the blocks of one plane that hold the tile, with its first codes lowest."""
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
    if BK < BLOCK:
        words >>= k0 % BLOCK // 8 * WIDTH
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
            pairs |= _plane_pairs(words, BK, BITS, 4 >> plane)
    return pairs


@triton.jit
def _plane_pairs(words: tl.tensor, BK: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """One plane's share of `_code_pairs`."""
    LOWEST_BIT: tl.constexpr = BITS - BITS % (2 * WIDTH)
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
    """One byte of the values of four codes, from a table held in registers."""
    below_8 = byte_perm(C.table[4 * BYTE], C.table[4 * BYTE + 1], nibbles, C)
    from_8 = byte_perm(C.table[4 * BYTE + 2], C.table[4 * BYTE + 3], nibbles, C)
    return byte_perm(below_8, from_8, ((nibbles >> 1) & 0x4444) | 0x3210, C)


@triton.jit
def _table_pairs(words: tl.tensor, BK: tl.constexpr, C: tl.constexpr, BYTE: tl.constexpr) -> tl.tensor:
    """Like `_code_pairs`, but each half holds bytes `BYTE` and `BYTE + 1` of the code's value."""
    even, odd = words[:, :, None, :], words[:, :, None, :] >> 16
    # Interleave the even and odd columns' bytes for two pairs at a time, then the low and high bytes for one.
    j = tl.arange(0, BK // words.shape[1] // 8)[None, None, :, None]
    selector = 0x5140 + 0x2222 * (j // 2)
    low = byte_perm(_table_byte(even, C, BYTE), _table_byte(odd, C, BYTE), selector, C)
    high = byte_perm(_table_byte(even, C, BYTE + 1), _table_byte(odd, C, BYTE + 1), selector, C)
    return byte_perm(low, high, 0x5140 + 0x2222 * (j % 2), C).reshape(words.shape[0], BK // 2)


@triton.jit
def _stored_bytes(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    k = tl.arange(0, BK)[None, :]
    mask = n[:, None] < w.N
    if RAGGED:
        mask &= k0 + k < w.K
    pointers = w.codes + expert * w.code_expert_stride + n[:, None] * w.code_row_stride
    pointers += k.to(tl.int64) * w.code_column_stride
    return tl.load(pointers + tl.cast(k0, tl.int64) * w.code_column_stride, mask, 0.0)


@triton.jit
def int8_sixty_fourths(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, BK]`: int8 codes over 64, made two at a time from `code + 128`."""
    codes = _stored_bytes(w, expert, n, k0, BK, RAGGED)
    if tl.bfloat16 == HALF:  # A byte alone is that many times 2**-133, and no bf16 is large enough to make that 1.
        values = flip_bytes(codes, 0x80, HALF) * tl.full((), 2.0**127, HALF) - tl.full((), 2.0, HALF)
    else:  # From 16, which is 0x4C00, fp16 values are 1/64 apart.
        values = flip_bytes(codes, 0x4C80, HALF) - tl.full((), 18.0, HALF)
    return values


@triton.jit
def code_values(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    C: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, BK]`: what the codes stand for before scaling. Exact in any `DTYPE`, but for a table in 16 bits."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE and not C.on_amd else tl.float16
    if C.bits == 8:
        values = _stored_bytes(w, expert, n, k0, BK, RAGGED)
        if C.kind == "float8":
            values = decode_float8(values, C)
            if tl.bfloat16 == DTYPE:  # Cutting loses nothing, and Triton's rounding takes a slow instruction.
                values = (values.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    elif C.kind == "table":
        words = _plane_words(w, expert, n, k0, BK, RAGGED, 4, 4)
        if tl.float32 == DTYPE:
            low, high = (
                _halves(_table_pairs(words, BK, C, 0), tl.uint16),
                _halves(_table_pairs(words, BK, C, 2), tl.uint16),
            )
            values = as_float(low.to(tl.uint32) | (high.to(tl.uint32) << 16))
        else:
            values = _halves(_table_pairs(words, BK, C, 0), DTYPE)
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
def _quarters(words: tl.tensor) -> tl.tensor:
    """Read each int32 as four bytes."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def code_bytes(
    w: tl.tuple, expert: tl.tensor, n: tl.tensor, k0: tl.tensor, BK: tl.constexpr, RAGGED: tl.constexpr,
    C: tl.constexpr, X_DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, BK]` for the 8-bit tensor cores: each code's value, exactly, times a power of two that the host knows.

    4-bit codes come in the interleaved order of layout.py.
    """
    if C.bits == 8:
        codes = _stored_bytes(w, expert, n, k0, BK, RAGGED)
        if C.kind == "float8" and not C.float8.in_hardware:
            # e4m3 as fnuz, which halves it. Only minus zero and NaN have other bits there.
            codes = tl.where((codes & 0x7F) == 0x7F, 0x80, tl.where(codes == 0x80, 0, codes))
            codes = codes.to(tl.uint8).to(tl.float8e4b8, bitcast=True)
    else:
        words = _plane_words(w, expert, n, k0, BK, RAGGED, 4, 4)[:, :, None, :]
        shifts = 4 * tl.arange(0, 2)[None, None, :, None]
        if C.kind == "uint":  # As e4m3 too, the bytes 0 to 15 are evenly spaced from zero.
            fours = (words >> shifts) & w.low_nibbles
        elif tl.int8 == X_DTYPE:  # In a byte's high half, the code's sign is the byte's.
            fours = ((words << (4 - shifts)) & ~w.low_nibbles) ^ ~0x7F7F7F7F
        else:  # fp8 has a sign and a size: a stored c below 8 becomes 0x80 + (8 - c), and any other c - 8.
            stored = words >> shifts
            negative = (~stored >> 3) & 0x01010101
            fours = ((stored & 0x07070707) ^ (negative * 0x87)) + negative
        codes = _quarters(fours.reshape(n.shape[0], BK // 4)).to(X_DTYPE, bitcast=True)
    return codes
