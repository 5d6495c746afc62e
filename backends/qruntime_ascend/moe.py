"""`moe`: the vendor's routing ops around two grouped products. What passes between them is bf16."""

import torch
from torch import Tensor

from qruntime.backend import ACTIVATIONS, Kernel, Op, Packed, Precision, Problem, Run
from qruntime_ascend.grouped import Groups, integer_product, weight_only_product
from qruntime_ascend.inputs import bfloat16_rows, integer_rows, is_float_or_int8, with_quantizer
from qruntime_ascend.layout import Storage
from qruntime_ascend.limits import BFLOAT16, is_integer_pair, why_not_weight

_COUNTS = 1  # The `group_list_type` that routing gives.
_UNQUANTIZED, _DYNAMIC_INT8 = -1, 1  # Its `quant_mode`.
_INDEX_BY_TOKEN = 2  # The `drop_pad_mode` in which entry `t * k + j` is the row of token t's j-th expert.


def _route(x: Tensor, ids: Tensor, experts: int, quant_mode: int) -> tuple[Tensor, Tensor, Tensor, Groups]:
    """The rows in expert order, their scales if quantized, each slot's row (-1 for an invalid id), and the groups."""
    # Ids must be below `expert_num`, so the invalid ones go to one more expert, outside the active range.
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts).int()
    rows, row_of_slot, counts, scales = torch.ops.npu.npu_moe_init_routing_v2(
        x,
        ids,
        expert_num=experts + 1,
        active_expert_range=[0, experts],
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=quant_mode,
    )
    return rows, scales, row_of_slot, Groups(counts, _COUNTS, rows.shape[0])


def _gate(activation: str, gate_up: Tensor) -> Tensor:
    if activation == "silu":
        hidden: Tensor = torch.ops.npu.npu_swiglu(gate_up)
        return hidden
    gate, up = gate_up.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


def _weighted_sum(rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
    """Slots with no row read the last one. If there is any such slot, that row is past the groups, and zero."""
    is_routed = row_of_slot >= 0
    weights = torch.where(is_routed.view(weights.shape), weights, 0).to(rows.dtype)
    row_of_slot = torch.where(is_routed, row_of_slot, torch.full_like(row_of_slot, rows.shape[0] - 1))
    y: Tensor = torch.ops.npu.npu_moe_finalize_routing(
        rows, None, None, None, weights, row_of_slot, None, _INDEX_BY_TOKEN
    )
    return y


class RoutedMoe(Kernel):
    name = "routed_moe"
    op: Op = "moe"

    def offers(self, problem: Problem) -> bool:
        """The core runs the rest as two grouped products. A scale for a whole tensor would see the unwritten rows."""
        format = problem.input_format
        by_row = format is None or format.granularity != "tensor"
        return problem.x_dtype != torch.float32 and is_float_or_int8(format) and by_row

    def why_not(self, problem: Problem) -> str | None:
        assert problem.down_encoding and problem.down_shape
        down_reason = why_not_weight(problem.down_encoding.format, problem.down_shape)
        return why_not_weight(problem.format, problem.shape) or down_reason

    def precision(self, problem: Problem) -> Precision:
        return with_quantizer(BFLOAT16, problem)

    def bind(self, problem: Problem) -> Run:
        assert problem.down_encoding and problem.down_shape and problem.activation
        format, activation, experts = problem.input_format, problem.activation, problem.shape[0]
        first, second = Storage(problem.encoding, problem.shape), Storage(problem.down_encoding, problem.down_shape)
        first_is_integer, second_is_integer = (
            is_integer_pair(storage.encoding.format, storage.shape[-1], format) for storage in (first, second)
        )

        def run(
            x: Tensor,
            gate_up: Packed,
            down: Packed,
            ids: Tensor,
            weights: Tensor,
            gate_up_bias: Tensor | None,
            down_bias: Tensor | None,
        ) -> Tensor:
            if first_is_integer:
                rows, scales, row_of_slot, groups = _route(x, ids, experts, _DYNAMIC_INT8)
                y = integer_product(rows, scales, first.weight(gate_up), gate_up_bias, groups, torch.bfloat16)
            else:
                rows, _, row_of_slot, groups = _route(bfloat16_rows(x, format), ids, experts, _UNQUANTIZED)
                y = weight_only_product(rows, first.weight(gate_up), gate_up_bias, groups)
            hidden = _gate(activation, y)
            if format and second_is_integer:
                y = integer_product(*integer_rows(hidden, format), second.weight(down), down_bias, groups, y.dtype)
            else:
                y = weight_only_product(bfloat16_rows(hidden, format), second.weight(down), down_bias, groups)
            return _weighted_sum(groups.clear_unwritten(y), row_of_slot, weights).to(problem.out_dtype)

        return run
