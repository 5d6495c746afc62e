"""Copies, moves and writes, all of which stay quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.selection import preferred_layout
from qruntime._ops.convert import empty_parts, move, pack_for_device, quantize_packed
from qruntime._quant.packed import Packed
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._tensor.qtensor import FUNCTIONS, SHOWN_DTYPES, Contents, QTensor, float_values
from qruntime._torch_internals import set_data

aten = torch.ops.aten


def _like(q: QTensor, packed: Packed, transform: Transform, dtype: torch.dtype | None = None) -> QTensor:
    return QTensor(Contents(packed, q.input_format, transform), dtype or q.dtype, q._arrangement, q.shape)


def _alias(q: QTensor) -> QTensor:
    return QTensor(q._contents, q.dtype, q._arrangement, q.shape, q._is_copied_view)


def _is_here(device: torch.device | None, q: QTensor) -> bool:
    return device is None or torch.empty(0, device=device).device == q.device


def _to_copy(q: QTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any) -> Any:
    if dtype not in (None, *SHOWN_DTYPES):
        return NotImplemented
    packed, transform = q._contents.packed, q._contents.transform
    if device is None or _is_here(device, q):
        return _like(q, packed.clone(), transform.map(torch.clone), dtype)
    return _like(q, move(packed, device), transform.map(lambda tensor: tensor.to(device)), dtype)


def _empty_like(
    q: QTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any
) -> Any:
    if dtype not in (None, *SHOWN_DTYPES):
        return NotImplemented
    packed, device = q._contents.packed, torch.empty(0, device=device or q.device).device
    encoding = packed.encoding.in_layout(preferred_layout(packed.encoding, packed.shape, device))
    return _like(
        q, Packed(encoding, packed.shape, tuple(empty_parts(encoding, packed.shape, device))), NO_TRANSFORM, dtype
    )


def _requantized(q: QTensor, source: Tensor) -> Packed:
    """`source` in q's format, on q's device."""
    if isinstance(source, QTensor):
        if (source.format, source._arrangement, source.shape) == (q.format, q._arrangement, q.shape):
            packed = source._contents.packed
            return pack_for_device(packed) if source.device == q.device else move(packed, q.device)
        source = float_values(source, torch.float32)
    values = source.detach().to(q.device, torch.float32).expand(q.shape)
    return pack_for_device(quantize_packed(q._arrangement.store(values), q.format))


def _copy_(q: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(q, QTensor):
        return NotImplemented
    if q._is_copied_view:
        raise RuntimeError(
            "this view of a QTensor is read-only; write to the whole tensor, or assign with q[index] = ..."
        )
    old, new = q._contents.packed, _requantized(q, source)
    is_adopted = isinstance(source, QTensor) and (source.format, source._arrangement, source.shape) == (
        q.format,
        q._arrangement,
        q.shape,
    )
    transform = (
        source._contents.transform.map(lambda t: t.to(q.device, copy=True))
        if isinstance(source, QTensor) and is_adopted
        else NO_TRANSFORM
    )
    if new.encoding == old.encoding and not (transform or q._contents.transform):
        for target, part in zip(old.parts, new.parts, strict=True):
            target.copy_(part)
    else:
        q._contents.hold(new.clone(), transform)
    return q


def _add_(q: Tensor, other: Tensor | float, alpha: float = 1) -> Any:
    if not isinstance(q, QTensor):
        return NotImplemented
    return _copy_(q, float_values(q, torch.float32).add_(other, alpha=alpha))


def _set_item(q: Tensor, index: Any, value: Any) -> Any:
    if not isinstance(q, QTensor):
        return NotImplemented
    values = float_values(q, torch.float32)
    values[index] = value.float() if isinstance(value, Tensor) else value
    q.copy_(values)
    return None


def _set_data(q: Tensor, value: Tensor) -> Any:
    """`q.data = value` adopts a QTensor, and gives floats q's format."""
    if not isinstance(q, QTensor):
        raise RuntimeError("a plain tensor cannot hold a QTensor as its .data; replace the parameter itself")
    if not isinstance(value, QTensor):
        packed = pack_for_device(quantize_packed(q._arrangement.store(value.detach().float()), q.format))
        value = QTensor(Contents(packed, q.input_format), value.dtype, q._arrangement, value.shape)
    set_data(q, value)
    if value._contents is not q._contents:
        q._contents = Contents(value._contents.packed, value.input_format or q.input_format, value._contents.transform)
    q._arrangement, q._dtype, q._is_copied_view = value._arrangement, value._dtype, False
    return None


def _read_as_floats(method: str) -> Callable[..., Any]:
    return lambda q, *arguments, **options: getattr(q.dequantize(), method)(*arguments, **options)


def _share_memory_(q: QTensor) -> QTensor:
    for part in q._contents.tensors:
        part.share_memory_()
    q._contents.hold(q._contents.packed, q._contents.transform)  # Its memory has moved.
    return q


HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy_,
    aten.add_.Tensor: _add_,
    aten.add_.Scalar: _add_,
}
# These never reach the dispatcher, or would reach for a storage that the wrapper does not have.
FUNCTIONS.update(
    {
        Tensor.__setitem__: _set_item,
        Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
        Tensor.share_memory_: _share_memory_,
        Tensor.tolist: _read_as_floats("tolist"),
        Tensor.numpy: _read_as_floats("numpy"),
        Tensor.__array__: _read_as_floats("__array__"),
    }
)
