"""Link a view to the QTensor that it came from, so that each sees what is written to the other.

Few views can share their source's codes. All have the strides that they would have as floats, so torch itself decides
which calls give a view and which a copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._ops.convert import as_factors
from qruntime._quant.joining import Weight
from qruntime._tensor.arrangement import Arrangement
from qruntime._tensor.float_view import FloatView, cut_off_error, plain_values
from qruntime._tensor.qtensor import Origin, QTensor, ViewOp, origin_of
from qruntime._torch_internals import OpOverload

aten = torch.ops.aten

# What these show depends on where the values lie in the whole tensor.
_BY_ADDRESS = {aten.as_strided.default, aten._reshape_alias.default, aten.view.dtype, aten.view_as_complex.default}


def linked_view(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], quantized: Any) -> Any:
    """The result of a view operator. `quantized` is what its handler made of it, or NotImplemented."""
    source, *options = args
    origin, step = origin_of(source), ViewOp(func, tuple(options), kwargs)
    if func in _BY_ADDRESS:
        if origin is None:
            raise cut_off_error(func, source)
        return FloatView(step(origin.replay(origin.values())), origin.then(step))
    is_float = quantized is NotImplemented
    # The same view of floats; or of no data, for its strides alone.
    float_views = step(
        _in_place(source) if is_float else torch.empty_strided(source.shape, source.stride(), device="meta")
    )

    def linked(view: Any, float_view: Tensor, step: ViewOp) -> Tensor:
        own = origin and origin.then(step)
        return FloatView(float_view, own) if is_float else _quantized_view(view, float_view, source, own)

    if isinstance(float_views, Tensor):
        return linked(quantized, float_views, step)
    return list(map(linked, float_views if is_float else quantized, float_views, _steps_to_pieces(step, float_views)))


def _in_place(source: Tensor) -> Tensor:
    """Its values, with its strides and offset."""
    values, offset = plain_values(source), source.storage_offset()
    if isinstance(source, FloatView) or (values.stride(), values.storage_offset()) == (source.stride(), offset):
        return values
    span = (
        offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
    )
    return values.new_empty(span).as_strided(source.shape, source.stride(), offset).copy_(values)


def _steps_to_pieces(step: ViewOp, pieces: Sequence[Tensor]) -> list[ViewOp]:
    """For `unbind` and the splits, so that taking one piece again does not make them all."""
    is_unbind = step.func is aten.unbind.int
    dim = step.kwargs.get("dim", (*step.args[0 if is_unbind else 1 :], 0)[0])
    steps, start = [], 0
    for index, piece in enumerate(pieces):
        stop = start if is_unbind else start + piece.shape[dim]
        steps.append(
            ViewOp(aten.select.int, (dim, index), {})
            if is_unbind
            else ViewOp(aten.slice.Tensor, (dim, start, stop), {})
        )
        start = stop
    return steps


def _quantized_view(view: QTensor, float_view: Tensor, source: QTensor, origin: Origin | None) -> QTensor:
    strides, offset = float_view.stride(), source.storage_offset() + float_view.storage_offset()
    if origin is not None and view._contents is not source._contents:
        origin.contents.add_view(view._contents, functools.partial(_taken_again, origin, view._arrangement))
    return QTensor(view._contents, view.dtype, view._arrangement, view.shape, strides, offset, origin or False)


def _taken_again(origin: Origin, arrangement: Arrangement) -> Weight:
    with origin.apart_from_the_caller():
        view = origin.replay(origin.whole())
        if isinstance(view, QTensor):
            return view._contents.packed, view._contents.transform
        # The source has gained a transform that this view cannot follow.
        values = origin.replay(origin.values(torch.float32))
        return as_factors(arrangement.store(values).contiguous(), origin.contents.packed.format)
