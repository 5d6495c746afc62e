"""Ops that change how values are held: quantize, dequantize and repack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime._dispatch.interface import Problem
from qruntime._dispatch.layouts import check_parts, part_specs, relayout
from qruntime._dispatch.registry import LAYOUTS
from qruntime._dispatch.selection import backend_for, choose, preferred_layout
from qruntime._ops.checks import check_dtype, check_operand
from qruntime._ops.registration import as_arguments, dense, dense_or_none, from_arguments, kernel_op, runs_directly
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Encoding, Packed, Shape
from qruntime._quant.transform import Transform
from qruntime._torch_internals import shares_memory


def empty_parts(encoding: Encoding, shape: Shape, device: torch.device) -> list[Tensor]:
    return [torch.empty(size, dtype=dtype, device=device) for size, dtype in part_specs(encoding, shape)]


def _check_quantize(x: Tensor, tag: str, scale: Tensor | None) -> Encoding:
    encoding = Encoding.from_tag(tag)
    check_dtype("the tensor to quantize", x.dtype)
    if x.dim() == 0:
        raise ValueError("the tensor to quantize needs at least one axis, got a scalar")
    check_operand("scale", scale, encoding.format.scale_shape(x.shape), x.device, (encoding.scale_dtype,))
    if encoding.has_sub_scales or encoding != Encoding.default(encoding.format, None if scale is None else scale.dtype):
        raise ValueError(f"quantize does not produce the encoding {tag!r}")
    return encoding


def _fake_quantize(x: Tensor, tag: str, scale: Tensor | None) -> list[Tensor]:
    return empty_parts(_check_quantize(x, tag, scale), tuple(x.shape), x.device)


@kernel_op("packed_quantize(Tensor x, str encoding, Tensor? scale) -> Tensor[]", _fake_quantize)
def _quantize(x: Tensor, tag: str, scale: Tensor | None) -> list[Tensor]:
    encoding, shape = _check_quantize(x, tag, scale), tuple(x.shape)
    if x.numel() == 0:
        parts = empty_parts(encoding, shape, x.device)
        for part in parts:
            part.view(-1).view(torch.uint8).zero_()
        return parts
    problem = Problem("quantize", x.device, encoding, shape, x.dtype, x.dtype, static_scale=scale is not None)
    # The copy keeps the result from sharing memory with the caller's scale.
    return list(choose(problem).run(dense(x), dense_or_none(None if scale is None else scale.clone())).parts)


def _fake_dequantize(parts: Sequence[Tensor], tag: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    check_dtype("dtype", dtype)
    return torch.empty(tuple(shape), dtype=dtype, device=from_arguments(parts, tag, shape).device)


@kernel_op(
    "packed_dequantize(Tensor[] parts, str encoding, SymInt[] shape, ScalarType dtype) -> Tensor", _fake_dequantize
)
def _dequantize(parts: Sequence[Tensor], tag: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    check_dtype("dtype", dtype)
    packed = from_arguments(parts, tag, shape)
    if 0 in packed.shape:
        return torch.empty(packed.shape, dtype=dtype, device=packed.device)
    choice = choose(Problem("dequantize", packed.device, packed.encoding, packed.shape, dtype, dtype))
    values: Tensor = choice.run(relayout(packed, choice.problem.encoding.layout))
    return values


def _fake_repack(parts: Sequence[Tensor], tag: str, shape: Sequence[int], layout: str) -> list[Tensor]:
    packed = from_arguments(parts, tag, shape)
    encoding = packed.encoding.in_layout(layout)
    result = empty_parts(encoding, packed.shape, packed.device)
    check_parts(Packed(encoding, packed.shape, tuple(result)))
    return result


@kernel_op("repack(Tensor[] parts, str encoding, SymInt[] shape, str layout) -> Tensor[]", _fake_repack)
def _repack(parts: Sequence[Tensor], tag: str, shape: Sequence[int], layout: str) -> list[Tensor]:
    _fake_repack(parts, tag, shape, layout)
    moved = relayout(from_arguments(parts, tag, shape), layout).parts
    # An op may not return its inputs' memory.
    return [new.clone() if any(shares_memory(new, old) for old in parts) else new for new in moved]


def has_own_scales(packed: Packed) -> bool:
    """Whether each index of the first axis has scales that no other shares."""
    format = packed.format
    spans_rows = format.granularity == "expert" or (format.block is not None and format.block[0] > 1)
    return format.granularity != "tensor" and len(packed.shape) > (2 if spans_rows else 1)


def _check_select(parts: Sequence[Tensor], tag: str, shape: Sequence[int], index: Tensor) -> Packed:
    packed = from_arguments(parts, tag, shape)
    check_operand("index", index, (index.numel(),), packed.device, (torch.int64,))
    if not has_own_scales(packed):
        raise ValueError(f"the first axis of {packed.format} of shape {packed.shape} shares its scales")
    return packed


def _fake_select(parts: Sequence[Tensor], tag: str, shape: Sequence[int], index: Tensor) -> list[Tensor]:
    packed = _check_select(parts, tag, shape, index)
    return empty_parts(packed.encoding.in_layout(CANONICAL), (index.shape[0], *shape[1:]), packed.device)


@kernel_op("packed_select(Tensor[] parts, str encoding, SymInt[] shape, Tensor index) -> Tensor[]", _fake_select)
def _select(parts: Sequence[Tensor], tag: str, shape: Sequence[int], index: Tensor) -> list[Tensor]:
    packed, index = _check_select(parts, tag, shape, index), dense(index)
    if index.numel() == 0:
        return _fake_select(parts, tag, shape, index)
    if index.is_cpu and type(index) is Tensor:
        least, greatest = map(int, index.aminmax())
        if least < 0 or greatest >= shape[0]:
            raise IndexError(f"index {least if least < 0 else greatest} is out of range for {shape[0]} rows")
    layout = packed.encoding.layout
    if layout != CANONICAL and (selected := LAYOUTS[layout].unpack_selected(packed, index)) is not None:
        return list(selected)
    # As bytes, since few devices index 8-bit floats.
    return [
        part.view(torch.uint8).index_select(0, index).view(part.dtype)
        if part.element_size() == 1
        else part.index_select(0, index)
        if part.dim()
        else part.clone()
        for part in relayout(packed, CANONICAL).parts
    ]


def select_packed(packed: Packed, index: Tensor) -> Packed:
    """Some rows or matrices, in the canonical layout, without unpacking the rest. Needs `has_own_scales`."""
    parts = _select(*as_arguments(packed), index.long())
    return Packed(packed.encoding.in_layout(CANONICAL), (index.shape[0], *packed.shape[1:]), tuple(parts))


def quantize_packed(x: Tensor, format: Format, scale: Tensor | None = None) -> Packed:
    """Quantize into the canonical layout. A static `scale` has its full shape."""
    encoding = Encoding.default(format, None if scale is None else scale.dtype)
    return Packed(encoding, tuple(x.shape), tuple(_quantize(x, encoding.tag, scale)))


def dequantize_packed(packed: Packed, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float64:
        return dequantize_packed(packed, torch.float32).double()
    return _dequantize(*as_arguments(packed), dtype)


def as_factors(values: Tensor, format: Format) -> tuple[Packed, Transform]:
    """fp32 values with nothing rounded: codes of zero, and factors of which one is the identity."""
    rows, columns = (1, *values.shape)[-2:]
    identity = torch.eye(min(rows, columns), dtype=values.dtype, device=values.device).repeat(*values.shape[:-2], 1, 1)
    if values.dim() == 1:
        up, down = identity[0], values[None]
    else:
        up, down = (identity, values) if rows <= columns else (values, identity)
    return pack_for_device(quantize_packed(torch.zeros_like(values), format)), Transform(down=down, up=up)


def repack(packed: Packed, layout: str = CANONICAL) -> Packed:
    if packed.encoding.layout == layout:
        return packed
    if runs_directly(packed.parts):  # Unlike the op, this may share the parts that two layouts have in common.
        return relayout(from_arguments(*as_arguments(packed)), layout)
    return Packed(packed.encoding.in_layout(layout), packed.shape, tuple(_repack(*as_arguments(packed), layout)))


def pack_for_device(packed: Packed) -> Packed:
    """Make a weight ready for the tuned kernels of the device that it is on."""
    if any(isinstance(size, torch.SymInt) for size in packed.shape):
        return packed  # An activation in a compiled graph: a layout's padding would tie the graph to its size.
    if packed.encoding.has_sub_scales and (backend := backend_for(packed.device)) and not backend.sub_scales:
        packed = repack(packed).flattened()
    return repack(packed, preferred_layout(packed.encoding, packed.shape, packed.device))


def move(packed: Packed, device: torch.device) -> Packed:
    """Only the canonical form crosses between devices."""
    canonical = repack(packed)
    parts = tuple(part.to(device) for part in canonical.parts)
    return pack_for_device(Packed(canonical.encoding, canonical.shape, parts))
