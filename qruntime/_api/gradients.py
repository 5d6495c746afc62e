"""Straight-through gradients of the linear and grouped matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._api.operands import Input
from qruntime._ops.convert import dequantize_packed, repack
from qruntime._ops.groups import group_ends
from qruntime._ops.registration import as_arguments, from_arguments, kernel_op
from qruntime._quant.editing import per_group
from qruntime._quant.format import Format
from qruntime._quant.joining import Weight
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform
from qruntime._quant.values import spread, widen
from qruntime._torch_internals import is_view, needs_grad

Gradients = tuple[Tensor, Tensor, Tensor]


def _fake_grouped_backward(
    grad: Tensor, x: Tensor, parts: Sequence[Tensor], tag: str, shape: Sequence[int], ends: Tensor, for_weight: bool
) -> Gradients:
    return x.new_empty(x.shape), x.new_empty(tuple(shape) if for_weight else (0,)), x.new_empty(tuple(shape[:2]))


@kernel_op(
    "packed_grouped_gemm_backward(Tensor grad, Tensor x, Tensor[] parts, str encoding, SymInt[] shape, Tensor ends, "
    "bool for_weight) -> (Tensor, Tensor, Tensor)",
    _fake_grouped_backward,
)
def _grouped_backward(
    grad: Tensor, x: Tensor, parts: Sequence[Tensor], tag: str, shape: Sequence[int], ends: Tensor, for_weight: bool
) -> Gradients:
    """It is an op because it reads the group sizes. It dequantizes one expert at a time."""
    w = repack(from_arguments(parts, tag, shape))
    grad_x, grad_w, grad_bias = (
        part.zero_() for part in _fake_grouped_backward(grad, x, parts, tag, shape, ends, for_weight)
    )
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if start < end:
            rows = slice(start, end)
            grad_x[rows] = grad[rows] @ dequantize_packed(w.matrix(expert), grad.dtype)
            grad_bias[expert] = grad[rows].sum(0)
            if for_weight:
                grad_w[expert] = grad[rows].T @ x[rows]
        start = end
    return grad_x, grad_w, grad_bias


class _PlainWeight(torch.autograd.Function):
    """Stands for `codes * scale` in autograd's graph. The matmul reads the codes, so these values are never made."""

    @staticmethod
    def forward(codes: Tensor, scale: Tensor, format: Format) -> Tensor:
        return codes.new_zeros((), dtype=torch.float32).expand(codes.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        codes, scale, ctx.format = inputs
        ctx.save_for_backward(codes, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        codes, scale = ctx.saved_tensors
        for_codes, for_scale, _ = ctx.needs_input_grad
        grad_codes = grad * spread(scale.float(), ctx.format, codes.shape) if for_codes else None
        grad_scale = per_group(grad * widen(codes), ctx.format, torch.sum) if for_scale else None
        return grad_codes, grad_scale, None


def tracked_weight(w: Tensor, scale: Tensor | float | None, packed: Packed) -> Tensor:
    """The tensor that takes the weight's gradient, and passes it on to a plain weight's codes and scale."""
    if scale is None or not needs_grad(w, scale if isinstance(scale, Tensor) else None):
        return w
    grid = packed.parts[1]
    grid = scale.to(grid.device).reshape(grid.shape) if isinstance(scale, Tensor) else grid
    weight: Tensor = _PlainWeight.apply(w, grid, packed.format)
    return weight


Run = Callable[[Input, Tensor | None], Tensor]
Groups = tuple[Tensor, int]
"""A group list and its type."""


def tracked_matmul(
    x: Tensor, w: Tensor, bias: Tensor | None, operand: Input, stored: Weight, groups: Groups | None, run: Run
) -> Tensor:
    """`run(operand, bias)`, with gradients to x, w and bias as though they had been multiplied in float.

    x and w are there for autograd to see; `operand` and `stored` are their data. x is as the codes take it.
    """
    if not needs_grad(x, w, bias):
        return run(operand, bias)
    y: Tensor = _MatmulFunction.apply(x, w, bias, operand, *stored, groups, run)
    return y


class _MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        operand: Input,
        packed: Packed,
        transform: Transform,
        groups: Groups | None,
        run: Run,
    ) -> Tensor:
        y = run(operand, bias)
        return y.clone() if is_view(y) else y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, _, operand, packed, transform, groups, run = inputs
        ends = None if groups is None else group_ends(groups[0], groups[1], operand.rows.shape[0])
        kept = (operand.rows, operand.scale) if ctx.needs_input_grad[1] else (None, None)
        ctx.save_for_backward(*kept, ends, transform.channel_scale, transform.permutation, *packed.parts)
        ctx.x_shape, ctx.input_format, ctx.encoding, ctx.shape = x.shape, operand.format, packed.encoding, packed.shape
        ctx.rotation, ctx.run, ctx.rows_shape, ctx.device = transform.rotation, run, operand.rows.shape, packed.device
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, x: Tensor | None, w: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        """The output's tangent. The tangent of x is not quantized."""
        if w is not None:
            raise NotImplementedError("forward-mode AD reaches a quantized matmul's x and bias, but not its weight")
        rows = (
            torch.zeros(ctx.rows_shape, dtype=torch.float32, device=ctx.device)
            if x is None
            else x.reshape(ctx.rows_shape)
        )
        y: Tensor = ctx.run(Input(rows), bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        for_x, for_w, for_bias = ctx.needs_input_grad[:3]
        rows, scale, ends, channel_scale, permutation, *parts = ctx.saved_tensors
        w = Packed(ctx.encoding, ctx.shape, tuple(parts))
        x = Input(rows, ctx.input_format, scale).values().to(grad.dtype) if for_w else None
        grad_x: Tensor | None
        grad_w: Tensor | None
        if ends is None:
            grad_x = grad @ dequantize_packed(w, grad.dtype) if for_x else None
            grad_w, grad_bias = None if x is None else grad.T @ x, grad.sum(0)
        else:
            x = grad.new_empty((grad.shape[0], w.shape[-1])) if x is None else x
            grad_x, grad_w, grad_bias = _grouped_backward(grad, x, *as_arguments(w), ends, for_w)
        grad_x = grad_x.reshape(ctx.x_shape) if for_x and grad_x is not None else None
        # grad_w was computed from the transformed inputs, so take it back to the layer's own inputs.
        moves = Transform(channel_scale, permutation, ctx.rotation)
        grad_w = moves.unmoved(grad_w) if for_w and grad_w is not None else None
        return grad_x, grad_w, grad_bias if for_bias else None, None, None, None, None, None
