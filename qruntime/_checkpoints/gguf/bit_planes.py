"""A block has its numbers cut into planes of 1, 2, 4 or 8 bits, each laid out for ggml's SIMD loops."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qruntime._dispatch.registry import installed_backends
from qruntime._ops.registration import LIBRARY
from qruntime._quant.bits import pack_bits

Array = np.ndarray

Planes = dict[str, tuple[int, int]]
"""The fields of a block that hold its numbers' bits, lowest first, each with the `bits` and `run` of `split_bits`."""


def split_bits(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes of a row hold `8 / bits` runs of numbers: the first in their lowest bits, the next above it."""
    data = np.ascontiguousarray(data)
    if bits == 1 and run == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    runs = [((data >> shift) & ((1 << bits) - 1)).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, -1).view(np.uint8).reshape(len(data), -1)


def join_bits(numbers: Array, bits: int, run: int) -> Array:
    """The inverse of `split_bits`, for the low `bits` of each number."""
    runs = (numbers & ((1 << bits) - 1)).reshape(len(numbers), -1, 8 // bits, run)
    data = runs[:, :, 0].copy()
    for index in range(1, 8 // bits):
        data |= runs[:, :, index] << (index * bits)
    return data.reshape(len(numbers), -1)


def read_in_numpy(
    blocks: Tensor, count: int, offsets: Sequence[int], bits: Sequence[int], runs: Sequence[int], width: int
) -> Tensor:
    """From uint8 `[blocks, bytes]`, each block's `count` numbers as a bit stream that has `width` bits for each."""
    numbers, shift = np.zeros((len(blocks), count), np.uint8), 0
    for offset, own_bits, run in zip(offsets, bits, runs, strict=True):
        numbers |= split_bits(blocks.numpy()[:, offset : offset + count * own_bits // 8], own_bits, run) << shift
        shift += own_bits
    return pack_bits(torch.from_numpy(numbers), width)


# The CPU backend registers a kernel for it.
LIBRARY.define("read_bit_planes(Tensor blocks, int count, int[] offsets, int[] bits, int[] runs, int width) -> Tensor")
LIBRARY.impl("read_bit_planes", read_in_numpy, "CompositeExplicitAutograd")


def read_planes(records: Array, planes: Planes, width: int) -> Array:
    """The op, for an array of blocks with named fields."""
    installed_backends()  # They register their kernels when they are discovered.
    assert records.dtype.fields is not None
    offsets, (bits, runs) = [records.dtype.fields[name][1] for name in planes], zip(*planes.values(), strict=True)
    count = 8 * sum(records.dtype[name].itemsize for name in planes) // sum(bits)
    blocks = torch.from_numpy(records[:, None].view(np.uint8))
    stream: Array = torch.ops.qruntime.read_bit_planes(blocks, count, offsets, bits, runs, width).numpy()
    return stream


def write_planes(records: Array, planes: Planes, numbers: Array) -> None:
    """`numbers` have a byte each."""
    for name, (bits, run) in planes.items():
        records[name] = join_bits(numbers, bits, run)
        numbers = numbers >> bits
