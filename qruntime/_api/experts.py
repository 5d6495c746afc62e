"""`grouped_gemm` and `moe`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qruntime._api.convert import format_name, scale_tensor
from qruntime._api.expert_shortcuts import try_grouped_gemm, try_moe
from qruntime._api.gradients import tracked_matmul, tracked_weight
from qruntime._api.operands import Input, autocast_input, check_input, input_operand, weight_operand
from qruntime._api.transformed import moved_input, plus_low_rank
from qruntime._ops.activations import activation_name, gated
from qruntime._ops.checks import check_is_tensor, check_rank
from qruntime._ops.groups import check_group_list, float_grouped_gemm, group_ends
from qruntime._ops.matmuls import kernels_take, packed_grouped_gemm
from qruntime._ops.moe import check_routing, moe_problem, packed_moe, routed_sum
from qruntime._ops.registration import as_arguments, composite_op
from qruntime._quant.format import Format
from qruntime._quant.joining import Weight
from qruntime._quant.transform import NO_TRANSFORM
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import DisableTorchFunctionSubclass, needs_grad


@composite_op(
    "grouped_gemm(Tensor x, Tensor w, Tensor? scale, Tensor? bias, Tensor group_list, int group_list_type=0, "
    "str? input_format=None, Tensor? input_scale=None, ScalarType? out_dtype=None) -> Tensor"
)
def _grouped_gemm(
    x: Tensor,
    w: Tensor,
    scale: Tensor | float | None,
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int = 0,
    input_format: Format | str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    check_is_tensor("x", x)
    check_rank("x", x.shape, "M, K")
    if bias is not None:
        check_is_tensor("bias", bias)
    with DisableTorchFunctionSubclass():
        x, (packed, transform) = autocast_input(x), weight_operand(w, scale, "E, N, K")
    check_group_list(group_list, group_list_type, packed.shape[0], x.device)
    check_input(x, packed)
    format = None if input_format is None else Format.parse(input_format)
    dtype, groups = x.dtype if out_dtype is None else out_dtype, (group_list, group_list_type)

    def run(operand: Input, bias: Tensor | None) -> Tensor:
        parts, tag, shape = as_arguments(packed)
        return packed_grouped_gemm(
            operand.rows, parts, tag, shape, bias, operand.format_name, operand.scale, dtype, *groups
        )

    transform = transform if packed.shape[0] else NO_TRANSFORM
    ends = group_ends(group_list.long(), group_list_type, x.shape[0]) if transform.tensors else None
    moved, w = moved_input(transform, x, ends), tracked_weight(w, scale, packed)
    with DisableTorchFunctionSubclass():
        y = tracked_matmul(moved, w, bias, input_operand(moved, format, input_scale), (packed, transform), groups, run)
    return plus_low_rank(transform, y, x, ends)


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    *,
    group_list: Tensor,
    group_list_type: int = 0,
    input_format: Format | str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply each expert's rows of x by that expert's weight. Rows past the last group come back as zeros.

    Args:
        x: `[M, K]`, sorted by expert.
        w: `[E, N, K]`; a QTensor, or a plain int8 or fp8 tensor.
        scale: For a plain w, `[E, N]` or `[E, N, groups]`.
        bias: `[E, N]`.
        group_list: Each expert's running total of rows (`group_list_type` 0) or count (1).

    The other arguments are those of `linear`.
    """
    if torch.compiler.is_compiling():
        rest = (group_list_type, format_name(input_format), scale_tensor(input_scale), out_dtype)
        y: Tensor = torch.ops.qruntime.grouped_gemm(x, w, scale_tensor(scale), bias, group_list, *rest)
        return y
    if scale is None and input_scale is None:
        quick = try_grouped_gemm(x, w, bias, group_list, group_list_type, input_format, out_dtype)
        if quick is not None:
            return quick
    return _grouped_gemm(x, w, scale, bias, group_list, group_list_type, input_format, input_scale, out_dtype)


