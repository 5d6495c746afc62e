"""Leave a large embedding table on disk: where it is if it can be used as stored, or else in a temporary file."""

import math

import torch
from torch import Tensor

from qruntime._checkpoints.entry_checks import read_quantized
from qruntime._checkpoints.files.entries import Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._model import on_disk
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import Slice


def may_be_large(shape: Shape, dtype: torch.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize >= on_disk.LEAST_BYTES


def read_table(entry: PlainEntry | QuantizedEntry, expected: Expected, dtype: torch.dtype) -> Tensor | None:
    """None if it is to be read like any other weight."""
    if isinstance(entry, PlainEntry):
        return _floats(entry, dtype)
    packed = _codes(entry, expected)
    return None if packed is None else on_disk.as_table(packed, dtype)


def _floats(entry: PlainEntry, dtype: torch.dtype) -> Tensor | None:
    if entry.map and entry.dtype == dtype:
        return entry.map()
    if entry.read_slice is None:
        return None
    return on_disk.spilled([entry.read_slice(piece).to(dtype)] for piece in on_disk.pieces_of(entry.shape))[0]


def _codes(entry: QuantizedEntry, expected: Expected) -> Packed | None:
    def read(piece: Slice) -> QuantizedWeight:
        return read_quantized(entry, expected, piece)

    if entry.read_slice is None or read(Slice(0, 0, 1)).transform:
        return None
    if entry.map is None:
        return on_disk.spilled_codes(expected.shape, lambda piece: read(piece).packed)
    packed = entry.map()
    is_large = sum(part.nbytes for part in packed.parts) >= on_disk.LEAST_BYTES
    return packed if is_large and on_disk.has_whole_rows(packed) else None
