"""Convolutions of int8 inputs, on the integer product kernels."""

import functools
import math

import torch
from torch import Tensor

from qruntime.backend import Finish, Packed, Problem, Run, Shape, has_integer_levels
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, activation_number, encoding_fields, input_fields, values_fields
from qruntime_cpu.kernels import NativeKernel
from qruntime_cpu.layout import PANEL_ROWS

_SHORTEST_RUN = 16
_MOST_SHAPES = 64
_NO_NORM = (None, None, None, None, 0.0)


class Conv(NativeKernel):
    def offers(self, problem: Problem) -> bool:
        """Only where sums can be integers, and scales change only between runs. torch's float kernels do the rest."""
        conv, inputs, (outputs, columns) = problem.convolution, problem.input_format, problem.shape
        if conv is None or inputs is None or inputs.element != "int8" or inputs.granularity not in ("channel", "group"):
            return False
        channels, weights = columns // conv.taps, problem.format
        groups = ((inputs.group_size, channels), (weights.group_size, columns))
        return (
            has_integer_levels(weights)
            and all(size is None or size >= row or size % _SHORTEST_RUN == 0 for size, row in groups)
            and (conv.taps == 1 or channels % _SHORTEST_RUN == 0)
            and (conv.groups == 1 or outputs // conv.groups % PANEL_ROWS == 0)
        )

    def bind(self, problem: Problem) -> Run:
        conv, (outputs, columns), dtype = problem.convolution, problem.shape, problem.x_dtype
        assert conv is not None
        ones = [1] * (3 - len(conv.kernel))
        axes = [(1, 1, 1, 0)] * len(ones) + list(
            zip(conv.kernel, conv.stride, conv.dilation, conv.padding, strict=True)
        )
        plan = _native.plan_conv(
            self.kernels,
            encoding_fields(problem.encoding, problem.shape),
            input_fields(dtype, problem.input_format, columns // conv.taps),
            *(number for axis in axes for number in axis),
            conv.groups,
        )

        @functools.lru_cache(_MOST_SHAPES)
        def sizes(shape: Shape, channels_last: bool) -> tuple[Shape, Shape, Shape]:
            """The result's shape and strides, and the sizes as the native call takes them."""
            batch, _, *size = shape
            out_size = conv.output_size(size)
            steps = [math.prod(out_size[axis:]) for axis in range(len(size) + 1)]
            inner = (1, *(outputs * step for step in steps[1:])) if channels_last else steps
            return (batch, outputs, *out_size), (outputs * steps[0], *inner), (batch, *ones, *size, *ones, *out_size)

        def run(x: Tensor, w: Packed, bias: Tensor | None, finish: Finish) -> Tensor:
            shape, strides, all_sizes = sizes(x.shape, finish.channels_last)
            y = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
            *norm, epsilon = finish.norm or _NO_NORM
            _native.conv(
                plan,
                *(*all_sizes, x, not x.is_contiguous(), w.parts),
                *(*map(values_fields, (bias, *norm)), epsilon),
                *(finish.residual, activation_number(finish.activation), y, finish.channels_last),
            )
            return y

        return run
