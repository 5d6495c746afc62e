"""Views, row selections and joins that stay quantized, wherever each value keeps its scale.

Each handler returns NotImplemented where that cannot be, and the operator then runs on dequantized values.
`links.py` then ties each view to its source.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import NotImplementedType
from typing import Any, Literal

import torch
from torch import Tensor

from qruntime._ops.convert import dequantize_packed, has_own_scales, pack_for_device, select_packed
from qruntime._quant.joining import join
from qruntime._quant.packed import CANONICAL, Packed
from qruntime._quant.slicing import Slice, by_row, scale_span, slice_packed
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._quant.values import Quantized, spread, widen
from qruntime._tensor.arrangement import PLAIN, TRANSPOSED, Arrangement
from qruntime._tensor.contents import Contents
from qruntime._tensor.qtensor import QTensor, canonical, transformed
from qruntime._torch_internals import OpOverload, shares_memory

aten = torch.ops.aten

Handled = QTensor | NotImplementedType


def _derived(q: QTensor, packed: Packed, transform: Transform, arrangement: Arrangement = PLAIN) -> QTensor:
    """The result has memory of its own, so a later write to q cannot change what autograd has saved of it."""
    packed, sources = pack_for_device(packed), q._contents.packed.parts
    parts = tuple(part.clone() if any(shares_memory(part, p) for p in sources) else part for part in packed.parts)
    own = transform.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
    return QTensor(Contents(Packed(packed.encoding, packed.shape, parts), q.input_format, own), q.dtype, arrangement)


def _whole(q: QTensor, arrangement: Arrangement | None = None) -> QTensor:
    return QTensor(q._contents, q.dtype, arrangement or q._arrangement, q.shape if arrangement is None else None)


def _free_axes(q: QTensor) -> int:
    """How many leading axes can be rearranged without parting any value from its scale."""
    format = q.format
    if q._arrangement not in (PLAIN, TRANSPOSED):
        return 0
    spans_rows = format.granularity == "expert" or (format.block is not None and format.block[0] > 1)
    return max(q.dim() - (2 if spans_rows or q._arrangement == TRANSPOSED else 1), 0)


def _map_leading(packed: Packed, change: Callable[[Tensor], Tensor]) -> Packed:
    """Apply a change of the leading axes to each canonical part. Codes stay bit-packed."""
    data = change(packed.parts[0].view(torch.uint8)).contiguous().view(packed.parts[0].dtype)
    parts = [data]
    for name, part in list(packed.named_parts().items())[1:]:
        if packed.format.granularity == "tensor" and name != "global_scale":
            part = part.reshape([1] * data.dim()).clone()
        elif part.element_size() == 1:  # Few operators take 8-bit floats.
            part = change(part.view(torch.uint8)).contiguous().view(part.dtype)
        elif part.dim() > 0:
            part = change(part)
        parts.append(part.contiguous())
    return Packed(packed.encoding, (*data.shape[:-1], packed.shape[-1]), tuple(parts))


def _on_leading(q: QTensor, change: Callable[[Tensor], Tensor], moves: Literal["stack", "rows", "both"]) -> Handled:
    """A change of the axes before the quantized one. A transform's tensors cannot follow one that mixes the two."""
    transform = q._contents.transform
    if moves == "both" and transform.tensors:
        return NotImplemented
    transform = transform.map_rows(change) if moves == "rows" else transform.map_stack(change)
    return _derived(q, _map_leading(canonical(q), change), transform, q._arrangement)


def _is_stack_axis(q: QTensor, dim: int) -> bool:
    return dim % q.dim() < q.dim() - 2


def _pieces_of_codes(q: QTensor, change: Callable[[Tensor], Sequence[Tensor]]) -> list[QTensor] | NotImplementedType:
    """With one scale for the whole tensor, any rearrangement of the codes will do."""
    if q.format.granularity != "tensor" or q._contents.packed.encoding.row_global_scale or q._contents.transform:
        return NotImplemented
    values, pieces = canonical(q).to_quantized(), []
    for codes in change(q._arrangement.show(values.codes, q.shape).view(torch.uint8)):
        if codes.dim() == 0:
            return NotImplemented
        grids = {name: getattr(values, name) for name in ("scale", "offset", "zero_point")}
        grids = {name: grid.reshape([1] * codes.dim()) for name, grid in grids.items() if grid is not None}
        piece = dataclasses.replace(values, codes=codes.view(values.codes.dtype), **grids)
        pieces.append(_derived(q, Packed.from_quantized(piece), NO_TRANSFORM))
    return pieces


def _on_codes(q: QTensor, change: Callable[[Tensor], Tensor]) -> Handled:
    pieces = _pieces_of_codes(q, lambda codes: [change(codes)])
    return pieces if pieces is NotImplemented else pieces[0]


