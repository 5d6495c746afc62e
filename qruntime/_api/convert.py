"""`quantize` and `dequantize`. Gradients pass straight through both."""

from typing import Any

import torch
from torch import Tensor

from qruntime._ops.checks import check_dtype, check_is_tensor
from qruntime._ops.convert import quantize_packed
from qruntime._ops.registration import composite_op
from qruntime._quant.format import Format
from qruntime._tensor.from_codes import static_scale
from qruntime._tensor.qtensor import FUNCTIONS, SHOWN_DTYPES, QTensor, float_values, wrap
from qruntime._torch_internals import is_view, needs_grad


def format_name(format: Format | str | None) -> str | None:
    """What an op's schema can carry."""
    if format is None or isinstance(format, str):
        return format
    return format.name if isinstance(format, Format) else Format.parse(format).name


def scale_tensor(scale: Tensor | float | None) -> Tensor | None:
    return torch.full((), scale, dtype=torch.float32) if isinstance(scale, int | float) else scale


class _QuantizeFunction(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, format: Format, scale: Tensor | None) -> QTensor:
        source = float_values(x, torch.float32) if isinstance(x, QTensor) else x.detach()
        return wrap(quantize_packed(source, format, scale), x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


class _DequantizeFunction(torch.autograd.Function):
    @staticmethod
    def forward(q: QTensor, dtype: torch.dtype) -> Tensor:
        values = float_values(q, dtype)
        return values.clone() if is_view(values) else values

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@composite_op("quantize(Tensor x, str format, Tensor? scale=None) -> Tensor")
def _quantize(x: Tensor, format: Format | str, scale: Tensor | float | None = None) -> QTensor:
    format = Format.parse(format)
    check_is_tensor("the tensor to quantize", x)
    check_dtype("the tensor to quantize", x.dtype)
    if x.dim() == 0:
        raise ValueError("the tensor to quantize needs at least one axis, got a scalar")
    grid = None if scale is None else static_scale("scale", scale, format, x.shape, x.device)
    q: QTensor = (_QuantizeFunction.apply if needs_grad(x) else _QuantizeFunction.forward)(x, format, grid)
    return q


@composite_op("dequantize(Tensor q, ScalarType? dtype=None) -> Tensor")
def _dequantize(q: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(q, QTensor):
        raise TypeError(f"dequantize takes a QTensor, got {type(q).__name__}")
    dtype = q.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, SHOWN_DTYPES)
    values: Tensor = (_DequantizeFunction.apply if needs_grad(q) else float_values)(q, dtype)
    return values


def quantize(x: Tensor, format: Format | str, *, scale: Tensor | float | None = None) -> QTensor:
    """Round x to `format`, packed for its device's kernels.

    Args:
        x: fp32, fp16 or bf16, with at least one axis. Groups run along the last.
        format: Such as "int8", "uint4-g64" or "fp8-b128x128".
        scale: A static scale to use instead of measuring x: one number, or one for each group.
    """
    if torch.compiler.is_compiling():
        q: QTensor = torch.ops.qruntime.quantize(x, format_name(format), scale_tensor(scale))
        return q
    return _quantize(x, format, scale)


def dequantize(q: QTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values of q as a plain tensor, by default of the dtype that was quantized."""
    values: Tensor = (torch.ops.qruntime.dequantize if torch.compiler.is_compiling() else _dequantize)(q, dtype)
    return values


FUNCTIONS[Tensor.dequantize] = dequantize
