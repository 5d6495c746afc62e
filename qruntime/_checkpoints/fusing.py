"""Entries for weights that a checkpoint and a model divide differently: experts, and fused projections."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qruntime._checkpoints.entry_checks import check_shape, read_quantized, sliced
from qruntime._checkpoints.files.entries import Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.foreign.to_packed import blocked
from qruntime._errors import CheckpointError
from qruntime._quant import joining
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import Slice, by_row, scale_span
from qruntime._quant.values import Quantized
from qruntime._tensor.arrangement import TRANSPOSED

Weight = PlainEntry | QuantizedEntry


def _input_format(weights: Sequence[QuantizedWeight], name: str) -> Format | None:
    formats = {weight.input_format for weight in weights}
    if len(formats) > 1:
        raise ValueError(f"the pieces of {name} quantize their inputs differently: {sorted(map(str, formats))}")
    return formats.pop()


def _joined(weights: Sequence[QuantizedWeight], name: str, join: Callable[..., joining.Weight]) -> QuantizedWeight:
    """The pieces' static scales are dropped, so the joined layer measures its inputs."""
    packed, transform = join([(weight.packed, weight.transform) for weight in weights])
    return QuantizedWeight(packed, _input_format(weights, name), transform=transform)


_join_rows = functools.partial(joining.join, axis=-2)


def _all_quantized(pieces: Sequence[Weight], name: str) -> list[QuantizedEntry]:
    if plain := [piece for piece in pieces if isinstance(piece, PlainEntry)]:
        raise CheckpointError(f"{plain[0].file}: {plain[0].name}: is float, but other pieces of {name} are quantized")
    return [piece for piece in pieces if isinstance(piece, QuantizedEntry)]


def _stack_plain(name: str, experts: list[list[PlainEntry]], piece_shape: Shape, shape: Shape) -> PlainEntry:
    first = experts[0][0]
    for pieces in experts:
        for piece in pieces:
            check_shape(piece, Expected(piece_shape))

    def read_experts(start: int, stop: int) -> Tensor:
        result = torch.empty(stop - start, len(experts[0]), *piece_shape, dtype=first.dtype, device="cpu")
        for matrices, pieces in zip(result, experts[start:stop], strict=True):
            for matrix, piece in zip(matrices, pieces, strict=True):
                matrix.copy_(piece.read())
        return result.flatten(1, 2)

    def read_slice(part: Slice) -> Tensor:
        if part.axis == 0:
            return read_experts(part.start, part.stop)
        return read_experts(0, len(experts))[part.index].clone()

    return PlainEntry(name, first.file, shape, first.dtype, lambda: read_experts(0, len(experts)), read_slice)