def _view(q: QTensor, size: Sequence[int]) -> Handled:
    shape = tuple(size)
    if any(isinstance(side, int) and side == -1 for side in shape):
        shape = tuple(torch.empty(q.shape, device="meta").view(size).shape)
    if shape == tuple(q.shape):
        return _whole(q)
    if (unstacked := q._arrangement.unstacked) and unstacked.stored_shape((1, *shape))[1:] == q._contents.packed.shape:
        return _whole(q, unstacked)
    kept = q.dim() - _free_axes(q)
    if q._arrangement in (PLAIN, TRANSPOSED) and shape[-kept:] == tuple(q.shape[-kept:]):
        keeps_rows = q.dim() > 1 and shape[-2:] == tuple(q.shape[-2:])
        kept = 2 if keeps_rows else kept
        return _on_leading(
            q, lambda part: part.reshape(*shape[:-kept], *part.shape[-kept:]), "stack" if keeps_rows else "both"
        )
    return _on_codes(q, lambda codes: codes.reshape(shape))


def _as_view(func: OpOverload) -> Callable[..., Handled]:
    """For operators that only add or drop axes of size 1."""
    return lambda q, *arguments: _view(q, func(torch.empty(q.shape, device="meta"), *arguments).shape)


def _permute(q: QTensor, dims: Sequence[int]) -> Handled:
    rank, free = q.dim(), _free_axes(q)
    torch.empty(q.shape, device="meta").permute(*dims)  # Raises as torch would.
    order = [dim % rank for dim in dims]
    if order == list(range(rank)):
        return _whole(q)
    if q._arrangement in (PLAIN, TRANSPOSED):
        if order[free:] == list(range(free, rank)):
            return _on_leading(q, lambda part: part.permute(order), "stack" if order[-2] == rank - 2 else "both")
        if q._arrangement == PLAIN and order[-2] == rank - 1:  # The quantized axis ends up next to last.
            stored = _permute(q, [*order[:-2], order[-1], order[-2]])
            return stored if stored is NotImplemented or q.dim() < 2 else _whole(stored, TRANSPOSED)
        if q._arrangement == TRANSPOSED:
            swap = {rank - 1: rank - 2, rank - 2: rank - 1}
            return _permute(_whole(q, PLAIN), [swap.get(dim, dim) for dim in order])
    return _on_codes(q, lambda codes: codes.permute(order))


