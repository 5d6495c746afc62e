"""The op behind `moe`, and the same block as two grouped matmuls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.interface import Problem
from qruntime._dispatch.layouts import relayout
from qruntime._dispatch.selection import Choice, choose
from qruntime._ops.activations import activation_name, gated
from qruntime._ops.bound_calls import once_per_signature
from qruntime._ops.checks import INDEX_DTYPES, check_device, check_dtype, check_inner_size, check_operand, check_rank
from qruntime._ops.groups import sort_by_expert
from qruntime._ops.matmuls import packed_grouped_gemm, parse_input_format
from qruntime._ops.registration import as_arguments, dense, dense_or_none, from_arguments, kernel_op
from qruntime._quant.packed import Packed


def check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    check_rank("x", x.shape, "T, H")
    check_dtype("x", x.dtype)
    check_rank("topk_ids", ids.shape, "T, k")
    check_operand("topk_ids", ids, (x.shape[0], ids.shape[1]), x.device, INDEX_DTYPES)
    check_operand("topk_weights", weights, ids.shape, x.device)


def routed_sum(
    x: Tensor, ids: Tensor, weights: Tensor, experts: int, run_experts: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Sort the tokens by expert, call `run_experts(rows, group_ends)`, and add each token's weighted results."""
    tokens, top_k = ids.shape
    slots, ends = sort_by_expert(ids, experts)
    results = run_experts(x.index_select(0, slots.int() // max(top_k, 1)), ends)
    # Gathering back, unlike index_add_, sums in one order on every device.
    row_of_slot = torch.empty_like(slots).scatter_(0, slots, torch.arange(slots.shape[0], device=x.device))
    results = results.index_select(0, row_of_slot).view(tokens, top_k, results.shape[1])
    weights = torch.where((ids >= 0) & (ids < experts), weights, 0).float()
    return (results * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def moe_problem(
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    input_format: str | None,
) -> Problem:
    check_routing(x, ids, weights)
    check_rank("gate_up", gate_up.shape, "E, 2I, H")
    check_inner_size(x.shape, gate_up.shape)
    experts, width, hidden = gate_up.shape
    if width % 2 or down.shape != (experts, hidden, width // 2):
        raise ValueError(f"gate_up must be [E, 2I, H] and down [E, H, I], got {gate_up.shape} and {down.shape}")
    for name, w, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
        check_device(name, w.device, x.device)
        check_operand(f"{name}_bias", bias, w.shape[:2], x.device)
    bias_dtypes = {bias.dtype for bias in (gate_up_bias, down_bias) if bias is not None}
    return Problem(
        "moe",
        x.device,
        gate_up.encoding,
        gate_up.shape,
        x.dtype,
        x.dtype,
        parse_input_format(input_format),
        bias_dtype=functools.reduce(torch.promote_types, bias_dtypes) if bias_dtypes else None,
        activation=activation_name(activation),
        down_encoding=down.encoding,
        down_shape=down.shape,
    )


def _problem_of(x: Tensor, *arguments: Any) -> Problem:
    """From the op's arguments, in which each stack takes three."""
    return moe_problem(x, from_arguments(*arguments[:3]), from_arguments(*arguments[3:6]), *arguments[6:])


@once_per_signature
def _prepare(x: Tensor, *arguments: Any) -> tuple[Problem, Choice]:
    problem = _problem_of(x, *arguments)
    return problem, choose(problem)


def _fake_moe(x: Tensor, *arguments: Any) -> Tensor:
    _problem_of(x, *arguments)
    return x.new_empty(x.shape)


@kernel_op(
    "packed_moe(Tensor x, Tensor[] gate_up_parts, str gate_up_encoding, SymInt[] gate_up_shape, "
    "Tensor[] down_parts, str down_encoding, SymInt[] down_shape, Tensor topk_ids, Tensor topk_weights, "
    "Tensor? gate_up_bias, Tensor? down_bias, str activation, str? input_format) -> Tensor",
    _fake_moe,
)
def packed_moe(
    x: Tensor,
    gate_up_parts: Sequence[Tensor],
    gate_up_tag: str,
    gate_up_shape: Sequence[int],
    down_parts: Sequence[Tensor],
    down_tag: str,
    down_shape: Sequence[int],
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    input_format: str | None,
) -> Tensor:
    stacks = (gate_up_parts, gate_up_tag, gate_up_shape, down_parts, down_tag, down_shape)
    problem, choice = _prepare(x, *stacks, ids, weights, gate_up_bias, down_bias, activation, input_format)
    assert problem.down_encoding is not None and problem.down_shape is not None
    gate_up = Packed(problem.encoding, problem.shape, tuple(map(dense, gate_up_parts)))
    down = Packed(problem.down_encoding, problem.down_shape, tuple(map(dense, down_parts)))
    if ids.numel() == 0:
        return x.new_zeros(x.shape)
    biases = [None if bias is None else bias.to(problem.bias_dtype) for bias in (gate_up_bias, down_bias)]
    if choice.kernel is None or 0 in gate_up.shape:
        dtype = x.dtype if choice.backend.half_inputs else torch.float32

        def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
            hidden = packed_grouped_gemm(rows, *as_arguments(gate_up), biases[0], input_format, None, dtype, ends, 0)
            hidden = gated(activation_name(activation), hidden)
            return packed_grouped_gemm(hidden, *as_arguments(down), biases[1], input_format, None, dtype, ends, 0)

        return routed_sum(x, ids, weights, gate_up.shape[0], run_experts)
    assert choice.problem.down_encoding is not None
    y: Tensor = choice.run(
        dense(x),
        relayout(gate_up, choice.problem.encoding.layout),
        relayout(down, choice.problem.down_encoding.layout),
        dense(ids.long()),
        dense(weights.float()),
        *map(dense_or_none, biases),
    )
    return y
