"""An entry for the loader, from rows of a file's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.gguf.container import PLAIN_DTYPES, GgufTensor, block_size
from qruntime._checkpoints.gguf.places import Order, block_order
from qruntime._checkpoints.gguf.unpacking import READABLE, format_of, in_one_format, select_rows, unpack
from qruntime._ops.convert import dequantize_packed
from qruntime._quant.format import Format
from qruntime._quant.joining import join
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.transform import NO_TRANSFORM, Transform

# llama.cpp rounds the inputs of a quantized matmul to Q8_0, or to the coarser Q8_K.
INPUT_FORMAT = Format.parse("int8-g32")


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor seen as `[..., N, K]`, or some of its rows."""

    tensor: GgufTensor
    whole_shape: Shape
    index: Tensor | None = None
    factor: GgufTensor | None = None
    """NVFP4's scale for each matrix."""

    def __post_init__(self) -> None:
        if self.tensor.type not in PLAIN_DTYPES and self.tensor.type not in READABLE:
            raise self.tensor.error(f"the GGUF type {self.tensor.type} is not supported")
        if self.factor is not None and (self.factor.type, self.factor.nbytes) != ("F32", 4 * self._matrices):
            raise self.factor.error(f"must be {self._matrices} in F32, one for each matrix")

    @property
    def _matrices(self) -> int:
        return math.prod(self.whole_shape[:-2])

    @property
    def shape(self) -> Shape:
        *stack, rows, columns = self.whole_shape
        return (*stack, rows if self.index is None else len(self.index), columns)

    @property
    def stays_packed(self) -> bool:
        """Not where groups cross from one row to the next."""
        return self.tensor.type in READABLE and self.shape[-1] % (format_of(self.tensor.type).group_size or 1) == 0

    def _unpack(self, raw: Tensor | GgufTensor, shape: Shape) -> Packed:
        return unpack(self.tensor.type, raw, shape, None if self.factor is None else self.factor.read())

    def packed(self, blocks: Tensor | None = None) -> Packed:
        """`blocks` is the order in which to take those of each row."""
        if blocks is None and self.index is None:
            return self._unpack(self.tensor, self.shape)
        raw = self.tensor.read()
        if blocks is not None:
            raw = raw.unflatten(-1, (len(blocks), -1)).index_select(-2, blocks).flatten(-2)
        if self.index is None:
            return self._unpack(raw, self.shape)
        if self.shape[-1] % block_size(self.tensor.type)[0]:
            return select_rows(self._unpack(raw, self.whole_shape), self.index)
        return self._unpack(raw.view(*self.whole_shape[:-1], -1).index_select(-2, self.index), self.shape)

    def values(self) -> Tensor:
        if self.tensor.type in READABLE:
            rows = (math.prod(self.tensor.value_shape[:-1]), self.tensor.value_shape[-1])
            values = dequantize_packed(self._unpack(self.tensor, rows), torch.float32).view(self.whole_shape)
        else:
            values = self.tensor.read().view(self.whole_shape)
        return values if self.index is None else values.index_select(-2, self.index)


def joined_shape(pieces: Sequence[Rows]) -> Shape:
    *stack, _, columns = pieces[0].shape
    if odd := next((piece for piece in pieces if (*piece.shape[:-2], piece.shape[-1]) != (*stack, columns)), None):
        shapes = f"{odd.tensor.value_shape} does not fit the {pieces[0].tensor.value_shape}"
        raise odd.tensor.error(f"its shape {shapes} of {pieces[0].tensor.name}")
    return (*stack, sum(piece.shape[-2] for piece in pieces), columns)


def plain_entry(name: str, pieces: Sequence[Rows], shape: Shape, finish: Callable[[Tensor], Tensor]) -> PlainEntry:
    """The pieces' values, one below the other, of which `finish` makes a tensor of `shape`."""
    dtypes = {PLAIN_DTYPES.get(piece.tensor.type, torch.float32) for piece in pieces}

    def read() -> Tensor:
        values = [piece.values() for piece in pieces]
        return finish(values[0] if len(values) == 1 else torch.cat(values, -2)).reshape(shape).contiguous()

    return PlainEntry(name, pieces[0].tensor.file, shape, dtypes.pop() if len(dtypes) == 1 else torch.float32, read)


def zeros_entry(name: str, file: Path, shape: Shape) -> PlainEntry:
    return PlainEntry(name, file, shape, torch.float32, lambda: torch.zeros(shape, dtype=torch.float32, device="cpu"))


def quantized_entry(
    name: str,
    pieces: Sequence[Rows],
    input_format: Format | None,
    rows: Order | None = None,
    columns: Order | None = None,
) -> QuantizedEntry:
    """The pieces' rows, one below the other, and then in these orders."""
    shape = joined_shape(pieces)

    def read(expected: Expected) -> QuantizedWeight:
        blocks, transform = None, NO_TRANSFORM
        if columns is not None:
            order = columns(shape[-1])
            blocks = block_order(order, block_size(pieces[0].tensor.type)[0])
            if blocks is None:  # The columns stay where they are, and the inputs go to them.
                transform = Transform(permutation=order.argsort())
        packed, *others = in_one_format([piece.packed(blocks) for piece in pieces])
        if others:
            packed, _ = join([(each, NO_TRANSFORM) for each in (packed, *others)], -2)
        packed = packed if rows is None else select_rows(packed, rows(shape[-2]))
        return QuantizedWeight(packed, input_format, transform=transform)

    return QuantizedEntry(name, pieces[0].tensor.file, read, shape)
