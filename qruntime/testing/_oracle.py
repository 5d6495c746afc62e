"""Exact results in float64, each with the error that rounding can explain. Shares no arithmetic with any backend.

These are functions of CPU tensors and a `Precision`, and know nothing of cases, so any one call can be checked:

    x_values = rounded_input(x, problem.input_format, input_scale, precision)
    assert_result(y, matmul(x_values, weight(w.to_quantized()), bias, precision), problem.out_dtype)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._dispatch.interface import Precision
from qruntime._ops.activations import ACTIVATIONS
from qruntime._quant.format import Format
from qruntime._quant.values import Quantized
from qruntime.testing._bounds import Bounded

FP32_ROUNDING = 2.0**-24
# A term is rounded at most in: x's scale, x, w and their product; and, with codes and offsets perhaps still apart, in
# w's scale, w's offset, the sum's scaling and the bias.
_ROUNDINGS_OF_VALUES = _ROUNDINGS_OF_PARTS = 4
# No activation is steeper than this, and fp32 versions of them are good to about 2**-20 of their argument.
_STEEPEST_ACTIVATION = 1.13
_ACTIVATION_ERROR = 2.0**-20


class ExactWeight(NamedTuple):
    """A weight's values, and the size of the terms behind each: a kernel may apply codes and offsets separately."""

    value: Tensor
    parts: Tensor
    """The root of the sum of the squares of `code * scale` and the offset, or the shift if that is larger."""
    size: Tensor
    """The sum of all three. Integer codes may be stored with a shift of half their range, taken off after summing."""