def _transpose(q: QTensor, first: int, second: int) -> Handled:
    order = list(range(q.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(q, order)


def _expand(q: QTensor, size: Sequence[int], implicit: bool = False) -> Handled:
    return _whole(q) if tuple(size) == tuple(q.shape) else NotImplemented


def _select(q: QTensor, dim: int, index: int) -> Handled:
    packed, transform = q._contents.packed, q._contents.transform
    if transform.tensors and not _is_stack_axis(q, dim):
        return NotImplemented
    if dim % q.dim() == 0 < _free_axes(q) and packed.encoding.layout != CANONICAL and has_own_scales(packed):
        chosen = torch.full((1,), index + q.shape[0] if index < 0 else index, device=q.device)
        return _derived(
            q, select_packed(packed, chosen).matrix(0), transform.map(lambda tensor: tensor[index]), q._arrangement
        )
    if dim % q.dim() < _free_axes(q):
        return _on_leading(q, lambda part: part.select(dim % q.dim(), index), "stack")
    return _on_codes(q, lambda codes: codes.select(dim, index))


def _slice(q: QTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Handled:
    dim, size = dim % q.dim(), q.shape[dim]
    if dim < _free_axes(q):
        if step == 1 and not start and (end is None or end >= size):
            return _whole(q)
        return _on_leading(
            q, lambda part: aten.slice(part, dim, start, end, step), "stack" if _is_stack_axis(q, dim) else "rows"
        )
    start, end, _ = slice(start, end).indices(int(size))
    if step == 1 and (start, end) == (0, size):
        return _whole(q)
    if step == 1 and start < end and q._arrangement in (PLAIN, TRANSPOSED):
        axis = q._arrangement.stored_axis(dim - q.dim())
        if start % scale_span(q.format, axis):
            return NotImplemented
        part = Slice(q.dim() + axis, start, end)
        try:
            transform = q._contents.transform.sliced(part, q._contents.packed.shape)
        except ValueError:
            return NotImplemented
        return _derived(q, slice_packed(canonical(q), part), transform, q._arrangement)
    return _on_codes(q, lambda codes: aten.slice(codes, dim, start, end, step))


def _pieces(
    q: QTensor, take: Callable[[QTensor, Any], Any], places: Iterable[Any]
) -> list[QTensor] | NotImplementedType:
    """Unpacks q once for them all."""
    contents = Contents(canonical(q), q.input_format, q._contents.transform)
    unpacked, pieces = QTensor(contents, q.dtype, q._arrangement, q.shape), []
    for place in places:
        if (piece := take(unpacked, place)) is NotImplemented:
            return NotImplemented
        pieces.append(_whole(q) if piece._contents is contents else piece)
    return pieces


def _split_with_sizes(q: QTensor, sizes: Sequence[int], dim: int = 0) -> list[QTensor] | NotImplementedType:
    if sum(sizes) != q.shape[dim] or any(size < 0 for size in sizes):
        return NotImplemented
    if q._arrangement not in (PLAIN, TRANSPOSED) and len(sizes) > 1:
        return _pieces_of_codes(q, lambda codes: codes.split_with_sizes(sizes, dim))
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return _pieces(q, lambda unpacked, span: _slice(unpacked, dim, *span), spans)


def _split(q: QTensor, size: int, dim: int = 0) -> list[QTensor] | NotImplementedType:
    pieces = torch.empty(q.shape, device="meta").split(size, dim)
    return _split_with_sizes(q, [piece.shape[dim] for piece in pieces], dim)


def _unbind(q: QTensor, dim: int = 0) -> list[QTensor] | NotImplementedType:
    if dim % q.dim() >= _free_axes(q):
        return _pieces_of_codes(q, lambda codes: codes.unbind(dim))
    return _pieces(q, lambda unpacked, index: _select(unpacked, dim, index), range(q.shape[dim]))


def _index_select(q: Tensor, dim: int, index: Tensor) -> Handled:
    if not isinstance(q, QTensor) or not -q.dim() <= dim < q.dim() or dim % q.dim() >= _free_axes(q):
        return NotImplemented
    return _on_leading(
        q, lambda part: part.index_select(dim % q.dim(), index), "stack" if _is_stack_axis(q, dim) else "rows"
    )


def _embedding(weight: QTensor, ids: Tensor, *options: object, **named_options: object) -> Tensor | NotImplementedType:
    """Only the rows asked for are dequantized."""
    if not isinstance(weight, QTensor) or weight._arrangement != PLAIN or weight.dim() != 2:
        return NotImplemented
    if ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"an embedding's indices must be int32 or int64, got {ids.dtype}")
    packed, transform, flat = weight._contents.packed, weight._contents.transform, ids.reshape(-1)
    rows = select_packed(packed if has_own_scales(packed) else by_row(canonical(weight)), flat)
    values = dequantize_packed(rows, torch.float32 if transform else weight.dtype)
    if transform:
        values = transformed(values, transform.map_rows(lambda up: up[flat]), PLAIN, rows.shape).to(weight.dtype)
    return values.view(*ids.shape, weight.shape[1])


def _cat(tensors: Sequence[Any], dim: int = 0) -> Handled:
    first = tensors[0]
    if not all(isinstance(q, QTensor) for q in tensors) or first._arrangement not in (PLAIN, TRANSPOSED):
        return NotImplemented
    if (
        len({(q._arrangement, q.dtype, q.dim(), q.device) for q in tensors}) > 1
        or not -first.dim() <= dim < first.dim()
    ):
        return NotImplemented
    axis = first._arrangement.stored_axis(dim % first.dim() - first.dim())
    try:
        packed, transform = join([(canonical(q), q._contents.transform) for q in tensors], axis)
    except ValueError:
        return NotImplemented
    return _derived(first, packed, transform, first._arrangement)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Handled:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _relu(q: QTensor) -> Handled:
    if q.format.kind not in ("int", "float8") or q._contents.transform:
        return NotImplemented
    values = canonical(q).to_quantized()
    # A checkpoint's scales may be negative.
    negative = widen(values.codes) * spread(values.scale.float().sign(), q.format, values.codes.shape) < 0
    codes = values.codes.view(torch.uint8).masked_fill(negative, 0).view(values.codes.dtype)
    packed = pack_for_device(Packed.from_quantized(Quantized(q.format, codes, values.scale.clone())))
    return QTensor(Contents(packed), q.dtype, q._arrangement, q.shape)


HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    aten.detach.default: _whole,
    aten.alias.default: _whole,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    **{op: _as_view(op) for op in (aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)},
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: lambda q: _transpose(q, 0, -1) if q.dim() <= 2 else NotImplemented,
    aten.expand.default: _expand,
}
CUTS_AND_JOINS: dict[OpOverload, Callable[..., Any]] = {
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.index_select.default: _index_select,
    aten.embedding.default: _embedding,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.relu.default: _relu,
}
