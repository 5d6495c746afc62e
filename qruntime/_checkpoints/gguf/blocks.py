"""The bits of the types that store each code: how a block's bytes give codes and scales, and the other way round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qruntime._checkpoints.gguf.bit_planes import Array, Planes, read_planes, split_bits, write_planes
from qruntime._quant.format import Format


class BlockFields(NamedTuple):
    """Arrays with a row for each block. A value is `d * s * code + m * t`, where a missing s or t counts as 1."""

    codes: Array
    """uint8: a code in each, or already our bit stream. Signed ones under 8 bits are `code + 2**(bits - 1)`."""
    d: Array
    m: Array | None = None
    s: Array | None = None
    """int8, one for each group of the block. So is t."""
    t: Array | None = None


def fields(**sizes: int | str) -> np.dtype:
    """A block's fields in order: so many bytes each, or else a numpy type."""
    return np.dtype([(name, f"({size},)u1" if isinstance(size, int) else size) for name, size in sizes.items()])


HALF = "(1,)<f2"


def _read_six_bit_pairs(data: Array) -> Array:
    """Eight s and eight t. Bytes 0 to 3 have the first four s, and bytes 4 to 7 the first four t, in their low 6 bits.

    The other s and t are the low and high nibbles of bytes 8 to 11, topped by the bits that are left in those before.
    """
    s, t, rest = np.ascontiguousarray(data.view("<u4").T)  # Four bytes at a time.
    six, low, top = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    words = s & six, (rest & low) | (s >> 2 & top), t & six, (rest >> 4 & low) | (t >> 2 & top)
    return np.stack(words, 1).view(np.uint8)


def _write_six_bit_pairs(numbers: Array) -> Array:
    s, more_s, t, more_t = np.hsplit(numbers, 4)
    return np.hstack([s | (more_s >> 4 << 6), t | (more_t >> 4 << 6), (more_s & 15) | (more_t << 4)])


@dataclass(frozen=True)
class BlockLayout:
    """A type that can be read and written."""

    format: str
    fields: np.dtype
    codes: Planes
    sub_scale_range: tuple[int, int] | None = None
    """Of s and t, where the type has them. All but Q6_K's are stored as their distance from the least."""
    sub_scales: Planes | None = None
    """Every s, and then every t. None for six-bit pairs."""

    @property
    def _least_stored(self) -> int:
        least, _ = self.sub_scale_range or (0, 0)
        return 0 if least == -128 else least

    def read(self, data: Array) -> BlockFields:
        records, format = data.view(self.fields)[:, 0], Format.parse(self.format)
        codes, has_offsets = read_planes(records, self.codes, format.bits), format.kind == "uint"
        if self.sub_scale_range is None:
            return BlockFields(codes, records["d"], records["m"] if has_offsets else None)
        stored = read_planes(records, self.sub_scales, 8) if self.sub_scales else _read_six_bit_pairs(records["pairs"])
        numbers = stored.view(np.int8) + self._least_stored
        if has_offsets:  # These types subtract theirs.
            return BlockFields(codes, records["d"], -records["m"], *np.hsplit(numbers, 2))
        return BlockFields(codes, records["d"], s=numbers)

    def write(self, blocks: BlockFields) -> Array:
        records = np.empty(len(blocks.codes), self.fields)
        write_planes(records, self.codes, blocks.codes)
        records["d"] = blocks.d
        if blocks.m is not None:
            records["m"] = blocks.m if blocks.t is None else -blocks.m
        if blocks.s is not None:
            numbers = blocks.s if blocks.t is None else np.hstack([blocks.s, blocks.t])
            stored = (numbers - self._least_stored).view(np.uint8)
            if self.sub_scales:
                write_planes(records, self.sub_scales, stored)
            else:
                records["pairs"] = _write_six_bit_pairs(stored)
        return records[:, None].view(np.uint8)


_FOUR, _FIVE = {"low": (4, 16)}, {"low": (4, 16), "high": (1, 1)}

