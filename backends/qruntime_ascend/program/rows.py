"""The ops that work on one row at a time: the residual sum with its norm, a GLU, and the routers."""

from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._program import ActivationOp, AddOp, NormOp, ProgramOp, RouteOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors, whole
from qruntime.backend import ACTIVATIONS
from qruntime_ascend.limits import HALF_DTYPES, MAX_EXPERTS

_GROUP_ALIGNMENT, _MAX_PADDED_EXPERTS = 32, 2048
_SIGMOID, _SUM_OF_BEST_TWO = 1, 1  # The `norm_type` and `group_select_mode` of `npu_moe_gating_top_k`.


class RmsNorm(NamedTuple):
    """With the residual sum before it, if there is one. The operators take one dtype throughout."""

    op: NormOp
    add: AddOp | None
    dtype: torch.dtype

    @staticmethod
    def of(flow: Dataflow, op: ProgramOp | None) -> "RmsNorm | None":
        if not isinstance(op, NormOp) or op.centered or op.bias is not None:
            return None
        if op.weight is not None and len(op.weight) != op.size:
            return None
        add = flow.producer(op.x, AddOp, shared=True)
        # 16 bits would round away much of a weight that is added to one.
        is_plain = op.weight is not None and op.weight.dtype == flow.program.dtype and not op.weight_offset
        dtype = flow.program.dtype if is_plain and op.scale == 1 else torch.float32
        return RmsNorm(op, add if add and add.scale == 1 else None, dtype)

    def _operands(self, tensors: Tensors) -> list[Tensor]:
        """What is summed, in runs of the norm's size, and then the weight."""
        op, values = self.op, (self.add.x, self.add.y) if self.add else (self.op.x,)
        runs = [whole(tensors[value], self.dtype).contiguous().view(-1, op.size) for value in values]
        gamma = runs[0].new_ones(op.size) if op.weight is None else op.weight.to(self.dtype)
        gamma = gamma + op.weight_offset if op.weight_offset and op.weight is not None else gamma
        return [*runs, gamma if op.scale == 1 else gamma * op.scale]

    def run(self, tensors: Tensors) -> tuple[Tensor, dict[Value, Tensor]]:
        """Its result, and the sum."""
        op = self.op
        if self.add is None:
            return torch.ops.npu.npu_rms_norm(*self._operands(tensors), op.epsilon)[0].view(-1, op.x.width), {}
        y, _, total = torch.ops.npu.npu_add_rms_norm(*self._operands(tensors), op.epsilon)
        return y.view(-1, op.x.width), {op.x: total.view(-1, op.x.width)}

    @property
    def can_quantize(self) -> bool:
        return self.add is not None and self.dtype in HALF_DTYPES and self.op.size == self.op.x.width

    def run_to_int8(self, tensors: Tensors) -> tuple[tuple[Tensor, Tensor], dict[Value, Tensor]]:
        """Its result as codes with a scale for each row, and the sum."""
        codes, _, total, scales, _ = torch.ops.npu.npu_add_rms_norm_dynamic_quant(
            *self._operands(tensors), epsilon=self.op.epsilon, output_mask=[True, False]
        )
        return (codes, scales.view(-1)), {self.op.x: total}


def norm(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if (found := RmsNorm.of(flow, op)) is None:
        return None

    def run(step: Step, tensors: Tensors) -> Tensors:
        y, total = found.run(tensors)
        return total | {flow.result(op): y}

    return Fusion("rms_norm", flow.nodes(op, found.add), run)


def glu(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    """Two operators of torch's. `npu_swiglu` would need as many, since the gate and up lie apart."""
    if not isinstance(op, ActivationOp) or not (up := op.up) or op.function not in ACTIVATIONS:
        return None

    def run(step: Step, tensors: Tensors) -> Tensors:
        gate, other = (whole(tensors[value], flow.program.dtype) for value in (op.x, up))
        return {flow.result(op): ACTIVATIONS[op.function](gate) * other}

    return Fusion("glu", flow.nodes(op), run)


def router(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, RouteOp) or op.expert_scales is not None or op.logits.width > MAX_EXPERTS:
        return None
    members = op.logits.width // op.groups

    def by_softmax(step: Step, tensors: Tensors) -> Tensors:
        weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k_softmax_v2(
            whole(tensors[op.logits]).contiguous(), k=op.top_k, renorm=int(op.renormalizes)
        )
        return dict(zip(flow.results(op), (ids, weights if op.scale == 1 else weights * op.scale), strict=True))

    def by_sigmoid(step: Step, tensors: Tensors) -> Tensors:
        weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k(
            whole(tensors[op.logits], torch.float32),
            op.top_k,
            bias=None if op.bias is None else op.bias.float(),
            k_group=op.top_groups,
            group_count=op.groups,
            group_select_mode=_SUM_OF_BEST_TWO,
            norm_type=_SIGMOID,
            routed_scaling_factor=float(op.scale),
            eps=float(op.epsilon),
        )
        return dict(zip(flow.results(op), (ids, weights), strict=True))

    if op.score == "softmax" and op.bias is None and op.top_groups == op.groups and not op.epsilon:
        return Fusion("softmax_router", flow.nodes(op), by_softmax)
    fits = members > 2 and (members + -members % _GROUP_ALIGNMENT) * op.groups <= _MAX_PADDED_EXPERTS
    if op.score == "sigmoid" and op.renormalizes and fits:
        return Fusion("sigmoid_router", flow.nodes(op), by_sigmoid)
    return None
