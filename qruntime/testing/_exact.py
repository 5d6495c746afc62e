"""Operands on which a kernel has nothing to round, so that coarse arithmetic cannot excuse a wrong result.

Scales are powers of two, codes stand for -2 to 2, and a row of x is a few ones and minus ones. So every operand, term
and partial sum has at most 8 significant bits, in whatever order it is taken, and every result is a whole number.

A dynamic scale is a power of two only if its group's largest value is the largest code's, as 127 is for int8. So each
group of x starts with two "peaks", that value and its negative. They meet weights of zero, and cancel in the sum of x.
"""

import dataclasses

import torch
from torch import Tensor

from qruntime._dispatch.interface import Precision
from qruntime._quant.format import Format
from qruntime._quant.values import Quantized
from qruntime.testing._cases import Case
from qruntime.testing._data import Operands
from qruntime.testing._oracle import per_element

TOLERANCE = 2.0**-6
"""Room for what is still inexact in fp32, such as an activation, or a scale that comes from a reciprocal."""

_LARGEST_SUM = 256  # bf16 holds every whole number up to this.
_LARGEST_VALUE, _LARGEST_SCALE, _LARGEST_BIAS = 2, 2, 8
_LINEAR_FROM = 16  # From here outward, every activation is relu to within 2e-6.
_MOST_HIDDEN_TERMS = 16  # A token's two results, weighted by 1 and 2, are a sum too.


def is_needed(case: Case, precision: Precision) -> bool:
    """Near fp32, the bounds on random operands are as sharp. Below 8 bits, these operands are not exact either."""
    coarsest = max(precision.operands, precision.sums)
    if case.op in ("quantize", "conv") or coarsest > 1 / _LARGEST_SUM:
        return False
    if case.scale_dtype == torch.int8 or 0 not in (Format.parse(case.format).table or (0,)):
        return False  # These operands are mostly zeros, and have plain scales.
    return coarsest > 2.0**-20 or precision.tie_width > 0


def _most_terms(format: Format) -> int:
    """How many terms keep a sum small, even if offsets are added apart and codes are shifted by half their range."""
    half_range = 2 ** (format.bits - 1)
    shift = half_range // 2 + 1 if format.kind == "uint" else half_range * (format.kind == "int" and format.bits < 8)
    return (_LARGEST_SUM - _LARGEST_BIAS) // ((shift + _LARGEST_VALUE) * _LARGEST_SCALE)


