"""Check codes and scales that come from outside, and bring them to their canonical shapes."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from qruntime._ops.checks import check_dtype, check_is_tensor
from qruntime._quant.format import Format
from qruntime._quant.values import FLOAT_DTYPES, Quantized
from qruntime._torch_internals import needs_grad

_INTEGER_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def as_tensor(name: str, number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    least, greatest = (torch.finfo(dtype).tiny, torch.finfo(dtype).max) if dtype.is_floating_point else (1, 2**62)
    if number != 0 and not least <= abs(number) <= greatest:
        raise ValueError(f"{name} must be a finite number that {dtype} can hold")
    return torch.full((), float(number) if dtype.is_floating_point else number, dtype=dtype, device=device)


def _constant(name: str, value: Tensor) -> Tensor:
    if needs_grad(value):
        raise ValueError(f"{name} requires a gradient, but gets none here; pass {name}.detach()")
    return value.detach()


def as_grid(
    name: str,
    value: Tensor | float,
    format: Format,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
) -> Tensor:
    """Bring scales to `format.scale_shape(shape)`.

    They may also be one number, lack a last axis of size 1, or have size 1 along any axis.
    """
    grid = format.scale_shape(shape)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = as_tensor(name, value, torch.float32 if torch.float32 in dtypes else torch.int64, device)
    check_is_tensor(name, value)
    assert isinstance(value, Tensor)
    value = _constant(name, value.float() if value.dtype == torch.float64 else value)
    check_dtype(name, value.dtype, dtypes)
    if value.device != device and not (value.dim() == 0 and value.is_cpu):
        raise ValueError(f"{name} is on {value.device}, but its tensor is on {device}")
    found = tuple(value.shape)
    if len(found) == len(grid) - 1 and grid[-1] == 1:
        value = value.unsqueeze(-1)
    elif value.numel() == 1:
        value = value.reshape([1] * len(grid))
    if value.dim() != len(grid) or any(size not in (1, full) for size, full in zip(value.shape, grid, strict=True)):
        raise ValueError(f"{name} for {format} of shape {tuple(shape)} must have the shape {grid}, got {found}")
    return value.to(device).expand(grid)


def static_scale(
    name: str, scale: Tensor | float, format: Format, shape: Sequence[int], device: torch.device
) -> Tensor:
    """A caller's scale for values that are yet to be quantized."""
    if isinstance(scale, int | float) and not 0 < scale < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {scale}")
    return as_grid(name, scale, format, shape, device, (*FLOAT_DTYPES, format.scale_dtype))


def _extremes(values: Tensor) -> tuple[int, int]:
    """The least and greatest integer, or zeros where there is no data to read."""
    if type(values) is not Tensor or values.is_meta or values.numel() == 0:
        return 0, 0
    return int(values.min()), int(values.max())


def _checked_codes(codes: Tensor, format: Format) -> Tensor:
    check_is_tensor("codes", codes)
    if codes.dim() == 0:
        raise ValueError("codes need at least one axis, got a scalar")
    if format.kind == "float8":
        check_dtype(f"{format} codes", codes.dtype, (format.code_dtype,))
    elif not (format.element == "uint1" and codes.dtype == torch.bool):
        check_dtype(f"{format} codes", codes.dtype, _INTEGER_DTYPES)
        low, high = (0, len(format.table) - 1) if format.table else format.code_range
        if format.bits < 8 or codes.dtype != format.code_dtype:
            least, greatest = _extremes(codes)
            if least < low or greatest > high:
                raise ValueError(f"{format} codes must be from {low} to {high}, got {least} to {greatest}")
    return _constant("codes", codes).to(format.code_dtype, copy=format.bits == 8)


def checked_values(
    codes: Tensor,
    scale: Tensor | float,
    format: Format,
    offset: Tensor | float | None,
    zero_point: Tensor | int | None,
    global_scale: Tensor | float | None,
) -> Quantized:
    """The result shares no memory with the arguments."""
    if offset is not None and zero_point is not None:
        raise ValueError("give an offset or a zero_point, not both")
    if format.kind != "uint" and (offset is not None or zero_point is not None):
        raise ValueError(f"{format} is symmetric, so it has no offset or zero_point; the uint elements do")
    if not format.has_global_scale and global_scale is not None:
        raise ValueError(f"{format} has no global_scale; only nvfp4 does")
    codes = _checked_codes(codes, format)
    where = (format, codes.shape, codes.device)
    if format.scale_dtype == torch.float8_e8m0fnu and isinstance(scale, Tensor) and scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = as_grid("scale", scale, *where, (*FLOAT_DTYPES, format.scale_dtype)).clone()
    if zero_point is not None:
        if isinstance(zero_point, float):
            raise TypeError(f"zero_point must be an integer, got {zero_point}; a float goes in offset")
        zero_point = as_grid("zero_point", zero_point, *where, _INTEGER_DTYPES)
        least, greatest = _extremes(zero_point)
        if least >= 0 and greatest <= 255:
            return Quantized(format, codes, scale, zero_point=zero_point.to(torch.uint8, copy=True))
        offset = -zero_point.float() * scale.float()
    if format.kind == "uint":
        offset = torch.zeros_like(scale) if offset is None else as_grid("offset", offset, *where).clone()
        return Quantized(format, codes, scale, offset)
    if not format.has_global_scale:
        return Quantized(format, codes, scale)
    if global_scale is None or isinstance(global_scale, int | float):
        global_scale = as_tensor(
            "global_scale", 1 if global_scale is None else global_scale, torch.float32, codes.device
        )
    check_is_tensor("global_scale", global_scale)
    overall = _constant("global_scale", global_scale).to(codes.device, torch.float32)
    if overall.numel() == 1:
        return Quantized(format, codes, scale, global_scale=overall.reshape(()).clone())
    rows = as_grid("global_scale", overall, Format(format.element), codes.shape, codes.device)
    return Quantized(format, codes, scale, global_scale=rows.clone())
