"""Describe a plan to csrc/python/program.cpp. Each op becomes a dict of its fields, with a few more that follow."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qruntime._program import (
    CONTEXT,
    AttentionOp,
    CausalConvOp,
    ConvOp,
    EmbeddingOp,
    GroupNormOp,
    LinearOp,
    MeanOp,
    MoeOp,
    Node,
    PagedState,
    Program,
    Projection,
    RecurrenceOp,
    RopeTableOp,
    SelectBlocksOp,
    TakeOp,
    Value,
    Window,
    fields_of,
    fixed_count,
)
from qruntime.backend import Encoding, Format, Packed
from qruntime_cpu.describe import activation_number, dtype_number, encoding_fields, input_fields, values_fields
from qruntime_cpu.fusion import FusedOp
from qruntime_cpu.image_fields import window_fields, work_fields
from qruntime_cpu.planner import Plan, Stage, kinds_of_rows, row_bytes

_GATINGS = ("none", "halves", "pairs")
_ANY_ROWS = 1 << 31
_NANOSECONDS_PER_VALUE = {EmbeddingOp: 2.0, RopeTableOp: 8.0}


def _rounding(format: Format | None, scale: Tensor | None, columns: int, rotation: int = 0) -> Any:
    if format is None:
        return None
    encoding = Encoding.default(format, None if scale is None else scale.dtype)
    return encoding_fields(encoding, (_ANY_ROWS, columns)), rotation, scale


def _projection(p: Projection, takes_one_kernel: bool, in_bf16: bool = False, matrix: int = 0) -> tuple[Any, ...]:
    """`takes_one_kernel` has a float weight sum in the same order for any number of rows.

    With `in_bf16`, the operands of a weight-only matmul may be rounded to bf16.
    """
    w, format, is_static = p.weight, p.input_format, p.input_scale is not None
    if isinstance(w, Packed):
        weight: tuple[Any, ...] = True, encoding_fields(w.encoding, w.shape), w.parts
    else:
        weight = False, (dtype_number(w.dtype), *(p.stack or (1,)), *w.shape[-2:], not w.is_contiguous()), w
    in_bf16 = in_bf16 and isinstance(w, Packed) and not format  # A float router keeps all its digits.
    is_byte = format and format.bits == 8 and format.kind != "uint"
    if format and is_byte and is_static:  # All its groups have the one scale.
        format = Format(format.element, "tensor")
    in_kernels = format and is_byte and format.granularity in ("channel", "group", "tensor")
    spans_rows = format and format.granularity == "tensor" and not is_static
    rounding = _rounding(format, p.input_scale, p.inputs, p.rotation) if spans_rows or not in_kernels else None
    return (
        *(*weight, matrix),
        input_fields(torch.float32, format if in_kernels else None, p.inputs, 0 if rounding else p.rotation, in_bf16),
        takes_one_kernel,
        values_fields(p.bias),
        p.input_scale if in_kernels else None,
        values_fields(p.channel_scale),
        p.permutation,
        rounding,
        _rounding(p.output_format, p.output_scale, p.outputs),
        tuple(_projection(Projection(factor), takes_one_kernel) for factor in (p.down, p.up) if factor is not None),
    )


def _strided_runs(op: TakeOp) -> Iterator[int]:
    """For each run of evenly spaced columns: whether they are y's, the first, how many, and their distance."""
    for of_y, group in itertools.groupby(op.columns, lambda column: column >= op.x.width):
        columns, start = [column - of_y * op.x.width for column in group], 0
        while start < len(columns):
            step, end = columns[start + 1] - columns[start] if start + 1 < len(columns) else 1, start + 1
            while end < len(columns) and columns[end] - columns[end - 1] == step:
                end += 1
            yield from (of_y, columns[start], end - start, step)
            start = end


def rounds_inputs(program: Program) -> bool:
    fields = (value for node in program.nodes for _, value in fields_of(node.op))
    return any(isinstance(value, Projection) and value.input_format for value in fields)


