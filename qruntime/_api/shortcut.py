"""The hot path of `linear`: a plain eager call costs one lookup, and never enters torch's dispatcher.

Every line here is paid for on each call, which is why it spells out what helpers would say more briefly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from qruntime._api.operands import check_input, input_operand, weight_operand
from qruntime._api.transformed import moved_input, plus_low_rank, rotated_matmul
from qruntime._dispatch.interface import Run
from qruntime._dispatch.layouts import check_parts
from qruntime._dispatch.registry import thread_choice
from qruntime._dispatch.selection import choose
from qruntime._ops.bound_calls import BOUND_CALLS, remember
from qruntime._ops.checks import check_is_tensor
from qruntime._ops.matmuls import kernels_take, matmul_problem
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, Shape
from qruntime._quant.values import FLOAT_DTYPES
from qruntime._tensor.contents import Contents
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import DisableTorchFunctionSubclass, is_any_autocast_enabled, is_intercepted, needs_grad


class _BoundLinear(NamedTuple):
    run: Run
    ignores_shapes: bool
    encoding: Encoding
    shape: Shape
    scale_shape: Shape


THE_WEIGHTS_OWN = object()
"""As an input format: the one that the weight carries for its layer."""


def try_shortcut(
    x: Tensor, w: Any, scale: Any, bias: Tensor | None, input_format: object, out_dtype: torch.dtype | None
) -> Tensor | None:
    """The matmul, or None if the call needs gradients, tracing, converted arguments or an error message."""
    if type(x) is not Tensor or is_intercepted() or is_any_autocast_enabled():
        return None
    try:
        if type(w) is QTensor:
            weight_key: object = w._contents.signature
            if weight_key is None or scale is not None or w._arrangement.kind != "plain":
                return None if scale is not None else _try_transformed(x, w, bias, input_format, out_dtype)
            if is_grad_enabled():
                with DisableTorchFunctionSubclass():
                    if x.requires_grad or w.requires_grad:
                        return None
        elif type(w) in PLAIN_TYPES and type(scale) in PLAIN_TYPES and w.is_contiguous() and scale.is_contiguous():
            if w.is_neg() or scale.is_neg():
                return None
            if (x.requires_grad or scale.requires_grad or w.requires_grad) and is_grad_enabled():
                return None
            weight_key = (
                w.dtype,
                w.shape,
                w.is_cpu or w.device,
                scale.dtype,
                scale.shape,
                scale.is_cpu or scale.device,
            )
        else:
            return None
        if bias is None:
            bias_key = None
        elif type(bias) in PLAIN_TYPES and bias.is_contiguous() and not bias.is_neg():
            if bias.requires_grad and is_grad_enabled():
                return None
            bias_key = (bias.dtype, bias.shape, bias.is_cpu or bias.device)
        else:
            return None
        sizes = x.shape
        if not sizes or 0 in sizes or not x.is_contiguous() or x.is_neg():
            return None
        # x's shape is left out, so that one entry serves any number of rows.
        key = (weight_key, x.dtype, x.is_cpu or x.device, bias_key, input_format, out_dtype, thread_choice.backend)
        bound = BOUND_CALLS.get(key)
    except (RuntimeError, TypeError):  # A sparse or nested tensor, or an unhashable option.
        return None

    if bound is None:
        try:
            bound = remember(key, _bind(x, w, scale, bias, input_format, out_dtype))
        except (TypeError, ValueError):  # The checked path converts the arguments, or says what is wrong with them.
            return None
    run, ignores_shapes, encoding, shape, scale_shape = bound
    if sizes[-1] != shape[1]:
        return None
    if scale is None:
        packed = w._contents.packed
    else:
        packed = Packed(encoding, shape, (w, scale if ignores_shapes else scale.view(*scale_shape)))
    if ignores_shapes or len(sizes) == 2:
        return run(x, packed, bias, None)
    return run(x.view(-1, shape[1]), packed, bias, None).view(*sizes[:-1], shape[0])


def _try_transformed(
    x: Tensor, w: QTensor, bias: Tensor | None, input_format: object, out_dtype: torch.dtype | None
) -> Tensor | None:
    """The shortcut for the codes, inside the weight's transform."""
    contents = w._contents
    if not (contents.transform and contents.has_data) or w._arrangement.kind != "plain" or x.dtype not in FLOAT_DTYPES:
        return None
    with DisableTorchFunctionSubclass():
        if needs_grad(x, w) or x.shape[-1:] != contents.packed.shape[1:]:
            return None
    if contents.codes_alone is None:
        contents.codes_alone = QTensor(Contents(contents.packed, contents.input_format))
    moved, dtype = moved_input(contents.transform, x), x.dtype if out_dtype is None else out_dtype
    y = try_shortcut(moved, contents.codes_alone, None, bias, input_format, dtype)
    return None if y is None else plus_low_rank(contents.transform, y, x)


def _bind(
    x: Tensor,
    w: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    input_format: Any,
    out_dtype: torch.dtype | None,
) -> _BoundLinear:
    """Check a kind of call once, and find its kernel."""
    check_is_tensor("x", x)
    if input_format is THE_WEIGHTS_OWN:
        input_format = w.input_format if isinstance(w, QTensor) else None
    format = None if input_format is None else Format.parse(input_format)
    packed, transform = weight_operand(w, scale, "N, K")
    as_given = scale is None or (scale.dtype, scale.device) == (packed.encoding.scale_dtype, packed.device)
    if x.is_meta or 0 in packed.shape or not as_given or (format and not kernels_take(format)):
        raise ValueError("these arguments cannot go to a kernel as they are")
    check_input(x, packed)
    operand = input_operand(x, format, None)
    check_parts(packed)
    problem = matmul_problem(
        operand.rows, packed, bias, operand.format_name, None, x.dtype if out_dtype is None else out_dtype
    )
    choice = choose(problem)
    ignores_shapes = choice.problem == problem and choice.kernel is not None and choice.kernel.ignores_shapes
    if choice.kernel and transform.rotation and not choice.kernel.rotates:
        ignores_shapes = False
    run, scale_shape = rotated_matmul(problem, transform.rotation), packed.format.scale_shape(packed.shape)
    return _BoundLinear(run, ignores_shapes, packed.encoding, packed.shape, scale_shape)