def layer_grouped_gemm(rows: Tensor, w: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """For a layer's stack, which may have been left in float. A quantized one's own input format applies."""
    if isinstance(w, QTensor):
        return grouped_gemm(rows, w, None, bias, group_list=ends, input_format=w.input_format)
    return float_grouped_gemm(rows, w, ends, bias)


def _unfused_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Callable[[Tensor], Tensor],
    input_format: Format | str | None,
) -> Tensor:
    """Two grouped matmuls, for what the fused kernels lack: gradients, transforms, and any function between."""
    check_routing(x, ids, weights)
    for name, stack in (("gate_up", gate_up), ("down", down)):
        _stack(name, stack, "E, N, K")
    if down.shape[:-1] != (gate_up.shape[0], x.shape[1]):
        shapes = f"{tuple(gate_up.shape)} and {tuple(down.shape)}"
        raise ValueError(f"gate_up must be [E, 2I, H] and down [E, H, I], got {shapes}")
    matmul = functools.partial(grouped_gemm, input_format=input_format)

    def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
        hidden = activation(matmul(rows, gate_up, None, gate_up_bias, group_list=ends))
        return matmul(hidden, down, None, down_bias, group_list=ends)

    return routed_sum(x, ids, weights, gate_up.shape[0], run_experts)


def _stack(name: str, w: Tensor, axes: str) -> Weight:
    if not isinstance(w, QTensor):
        raise TypeError(f"{name} must be a QTensor, got {type(w).__name__}")
    return weight_operand(w, None, axes, name)


@composite_op(
    "moe(Tensor x, Tensor gate_up, Tensor down, Tensor topk_ids, Tensor topk_weights, Tensor? gate_up_bias=None, "
    'Tensor? down_bias=None, str activation="silu", str? input_format=None) -> Tensor'
)
def _moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    input_format: Format | str | None = None,
) -> Tensor:
    format = None if input_format is None else Format.parse(input_format)
    x = autocast_input(x.dequantize() if isinstance(x, QTensor) else x)
    with DisableTorchFunctionSubclass():
        (first, first_transform), (second, second_transform) = (
            _stack("gate_up", gate_up, "E, 2I, H"),
            _stack("down", down, "E, H, I"),
        )
        tracked = needs_grad(x, gate_up, down, weights, gate_up_bias, down_bias)
    rest = (ids, weights, gate_up_bias, down_bias)
    if tracked or first_transform or second_transform or (format and not kernels_take(format)):
        moe_problem(x, first, second, *rest, activation, None)
        return _unfused_moe(x, gate_up, down, *rest, functools.partial(gated, activation_name(activation)), format)
    arguments = (*as_arguments(first), *as_arguments(second), *rest, activation, format_name(format))
    return packed_moe(x, *arguments)


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str | Callable[[Tensor], Tensor] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_format: Format | str | None = None,
) -> Tensor:
    """Run each token through its experts, and return the weighted sum `[T, H]`.

    Args:
        x: `[T, H]`.
        gate_up: A QTensor `[E, 2I, H]`, gate rows first.
        down: A QTensor `[E, H, I]`.
        topk_ids: `[T, k]`. An id outside `0..E-1` adds nothing.
        topk_weights: `[T, k]`.
        activation: "silu", "gelu", "gelu_tanh", "quick_gelu" or "relu", which are fused as `activation(gate) * up`;
            or any function from `[rows, 2I]` to `[rows, I]`.
        input_format: For the inputs of both matmuls.
    """
    if isinstance(activation, str) and not torch.compiler.is_compiling():
        quick = try_moe(x, gate_up, down, topk_ids, topk_weights, (gate_up_bias, down_bias), activation, input_format)
        if quick is not None:
            return quick
    for name, tensor in (("x", x), ("topk_ids", topk_ids), ("topk_weights", topk_weights)):
        check_is_tensor(name, tensor)
    for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
        if bias is not None:
            check_is_tensor(name, bias)
    operands = (x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias)
    if callable(activation):
        return _unfused_moe(*operands, activation, input_format)
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a function, got {type(activation).__name__}")
    y: Tensor = (torch.ops.qruntime.moe if torch.compiler.is_compiling() else _moe)(
        *operands, activation, format_name(input_format)
    )
    return y
