"""`moe`: the vendor's routing ops around two grouped matmuls. What passes between them is bf16."""

import torch
from torch import Tensor

from qruntime.backend import ACTIVATIONS, Kernel, Op, Packed, Precision, Problem, Run
from qruntime_ascend.grouped import COUNTS, Groups, integer_matmul, weight_only_matmul
from qruntime_ascend.inputs import bfloat16_rows, integer_rows, is_float_or_int8, with_quantizer
from qruntime_ascend.layout import Storage, WeightOperands
from qruntime_ascend.limits import BFLOAT16, Chip, is_int4_pair, is_integer_pair, why_not_weight
from qruntime_ascend.swiglu import quantized_swiglu

_UNQUANTIZED, _DYNAMIC_INT8 = -1, 1  # Routing's `quant_mode`.
# The `drop_pad_mode` in which entry `t * k + j` is the row of token t's j-th expert, or -1 for none.
_INDEX_BY_TOKEN_WITH_GAPS = 3
_MAX_UNCUT_ROW = 8192


def _route(x: Tensor, ids: Tensor, experts: int, quant_mode: int) -> tuple[Tensor, Tensor, Tensor, Groups]:
    """The rows in expert order, their scales if quantized, each slot's row (-1 for an invalid id), and the groups."""
    # Routing looks for ids outside the active range only if that leaves out an expert, so there is one more.
    rows, row_of_slot, counts, scales = torch.ops.npu.npu_moe_init_routing_v2(
        x,
        ids.clamp(-1, experts).int(),
        expert_num=experts + 1,
        active_expert_range=[0, experts],
        expert_tokens_num_type=COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=quant_mode,
    )
    return rows, scales, row_of_slot, Groups(counts, COUNTS, rows.shape[0])


def _gate(activation: str, gate_up: Tensor) -> Tensor:
    if activation == "silu":
        hidden: Tensor = torch.ops.npu.npu_swiglu(gate_up)
        return hidden
    gate, up = gate_up.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


def _weighted_sum(rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
    """A slot with no row is skipped, weight and all. So nothing reads the rows that the matmuls left unwritten."""
    (tokens, top_k), width = weights.shape, rows.shape[1]
    # The kernel for four experts and rows that it has to cut loses the second, unless it has a sum to start from.
    start = rows.new_zeros(tokens, width) if top_k == 4 and width > _MAX_UNCUT_ROW else None
    y: Tensor = torch.ops.npu.npu_moe_finalize_routing(
        rows.view(top_k, tokens, width), start, None, None, weights, row_of_slot, None, _INDEX_BY_TOKEN_WITH_GAPS
    )
    return y


class RoutedMoe(Kernel):
    name = "routed_moe"
    op: Op = "moe"

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def offers(self, problem: Problem) -> bool:
        """The core runs the rest as two grouped matmuls. A scale for a whole tensor would see the unwritten rows."""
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
            is_integer_pair(storage.encoding.format, storage.shape[-1], format)
            or is_int4_pair(storage.encoding.format, storage.shape, format, self.chip)
            for storage in (first, second)
        )
        is_integer_swiglu = first_is_integer and second_is_integer and activation == "silu"

        def second_matmul(y: Tensor, w: WeightOperands, bias: Tensor | None, groups: Groups) -> Tensor:
            hidden = _gate(activation, y)
            if format and second_is_integer:
                return integer_matmul(*integer_rows(hidden, format), w, bias, groups, torch.bfloat16)
            return weight_only_matmul(bfloat16_rows(hidden, format), w, bias, groups)

        def run(
            x: Tensor,
            gate_up: Packed,
            down: Packed,
            ids: Tensor,
            weights: Tensor,
            gate_up_bias: Tensor | None,
            down_bias: Tensor | None,
        ) -> Tensor:
            w1, w2 = first.weight(gate_up), second.weight(down)
            if first_is_integer:
                rows, scales, row_of_slot, groups = _route(x, ids, experts, _DYNAMIC_INT8)
            else:
                rows, scales, row_of_slot, groups = _route(bfloat16_rows(x, format), ids, experts, _UNQUANTIZED)
            if is_integer_swiglu and gate_up_bias is None:
                hidden = quantized_swiglu(rows, scales, w1, groups, self.chip)
                y = integer_matmul(*hidden, w2, down_bias, groups, torch.bfloat16)
            elif first_is_integer:
                y = integer_matmul(rows, scales, w1, gate_up_bias, groups, torch.bfloat16)
                y = second_matmul(y, w2, down_bias, groups)
            else:
                y = second_matmul(weight_only_matmul(rows, w1, gate_up_bias, groups), w2, down_bias, groups)
            return _weighted_sum(y, row_of_slot, weights).to(problem.out_dtype)

        return run
