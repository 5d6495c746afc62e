"""Quantize to int8 or fp8 by token, group or tensor."""

import torch
from torch import Tensor

from qruntime.backend import Format, Packed, Problem, Run
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, launch, next_power_of_two
from qruntime_cuda.specs import Float8, Rounding
from qruntime_cuda.weights import group_size

_LONGEST_IN_REGISTERS = 16384
_BLOCK = 4096
_MAXIMA = 512


def can_round_to(format: Format) -> bool:
    return format.bits == 8 and format.kind != "uint" and format.granularity in ("channel", "group", "tensor")


class Quantizer:
    """Rounds rows of `columns` values: to codes, or with `keep_float` to the values that the codes stand for."""

    def __init__(self, format: Format, columns: int, gpu: Gpu, static: bool, keep_float: bool = False) -> None:
        one_scale = format.granularity == "tensor"
        self.format, self.columns, self.keep_float = format, columns, keep_float
        self.length = group_size(format, columns) or columns
        self.per_row = ceil_div(columns, self.length)
        block = next_power_of_two(self.length) if self.length <= _LONGEST_IN_REGISTERS else _BLOCK
        float8 = Float8.of(format.element, gpu.rounds_to_float8(format.element)) if format.kind == "float8" else None
        self.as_bytes = float8 is not None and not float8.in_hardware and not keep_float
        self.warps = min(max(block // 1024, 4), 16)
        self.rounding = Rounding(
            float8,
            largest=float(format.code_range[1]),
            source="given" if static else "maxima" if one_scale else "segment",
            one_scale=one_scale,
            segments=min(max(2048 // block, 1), 128),
            block=block,
            single_step=block >= self.length,
            ragged=columns % self.length != 0,
        )

    def __call__(self, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rounded x, and its scales."""
        rows, rounding = x.numel() // self.columns, self.rounding
        y = torch.empty(x.shape, dtype=x.dtype if self.keep_float else self.format.code_dtype, device=x.device)
        if scale is None:
            scale = torch.empty(self.format.scale_shape(x.shape), dtype=torch.float32, device=x.device)
        maxima, count = None, 0
        if rounding.source == "maxima":
            count = min(ceil_div(x.numel(), _BLOCK), _MAXIMA)
            maxima = torch.empty(count, dtype=torch.int32, device=x.device)
            launch("absmax", (count,), maxima, x, rows, self.columns, _BLOCK, num_warps=8)
        launch(
            "quantize",
            (ceil_div(rows * self.per_row, rounding.segments),),
            y.view(torch.uint8) if self.as_bytes else y,
            *(scale, x, maxima, count, rows, self.columns, self.length, rounding, _MAXIMA),
            num_warps=self.warps,
            enable_fp_fusion=False,
        )
        return y, scale


def bind_quantize(problem: Problem, gpu: Gpu) -> Run:
    quantizer = Quantizer(problem.format, problem.shape[-1], gpu, problem.static_scale)
    return lambda x, scale: Packed(problem.encoding, problem.shape, quantizer(x, scale))
