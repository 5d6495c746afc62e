"""The CPU's kernel for the op `qruntime::read_bit_planes`, the inner loop of opening a GGUF file."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime_cpu import _native
from qruntime_cpu.describe import allocate


def read_bit_planes(
    blocks: Tensor, count: int, offsets: Sequence[int], bits: Sequence[int], runs: Sequence[int], width: int
) -> Tensor:
    (block_count, size), planes = blocks.shape, tuple(zip(offsets, bits, runs, strict=True))
    is_valid = blocks.dtype == torch.uint8 and count > 0 and count % 8 == 0 and 0 < sum(bits) <= width <= 8
    for offset, own_bits, run in planes:  # The extension trusts its arguments.
        length = count * own_bits // 8
        is_valid &= own_bits in (1, 2, 4, 8) and run > 0 and length % run == 0 and 0 <= offset <= size - length
    if not is_valid:
        raise ValueError(f"blocks of {size} {blocks.dtype} have no {count} numbers of {width} bits in {planes}")
    (stream,) = allocate([((block_count, count * width // 8), torch.uint8)])
    if block_count:
        _native.read_bit_planes(size, count, planes, blocks.contiguous(), block_count, width, stream)
    return stream


@functools.cache
def register_bit_planes() -> None:
    torch.library.impl("qruntime::read_bit_planes", "cpu", read_bit_planes)