def stack_experts(name: str, experts: list[list[Weight]], expected: Expected) -> Weight:
    """One `[E, N, K]` entry from each expert's matrices, in the order of their rows."""
    count, rows, *columns = expected.stored_shape
    piece_shape, first = (rows // len(experts[0]), *columns), experts[0][0]
    if len(experts) != count:
        raise CheckpointError(f"{first.file}: {name}: has {len(experts)} experts, but the model expects {count}")
    flat = [piece for pieces in experts for piece in pieces]
    if all(isinstance(piece, PlainEntry) for piece in flat):
        plain = [[piece for piece in pieces if isinstance(piece, PlainEntry)] for pieces in experts]
        return _stack_plain(name, plain, piece_shape, expected.shape)
    quantized = [_all_quantized(pieces, name) for pieces in experts]

    def read_experts(start: int, stop: int) -> QuantizedWeight:
        weights = ([read_quantized(piece, Expected(piece_shape)) for piece in each] for each in quantized[start:stop])
        return _joined([_joined(each, name, _join_rows) for each in weights], name, joining.stack)

    def read_slice(part: Slice) -> QuantizedWeight:
        return read_experts(part.start, part.stop) if part.axis == 0 else sliced(read_experts(0, count), part)

    return QuantizedEntry(name, first.file, lambda _: read_experts(0, count), read_slice=read_slice)


def _transposed_codes(packed: Packed) -> Packed:
    format, (rows, columns) = packed.format, packed.shape[-2:]
    if format.granularity not in ("tensor", "expert"):
        block = (format.block or (1, columns))[::-1]
        is_by_row = block[0] == 1 and block[1] >= rows
        format = Format(format.element) if is_by_row else blocked(format.element, block)
    old = packed.to_quantized()
    offset, zero_point = (None if part is None else part.mT for part in (old.offset, old.zero_point))
    return Packed.from_quantized(Quantized(format, old.codes.mT, old.scale.mT, offset, zero_point, old.global_scale))


def transposed(name: str, stack: Weight) -> Weight:
    """`[E, N, K]` from a stack that is stored as `[E, K, N]`, with its scales likewise."""
    if isinstance(stack, PlainEntry):
        return PlainEntry(name, stack.file, _swapped(stack.shape), stack.dtype, lambda: stack.read().mT.contiguous())

    def read(expected: Expected) -> QuantizedWeight:
        weight = read_quantized(stack, Expected(_swapped(expected.shape)))
        if weight.transform or weight.packed.encoding.row_global_scale:
            raise ValueError("it is stored transposed, which is supported only with plain codes and scales")
        return dataclasses.replace(weight, packed=_transposed_codes(weight.packed))

    return QuantizedEntry(name, stack.file, read, stack.stored_shape and _swapped(stack.stored_shape))


def _swapped(shape: Shape) -> Shape:
    return TRANSPOSED.stored_shape(shape)


def join(name: str, pieces: Sequence[Weight]) -> QuantizedEntry:
    """One quantized matrix from the rows of several, such as q, k and v."""
    quantized = _all_quantized(pieces, name)

    def read(expected: Expected) -> QuantizedWeight:
        equal_share = (expected.shape[0] // len(pieces), *expected.shape[1:])
        weights = [read_quantized(piece, Expected(piece.stored_shape or equal_share)) for piece in quantized]
        return _joined(weights, name, _join_rows)

    return QuantizedEntry(name, quantized[0].file, read)


def concatenate(name: str, shards: Sequence[PlainEntry]) -> PlainEntry:
    """One float matrix from the rows of many, of which a slice reads only those that it needs."""
    first, starts = shards[0], [0, *itertools.accumulate(sum(shard.shape[:1]) for shard in shards)]
    for shard in shards:
        check_shape(shard, Expected((*shard.shape[:1], sum(first.shape[1:]))))

    def read_rows(start: int, stop: int) -> Tensor:
        result = torch.empty(stop - start, first.shape[1], dtype=first.dtype, device="cpu")
        for shard, (begin, end) in zip(shards, itertools.pairwise(starts), strict=True):
            if (low := max(start, begin)) < (high := min(stop, end)):
                rows = Slice(0, low - begin, high - begin)
                result[low - start : high - start] = (
                    shard.read_slice(rows) if shard.read_slice else shard.read()[rows.index]
                )
        return result

    def read_slice(part: Slice) -> Tensor:
        return read_rows(part.start, part.stop) if part.axis == 0 else read_rows(0, starts[-1])[part.index].clone()

    shape = starts[-1], first.shape[1]
    return PlainEntry(name, first.file, shape, first.dtype, lambda: read_rows(0, starts[-1]), read_slice)


def split(whole: QuantizedEntry, shapes: dict[str, Shape]) -> list[QuantizedEntry]:
    """The opposite of `join`."""
    total = Expected((sum(shape[0] for shape in shapes.values()), *next(iter(shapes.values()))[1:]))

    def piece(name: str, rows: Slice) -> QuantizedEntry:
        def read(expected: Expected) -> QuantizedWeight:
            weight = read_quantized(whole, total)
            packed = by_row(weight.packed) if rows.start % scale_span(weight.packed.format, -2) else weight.packed
            return sliced(dataclasses.replace(weight, packed=packed), rows)

        return QuantizedEntry(name, whole.file, read)

    entries, start = [], 0
    for name, shape in shapes.items():
        entries.append(piece(name, Slice(0, start, start + shape[0])))
        start += shape[0]
    return entries
