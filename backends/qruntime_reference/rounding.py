"""Plain rounding: each block's scale covers its range exactly, and each value takes the nearest code."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import Format, Packed, Problem, Quantized, nearest_codes, spread, widen
from qruntime_reference.chunks import chunks


def _per_block(x: Tensor, format: Format, reduce: Callable[..., Tensor], neutral: float) -> Tensor:
    """fp32 `amin` or `amax` over the values that share a scale."""
    if format.block is None:
        axes = {"channel": 1, "expert": min(2, x.dim()), "tensor": x.dim()}[format.granularity]
        return reduce(x, tuple(range(-axes, 0)), keepdim=True).float()
    for axis, side in ((-1, format.block[1]), (-2, format.block[0]))[: x.dim()]:
        side = min(side, x.shape[axis])
        if short := -x.shape[axis] % side:
            x = F.pad(x, (0, short) if axis == -1 else (0, 0, 0, short), value=neutral)
        x = reduce(x.unflatten(axis, (-1, side)), axis)
    return x.float()


def _divide(values: Tensor, divisor: float) -> Tensor:
    # Some devices turn division by a Python number into multiplication by its reciprocal, which rounds differently.
    return values / torch.full_like(values, divisor)


def _round_outward(values: Tensor, dtype: torch.dtype, up: bool) -> Tensor:
    """Round fp32 toward one infinity, so that the stored range still covers every value."""
    if dtype == torch.float32:
        return values
    nearest = values.to(dtype)
    short = nearest.float() < values if up else nearest.float() > values
    # In sign and magnitude, adding one to the bits moves away from zero.
    step = torch.where(values > 0 if up else values < 0, 1, -1).to(torch.int16)
    return (nearest.view(torch.int16) + step * short).view(dtype)


def _power_of_two_scale(absmax: Tensor) -> Tensor:
    """e8m0: the power of two that puts absmax in (3.5, 7], where e2m1's largest value, 6, is the nearest."""
    bits = absmax.view(torch.int32)
    exponent = (bits >> 23) - 2 + ((bits & 0x7FFFFF) > 0x600000).int()
    return torch.where(absmax.isfinite(), exponent.clamp(0, 254), 255).to(torch.uint8).view(torch.float8_e8m0fnu)


def _symmetric_scale(low: Tensor, high: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """The scale, and nvfp4's global scale."""
    least, greatest = format.code_range
    absmax = torch.maximum(low.abs(), high.abs())
    if format.scale_dtype == torch.float8_e8m0fnu:
        return _power_of_two_scale(absmax), None
    if format.has_global_scale:
        finite = absmax.isfinite()
        overall = _divide(torch.where(finite, absmax, 0).amax(), greatest * 448)
        relative = _divide(absmax, greatest) / torch.where(overall == 0, 1, overall)
        return nearest_codes(torch.where(finite, relative, math.nan), Format("float8_e4m3fn")), overall
    scale = _divide(absmax, greatest)
    if least != -greatest and format.bits < 8:  # The longer negative side is worth having at these widths.
        scale = torch.maximum(_divide(high, greatest), _divide(low, least)).abs()
    return _round_outward(scale, format.scale_dtype, up=True), None


def choose_scales(x: Tensor, format: Format, scale: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Scale, offset and global scale. A static `scale` is kept, and an asymmetric range still starts at the minimum."""
    if scale is not None and format.kind != "uint":
        return scale, None, torch.ones((), dtype=torch.float32, device=x.device) if format.has_global_scale else None
    low = _per_block(x, format, torch.amin, math.inf)
    if scale is not None:
        return scale, _round_outward(low, scale.dtype, up=False), None
    high = _per_block(x, format, torch.amax, -math.inf)
    if format.kind != "uint":
        scale, overall = _symmetric_scale(low, high, format)
        return scale, None, overall
    offset = _round_outward(low, format.scale_dtype, up=False)
    return (
        _round_outward(_divide(high - offset.float(), format.code_range[1]), format.scale_dtype, up=True),
        offset,
        None,
    )


def encode(x: Tensor, format: Format, scale: Tensor, offset: Tensor | None, overall: Tensor | None) -> Quantized:
    """The nearest codes, against the scales as they are stored."""
    divisor = widen(scale) if overall is None else widen(scale) * overall
    values = x.float() if offset is None else x.float() - spread(offset.float(), format, x.shape)
    scaled = values / spread(torch.where(divisor == 0, 1, divisor), format, x.shape)
    return Quantized(format, nearest_codes(scaled, format), scale, offset, global_scale=overall)


def quantize(problem: Problem, x: Tensor, scale: Tensor | None) -> Packed:
    format, shape = problem.format, problem.shape
    scale, offset, overall = choose_scales(x, format, scale)
    size, dtype = problem.encoding.canonical_parts(shape)["data"]
    data = torch.empty(size, dtype=torch.uint8, device=x.device)
    for rows, scales in chunks(format, shape):
        chunk = encode(x[rows], format, scale[scales], None if offset is None else offset[scales], overall)
        data[rows] = Packed.from_quantized(chunk).parts[0].view(torch.uint8)
    parts = (part.contiguous() for part in (data.view(dtype), scale, offset, overall) if part is not None)
    return Packed(problem.encoding, shape, tuple(parts))
