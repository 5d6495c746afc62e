"""The op behind a convolution whose inputs are quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime._dispatch.convolution import Convolution, Finish
from qruntime._dispatch.interface import Problem, Run
from qruntime._dispatch.layouts import relayout
from qruntime._dispatch.registry import thread_choice
from qruntime._dispatch.selection import choose
from qruntime._ops.bound_calls import once_per_signature
from qruntime._ops.checks import check_device, check_dtype, check_operand
from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._ops.registration import dense_or_none, from_arguments, kernel_op
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed


def _has_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x.movedim(1, -1).is_contiguous()


def is_channels_last(x: Tensor) -> bool:
    """False where both orders are the same."""
    return not x.is_contiguous() and _has_channels_last(x)


def in_memory_order(x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return x.contiguous()
    return x if _has_channels_last(x) else x.movedim(1, -1).contiguous().movedim(-1, 1)


def _zero_code(zero_point: Tensor) -> Tensor:
    return zero_point.reshape(()).round().clamp(-128, 127)


def static_codes(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The int8 codes of x, as fp32. NaN becomes the greatest."""
    codes = x.float() * scale.reshape(()).reciprocal() + _zero_code(zero_point)
    return codes.round().clamp(-128, 127).nan_to_num(127)


def static_values(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return (codes - _zero_code(zero_point)) * scale.reshape(())


def conv_problem(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    w: Packed,
    bias: Tensor | None,
    input_format: str,
    conv: Convolution,
    is_static: bool = False,
) -> Problem:
    """Check a call whose x has this shape, dtype and device."""
    axes = (conv.kernel, conv.stride, conv.padding, conv.dilation)
    if not 3 <= len(shape) <= 5 or any(len(sizes) != len(shape) - 2 for sizes in axes):
        raise ValueError(f"x of the shape {tuple(shape)} does not have the axes of {conv}")
    if min(*conv.kernel, *conv.stride, *conv.dilation, conv.groups) < 1 or min(conv.padding) < 0:
        raise ValueError(f"{conv} has a size below 1, or a negative padding")
    fits = len(w.shape) == 2 and w.shape[0] % conv.groups == shape[1] % conv.groups == 0
    if not fits or shape[1] // conv.groups * conv.taps != w.shape[1]:
        raise ValueError(f"x has {shape[1]} channels, which do not fit a weight stored as {w.shape} in {conv}")
    if min(conv.output_size(shape[2:])) < 1:
        raise ValueError(f"x of the shape {tuple(shape)} is smaller than the kernel of {conv}")
    check_dtype("x", dtype)
    check_device("the weight", w.device, device)
    check_operand("bias", bias, w.shape[:1], device)
    return Problem(
        "conv", device, w.encoding, w.shape, dtype, dtype, Format.parse(input_format), is_static, convolution=conv
    )


def conv_kernel(problem: Problem) -> Run | None:
    """None where the device has none. Its float convolution then does better than the reference would."""
    choice = choose(problem)
    if choice.backend.device_type is None and choice.backend is not thread_choice.backend:
        return None
    if problem.static_scale and not (choice.kernel and choice.kernel.takes_zero_points):
        return None
    if choice.problem == problem:
        return choice.run
    return lambda x, w, *rest: choice.run(x, relayout(w, choice.problem.encoding.layout), *rest)


@once_per_signature
def _prepare(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str,
    is_static: bool,
    *conv: Sequence[int],
) -> tuple[Problem, Run | None]:
    *axes, (groups,) = map(tuple, conv)
    kernel, stride, padding, dilation = axes
    convolution = Convolution(kernel, stride, padding, dilation, groups)
    problem = conv_problem(
        x.shape, x.dtype, x.device, from_arguments(parts, tag, shape), bias, input_format, convolution, is_static
    )
    return problem, conv_kernel(problem) if x.numel() and 0 not in shape else None


def _in_float(problem: Problem, x: Tensor, w: Packed, bias: Tensor | None, *static: Tensor) -> Tensor:
    conv, format = problem.convolution, problem.input_format
    assert conv is not None and format is not None
    pixels = x.movedim(1, -1)
    rows = pixels.reshape(-1, x.shape[1] // conv.groups)
    if static:
        rows = static_values(static_codes(rows, *static), *static).to(x.dtype)
    else:
        rows = dequantize_packed(quantize_packed(rows, format), x.dtype)
    weight = dequantize_packed(w, x.dtype).view(w.shape[0], *conv.kernel, -1).movedim(-1, 1)
    geometry = (conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.kernel), conv.groups)
    return torch.convolution(
        rows.view(pixels.shape).movedim(-1, 1), weight, None if bias is None else bias.to(x.dtype), *geometry
    )


def _fake_conv(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
) -> Tensor:
    conv = Convolution(tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), groups)
    conv_problem(x.shape, x.dtype, x.device, from_arguments(parts, tag, shape), bias, input_format, conv)
    return in_memory_order(x.new_empty(x.shape[0], shape[0], *conv.output_size(x.shape[2:])), channels_last)


@kernel_op(
    "packed_conv(Tensor x, Tensor[] parts, str encoding, SymInt[] shape, Tensor? bias, str input_format, int[] kernel, "
    "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, "
    "Tensor? input_scale=None, Tensor? input_zero_point=None) -> Tensor",
    _fake_conv,
)
def packed_conv(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
) -> Tensor:
    static = [each for each in (input_scale, input_zero_point) if each is not None]
    if static and [(each.numel(), each.dtype, each.device) for each in static] != [(1, torch.float32, x.device)] * 2:
        raise ValueError("a static input scale and its zero point must each be one fp32 number, on x's device")
    problem, run = _prepare(
        x, parts, tag, shape, bias, input_format, bool(static), kernel, stride, padding, dilation, (groups,)
    )
    w = Packed(problem.encoding, problem.shape, tuple(part.contiguous() for part in parts))
    if run is None:
        return in_memory_order(_in_float(problem, x, w, bias, *static), channels_last)
    x = x.resolve_neg()
    y: Tensor = run(
        x if is_channels_last(x) else x.contiguous(), w, dense_or_none(bias), Finish(channels_last), *static
    )
    return y
