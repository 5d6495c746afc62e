"""`F.conv1d` to `F.conv3d`, for a weight that quantizes its inputs.

This acts below autograd, whose own formula then gives the straight-through gradients.
"""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from qruntime._ops.conv import is_channels_last, packed_conv, static_codes, static_values
from qruntime._ops.registration import as_arguments, composite_op
from qruntime._quant.values import FLOAT_DTYPES
from qruntime._tensor.arrangement import BY_TAPS
from qruntime._tensor.aten import HANDLERS
from qruntime._tensor.float_view import WRAPPERS, plain_values
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import is_any_autocast_enabled, is_exporting_to_onnx, needs_grad, tree_map_only

aten = torch.ops.aten


def is_integer_convolution(weight: Tensor) -> bool:
    """One with a transform, such as a merged adapter, is dequantized and takes float inputs."""
    is_by_taps = isinstance(weight, QTensor) and weight._arrangement == BY_TAPS
    return is_by_taps and weight.input_format is not None and not weight._contents.transform  # type: ignore[attr-defined]


def _convolution(
    x: Tensor,
    w: Any,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *static: Tensor,
) -> Tensor | NotImplementedType:
    if transposed or not is_integer_convolution(w) or x.dtype != w.dtype or x.dtype not in FLOAT_DTYPES:
        return NotImplemented
    x, bias = tree_map_only(WRAPPERS, plain_values, (x, bias))
    stride, padding, dilation = (list(n) * (w.dim() - 2) if len(n) == 1 else n for n in (stride, padding, dilation))
    operands = (x, *as_arguments(w._contents.packed), bias, w.input_format.name)
    return packed_conv(*operands, w.shape[2:], stride, padding, dilation, groups, is_channels_last(x), *static)


@composite_op(
    "static_conv(Tensor x, Tensor w, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups, "
    "Tensor input_scale, Tensor input_zero_point) -> Tensor"
)
def _static_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *static: Tensor,
) -> Tensor:
    geometry = (stride, padding, dilation, False, [0] * len(stride), groups)
    if not (needs_grad(x, w, bias) or is_exporting_to_onnx() or is_any_autocast_enabled()):
        y = _convolution(x, w, bias, *geometry, *static)
        if isinstance(y, Tensor):
            return y
    rounded = static_values(static_codes(x.detach(), *static), *static).to(x.dtype)
    x = x - x.detach() + rounded if needs_grad(x) else rounded
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[w.dim() - 3]  # The CPU's autocast passes over `convolution`.
    return convolve(x, w.dequantize(), bias, stride, padding, dilation, groups)


def static_conv(*arguments: Any) -> Tensor:
    """A convolution of a batch that is rounded to int8 at one scale and zero point. Gradients pass straight through."""
    y: Tensor = (torch.ops.qruntime.static_conv if torch.compiler.is_compiling() else _static_conv)(*arguments)
    return y


def _whole_convolution(
    x: Tensor,
    w: Any,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor | NotImplementedType:
    """ONNX export keeps these operators from turning into `convolution`."""
    if x.dim() != w.dim() or not is_exporting_to_onnx():
        return NotImplemented
    return _convolution(x, w, bias, stride, padding, dilation, False, (0,), groups)


HANDLERS[aten.convolution.default] = _convolution
HANDLERS.update(dict.fromkeys((aten.conv1d.default, aten.conv2d.default, aten.conv3d.default), _whole_convolution))
