"""Run ops in plain torch on a device: those that have no kernel, and those whose kernel has failed its trial."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._ops.transfers import staged, to_host
from qruntime._program import row_ops
from qruntime._program.attention import AttentionOp
from qruntime._program.batch import Batch
from qruntime._program.device.attention import without_cudnn
from qruntime._program.device.fusion import Fusion, Tensors, whole
from qruntime._program.device.step import Step
from qruntime._program.program import Node, Program, ProgramOp, Value
from qruntime._program.row_ops import KeepRowsOp, RopeTableOp, SliceOp, TakeOp
from qruntime._program.weight_ops import EmbeddingOp, LinearOp, MoeOp

REFERENCE = "reference"
_CAPTURABLE = (
    *(row_ops.NormOp, row_ops.AddOp, row_ops.MulOp, row_ops.AffineOp, row_ops.ActivationOp, row_ops.ClampOp),
    *(row_ops.DotOp, SliceOp, TakeOp, RopeTableOp, row_ops.RopeOp, row_ops.RouteOp, EmbeddingOp, LinearOp),
)
"""Their references neither look at the batch nor wait for the device. Any other op runs between two graphs."""


def reference_of(nodes: Sequence[Node], program: Program) -> Fusion:
    calls = [(node, _function(node.op, program.device), _dtype(node.op, program)) for node in nodes]

    def run(step: Step, tensors: Tensors) -> Tensors:
        results: dict[Value, Tensor] = {}
        for node, function, dtype in calls:
            inputs = {name: results[x] if x in results else tensors[x] for name, x in node.op.inputs.items()}
            for name, value in node.op.inputs.items():
                if dtype and value.dtype == torch.float32:
                    inputs[name] = whole(inputs[name], torch.float32 if name == "weights" else dtype)
                elif value.dtype == torch.int64:
                    inputs[name] = inputs[name].long()
            y = function(step.batch, **inputs)
            results.update(zip(node.outputs, y if isinstance(y, tuple) else (y,), strict=True))
        return results

    return Fusion(REFERENCE, tuple(nodes), run, is_capturable=all(_is_capturable(node.op) for node in nodes))


def _dtype(op: ProgramOp, program: Program) -> torch.dtype | None:
    """Of the floats that the op is given. One that only selects takes them as they are, even as partial sums."""
    if isinstance(op, SliceOp | KeepRowsOp):
        return None
    return program.dtype if isinstance(op, LinearOp | MoeOp | AttentionOp) else torch.float32


def _is_capturable(op: ProgramOp) -> bool:
    if isinstance(op, MoeOp):  # Float stacks and low-rank factors read each expert's share on the host.
        return not op.on_host and not any(isinstance(p.weight, Tensor) or p.down is not None for p in (op.up, op.down))
    return isinstance(op, _CAPTURABLE)


def _function(op: ProgramOp, device: torch.device) -> Callable[..., Any]:
    """The op's reference. Where that makes an index on the host at each call, a version that keeps one."""
    if isinstance(op, SliceOp):
        return lambda batch, x: x.narrow(-1, op.start, op.width)
    if isinstance(op, TakeOp):
        columns = torch.tensor(op.columns, device=device)
        return lambda batch, x, y=None: (x if y is None else torch.cat([x, y], 1)).index_select(1, columns)
    if isinstance(op, RopeTableOp) and any(op.axes):
        axes = torch.tensor(op.axes, device=device)
        return lambda batch, positions: op.table(positions.index_select(1, axes))
    if isinstance(op, LinearOp) and op.projection.is_float_stack:
        return lambda batch, x: _by_head(op, x)
    if isinstance(op, MoeOp) and op.on_host:
        return lambda batch, x, ids, weights: _on_host(op, batch, x, ids, weights)
    if isinstance(op, AttentionOp) and op.cache:
        return without_cudnn()(op.reference)
    return op.reference


def _by_head(op: LinearOp, x: Tensor) -> Tensor:
    weight, bias = op.projection.weight, op.projection.bias
    assert isinstance(weight, Tensor)
    y = (x.unflatten(1, (len(weight), -1)).transpose(0, 1) @ weight.mT.to(x.dtype)).transpose(0, 1)
    return (y if bias is None else y + bias).flatten(1)


def _on_host(op: MoeOp, batch: Batch, *tensors: Tensor) -> Tensor:
    device = tensors[0].device
    return staged(op.reference(batch, *to_host(tensors)), device).to(device, non_blocking=True)


def without_padding(fusion: Fusion) -> Fusion:
    """For a reference that goes by the batch, in a padded step. Its results are at the same addresses every time."""
    buffers: dict[Value, Tensor] = {}

    def run(step: Step, tensors: Tensors) -> Tensors:
        assert step.rows
        real = step.batch.totals[fusion.inputs[0].rows]
        results = fusion.run(step, {value: tensors[value][:real] for value in fusion.inputs})
        for value, y in results.items():
            if value not in buffers:
                buffers[value] = y.new_zeros(step.rows, *y.shape[1:])
            buffers[value][:real] = y
        return buffers

    return dataclasses.replace(fusion, run=run)
