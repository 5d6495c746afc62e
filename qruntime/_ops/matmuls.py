"""The ops behind `linear` and `grouped_gemm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.interface import Problem, Run
from qruntime._dispatch.layouts import relayout
from qruntime._dispatch.selection import choose
from qruntime._ops.bound_calls import once_per_signature
from qruntime._ops.checks import check_device, check_dtype, check_inner_size, check_operand, check_rank
from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._ops.groups import check_group_list, group_ends, validated_group_list
from qruntime._ops.registration import LIBRARY, dense, dense_or_none, from_arguments, kernel_op
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, Shape
from qruntime._torch_internals import tree_leaves


def kernels_take(input_format: Format) -> bool:
    """Whether kernels are ever shown inputs of this format."""
    symmetric_byte = input_format.bits == 8 and input_format.kind != "uint"
    return symmetric_byte and input_format.granularity in ("channel", "tensor", "group")


def parse_input_format(name: str | None) -> Format | None:
    format = None if name is None else Format.parse(name)
    if format and not kernels_take(format):
        raise ValueError(f"this op takes int8 or fp8 inputs by token, tensor or group, got {format}")
    return format


def matmul_problem(
    x: Tensor,
    w: Packed,
    bias: Tensor | None,
    input_format: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
    group_list_type: int | None = None,
) -> Problem:
    """Check the arguments of `linear`, or of `grouped_gemm` if `group_list_type` is given."""
    format, device = parse_input_format(input_format), x.device
    check_rank("x", x.shape, "M, K")
    check_rank("the weight", w.shape, "N, K" if group_list_type is None else "E, N, K")
    check_inner_size(x.shape, w.shape)
    check_device("the weight", w.device, device)
    if not (format and x.dtype == format.code_dtype and input_scale is not None):
        check_dtype("x", x.dtype)
    check_dtype("out_dtype", out_dtype)
    check_operand("bias", bias, w.shape[:-1], device)
    if format:
        check_operand("input_scale", input_scale, format.scale_shape(x.shape), device, (torch.float32,))
    elif input_scale is not None:
        raise ValueError("input_scale needs an input_format")
    return Problem(
        "linear" if group_list_type is None else "grouped_gemm",
        device,
        w.encoding,
        w.shape,
        x.dtype,
        out_dtype,
        format,
        static_scale=input_scale is not None,
        bias_dtype=None if bias is None else bias.dtype,
        group_list_type=group_list_type or 0,
    )


def matmul_kernel(problem: Problem) -> Run:
    """The chosen kernel, behind whatever steps turn the problem into the one that it took."""
    choice = choose(problem)
    run, taken = choice.run, choice.problem
    if taken == problem:
        return run
    format = problem.input_format if taken.input_format is None else None

    def adapted(x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None, *group_list: Tensor) -> Tensor:
        if format and problem.x_is_quantized and input_scale is not None:
            x = dequantize_packed(Packed(Encoding.default(format), tuple(x.shape), (x, input_scale)), taken.x_dtype)
        elif format:
            x = dequantize_packed(quantize_packed(x, format, input_scale), taken.x_dtype)
        return run(x, relayout(w, taken.encoding.layout), bias, None if format else input_scale, *group_list)

    return adapted


@once_per_signature
def _prepare(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
    group_list: Tensor | None = None,
    group_list_type: int | None = None,
) -> tuple[Run | None, Encoding, Shape]:
    """The kernel, which an empty matmul does not have, and the weight's encoding and shape."""
    w = from_arguments(parts, tag, shape)
    problem = matmul_problem(x, w, bias, input_format, input_scale, out_dtype, group_list_type)
    if group_list is not None and group_list_type is not None:
        check_group_list(group_list, group_list_type, w.shape[0], x.device)
    return None if x.shape[0] == 0 or 0 in w.shape else matmul_kernel(problem), w.encoding, w.shape


def _fake_linear(x: Tensor, parts: Sequence[Tensor], tag: str, shape: Sequence[int], *options: Any) -> Tensor:
    problem = matmul_problem(x, from_arguments(parts, tag, shape), *options)
    return x.new_empty((x.shape[0], shape[-2]), dtype=problem.out_dtype)


_WEIGHT_AND_INPUT = (
    "Tensor x, Tensor[] parts, str encoding, SymInt[] shape, Tensor? bias, str? input_format, Tensor? input_scale, "
    "ScalarType out_dtype"
)


@kernel_op(f"packed_linear({_WEIGHT_AND_INPUT}) -> Tensor", _fake_linear)
def packed_linear(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    run, encoding, shape = _prepare(x, parts, tag, shape, bias, input_format, input_scale, out_dtype)
    if run is None:
        y = x.new_zeros((x.shape[0], shape[0]), dtype=out_dtype)
        return y if bias is None else y.add_(bias)
    y = run(
        dense(x), Packed(encoding, shape, tuple(map(dense, parts))), dense_or_none(bias), dense_or_none(input_scale)
    )
    return y


def _batched_linear(info: Any, batch_axes: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """Under `vmap`, a batch of inputs is just more rows."""
    *_, input_format, input_scale, _ = rest
    is_shared = input_scale is not None or (input_format and Format.parse(input_format).granularity == "tensor")
    if is_shared or any(axis is not None for axis in tree_leaves(batch_axes[1:])):
        raise NotImplementedError("vmap covers linear's x alone, in float or with dynamic scales by token or group")
    x = x.movedim(batch_axes[0], 0)
    return packed_linear(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


torch.library.register_vmap("qruntime::packed_linear", _batched_linear, lib=LIBRARY)


def _fake_grouped_gemm(x: Tensor, parts: Sequence[Tensor], tag: str, shape: Sequence[int], *rest: Any) -> Tensor:
    *options, group_list, group_list_type = rest
    y = _fake_linear(x, parts, tag, shape, *options, group_list_type)
    check_group_list(group_list, group_list_type, shape[0], x.device)
    return y


@kernel_op(
    f"packed_grouped_gemm({_WEIGHT_AND_INPUT}, Tensor group_list, int group_list_type) -> Tensor", _fake_grouped_gemm
)
def packed_grouped_gemm(
    x: Tensor,
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    bias: Tensor | None,
    input_format: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    options = (input_format, input_scale, out_dtype, group_list, group_list_type)
    run, encoding, shape = _prepare(x, parts, tag, shape, bias, *options)
    rows = x.shape[0]
    group_list = validated_group_list(group_list, group_list_type, rows)
    if run is None:
        if bias is None or rows == 0:
            return x.new_zeros((rows, shape[1]), dtype=out_dtype)
        ends = group_ends(group_list, group_list_type, rows)
        expert = torch.searchsorted(ends, torch.arange(rows, device=x.device), right=True)
        return torch.cat([bias, bias.new_zeros(1, shape[1])])[expert].to(out_dtype)
    w = Packed(encoding, shape, tuple(map(dense, parts)))
    y: Tensor = run(dense(x), w, dense_or_none(bias), dense_or_none(input_scale), group_list)
    return y
