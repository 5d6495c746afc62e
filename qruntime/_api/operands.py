"""Bring the loose arguments of a matmul to the forms that its op takes."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._ops.checks import check_device, check_dtype, check_inner_size, check_is_tensor, check_rank
from qruntime._ops.convert import as_factors, dequantize_packed, quantize_packed
from qruntime._ops.matmuls import kernels_take
from qruntime._quant.format import Format
from qruntime._quant.joining import Weight
from qruntime._quant.packed import Encoding, Packed
from qruntime._quant.transform import NO_TRANSFORM
from qruntime._quant.values import Quantized, spread_rows
from qruntime._tensor.from_codes import as_tensor, static_scale
from qruntime._tensor.qtensor import QTensor, canonical, float_values

_PLAIN_ELEMENTS = {
    Format(name).code_dtype: name
    for name in ("int8", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
}


@functools.cache
def _element_format(dtype: torch.dtype, granularity: str = "channel") -> Format:
    return Format.parse(f"{_PLAIN_ELEMENTS[dtype]}-{granularity}")


def _plain_format(w: Tensor, scale: Tensor) -> Format:
    rows, found = tuple(w.shape[:-1]), tuple(scale.shape)
    if found in (rows, (*rows, 1)):
        return _element_format(w.dtype)
    if scale.numel() == 1 and scale.dim() <= w.dim():
        return _element_format(w.dtype, "tensor")
    if found[:-1] == rows and 0 < found[-1] <= w.shape[-1] and w.shape[-1] % found[-1] == 0:
        return _element_format(w.dtype, f"g{w.shape[-1] // found[-1]}")
    raise ValueError(
        f"scale of shape {found} does not fit the weight of shape {tuple(w.shape)}: give one scale, one for each row "
        f"{rows}, or groups that divide a row evenly. QTensor.from_codes takes partial groups and blocks"
    )


def _stored_as_shown(w: QTensor) -> Packed:
    """Repack a transposed view, exactly: scales that ran along rows become blocks that run down columns."""
    stored = canonical(w).to_quantized()
    format = stored.format
    if format.granularity not in ("tensor", "expert"):
        rows, columns = format.block or (1, max(w.shape[-2], 1))
        format = Format(format.element, "block", (columns, rows))
    offset, zero_point = (None if part is None else part.mT for part in (stored.offset, stored.zero_point))
    values = Quantized(format, stored.codes.mT, stored.scale.mT, offset, zero_point, stored.global_scale)
    return Packed.from_quantized(values)


def weight_operand(w: Tensor, scale: Tensor | float | None, axes: str, name: str = "the weight") -> Weight:
    """The stored data of a QTensor, or of a plain 8-bit tensor with its scale."""
    check_is_tensor(name, w)
    check_rank(name, w.shape, axes)
    if isinstance(w, QTensor):
        if scale is not None:
            raise ValueError("a QTensor holds its own scales, so scale must be None; pass a bias as bias=")
        if w._arrangement.kind == "transposed" and w._contents.transform:  # Its transform would act on the outputs.
            return as_factors(float_values(w, torch.float32), w.format)
        if w._arrangement.kind == "transposed" and not w._contents.packed.encoding.row_global_scale:
            return _stored_as_shown(w), NO_TRANSFORM
        if w._arrangement.kind != "plain":
            raise ValueError(f"{name} must be quantized along its last axis, but it is a {w._arrangement.kind} view")
        return w._contents.packed, w._contents.transform
    if w.dtype not in _PLAIN_ELEMENTS:
        raise TypeError(f"{name} must be a QTensor, or an int8 or fp8 tensor with a scale, got a {w.dtype} tensor")
    if scale is None:
        raise ValueError(f"a plain {w.dtype} weight needs a scale")
    if isinstance(scale, int | float):
        scale = as_tensor("scale", scale, torch.float32, w.device)
    check_is_tensor("scale", scale)
    scale = scale.detach().float() if scale.dtype == torch.float64 else scale.detach()
    check_dtype("scale", scale.dtype)
    if scale.device != w.device and not (scale.dim() == 0 and scale.is_cpu):
        raise ValueError(f"scale is on {scale.device}, but the weight is on {w.device}")
    format = _plain_format(w, scale)
    grid = scale.to(w.device).reshape(format.scale_shape(w.shape))
    return Packed(Encoding(format, scale.dtype), tuple(w.shape), (w.detach(), grid)), NO_TRANSFORM


class Input(NamedTuple):
    """x as `[M, K]`, in float or as 8-bit codes, with a format and scales that kernels take."""

    rows: Tensor
    format: Format | None = None
    scale: Tensor | None = None

    @property
    def format_name(self) -> str | None:
        return None if self.format is None else self.format.name

    def values(self) -> Tensor:
        """x after its rounding, which is what the matmul multiplies."""
        if self.format is None:
            return self.rows
        if self.scale is not None and self.rows.element_size() == 1:
            packed = Packed(Encoding.default(self.format), tuple(self.rows.shape), (self.rows, self.scale))
        else:
            packed = quantize_packed(self.rows, self.format, self.scale)
        return dequantize_packed(packed, torch.float32)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _quantized_input(packed: Packed) -> Input:
    format = packed.format
    if format.bits != 8 or format.kind == "uint":
        return Input(as_rows(dequantize_packed(packed, torch.float32)))
    codes, scale = packed.parts
    if format.granularity == "tensor":
        return Input(as_rows(codes), format, scale.reshape(1, 1).float())
    by_row = Format(format.element, "group", (1, format.block[1])) if format.block else Format(format.element)
    return Input(as_rows(codes), by_row, as_rows(spread_rows(scale, format, packed.shape)).float())


def check_input(x: Tensor, w: Packed) -> None:
    check_inner_size(x.shape, w.shape)
    check_dtype("x", x.dtype)
    check_device("the weight", w.device, x.device)


def input_operand(x: Tensor, format: Format | None, scale: Tensor | float | None) -> Input:
    if format is None and scale is not None:
        raise ValueError("input_scale needs an input_format")
    if isinstance(x, QTensor):
        if x._arrangement.kind == "plain" and scale is None and format in (None, x.format):
            return _quantized_input(canonical(x))
        x = float_values(x, torch.float32)
    x = x.detach() if x.requires_grad else x
    if format is None:
        return Input(as_rows(x))
    grid = None if scale is None else static_scale("input_scale", scale, format, x.shape, x.device)
    if kernels_take(format):
        return Input(as_rows(x), format, None if grid is None else as_rows(grid).float())
    return _quantized_input(quantize_packed(x, format, grid))


def autocast_input(x: Tensor) -> Tensor:
    """Under autocast a matmul runs in the lower precision, as `F.linear` does."""
    device = x.device.type
    if x.is_floating_point() and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
