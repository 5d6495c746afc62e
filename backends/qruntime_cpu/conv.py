"""Convolutions of int8 inputs, on the integer matmul kernels."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime.backend import Finish, Format, Packed, Problem, Run, Shape, has_integer_levels
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, activation_number, encoding_fields, input_fields, values_fields
from qruntime_cpu.kernels import NativeKernel
from qruntime_cpu.layout import PANEL_ROWS

_SHORTEST_RUN = 16
_MOST_SHAPES = 64
_NO_NORM = (None, None, None, None, 0.0)


def is_on_integer_kernels(problem: Problem) -> bool:
    """Only where sums can be integers, and scales change only between runs. Float kernels do the rest."""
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


def axis_fields(*axes: Sequence[int]) -> list[int]:
    """From the kernel, stride, dilation and padding, for the three `Axis` of csrc/image_kernels.h."""
    return [1, 1, 1, 0] * (3 - len(axes[0])) + [number for axis in zip(*axes, strict=True) for number in axis]


def conv_fields(problem: Problem, padding: Sequence[int]) -> tuple[object, ...]:
    conv, inputs = problem.convolution, Format("int8", "tensor") if problem.static_scale else problem.input_format
    assert conv is not None
    return (
        encoding_fields(problem.encoding, problem.shape),
        input_fields(problem.x_dtype, inputs, problem.shape[1] // conv.taps),
        *axis_fields(conv.kernel, conv.stride, conv.dilation, padding),
        conv.groups,
    )


class Conv(NativeKernel):
    takes_zero_points = True

    def offers(self, problem: Problem) -> bool:
        return is_on_integer_kernels(problem)

    def bind(self, problem: Problem) -> Run:
        conv, outputs, dtype = problem.convolution, problem.shape[0], problem.x_dtype
        assert conv is not None
        ones = [1] * (3 - len(conv.kernel))
        plan = _native.plan_conv(self.kernels, conv_fields(problem, conv.padding))

        @functools.lru_cache(_MOST_SHAPES)
        def sizes(shape: Shape, channels_last: bool) -> tuple[Shape, Shape, Shape]:
            """The result's shape and strides, and the sizes as the native call takes them."""
            batch, _, *size = shape
            out_size = conv.output_size(size)
            steps = [math.prod(out_size[axis:]) for axis in range(len(size) + 1)]
            inner = (1, *(outputs * step for step in steps[1:])) if channels_last else steps
            return (batch, outputs, *out_size), (outputs * steps[0], *inner), (batch, *ones, *size, *ones, *out_size)

        def run(x: Tensor, w: Packed, bias: Tensor | None, finish: Finish, *static: Tensor) -> Tensor:
            shape, strides, all_sizes = sizes(x.shape, finish.channels_last)
            y = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
            *norm, epsilon = finish.norm or _NO_NORM
            _native.conv(
                plan,
                *(*all_sizes, x, not x.is_contiguous(), w.parts),
                *(*map(values_fields, (bias, *norm)), epsilon),
                *(finish.residual, activation_number(finish.activation), y, finish.channels_last),
                *(static or (None, None)),
            )
            return y

        return run
