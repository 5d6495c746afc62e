"""The types in which an index names 4 or 8 weights. Those take few values, so wider integers hold them exactly.

A group's scale is `d * (2 * k + 1)`, over a power of two, for a small stored k. The codebooks are the gguf package's.
"""

import functools

import gguf
import numpy as np

from qruntime._checkpoints.gguf.bit_planes import Array, split_bits
from qruntime._checkpoints.gguf.blocks import HALF, BlockFields, BlockReader, fields

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SIGNS = 1 - 2 * _BITS_OF_BYTE.view(np.int8)
# Where only seven signs are stored, the eighth makes the number of negative ones even.
_SEVEN_SIGNS = np.hstack([_SIGNS[:128, :7], _SIGNS[:128, :7].prod(1, np.int8, keepdims=True)])


@functools.cache
def _codebook(type: str) -> Array:
    oracle = getattr(gguf.quants, type)
    oracle.init_grid()
    entries: Array = oracle.grid.reshape(oracle.grid_shape).astype(np.int8)
    return entries


def _look_up(table: Array, indices: Array) -> Array:
    """`[blocks, 256]`, from a row of the table for each index."""
    rows = table.view(f"u{table.shape[1]}")[:, 0]
    return rows.take(indices).view(np.int8).reshape(len(indices), -1)


def _cut(words: Array, bits: int, count: int) -> Array:
    """The first `count` numbers of `bits` in each word."""
    shifts = np.arange(count, dtype=words.dtype) * bits
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).reshape(len(words), -1)


def _with_high_bits(low: Array, high: Array) -> Array:
    return low | high.astype(np.uint16) << 8


def _signed(values: Array, bits: int, d: Array, divisor: int, k: Array) -> BlockFields:
    codes = (values + (1 << (bits - 1))).view(np.uint8)
    return BlockFields(codes, d.astype(np.float32) / divisor, s=(2 * k + 1).astype(np.int8))


def _read_iq2_xxs(data: Array) -> BlockFields:
    """A group has four indices, and then a word of four times seven signs, topped by k."""
    block = data.view(fields(d=HALF, groups="(8,8)u1"))[:, 0]
    words = np.ascontiguousarray(block["groups"][..., 4:]).view("<u4")[..., 0]
    values = _look_up(_codebook("IQ2_XXS"), block["groups"][..., :4]) * _look_up(_SEVEN_SIGNS, _cut(words, 7, 4))
    return _signed(values, 7, block["d"], 8, words >> 28)


def _read_iq2_xs(data: Array) -> BlockFields:
    """Each word is an index of nine bits, topped by seven signs."""
    block = data.view(fields(d=HALF, words="(32,)<u2", k=8))[:, 0]
    values = _look_up(_codebook("IQ2_XS"), block["words"] & 511) * _look_up(_SEVEN_SIGNS, block["words"] >> 9)
    return _signed(values, 7, block["d"], 8, split_bits(block["k"], 4, 1))


def _read_iq2_s(data: Array) -> BlockFields:
    block = data.view(fields(d=HALF, low=32, signs=32, high=8, k=8))[:, 0]
    sizes = _look_up(_codebook("IQ2_S"), _with_high_bits(block["low"], split_bits(block["high"], 2, 1)))
    return _signed(sizes * _look_up(_SIGNS, block["signs"]), 7, block["d"], 8, split_bits(block["k"], 4, 1))


def _read_iq3_xxs(data: Array) -> BlockFields:
    """The words are as in IQ2_XXS. The codebook's numbers are all even."""
    block = data.view(fields(d=HALF, indices=64, words="(8,)<u4"))[:, 0]
    sizes = _look_up(_codebook("IQ3_XXS") // 2, block["indices"])
    return _signed(sizes * _look_up(_SEVEN_SIGNS, _cut(block["words"], 7, 4)), 6, block["d"], 2, block["words"] >> 28)


def _read_iq3_s(data: Array) -> BlockFields:
    block = data.view(fields(d=HALF, low=64, high=8, signs=32, k=4))[:, 0]
    sizes = _look_up(_codebook("IQ3_S"), _with_high_bits(block["low"], split_bits(block["high"], 1, 1)))
    return _signed(sizes * _look_up(_SIGNS, block["signs"]), 5, block["d"], 1, split_bits(block["k"], 4, 1))


def _read_iq1_s(data: Array) -> BlockFields:
    """-1, 0 or 1, shifted by an eighth. A group's word has the high bits of four indices, k, and the shift's sign."""
    block = data.view(fields(d=HALF, low=32, words="(8,)<u2"))[:, 0]
    words = block["words"]
    codes = _look_up(_codebook("IQ1_S") + 1, _with_high_bits(block["low"], _cut(words, 3, 4))).view(np.uint8)
    scale = block["d"].astype(np.float32) * (2 * (words >> 12 & 7) + 1)
    return BlockFields(codes, scale, scale * np.where(words >> 15, np.float32(-9 / 8), np.float32(-7 / 8)))


def _read_iq1_m(data: Array) -> BlockFields:
    """Each index has its own shift, so the codes count eighths. A word has four k, topped by a nibble of d."""
    block = data.view(fields(low=32, high=16, words="(4,)<u2"))[:, 0]
    eighths, words = 8 * _codebook("IQ1_S"), block["words"]
    indices = _with_high_bits(block["low"], split_bits(block["high"], 4, 1))  # The top bit is the shift's sign.
    d = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), 1, keepdims=True).view(np.float16)
    return _signed(_look_up(np.vstack([eighths + 1, eighths - 1]), indices), 5, d, 8, _cut(words, 3, 4))


CODEBOOK_READERS: dict[str, BlockReader] = {
    "IQ1_S": ("uint2-g32", _read_iq1_s),
    "IQ1_M": ("int5-g16", _read_iq1_m),
    "IQ2_XXS": ("int7-g32", _read_iq2_xxs),
    "IQ2_XS": ("int7-g16", _read_iq2_xs),
    "IQ2_S": ("int7-g16", _read_iq2_s),
    "IQ3_XXS": ("int6-g32", _read_iq3_xxs),
    "IQ3_S": ("int5-g32", _read_iq3_s),
}
