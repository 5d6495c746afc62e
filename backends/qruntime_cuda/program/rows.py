"""A run of one-row ops, and the quantizing of its result for a matmul, as one launch of jit/row_ops.py."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._program import ActivationOp, AddOp, LinearOp, MoeOp, NormOp, ProgramOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, next_power_of_two
from qruntime_cuda.program.operands import FUNCTIONS, OperandLauncher, normalizing, picked_columns
from qruntime_cuda.rounding import Quantizer
from qruntime_cuda.specs import Columns, RowRecipe

_LONGEST_BLOCK, _USUAL_BLOCK = 16384, 1024


@dataclass(frozen=True)
class RowChain:
    """`last_norm(combine(first_norm(x), other))`, where any of the three may be missing.

    `combine` is `other + scale * x`, or with a function `function(other) * x`, or with no `other` `function(x)`.
    """

    x: Value
    other: Value | None = None
    function: str | None = None
    scale: float = 1.0
    first_norm: NormOp | None = None
    last_norm: NormOp | None = None
    other_columns: Columns = Columns()  # noqa: RUF009  It is frozen.
    total: Value | None = None
    """What the last norm takes, if anything else reads that too: the residual stream."""
    ops: tuple[ProgramOp | None, ...] = ()


def _fits(norm: NormOp | None) -> NormOp | None:
    """A block holds a whole row, or whole runs."""
    return (
        norm
        if norm and norm.size <= _LONGEST_BLOCK and norm.size in (norm.x.width, next_power_of_two(norm.size))
        else None
    )


def chain_ending_in(flow: Dataflow, op: ProgramOp | None) -> RowChain | None:
    if isinstance(op, NormOp) and _fits(op):
        before = flow.producer(op.x, AddOp, shared=True) or flow.producer(op.x, ActivationOp, shared=True)
        chain = chain_ending_in(flow, before) or RowChain(op.x)
        total = op.x if chain.ops and flow.is_read_beyond(op.x, [op]) else None
        return replace(chain, last_norm=op, total=total, ops=(*chain.ops, op))
    if isinstance(op, AddOp):
        chain = RowChain(op.y, op.x, scale=op.scale, ops=(op,))
    elif isinstance(op, ActivationOp) and op.function in FUNCTIONS and op.up:
        gate, columns, take = picked_columns(flow, op.x)
        chain = RowChain(op.up, gate, op.function, other_columns=columns, ops=(op, take))
    elif isinstance(op, ActivationOp) and op.function in FUNCTIONS:
        chain = RowChain(op.x, function=op.function, ops=(op,))
    else:
        return None
    norm = _fits(flow.producer(chain.x, NormOp))
    return replace(chain, x=norm.x, first_norm=norm, ops=(*chain.ops, norm)) if norm else chain


class RowResults(NamedTuple):
    y: Tensor | None
    total: Tensor | None
    operand: tuple[Tensor, Tensor | None, Tensor | None]
    """What the matmul takes: x, and if that is quantized its scales and the sums of its runs."""


class RowKernel:
    """Its float result has the `dtype`. With a `quantizer`, it is stored only if it `shows_result`."""

    def __init__(
        self,
        gpu: Gpu,
        chain: RowChain,
        dtype: torch.dtype,
        quantizer: Quantizer | None = None,
        shows_result: bool = True,
    ) -> None:
        self.chain, self.dtype, self.quantizer, width = chain, dtype, quantizer, chain.x.width
        self.fuses = bool(quantizer and quantizer.works_in_blocks)
        self.stores_y = shows_result or not self.fuses
        norms = normalizing(chain.first_norm), normalizing(chain.last_norm)
        rounding = quantizer.rounding if quantizer and self.fuses else None
        block = max([min(next_power_of_two(width), _USUAL_BLOCK), *(each.block for each in (*norms, rounding) if each)])
        warps = min(max(block // 512, 4), 16)
        unroll = max(min(4, 1024 * warps // block), 1)  # So many slices are in flight, within the registers.
        recipe = RowRecipe(
            width, block, unroll, Columns(), chain.other_columns, chain.function, float(chain.scale), *norms
        )
        self._blocks = ceil_div(width, block)
        self._weights = [
            t for op in (chain.first_norm, chain.last_norm) for t in ((op.weight, op.bias) if op else (None, None))
        ]
        rounding = rounding and replace(rounding, segments=block // rounding.block)
        self._launch = OperandLauncher("row_ops", gpu, recipe, rounding, num_warps=warps)

    def __call__(self, x: Tensor, other: Tensor | None = None) -> RowResults:
        chain, quantizer, shape = self.chain, self.quantizer, (len(x), self.chain.x.width)
        computes = other is not None or chain.function or chain.first_norm or chain.last_norm
        if not (computes or self.fuses) and x.dim() == 2 and x.dtype == self.dtype and x.is_contiguous():
            return RowResults(x, None, quantizer(x, None) if quantizer else (x, None, None))
        y = x.new_empty(shape, dtype=self.dtype) if self.stores_y else None
        total = x.new_empty(shape, dtype=torch.float32) if chain.total else None
        codes = scales = sums = stored = None
        if quantizer and self.fuses:
            codes, scales, sums = quantizer.empty_results(x, shape, self.dtype)
            stored = codes.view(torch.uint8) if quantizer.as_bytes else codes
        self._launch((len(x), self._blocks), (x, other, *self._weights, total, y, stored, scales, sums), slice(2))
        if codes is not None:
            return RowResults(y, total, (codes, scales, sums))
        assert y is not None
        return RowResults(y, total, quantizer(y, None) if quantizer else (y, None, None))

    def run(self, tensors: Tensors, result: Value) -> tuple[dict[Value, Tensor], RowResults]:
        """Also gives the program's values that it has made. `result` is the chain's last."""
        chain = self.chain
        found = self(tensors[chain.x], tensors[chain.other] if chain.other else None)
        pairs = ((result if chain.ops else None, found.y), (chain.total, found.total))
        return {value: tensor for value, tensor in pairs if value and tensor is not None}, found


def row_ops(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if (chain := chain_ending_in(flow, op)) is None:
        return None
    result = flow.result(op)
    feeds_matmul = not isinstance(op, AddOp) and any(isinstance(x, LinearOp | MoeOp) for x in flow.readers(result))
    kernel = RowKernel(gpu, chain, flow.program.dtype if feeds_matmul else torch.float32)

    def run(step: Step, tensors: Tensors) -> Tensors:
        return kernel.run(tensors, result)[0]

    return Fusion("triton_row_ops", flow.nodes(*chain.ops), run)
