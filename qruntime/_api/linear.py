"""`linear`, and the torch functions that turn into it when their weight is a QTensor."""

import functools
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from qruntime._api.convert import format_name, scale_tensor
from qruntime._api.gradients import tracked_matmul, tracked_weight
from qruntime._api.operands import Input, autocast_input, check_input, input_operand, weight_operand
from qruntime._api.shortcut import THE_WEIGHTS_OWN, try_shortcut
from qruntime._api.transformed import moved_input, plus_low_rank
from qruntime._ops.checks import check_is_tensor
from qruntime._ops.matmuls import packed_linear
from qruntime._ops.registration import as_arguments, composite_op
from qruntime._quant.format import Format
from qruntime._tensor.arrangement import TRANSPOSED
from qruntime._tensor.aten import HANDLERS
from qruntime._tensor.qtensor import FUNCTIONS, QTensor
from qruntime._torch_internals import DisableTorchFunctionSubclass, is_intercepted, needs_grad, without_forward_ad


@composite_op(
    "linear(Tensor x, Tensor w, Tensor? scale=None, Tensor? bias=None, str? input_format=None, "
    "Tensor? input_scale=None, ScalarType? out_dtype=None) -> Tensor"
)
def _checked_linear(
    x: Tensor,
    w: Tensor,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    input_format: Format | str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    check_is_tensor("x", x)
    if bias is not None:
        check_is_tensor("bias", bias)
        bias = bias.dequantize() if isinstance(bias, QTensor) else bias
    x, (packed, transform) = autocast_input(x), weight_operand(w, scale, "N, K")
    check_input(x, packed)
    format, dtype = (
        None if input_format is None else Format.parse(input_format),
        x.dtype if out_dtype is None else out_dtype,
    )

    def run(operand: Input, bias: Tensor | None) -> Tensor:
        return packed_linear(operand.rows, *as_arguments(packed), bias, operand.format_name, operand.scale, dtype)

    moved, w = moved_input(transform, x), tracked_weight(w, scale, packed)
    y = tracked_matmul(moved, w, bias, input_operand(moved, format, input_scale), (packed, transform), None, run)
    return plus_low_rank(transform, y if x.dim() == 2 else y.view(*x.shape[:-1], packed.shape[0]), x)


def linear(
    x: Tensor,
    w: Tensor,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    *,
    input_format: Format | str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `x[..., K] @ W[N, K].T + bias` with a quantized weight.

    Args:
        x: fp32, fp16 or bf16, or an 8-bit QTensor.
        w: A QTensor, or a plain int8 or fp8 tensor.
        scale: For a plain w, of shape `()`, `(1,)`, `(N,)`, `(N, 1)` or `(N, groups)`.
        bias: `[N]`.
        input_format: Quantize x to this first, such as "int8" or "int8-g64". None leaves it in float.
        input_scale: A static scale for x, instead of measuring it.
        out_dtype: By default, x's dtype.
    """
    if is_compiling():
        y: Tensor | None = torch.ops.qruntime.linear(
            x, w, scale_tensor(scale), bias, format_name(input_format), scale_tensor(input_scale), out_dtype
        )
    else:
        y = try_shortcut(x, w, scale, bias, input_format, out_dtype) if input_scale is None else None
    return _checked_linear(x, w, scale, bias, input_format, input_scale, out_dtype) if y is None else y


@composite_op("layer_linear(Tensor x, Tensor w, Tensor? bias=None) -> Tensor")
def _layer_linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`: the weight's own input format applies, and any operands that torch would take are taken."""
    if isinstance(w, QTensor) and w._arrangement.kind == "plain" and w.dim() == 2 and x.dtype != torch.float64:
        input_format = None if isinstance(x, QTensor) else w.input_format
        if bias is None or bias.shape == w.shape[:1]:
            return _checked_linear(x, w, None, bias, input_format)
        return _checked_linear(x, w, None, None, input_format) + bias
    x, w, bias = (t.dequantize() if isinstance(t, QTensor) else t for t in (x, w, bias))  # type: ignore[assignment]
    return F.linear(x, w, bias)


@composite_op("layer_matmul(Tensor x, Tensor w, Tensor? bias=None) -> Tensor")
def _layer_matmul(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w + bias` for a matrix w, which is fast if w is the transpose of a quantized weight."""
    return _layer_linear(x, w.t(), bias)


def _functional_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_compiling():
        y: Tensor | None = torch.ops.qruntime.layer_linear(input, weight, bias)
    else:
        y = try_shortcut(input, weight, None, bias, THE_WEIGHTS_OWN, None)
    if y is not None:
        return y
    with DisableTorchFunctionSubclass():
        return _layer_linear(input, weight, bias)


def _matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor | NotImplementedType:
    if options or not isinstance(other, QTensor) or other.dim() != 2:
        return NotImplemented
    if is_compiling():
        return torch.ops.qruntime.layer_matmul(input, other, bias)
    if other._arrangement != TRANSPOSED:
        return NotImplemented
    stored = other.t() if needs_grad(other) or is_intercepted() else QTensor(other._contents, other.dtype)
    return _functional_linear(input, stored, bias)


def _mm(input: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Tensor | NotImplementedType:
    return NotImplemented if rest or input.dim() != 2 else _matmul(input, mat2, **options)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *rest: Any, **options: Any) -> Tensor | NotImplementedType:
    return NotImplemented if rest or options or mat1.dim() != 2 else _matmul(mat1, mat2, input)


def _aten_addmm(bias: Tensor | None, x: Tensor, w: Tensor, **options: Any) -> Tensor | NotImplementedType:
    if options or not isinstance(w, QTensor) or w._arrangement != TRANSPOSED:
        return NotImplemented
    with torch.no_grad(), without_forward_ad():  # Autograd has already recorded the operator.
        return _layer_linear(x, QTensor(w._contents, w.dtype), bias)


FUNCTIONS.update(
    {
        F.linear: _functional_linear,
        torch.matmul: _matmul,
        Tensor.matmul: _matmul,
        Tensor.__matmul__: _matmul,
        torch.mm: _mm,
        Tensor.mm: _mm,
        torch.addmm: _addmm,
    }
)
# Matmuls inside torch's own composite functions, such as multi-head attention's, only show up at this level.
HANDLERS.update(
    {
        torch.ops.aten.mm.default: functools.partial(_aten_addmm, None),
        torch.ops.aten.addmm.default: _aten_addmm,
    }
)