class PlanWriter:
    def __init__(self, program: Program, plan: Plan, isa: str, page_dtype: torch.dtype) -> None:
        """`page_dtype` is that of the keys and values of attention that has no cache."""
        self.isa, self.page_dtype = isa, page_dtype
        self.program, self.plan, self.kinds = program, plan, kinds_of_rows(program)
        self.windows = tuple(dict.fromkeys(state.window for state in program.states if isinstance(state, PagedState)))
        self.state_numbers = {state: number for number, state in enumerate(program.states)}
        ops = [node.op for node in program.nodes]
        self.linears = [op.projection for op in ops if isinstance(op, LinearOp)]
        self.experts = [(p, op.ids.width) for op in ops if isinstance(op, MoeOp) for p in (op.up, op.down)]
        fused = [op for op in ops if isinstance(op, FusedOp)]
        self.image_weights = sum(
            math.prod(op.work.weight.shape) if isinstance(op.work, ConvOp) else 32 * op.x.width for op in fused
        )
        # With int8 inputs, a row's bits do not depend on the other rows. Routers and adapters must not spoil that.
        self.takes_one_kernel = rounds_inputs(program)
        self.in_bf16 = program.dtype == torch.bfloat16 and not self.takes_one_kernel

    def fields(self) -> dict[str, Any]:
        used = [(p, math.prod(p.stack)) for p in self.linears] + self.experts
        return {
            "stages": tuple(map(self._stage, self.plan.stages)),
            "buffers": tuple(item for rows, size in self.plan.buffers for item in (self.kinds.index(rows), size)),
            "weights": sum(p.inputs * p.outputs * count for p, count in used) + self.image_weights,
        }

    def _stage(self, stage: Stage) -> dict[str, Any]:
        if not stage.work or isinstance(stage.work[0].op, LinearOp):
            work = {"op": "linear" if stage.work else "rows", "inputs": self._matmul_inputs(stage.work)}
        else:
            work = self._node(stage.work[0])
        return work | {
            "prologue": tuple(map(self._node, stage.prologue)),
            "rows": self.kinds.index(stage.rows),
            "scratch_bytes": stage.scratch_bytes,
            "nanoseconds": sum(
                _NANOSECONDS_PER_VALUE.get(type(node.op), 0.25) * node.outputs[0].width for node in stage.prologue
            ),
        }

    def _ref(self, value: Value, part: int = 0, parts: int = 1) -> tuple[int, ...]:
        buffer, offset, stride = self.plan.places[value]
        return buffer, offset + part * row_bytes(value) // parts, stride, value.width // parts

    def _matmul_inputs(self, nodes: list[Node]) -> tuple[dict[str, Any], ...]:
        by_input: dict[tuple[int, ...], list[tuple[Any, Any]]] = {}
        for node in nodes:
            assert isinstance(node.op, LinearOp)
            p = node.op.projection
            (count,) = p.stack or (1,)
            for matrix in range(count):
                own, index = (p.matrix(matrix), 0) if p.is_float_stack else (p, matrix)
                pair = (
                    _projection(own, self.takes_one_kernel, self.in_bf16, index),
                    self._ref(node.outputs[0], matrix, count),
                )
                by_input.setdefault(self._ref(node.op.x, matrix, count), []).append(pair)
        return tuple(
            dict(zip(("x", "projections", "outs"), (x, *zip(*pairs, strict=True)), strict=True))
            for x, pairs in by_input.items()
        )

    def _node(self, node: Node) -> dict[str, Any]:
        op, out = node.op, node.outputs[0]
        fields: dict[str, Any] = {"op": op.name, "out": self._ref(out), "second_out": self._ref(node.outputs[-1])}
        fields |= {"out_rows": self.kinds.index(out.rows), "out_bytes": row_bytes(out), "weight_size": None}
        for name, value in fields_of(op):
            if isinstance(value, Value) and name in op.inputs:
                fields[name], fields[f"{name}_rows"] = self._ref(value), self.kinds.index(value.rows)
            elif isinstance(value, Tensor):
                fields[name], fields[f"{name}_size"] = values_fields(value), value.numel()
            elif isinstance(value, Projection):
                fields[name] = _projection(value, self.takes_one_kernel, self.in_bf16)
            else:
                fields[name] = activation_number(value) if name == "function" else value
        fields["state"] = self.state_numbers[op.state] if op.state else -1
        if isinstance(op, AttentionOp):
            fields |= {"key_dim": op.dims[0], "value_dim": op.dims[1], "page_type": dtype_number(self.page_dtype)}
        match op:
            case FusedOp():
                fields |= self._image(op, node.outputs)
            case GroupNormOp() | MeanOp():
                fields["pixels"] = fixed_count(op.x.rows) // op.images
            case TakeOp():
                fields["columns"] = tuple(_strided_runs(op))
            case MoeOp():
                fields["gating"] = _GATINGS.index(op.gating)
            case AttentionOp(cross=True):  # The contexts' states follow the program's own, and their tables too.
                state = len(self.program.states) + self.program.context_states.index(op.cache)
                fields |= {"state": state, "table": len(self.windows), "context_rows": self.kinds.index(CONTEXT)}
            case AttentionOp():
                fields |= {"table": self.windows.index(op.window) if op.cache else -1, "context_rows": None}
            case SelectBlocksOp():
                fields |= {"block_size": op.memory.block_size, "table": self.windows.index(None)}
            case CausalConvOp() | RecurrenceOp():
                fields = dict(fields_of(op.memory)) | fields
        return fields

    def _image(self, op: FusedOp, outputs: tuple[Value, ...]) -> dict[str, Any]:
        images = fixed_count(scaling.rows) if (scaling := op.factor or op.shift) else 1
        window = op.work.window if op.work else Window.pointwise(images, (fixed_count(op.x.rows) // images,))
        codes = zip(outputs, op.quantizers, strict=False)
        return work_fields(op.work, self.isa) | {
            "window": window_fields(window),
            "width": op.y.width,
            "per_image": op.y.width * (images > 1),
            "floats": self._ref(outputs[-1]) if op.keeps_floats else None,
            "codes": tuple(item for out, own in codes for item in (self._ref(out), (own.scale, own.zero_point))),
        }