class ExactOperands(Operands):
    def __init__(self, case: Case) -> None:
        # Every row gets an expert: a result of zeros would show nothing.
        super().__init__(dataclasses.replace(case, routing="uneven"))
        self.format = Format.parse(case.format)

    def _powers_of_two(self, *shape: int) -> Tensor:
        return self.integers(1, _LARGEST_SCALE, *shape).float()

    def _columns(self, width: int) -> tuple[Tensor, Tensor]:
        """The peaks of a row of inputs, with zeros between them, and which of its other columns may be used."""
        case, columns = self.case, torch.arange(width)
        if case.input_format is None or (case.input_mode != "dynamic" and case.op != "moe"):
            return torch.zeros(width), torch.ones(width, dtype=torch.bool)
        format = Format.parse(case.input_format)
        largest, group = int(format.code_range[1]), format.group_size or width
        peak = largest // (largest & -largest)  # Less its factors of two: 448 is 7 * 64.
        place = columns % group
        second = columns - place + 1
        # A group stays empty unless both of its peaks fit in it, and in one group of the weight.
        fits = (second < width) & (group > 1) & (second % (self.format.group_size or width) != 0)
        return peak * fits * ((place == 0).float() - (place == 1).float()), fits & (place > 1)

    def _signs(self, rows: int, usable: Tensor, count: int) -> Tensor:
        """`[rows, width]`, with 1 or -1 in `count` of each row's usable columns. The first row has the last one."""
        order = self.uniform(0.1, 1, rows, len(usable)) * usable
        order[0, usable.nonzero()[-1:]] = 2
        chosen = torch.zeros_like(order).scatter_(1, order.topk(min(count, len(usable))).indices, 1) * usable
        return chosen * (2 * self.integers(0, 1, *chosen.shape) - 1)

    def _encoded(self, values: Tensor, scale: Tensor, unit: float) -> Quantized:
        """Small whole numbers as codes, or the nearest that the element has. Each element has 0 and 1."""
        case, format, values = self.case, self.format, values.long()
        low, high = format.code_range
        if format.table:
            numbers = range(-_LARGEST_VALUE, _LARGEST_VALUE + 1)
            table = torch.tensor([format.table.index(min(max(number, low), high)) for number in numbers])
            codes = table[values + _LARGEST_VALUE].to(format.code_dtype)
            if format.has_global_scale:
                return Quantized(format, codes, (4 * scale).to(format.scale_dtype), global_scale=torch.tensor(unit / 4))
            return Quantized(format, codes, (unit * scale).to(case.scale_dtype or format.scale_dtype))
        scale = (unit * scale).to(case.scale_dtype or format.scale_dtype)
        if format.kind != "uint":
            return Quantized(format, values.clamp(int(low), int(high)).to(format.code_dtype), scale)
        # A quarter of the range is as near to 0 as to the middle, where a kernel with signed codes has its 0.
        zero = (2**format.bits // 4 + self.integers(0, 1, *scale.shape)).clamp(max=int(high) - 1)
        codes = (values + per_element(zero, format, values.shape)).clamp(0, high).to(format.code_dtype)
        if case.zero_point:
            return Quantized(format, codes, scale, zero_point=zero.to(torch.uint8))
        return Quantized(format, codes, scale, -zero * scale)

    def inputs(self) -> Tensor:
        case = self.case
        peaks, usable = self._columns(case.k)
        if case.op == "moe":
            return (_LINEAR_FROM * (peaks + self._signs(case.rows, usable, 1).abs())).to(case.dtype)
        return (peaks + self._signs(case.rows, usable, _most_terms(self.format))).to(case.dtype)

    def input_scale(self, format: Format, shape: torch.Size) -> Tensor | None:
        return None if self.case.input_mode == "dynamic" else 1 / self._powers_of_two(*format.scale_shape(shape))

    def weight(self, *shape: int) -> Quantized:
        values = self.integers(-_LARGEST_VALUE, _LARGEST_VALUE, *shape) * (self._columns(shape[-1])[0] == 0)
        unit = _LINEAR_FROM**-2 if self.case.op == "moe" else 1.0
        return self._encoded(values, self._powers_of_two(*self.format.scale_shape(shape)), unit)

    def bias(self, *shape: int) -> Tensor | None:
        return self.integers(-_LARGEST_BIAS, _LARGEST_BIAS, *shape).to(self.case.dtype) if self.case.bias else None

    def gate_up(self) -> tuple[Quantized, Tensor | None]:
        """A token picks one column. There, every gate is open, and `up` is a row of inputs for the second matmul."""
        experts, n, k = self.case.experts, self.case.n, self.case.k
        (_, picked), (peaks, usable) = self._columns(k), self._columns(n)
        signs = self._signs(experts * k, usable, min(_most_terms(self.format), _MOST_HIDDEN_TERMS))
        signs = signs.abs() if self.format.bits == 1 else signs
        up = signs.view(experts, k, n).mT * picked
        up[:, peaks > 0, :1] = up[:, peaks < 0, 1:2] = 1  # These pass on the token's first two peaks.
        values = torch.cat([picked.expand_as(up), up], dim=1)
        bias = torch.zeros(experts, 2 * n, dtype=self.case.dtype) if self.case.bias else None
        return self._encoded(values, torch.ones(self.format.scale_shape(values.shape)), 1.0), bias

    def route_weights(self, top_k: int) -> Tensor:
        return self._powers_of_two(self.case.rows, top_k).to(self.case.dtype)

    def quant_gmm(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        case = self.case
        # Few terms, so that many of the results are within int8's range.
        x = self._signs(case.rows, torch.ones(case.k, dtype=torch.bool), 8).to(torch.int8)
        codes = self.integers(-_LARGEST_VALUE, _LARGEST_VALUE, case.experts, case.k, case.n).to(torch.int8)
        tokens = self._powers_of_two(case.rows) if case.input_mode == "dynamic" else None
        bias = self.integers(-_LARGEST_VALUE, _LARGEST_VALUE, case.experts, case.n).int() if case.bias else None
        return x, codes, _LINEAR_FROM * self._powers_of_two(case.experts, case.n), tokens, bias
