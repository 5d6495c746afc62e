"""Between canonical codes and the vendor's. Those are all signed, and its int4 is packed along N.

Unpacking serves embeddings and gradients on the device, so it is arithmetic: on A2 and A3, shifts, `|` and `^` of bytes
run on the slow AI CPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import pack_bits, unpack_bits


def pad_columns(tensor: Tensor, columns: int) -> Tensor:
    return tensor if tensor.shape[-1] == columns else F.pad(tensor, (0, columns - tensor.shape[-1]))


def first_columns(tensor: Tensor, columns: int) -> Tensor:
    return tensor if tensor.shape[-1] == columns else tensor[..., :columns].contiguous()


def flip_top_bit(codes: Tensor, bits: int) -> Tensor:
    """Turn uint8 `code + 2**(bits - 1)` into two's complement, or back."""
    half = 1 << (bits - 1)
    return torch.where(codes < half, codes + half, codes - half)


def words_of(data: Tensor, inner: int, padded_inner: int, padded_columns: int) -> Tensor:
    """Canonical 4-bit data `[..., N, K / 2]` to int32 `[..., K, N / 8]`, padded with codes of 0."""
    nibbles = pad_columns(unpack_bits(data ^ 0x88, 4, inner), padded_inner)
    return pack_bits(pad_columns(nibbles.mT, padded_columns), 4).unflatten(-1, (-1, 4)).view(torch.int32).squeeze(-1)


def group_sums(data: Tensor, group: int) -> Tensor:
    """The sum of each group's signed codes, in fp32, from canonical 4-bit data in whole groups of 16 or a multiple."""
    runs = data.unflatten(-1, (-1, 8))  # Sixteen nibbles add up within a byte, which spares a wide copy of the weight.
    sums = ((runs & 15) + (runs >> 4)).sum(-1, dtype=torch.uint8).float()
    return sums.unflatten(-1, (-1, group // 16)).sum(-1) - 8 * group


def _bytes_of(words: Tensor) -> Tensor:
    # In a GE graph a view to a narrower type adds an axis, so the shape is set again afterwards.
    return words.unsqueeze(-1).view(torch.uint8).flatten(-2)


def _halves(pairs: Tensor) -> tuple[Tensor, Tensor]:
    high = pairs // 16
    return pairs - high * 16, high


def _canonical_data(nibbles: Tensor) -> Tensor:
    """From two's-complement nibbles `[..., N, K]`."""
    codes = pad_columns(flip_top_bit(nibbles, 4), nibbles.shape[-1] + nibbles.shape[-1] % 2)
    low, high = codes.unflatten(-1, (-1, 2)).unbind(-1)
    return (low + high * 16).contiguous()


def data_of(words: Tensor, columns: int, inner: int) -> Tensor:
    """The inverse of `words_of`."""
    nibbles = torch.stack(_halves(_bytes_of(words)), -1).flatten(-2)
    return _canonical_data(nibbles[..., :inner, :columns].mT)


def rows_of(words: Tensor, index: Tensor) -> Tensor:
    """Some rows of a matrix's canonical data."""
    index = index.int()  # Dividing int64 would take the AI CPU too.
    low, high = _halves(_bytes_of(words).index_select(1, index // 2))
    return _canonical_data(torch.where(index % 2 == 0, low, high).T)


def widened(data: Tensor, bits: int, inner: int) -> Tensor:
    """Canonical data of under 8 bits, as that of the same signed codes in 4 bits or in int8."""
    if bits == 4:
        return data
    codes, middle = unpack_bits(data, bits, inner), 1 << (bits - 1)
    return pack_bits(codes + (8 - middle), 4) if bits < 4 else codes.view(torch.int8) - middle


def narrowed(data: Tensor, bits: int, inner: int) -> Tensor:
    """The inverse of `widened`."""
    if bits == 4:
        return data
    middle = 1 << (bits - 1)
    return pack_bits(
        unpack_bits(data, 4, inner) - (8 - middle) if bits < 4 else (data + middle).view(torch.uint8), bits
    )
