"""The ops that read a weight: embeddings and matmuls."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.activations import ACTIVATIONS
from qruntime._ops.convert import dequantize_packed, has_own_scales, select_packed
from qruntime._ops.matmuls import kernels_take
from qruntime._ops.moe import packed_moe, routed_sum
from qruntime._ops.registration import as_arguments
from qruntime._program.batch import Batch
from qruntime._program.program import ProgramOp, Value
from qruntime._program.projection import Projection
from qruntime._program.row_ops import FUNCTIONS
from qruntime._quant.packed import Packed


@dataclass(frozen=True, eq=False)
class EmbeddingOp(ProgramOp):
    """The table's row for each id, side by side. An id outside the table is an IndexError."""

    name = "embedding"
    ids: Value
    table: Projection
    scale: float = 1.0

    def results(self) -> tuple[Value, ...]:
        self.table.check(self)
        w = self.table.weight
        self.require(self.ids.dtype == torch.int64 and self.ids.width > 0, "its ids must be int64")
        is_matrix = not self.table.stack and (isinstance(w, Packed) or w.is_contiguous())
        self.require(is_matrix and self.table.is_plain, "its table is not stored row by row")
        return (Value(self.ids.width * self.table.inputs, self.ids.rows),)

    def reference(self, batch: Batch, ids: Tensor) -> Tensor:
        w, index = self.table.weight, ids.flatten()
        if isinstance(w, Packed) and has_own_scales(w):
            rows = dequantize_packed(select_packed(w, index), torch.float32)
        else:
            rows = F.embedding(index, dequantize_packed(w, torch.float32) if isinstance(w, Packed) else w).float()
        return rows.view(len(ids), self.ids.width * self.table.inputs) * self.scale


@dataclass(frozen=True, eq=False)
class LinearOp(ProgramOp):
    """With a stack of matrices, each takes its own run of x, and their outputs lie side by side."""

    name = "linear"
    x: Value
    projection: Projection

    @property
    def rowwise_inputs(self) -> tuple[str, ...] | None:
        return None if self.projection.couples_rows else ("x",)

    def results(self) -> tuple[Value, ...]:
        p = self.projection
        # The matrices of a float stack may lie apart.
        (p.matrix(0) if p.is_float_stack and p.is_plain else p).check(self)
        self.require_floats(self.x)
        (count,) = p.stack or (1,)
        self.require(self.x.width == count * p.inputs, f"it takes {count * p.inputs} inputs, and gets {self.x.width}")
        self.require(not p.stack or (p.is_plain and not p.couples_rows), "a stack of heads must be a plain matmul")
        self.require_tensor("bias", p.bias, *p.stack, p.outputs)
        return (Value(count * p.outputs, self.x.rows),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        p = self.projection
        if not p.stack:
            return p.apply(x)
        (count,), rows = p.stack, len(x)
        by_head = x.unflatten(1, (count, -1)).transpose(0, 1).flatten(0, 1)
        y = p.apply(by_head, torch.arange(1, count + 1, device=x.device) * rows)
        return y.unflatten(0, (count, rows)).transpose(0, 1).flatten(1)


@dataclass(frozen=True, eq=False)
class MoeOp(ProgramOp):
    """The weighted sum of each token's experts."""

    name = "moe"
    x: Value
    ids: Value
    weights: Value
    up: Projection
    down: Projection
    function: str
    gating: Literal["none", "halves", "pairs"] = "halves"
    """"halves" is a GLU with the gate first. In gpt-oss's "pairs" the two alternate, the gate is at most `limit`,
    and up is within `limit` of zero and has one added."""
    limit: float = 0.0
    on_host: bool = False
    """Whether the experts stay on the CPU and run there, wherever the rest of the program is."""

    @property
    def rowwise_inputs(self) -> tuple[str, ...] | None:
        return None if self.up.couples_rows or self.down.couples_rows else tuple(self.inputs)

    def results(self) -> tuple[Value, ...]:
        up, down, ids = self.up, self.down, self.ids
        up.check(self)
        down.check(self)
        self.require_floats(self.x, self.weights)
        self.require((ids.dtype, ids.rows, ids.width) == (torch.int64, self.x.rows, self.weights.width), "bad ids")
        self.require(self.function in FUNCTIONS and self.gating in ("none", "halves", "pairs"), "an unknown gate")
        inner = down.inputs * (1 if self.gating == "none" else 2)
        fits = up.stack and (up.stack, up.inputs, up.outputs) == (down.stack, self.x.width, inner)
        self.require(fits and down.outputs == self.x.width, "its stacks do not fit each other, or its input")
        return (Value(down.outputs, self.x.rows),)

    def reference(self, batch: Batch, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        up, down, format = self.up, self.down, self.up.input_format
        is_usual = self.gating == "halves" and self.function in ACTIVATIONS and up.is_plain and down.is_plain
        is_fused = is_usual and format == down.input_format and (format is None or kernels_take(format))
        if is_fused and isinstance(up.weight, Packed) and isinstance(down.weight, Packed):
            stacks = *as_arguments(up.weight), *as_arguments(down.weight)
            return packed_moe(
                x, *stacks, ids, weights, up.bias, down.bias, self.function, format.name if format else None
            )

        def run_experts(rows: Tensor, ends: Tensor) -> Tensor:
            return down.apply(self._gated(up.apply(rows, ends)), ends)

        return routed_sum(x, ids, weights, up.stack[0], run_experts)

    def _gated(self, y: Tensor) -> Tensor:
        function = FUNCTIONS[self.function]
        if self.gating == "pairs":
            return function(y[:, ::2].clamp(max=self.limit)) * (y[:, 1::2].clamp(-self.limit, self.limit) + 1)
        return function(y) if self.gating == "none" else function(y.chunk(2, 1)[0]) * y.chunk(2, 1)[1]