def block_ids(format: Format, shape: torch.Size) -> Tensor:
    """For each element, the flat index of its scale."""
    sides = [1] * len(shape)
    if format.block:
        sides[-2:] = format.block[-len(shape) :]
    ids = torch.zeros((), dtype=torch.int64)
    for size, side, count in zip(shape, sides, format.scale_shape(shape), strict=True):
        ids = ids.unsqueeze(-1) * count + (torch.arange(size) // side if count > 1 else 0)
    return ids.expand(shape)


def per_element(grid: Tensor, format: Format, shape: torch.Size) -> Tensor:
    return grid.double().take(block_ids(format, shape))


def block_maximum(values: Tensor, format: Format) -> Tensor:
    """The greatest value of each block, NaN if it has one, in the shape of the scales."""
    grid = format.scale_shape(values.shape)
    empty = values.new_zeros(grid).flatten()
    ids = block_ids(format, values.shape).flatten()
    return empty.scatter_reduce(0, ids, values.flatten(), "amax", include_self=False).view(grid)


def weight(q: Quantized) -> ExactWeight:
    format, shape = q.format, q.codes.shape
    codes = torch.tensor(format.table).double()[q.codes.long()] if format.table else q.codes.double()
    scale = per_element(q.scale, format, shape) * (1 if q.global_scale is None else q.global_scale.double())
    offset = torch.zeros(()) if q.offset is None else per_element(q.offset, format, shape)
    if q.zero_point is not None:
        offset = -per_element(q.zero_point, format, shape) * scale
    scaled, shift = codes * scale, scale.abs() * (2 ** (format.bits - 1) if format.kind in ("int", "uint") else 0)
    return ExactWeight(scaled + offset, scaled.hypot(offset).maximum(shift), scaled.abs() + offset.abs() + shift)


def _round_to_codes(scaled: Tensor, format: Format) -> Tensor:
    limit = format.code_range[1]
    clamped = scaled.clamp(-limit, limit)
    return (clamped.nan_to_num(0.0).round() if format.kind == "int" else clamped).to(format.code_dtype)


def _code_step(scaled: Tensor, format: Format) -> Tensor:
    """The distance between the two codes on either side of each value."""
    if format.kind == "int":
        return torch.ones_like(scaled)
    size = scaled.abs().clamp(torch.finfo(format.code_dtype).smallest_normal, format.code_range[1])
    return torch.exp2(size.log2().floor() - (3 if "e4m3" in format.element else 2))


def _scaled(x: Tensor, format: Format, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """x over its scales, and those: the rule for int8 and fp8, in the fp32 that it is stated in."""
    if scale is None:
        scale = block_maximum(x.float().abs(), format) / format.code_range[1]
    divisor = per_element(scale, format, x.shape).float()
    return x.float() / divisor.where(divisor != 0, 1), scale


def quantize_input(x: Tensor, format: Format, scale: Tensor | None = None) -> Quantized:
    scaled, scale = _scaled(x, format, scale)
    return Quantized(format, _round_to_codes(scaled, format), scale)


def rounded_input(x: Tensor, format: Format | None, static_scale: Tensor | None, precision: Precision) -> Bounded:
    """The values of x after a quantizer. Where it may take either of two codes, the value is midway between them."""
    if format is None:
        return Bounded.within(x.double())
    scaled, scale = _scaled(x, format, static_scale)
    step = _code_step(scaled, format)
    leeway = precision.tie_width * step
    low, high = (_round_to_codes(edge, format).double() for edge in (scaled - leeway, scaled + leeway))
    ulps = precision.scale_ulps if static_scale is None else 0
    scale_error = per_element(ulps * (scale.nextafter(2 * scale) - scale), format, x.shape)
    scale = per_element(scale, format, x.shape)
    error = (high - low) / 2 * scale + torch.maximum(low.abs(), high.abs()) * scale_error
    # Either code is the whole of this error away, where a rounding is on average less than half of its greatest.
    # And a kernel that rounds x first moves a code by a step, as often as that rounding is a share of the step.
    moved = (precision.operands * scaled.abs().clamp(max=format.code_range[1]) * step).sqrt() * scale
    return Bounded((low + high) / 2 * scale, error, moved.hypot(2 * error))


def dequantized(w: ExactWeight, precision: Precision) -> Bounded:
    return Bounded.within(w.value, 3 * precision.operands * w.size)


def matmul(x: Bounded, w: ExactWeight, bias: Tensor | None, precision: Precision) -> Bounded:
    """`x @ w.T + bias`. A sum of n terms, in any order, is off by at most n roundings of the sum of their sizes."""
    inner, operands = w.value.shape[-1], precision.operands
    coarse_terms = min(precision.sum_length or inner, inner)
    sums = coarse_terms * precision.sums + (inner // coarse_terms) * FP32_ROUNDING
    bias = torch.zeros(()) if bias is None else bias.double()
    dots = x.value @ w.value.T

    size = (x.value.abs() + x.worst) @ w.size.T + bias.abs()
    worst = (sums + (_ROUNDINGS_OF_VALUES + _ROUNDINGS_OF_PARTS) * operands) * size + x.worst @ w.value.abs().T

    # Tensor cores truncate their sums, so those errors add up in full, but on partial sums in which terms cancel.
    squares = w.value.square()
    by_term = operands**2 * (_ROUNDINGS_OF_VALUES * squares + _ROUNDINGS_OF_PARTS * w.parts.square())
    variance = (x.value.square() + x.spread.square()) @ (by_term + (sums * w.size).square()).T
    # A scale that a whole row shares moves the whole sum, as do the last two steps.
    variance += (_ROUNDINGS_OF_PARTS * operands**2 + sums**2) * (dots.square() + bias.square())
    return Bounded(dots + bias, worst, (variance + x.spread.square() @ squares.T).sqrt())


def grouped_matmul(x: Bounded, w: ExactWeight, bias: Tensor | None, owners: Tensor, precision: Precision) -> Bounded:
    """`owners` has each row's expert. Rows whose owner is no expert are exactly zero."""
    experts, columns, _ = w.value.shape
    value, worst, spread = torch.zeros(3, len(owners), columns, dtype=torch.float64)
    for expert in owners[(owners >= 0) & (owners < experts)].unique().tolist():
        rows = owners == expert
        part, matrix = Bounded(x.value[rows], x.worst[rows], x.spread[rows]), ExactWeight(*(t[expert] for t in w))
        y = matmul(part, matrix, None if bias is None else bias[expert], precision)
        value[rows], worst[rows], spread[rows] = y.value, y.worst, y.spread
    return Bounded(value, worst, spread)


def activate(y: Bounded, name: str) -> Bounded:
    own = _ACTIVATION_ERROR * y.value.abs()
    return Bounded(ACTIVATIONS[name](y.value), *(_STEEPEST_ACTIVATION * error + own for error in (y.worst, y.spread)))


def _gate(y: Bounded, name: str, precision: Precision) -> Bounded:
    gate, up = activate(y.map(lambda t: t.chunk(2, -1)[0]), name), y.map(lambda t: t.chunk(2, -1)[1])
    worst = gate.worst * (up.value.abs() + up.worst) + gate.value.abs() * up.worst
    spread = (gate.spread * (up.value.abs() + up.spread)).hypot(gate.value * up.spread)
    return Bounded(gate.value * up.value, worst, spread).rounded(precision.operands, times=2)


def _requantize(y: Bounded, format: Format, precision: Precision) -> Bounded:
    """Round an inexact value through a format. Near a tie, either neighbouring code is right."""
    scaled, scale = _scaled(y.value, format, None)
    codes, step = _round_to_codes(scaled, format).double(), _code_step(scaled, format).double()
    scale = per_element(scale, format, y.value.shape)
    scale_error = per_element(block_maximum(y.worst, format), format, y.value.shape) / format.code_range[1]
    scale_error += 2 * (1 + precision.scale_ulps) * FP32_ROUNDING * scale
    tiny = torch.finfo(torch.float64).tiny
    scales = ((scale - scale_error).clamp(min=tiny), (scale + scale_error).clamp(min=tiny))
    reach = y.worst + precision.tie_width * step * scales[1]
    corners = [_round_to_codes(v / s, format).double() for v in (y.value - reach, y.value + reach) for s in scales]
    code_error = (torch.stack(corners) - codes).abs().amax(0)
    worst = code_error * (scale + scale_error) + codes.abs() * scale_error
    # The kernel's code is within half a step of its own value, as this code is of this value.
    both_roundings = ((0.5 + precision.tie_width) * step + (codes - scaled).abs()) * scale
    return Bounded(codes * scale, worst, torch.minimum(y.spread.hypot(both_roundings), worst))


def moe(
    x: Tensor,
    gate_up: ExactWeight,
    down: ExactWeight,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    input_format: Format | None,
    precision: Precision,
) -> Bounded:
    owners, top_k = ids.flatten(), ids.shape[1]
    rows = rounded_input(x, input_format, None, precision).map(lambda t: t.repeat_interleave(top_k, 0))
    hidden = _gate(grouped_matmul(rows, gate_up, gate_up_bias, owners, precision), activation, precision)
    hidden = _requantize(hidden, input_format, precision) if input_format else hidden
    results = grouped_matmul(hidden, down, down_bias, owners, precision).rounded(precision.operands, times=top_k + 1)
    slots, factors = results.map(lambda t: t.unflatten(0, ids.shape)), weights.double().unsqueeze(-1)
    # A token may go to one expert twice, so the errors of its slots are not independent.
    return Bounded((slots.value * factors).sum(1), *((e * factors.abs()).sum(1) for e in (slots.worst, slots.spread)))


def quant_gmm(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    owners: Tensor,
    activation: str | None,
    dtype: torch.dtype,
    precision: Precision,
) -> Bounded:
    """`codes` is `[E, K, N]`, and `owners` is E for rows past the last group."""
    y = torch.zeros(len(x), codes.shape[2], dtype=torch.float64)
    for expert in range(len(codes)):
        rows = owners == expert
        y[rows] = (x[rows].double() @ codes[expert].double() + (0 if bias is None else bias[expert])) * scale[expert]
    result = Bounded.within(y if per_token_scale is None else y * per_token_scale.unsqueeze(1))
    result = result.rounded(precision.operands, times=4)
    result = activate(result, activation) if activation else result
    if dtype == torch.int8:
        return Bounded(result.value.clamp(-128, 127), result.worst + 0.5, result.spread + 0.5)
    return result
