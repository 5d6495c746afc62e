"""Codes of under 8 bits, arranged so that each thread of a tensor-core matmul loads just the codes it multiplies.

A code is cut into planes of 4, 2 and 1 bits, the widest holding the lowest bits: 7 = 4 + 2 + 1. In a plane of p bits,
a block is 128 / p consecutive codes of one row, in four 32-bit words. Code `8j + 2t + h` of the block is in word t at
bit `16h + pj`. So one shift and one mask give two neighbouring codes in the two halves of a register, which is how
thread t of a quad holds them in an `mma` or `wgmma` operand. At 4 bits, one shift and one mask also give four codes as
bytes, in an order that 8-bit x is then given too: columns i and 16 + i of each block side by side.

The words are `[..., blocks, N, 4]`, one plane after another, and the scales are transposed to `[..., groups, rows]`.
Either way, a tile's rows lie side by side. 8-bit codes stay canonical, like the plain tensors that callers bring.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import CANONICAL, Encoding, Layout, Packed, PartSpec, Shape, pack_bits, unpack_bits
from qruntime_cuda.gpu import GpuOf

_CHUNK_CODES = 1 << 25


def _planes(bits: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """Each plane's width, its lowest bit in the code, and its blocks in a row."""
    low = 0
    for width in (4, 2, 1):
        if bits & width:
            yield width, low, (columns * width + 127) // 128
            low += width


def row_blocks(bits: int, columns: int) -> int:
    return sum(blocks for _, _, blocks in _planes(bits, columns))


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[N, K]` to int32 `[blocks, N, 4]`."""
    rows, columns = codes.shape
    planes = []
    for width, low, blocks in _planes(bits, columns):
        fields = F.pad((codes >> low) & ((1 << width) - 1), (0, blocks * 128 // width - columns))
        in_word_order = fields.view(rows, blocks, 16 // width, 8).permute(1, 0, 3, 2).reshape(blocks, rows, -1)
        planes.append(pack_bits(in_word_order, width).view(torch.int32))
    return torch.cat(planes)


def _to_codes(words: Tensor, bits: int, columns: int) -> Tensor:
    rows, start = words.shape[1], 0
    codes = words.new_zeros((rows, columns), dtype=torch.uint8)
    for width, low, blocks in _planes(bits, columns):
        fields = unpack_bits(words[start : start + blocks].view(torch.uint8), width, 128 // width)
        codes |= fields.view(blocks, rows, 8, 16 // width).permute(1, 0, 3, 2).reshape(rows, -1)[:, :columns] << low
        start += blocks
    return codes


def _chunks(shape: Shape) -> Iterator[tuple[tuple[int, ...], slice]]:
    """A matrix's index and some of its rows: unpacked codes are large, so only a few exist at a time."""
    *stack, rows, columns = shape
    step = max(_CHUNK_CODES // columns, 1)
    for *matrix, start in itertools.product(*map(range, stack), range(0, rows, step)):
        yield tuple(matrix), slice(start, start + step)


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """Triton takes no pointer to e8m0, nor on sm_80 to e4m3."""
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _transposed(part: Tensor) -> Tensor:
    return part.mT.contiguous() if part.dim() else part


class Planes(Layout):
    name = "cuda-planes"

    def __init__(self, gpu_of: GpuOf) -> None:
        self.gpu_of = gpu_of

    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        return encoding.format.bits < 8 and device.type != "meta" and not self.gpu_of(device).why_unsupported()

    def part_specs(self, encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
        *stack, rows, columns = shape
        _, *grids = encoding.canonical_parts(shape).values()
        transposed = (((*size[:-2], *size[:-3:-1]), _stored_dtype(dtype)) for size, dtype in grids)
        return (((*stack, row_blocks(encoding.format.bits, columns), rows, 4), torch.int32), *transposed)

    def pack(self, canonical: Packed) -> Sequence[Tensor]:
        (data, *grids), bits, shape = canonical.parts, canonical.format.bits, canonical.shape
        words = data.new_empty(self.part_specs(canonical.encoding, shape)[0][0], dtype=torch.int32)
        for matrix, rows in _chunks(shape):
            words[matrix][:, rows] = _to_words(unpack_bits(data[matrix][rows], bits, shape[-1]), bits)
        return (words, *(_transposed(grid.view(_stored_dtype(grid.dtype))) for grid in grids))

    def unpack(self, packed: Packed) -> Sequence[Tensor]:
        (words, *grids), bits, shape = packed.parts, packed.format.bits, packed.shape
        (size, dtype), *specs = packed.encoding.in_layout(CANONICAL).canonical_parts(shape).values()
        data = words.new_empty(size, dtype=dtype)
        for matrix, rows in _chunks(shape):
            data[matrix][rows] = pack_bits(_to_codes(words[matrix][:, rows], bits, shape[-1]), bits)
        return (data, *(_transposed(grid).view(dtype) for grid, (_, dtype) in zip(grids, specs, strict=True)))

    def unpack_selected(self, packed: Packed, index: Tensor) -> Sequence[Tensor]:
        axis = 1 if len(packed.shape) == 2 else 0  # A matrix's rows are the second axis of every part.
        parts = tuple(part.index_select(axis, index) if part.dim() else part.clone() for part in packed.parts)
        return self.unpack(Packed(packed.encoding, (len(index), *packed.shape[1:]), parts))
