"""Bit streams: each row's codes laid end to end, the first in the lowest bits, padded with zeros to a whole byte."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def packed_width(columns: int, bits: int) -> int:
    """Bytes that a row of `columns` codes takes."""
    return (columns * bits + 7) // 8


def _runs(rows: Tensor, length: int) -> tuple[Tensor, ...]:
    """Cut each row into runs of `length`, and return the runs' first items, their second items, and so on."""
    if short := -rows.shape[-1] % length:
        rows = F.pad(rows, (0, short))
    return rows.unflatten(-1, (rows.shape[-1] // length, length)).unbind(-1)


def _shifted(values: Tensor, left: int) -> Tensor:
    return values if left == 0 else values << left if left > 0 else values >> -left


def _regroup(rows: Tensor, from_bits: int, to_bits: int, count: int) -> Tensor:
    """Read uint8 items of `from_bits` as a stream, and cut that into `count` items of `to_bits`."""
    period = math.lcm(from_bits, to_bits)
    sources = _runs(rows, period // from_bits)
    targets = []
    for start in range(0, period, to_bits):
        first, last = start // from_bits, (start + to_bits - 1) // from_bits
        target = _shifted(sources[first], first * from_bits - start)
        for index in range(first + 1, last + 1):
            target = target | _shifted(sources[index], index * from_bits - start)
        targets.append(target if to_bits == 8 else target & ((1 << to_bits) - 1))
    return torch.stack(targets, -1).flatten(-2)[..., :count].contiguous()


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[..., K]`, each below `2**bits`, to uint8 `[..., ceil(K * bits / 8)]`."""
    return _regroup(codes, bits, 8, packed_width(codes.shape[-1], bits))


def unpack_bits(data: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack_bits`."""
    return _regroup(data, 8, bits, columns)