LAYOUTS = {
    "Q4_0": BlockLayout("int4-g32", fields(d=HALF, low=16), _FOUR),
    "Q4_1": BlockLayout("uint4-g32", fields(d=HALF, m=HALF, low=16), _FOUR),
    "Q5_0": BlockLayout("int5-g32", fields(d=HALF, high=4, low=16), _FIVE),
    "Q5_1": BlockLayout("uint5-g32", fields(d=HALF, m=HALF, high=4, low=16), _FIVE),
    "Q8_0": BlockLayout("int8-g32", fields(d=HALF, low=32), {"low": (8, 32)}),
    "IQ4_NL": BlockLayout("iq4", fields(d=HALF, low=16), _FOUR),
    "MXFP4": BlockLayout("mxfp4", fields(d=1, low=16), _FOUR),
    "Q2_K": BlockLayout("uint2-g16", fields(st=16, low=64, d=HALF, m=HALF), {"low": (2, 32)}, (0, 15), {"st": (4, 16)}),
    "Q3_K": BlockLayout(
        "int3-g16",
        fields(high=32, low=64, s_low=8, s_high=4, d=HALF),
        {"low": (2, 32), "high": (1, 32)},
        (-32, 31),
        {"s_low": (4, 8), "s_high": (2, 4)},
    ),
    "Q4_K": BlockLayout("uint4-g32", fields(d=HALF, m=HALF, pairs=12, low=128), {"low": (4, 32)}, (0, 63)),
    "Q5_K": BlockLayout(
        "uint5-g32", fields(d=HALF, m=HALF, pairs=12, high=32, low=128), {"low": (4, 32), "high": (1, 32)}, (0, 63)
    ),
    "Q6_K": BlockLayout(
        "int6-g16",
        fields(low=128, high=64, s=16, d=HALF),
        {"low": (4, 64), "high": (2, 32)},
        (-128, 127),
        {"s": (8, 16)},
    ),
    "IQ4_XS": BlockLayout(
        "iq4", fields(d=HALF, s_high=2, s_low=4, low=128), _FOUR, (-32, 31), {"s_low": (4, 1), "s_high": (2, 1)}
    ),
}


def _read_mxfp4(data: Array) -> BlockFields:
    """Our -0 is ggml's second +0. Adding 7 to a nibble's magnitude sets the sign's bit, unless the magnitude is 0."""
    blocks = LAYOUTS["MXFP4"].read(data)
    return blocks._replace(codes=blocks.codes & ((blocks.codes & 0x77) + 0x77 | 0x77))


def _read_nvfp4(data: Array) -> BlockFields:
    """Four groups, whose scales are fp8 with no sign. Where fp8 has NaN, these have zero."""
    codes, scales = split_bits(data[:, 4:], 4, 8), data[:, :4]
    return BlockFields(codes * (codes != 8), (scales & 127) * (scales != 127))


def _ternary(codes: Array, d: Array) -> BlockFields:
    d = np.ascontiguousarray(d).view("<f2")
    return BlockFields(codes, d, -d)


def _read_tq1(data: Array) -> BlockFields:
    """A byte is a fraction of 256, whose first digits in base 3 are codes."""
    pieces = (data[:, :32], 5), (data[:, 32:48], 5), (data[:, 48:52], 4)
    fractions = np.hstack([piece * np.uint8(3**digit) for piece, digits in pieces for digit in range(digits)])
    return _ternary((fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8), data[:, 52:])


def _read_q1(data: Array) -> BlockFields:
    d = np.ascontiguousarray(data[:, :2]).view("<f2").astype(np.float32)
    return BlockFields(split_bits(data[:, 2:], 1, 1), 2 * d, -d)


BlockReader = tuple[str, Callable[[Array], BlockFields]]
"""Our format for a type, and the function that reads its blocks from uint8 `[blocks, bytes]`."""

READERS: dict[str, BlockReader] = {
    **{name: (layout.format, layout.read) for name, layout in LAYOUTS.items()},
    "MXFP4": ("mxfp4", _read_mxfp4),
    "NVFP4": ("nvfp4", _read_nvfp4),
    "TQ1_0": ("uint2-g256", _read_tq1),
    "TQ2_0": ("uint2-g256", lambda data: _ternary(split_bits(data[:, :64], 2, 32), data[:, 64:])),
    "Q1_0": ("uint1-g128", _read_q1),
}
