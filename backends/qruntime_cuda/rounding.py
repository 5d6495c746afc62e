"""Quantize to int8 or fp8 by token, group or tensor."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from qruntime.backend import Format, Packed, Problem, Run, Shape
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, launcher, next_power_of_two
from qruntime_cuda.specs import Float8, Rounding
from qruntime_cuda.weights import group_size

Form = Literal["codes", "values", "operand", "interleaved"]

_LONGEST_IN_REGISTERS = 16384
_BLOCK = 4096
_MAXIMA = 512


def can_round_to(format: Format) -> bool:
    return format.bits == 8 and format.kind != "uint" and format.granularity in ("channel", "group", "tensor")


class Quantizer:
    """Rounds rows of `columns` values, in one of these forms:

    - "codes": as `quantize` returns them.
    - "values": the floats that the codes stand for.
    - "operand": codes of the type that this GPU's tensor cores take.
    - "interleaved": the same, in the order of a 4-bit weight's bytes. x may then be codes already.
    """

    def __init__(self, format: Format, columns: int, gpu: Gpu, static: bool, form: Form, sum_run: int = 0) -> None:
        one_scale = format.granularity == "tensor"
        self.format, self.columns, self.sum_run = format, columns, sum_run
        length = group_size(format, columns) or columns
        self.per_row = ceil_div(columns, length)
        self.dtype, float8 = None if form == "values" else format.code_dtype, None
        if format.kind == "float8":
            float8 = Float8.of(format.element, gpu.rounds_to_float8(format.element))
            if form in ("operand", "interleaved") and not gpu.reads_float8(format.element):
                self.dtype, float8 = torch.float8_e4m3fnuz, replace(float8, unsigned_zero=True)
        self.as_bytes = float8 is not None and not float8.in_hardware and form != "values"
        block = next_power_of_two(length) if length <= _LONGEST_IN_REGISTERS else _BLOCK
        self.rounding = Rounding(
            float8,
            largest=float(format.code_range[1]),
            source="given" if static else "maxima" if one_scale else "segment",
            one_scale=one_scale,
            segments=min(max(2048 // block, 1), 128),
            block=block,
            single_step=block >= length,
            ragged=columns % length != 0,
            interleaved=form == "interleaved",
            sum_run=sum_run,
        )
        warps = min(max(block // 1024, 4), 16)
        self._absmax = launcher("absmax", gpu, columns, _BLOCK, num_warps=8)
        self._quantize = launcher("quantize", gpu, columns, length, self.rounding, _MAXIMA, num_warps=warps)

    @property
    def works_in_blocks(self) -> bool:
        """Whether another kernel can do its work, on a block of a row that it holds in registers."""
        rounding = self.rounding
        is_aligned = self.per_row == 1 or self.format.group_size == rounding.block
        return rounding.source == "segment" and rounding.single_step and is_aligned

    def empty_results(
        self, like: Tensor, shape: Shape, dtype: torch.dtype, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """For an x of that shape and dtype, on the device of `like`."""
        y, sums = like.new_empty(shape, dtype=self.dtype or dtype), None
        if scale is None:
            scale = like.new_empty(self.format.scale_shape(shape), dtype=torch.float32)
        if self.sum_run:
            sums = like.new_empty(y.numel() // self.sum_run, dtype=torch.float32)
        return y, scale, sums

    def __call__(self, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rounded x, its scales, and the sums of its runs."""
        rows, rounding = x.numel() // self.columns, self.rounding
        y, scale, sums = self.empty_results(x, x.shape, x.dtype, scale)
        maxima, count = None, 0
        if rounding.source == "maxima":
            count = min(ceil_div(x.numel(), _BLOCK), _MAXIMA)
            maxima = x.new_empty(count, dtype=torch.int32)
            self._absmax((count, 1), (maxima, x), (rows,))
        stored = y
        if self.as_bytes:
            stored, x = y.view(torch.uint8), x.view(torch.uint8) if x.dtype.itemsize == 1 else x
        programs = ceil_div(rows * self.per_row, rounding.segments)
        self._quantize((programs, 1), (stored, scale, sums, x, maxima), (count, rows))
        return y, scale, sums


def bind_quantize(problem: Problem, gpu: Gpu) -> Run:
    quantizer = Quantizer(problem.format, problem.shape[-1], gpu, problem.static_scale, "codes")
    return lambda x, scale: Packed(problem.encoding, problem.shape, quantizer(x, scale)[:2])
