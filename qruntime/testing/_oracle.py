"""Exact results in float64, each with the error that rounding can explain. Shares no arithmetic with any backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._dispatch.interface import Precision
from qruntime._ops.activations import ACTIVATIONS
from qruntime._quant.format import Format
from qruntime._quant.values import Quantized

FP32_ROUNDING = 2.0**-24
# A term is rounded at most in: x's scale, x, w's scale, w's offset, w, the product, the sum's scaling, the bias.
_ROUNDINGS_PER_TERM = 8
# No activation is steeper than this, and fp32 versions of them are good to about 2**-20 of their argument.
_STEEPEST_ACTIVATION = 1.13
_ACTIVATION_ERROR = 2.0**-20


@dataclass(frozen=True)
class Bounded:
    """A value, and how far from it a correct kernel may be."""

    value: Tensor
    error: Tensor

    def rounded_to(self, dtype: torch.dtype) -> "Bounded":
        info = torch.finfo(dtype)
        rounding = (self.value.abs() + self.error).clamp(min=info.smallest_normal) * info.eps / 2
        return Bounded(self.value, self.error + rounding)


def block_ids(format: Format, shape: torch.Size) -> Tensor:
    """For each element, the flat index of its scale."""
    grid = format.scale_shape(shape)
    sides = [1] * len(shape)
    if format.block:
        sides[-2:] = format.block[-len(shape) :]
    positions = torch.meshgrid(*(torch.arange(size) for size in shape), indexing="ij")
    ids = torch.zeros(shape, dtype=torch.int64)
    for position, side, count in zip(positions, sides, grid, strict=True):
        ids = ids * count + (position // side if count > 1 else 0)
    return ids


def per_element(grid: Tensor, format: Format, shape: torch.Size) -> Tensor:
    return grid.double().flatten()[block_ids(format, shape)]


def block_maximum(values: Tensor, format: Format) -> Tensor:
    """The greatest value of each block, NaN if it has one, in the shape of the scales."""
    grid = format.scale_shape(values.shape)
    empty = values.new_zeros(grid).flatten()
    ids = block_ids(format, values.shape).flatten()
    return empty.scatter_reduce(0, ids, values.flatten(), "amax", include_self=False).view(grid)


def exact_values(q: Quantized) -> tuple[Tensor, Tensor]:
    """The values, and the size of the terms behind each: a kernel may apply codes and offsets separately."""
    format, shape = q.format, q.codes.shape
    codes = torch.tensor(format.table).double()[q.codes.long()] if format.table else q.codes.double()
    scale = per_element(q.scale, format, shape) * (1 if q.global_scale is None else q.global_scale.double())
    offset = torch.zeros_like(scale) if q.offset is None else per_element(q.offset, format, shape)
    if q.zero_point is not None:
        offset = -per_element(q.zero_point, format, shape) * scale
    # Integer codes may be stored shifted by half their range, with the shift taken off after summing.
    shift = 2 ** (format.bits - 1) if format.kind in ("int", "uint") else 0
    return codes * scale + offset, (codes.abs() + shift) * scale.abs() + offset.abs()


def round_to_codes(scaled: Tensor, format: Format) -> Tensor:
    limit = format.code_range[1]
    clamped = scaled.clamp(-limit, limit)
    return (clamped.nan_to_num(0.0).round() if format.kind == "int" else clamped).to(format.code_dtype)


def quantize_input(x: Tensor, format: Format, scale: Tensor | None = None) -> Quantized:
    """The rule for int8 and fp8, in the fp32 that it is stated in."""
    if scale is None:
        scale = block_maximum(x.float().abs(), format) / format.code_range[1]
    divisor = per_element(scale, format, x.shape).float()
    return Quantized(format, round_to_codes(x.float() / divisor.where(divisor != 0, 1), format), scale)


def product(x: Bounded, w: Tensor, w_size: Tensor, bias: Tensor | None, precision: Precision) -> Bounded:
    """`x @ w.T + bias`. A sum of n terms, in any order, is off by at most n roundings of the sum of their sizes."""
    inner = w.shape[-1]
    coarse_terms = min(precision.sum_length or inner, inner)
    relative = coarse_terms * precision.sums + _ROUNDINGS_PER_TERM * precision.operands
    relative += (inner // coarse_terms) * FP32_ROUNDING
    bias = torch.zeros(()) if bias is None else bias.double()
    size = (x.value.abs() + x.error) @ w_size.T + bias.abs()
    return Bounded(x.value @ w.T + bias, relative * size + x.error @ w.abs().T)


def activate(y: Bounded, name: str) -> Bounded:
    return Bounded(ACTIVATIONS[name](y.value), _STEEPEST_ACTIVATION * y.error + _ACTIVATION_ERROR * y.value.abs())


def gate(y: Bounded, name: str, precision: Precision) -> Bounded:
    (gate_value, up), (gate_error, up_error) = y.value.chunk(2, -1), y.error.chunk(2, -1)
    active = activate(Bounded(gate_value, gate_error), name)
    value = active.value * up
    error = active.error * (up.abs() + up_error) + active.value.abs() * up_error
    return Bounded(value, error + 2 * precision.operands * (value.abs() + error))


def requantize(y: Bounded, format: Format) -> Bounded:
    """Round an inexact value through a format. Near a tie, either neighbouring code is right."""
    q = quantize_input(y.value, format)
    scale = per_element(q.scale, format, y.value.shape)
    scale_error = per_element(block_maximum(y.error, format), format, y.value.shape) / format.code_range[1]
    scale_error += 2 * FP32_ROUNDING * scale
    tiny = torch.finfo(torch.float64).tiny
    scales = ((scale - scale_error).clamp(min=tiny), (scale + scale_error).clamp(min=tiny))
    corners = [round_to_codes(v / s, format).double() for v in (y.value - y.error, y.value + y.error) for s in scales]
    codes = q.codes.double()
    code_error = (torch.stack(corners) - codes).abs().amax(0)
    return Bounded(codes * scale, code_error * (scale + scale_error) + codes.abs() * scale_error)


def assert_within(found: Tensor, expected: Bounded) -> None:
    """Element by element. Where the exact result is not finite, the kernel's must not be either."""
    assert found.shape == expected.value.shape, f"expected the shape {expected.value.shape}, got {found.shape}"
    limit = torch.finfo(found.dtype).max if found.is_floating_point() else torch.inf
    values = found.cpu().double()
    overflows = values.isinf() & (expected.value.abs() + expected.error > limit)
    close = ((values - expected.value).abs() <= expected.error) | overflows
    wrong = ~torch.where(expected.value.isfinite(), close, ~values.isfinite())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} values are wrong; at {at}, "
            f"got {values[at]:.9g} for {expected.value[at]:.9g} +- {expected.error[at]:.3g}"
        )
