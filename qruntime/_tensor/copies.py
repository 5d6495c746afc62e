"""Copies and moves, all of which stay quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.selection import preferred_layout
from qruntime._ops.convert import empty_parts, move, pack_for_device, quantize_packed
from qruntime._quant.packed import Packed
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._tensor.contents import Contents
from qruntime._tensor.float_view import FloatView, plain_values
from qruntime._tensor.qtensor import FUNCTIONS, SHOWN_DTYPES, QTensor
from qruntime._torch_internals import OpOverload, set_data

aten = torch.ops.aten


def _like(
    q: QTensor,
    packed: Packed,
    transform: Transform,
    dtype: torch.dtype | None,
    memory_format: torch.memory_format | None,
) -> QTensor:
    contents = Contents(packed, q.input_format, transform)
    contents.was_unfrozen, strides = q._contents.was_unfrozen, None
    if not q.is_contiguous() or memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        place = torch.empty_strided(q.shape, q.stride(), device="meta")
        strides = torch.empty_like(place, memory_format=memory_format or torch.preserve_format).stride()
    return QTensor(contents, dtype or q.dtype, q._arrangement, q.shape, strides)


def _is_here(device: torch.device | None, q: QTensor) -> bool:
    return device is None or torch.empty(0, device=device).device == q.device


def _to_copy(q: QTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any) -> Any:
    if dtype not in (None, *SHOWN_DTYPES):
        return NotImplemented
    packed, transform = q._contents.packed, q._contents.transform
    if device is None or _is_here(device, q):
        return _like(q, packed.clone(), transform.map(torch.clone), dtype, options.get("memory_format"))
    return _like(
        q, move(packed, device), transform.map(lambda tensor: tensor.to(device)), dtype, options.get("memory_format")
    )


def _empty_like(
    q: QTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any
) -> Any:
    if dtype not in (None, *SHOWN_DTYPES):
        return NotImplemented
    packed, device = q._contents.packed, torch.empty(0, device=device or q.device).device
    encoding = packed.encoding.in_layout(preferred_layout(packed.encoding, packed.shape, device))
    return _like(
        q,
        Packed(encoding, packed.shape, tuple(empty_parts(encoding, packed.shape, device))),
        NO_TRANSFORM,
        dtype,
        options.get("memory_format"),
    )


def _set_data(q: Tensor, value: object) -> None:
    """`q.data = value` adopts a QTensor, and gives floats q's format."""
    if not isinstance(q, QTensor):  # It has just become a float weight.
        return set_data(
            q,
            value.dequantize() if isinstance(value, QTensor) else value + 0 if isinstance(value, FloatView) else value,
        )
    if not isinstance(value, Tensor) or value.dtype not in SHOWN_DTYPES:
        raise RuntimeError(f"the data of a QTensor must be a float tensor, got {getattr(value, 'dtype', type(value))}")
    if not isinstance(value, QTensor):
        value = _in_format_of(q, plain_values(value) if isinstance(value, FloatView) else value.detach())
    elif value.input_format is None and q.input_format is not None:  # The layer goes on rounding its inputs.
        own = value._contents
        contents = Contents(own.packed.clone(), q.input_format, own.transform.map(torch.clone))
        value = QTensor(contents, value.dtype, value._arrangement, value.shape)
    set_data(q, value)
    q._contents, q._arrangement, q._dtype, q._origin = value._contents, value._arrangement, value._dtype, value._origin
    return None


def _in_format_of(q: QTensor, values: Tensor) -> QTensor:
    if values.shape == q.shape and q._contents.has_data and not values.is_meta:  # They may be an update of q's values.
        result: QTensor = _to_copy(q, values.dtype, values.device, memory_format=torch.contiguous_format)
        return result.copy_(values)  # type: ignore[return-value]
    packed = pack_for_device(quantize_packed(q._arrangement.store(values.float()), q.format))
    return QTensor(Contents(packed, q.input_format), values.dtype, q._arrangement, values.shape)


def _share_memory_(q: QTensor) -> QTensor:
    for part in q._contents.tensors:
        part.share_memory_()
    q._contents.hold(q._contents.packed, q._contents.transform)  # Its memory has moved.
    return q


HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
}
# These never reach the dispatcher.
FUNCTIONS.update({Tensor.data.__set__: _set_data, Tensor.share_memory_: _share_memory_})  # type: ignore[attr-defined]
