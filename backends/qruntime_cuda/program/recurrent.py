"""The ops that carry a state along a sequence. Each is one launch, for a prefill and for a decode step alike."""

import torch
from torch import Tensor

from qruntime._program import ActivationOp, AffineOp, CausalConvOp, ProgramOp, RecurrenceOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, next_power_of_two
from qruntime_cuda.program.operands import FUNCTIONS, OperandLauncher, head_norm, normalizing
from qruntime_cuda.specs import Columns, ConvShape, RecurrenceShape

_CONV_BLOCK, _STATE_VALUES, _LONGEST_KEY = 512, 4096, 512


def causal_conv(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, CausalConvOp) or op.function not in (None, *FUNCTIONS):
        return None
    width = op.x.width
    shape = ConvShape(width, op.memory.length, op.weight.shape[-1], op.dilation, op.function, _CONV_BLOCK)
    launch = OperandLauncher("causal_conv", gpu, shape, Columns())

    def run(step: Step, tensors: Tensors) -> Tensors:
        x, tables = tensors[op.x], step.tables
        y = x.new_empty(len(x), width, dtype=torch.float32)
        arguments = (
            y,
            x,
            op.weight,
            op.bias,
            step.memory(op.memory).tensor,
            tables.offsets,
            tables.sources,
            tables.targets,
        )
        launch((len(x), ceil_div(width, _CONV_BLOCK)), arguments, slice(1, 2))
        return {flow.result(op): y}

    return Fusion("triton_causal_conv1d", flow.nodes(op), run)


def _gate(flow: Dataflow, value: Value) -> tuple[Value, str | None, Tensor | None, tuple[ProgramOp | None, ...]]:
    """The x, function and bias of a value that is `function(x + bias)`, and the ops of that."""
    activation = flow.producer(value, ActivationOp)
    if activation is None or activation.up or activation.function not in FUNCTIONS:
        return value, None, None, ()
    affine = flow.producer(activation.x, AffineOp)
    if affine is None or affine.weight is not None or affine.scale != 1:
        return activation.x, activation.function, None, (activation,)
    return affine.x, activation.function, affine.bias, (activation, affine)


def recurrence(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    """With the norms of q and k, and the activations of its gates."""
    if not isinstance(op, RecurrenceOp) or op.memory.key_dim > _LONGEST_KEY:
        return None
    heads, key_dim, value_dim = op.memory.shape
    norms = [norm if (norm := head_norm(flow, x, key_dim)) and norm.weight is None else None for x in (op.q, op.k)]
    (dt, dt_function, dt_bias, dt_ops), (beta, beta_function, beta_bias, beta_ops) = (
        _gate(flow, op.dt),
        _gate(flow, op.beta),
    )
    sources = (*(norm.x if norm else x for norm, x in zip(norms, (op.q, op.k), strict=True)), op.v, dt, beta)
    key_block = next_power_of_two(key_dim)
    value_block = min(_STATE_VALUES // key_block, next_power_of_two(value_dim))
    shape = RecurrenceShape(
        heads, op.k.width // key_dim, key_dim, value_dim, key_block, value_block, op.delta,
        normalizing(norms[0]), normalizing(norms[1]), dt_function, beta_function,
    )  # fmt: skip
    launch = OperandLauncher("recurrence", gpu, shape, Columns())

    def run(step: Step, tensors: Tensors) -> Tensors:
        given, tables = [tensors[value] for value in sources], step.tables
        y = given[0].new_empty(len(given[0]), op.v.width, dtype=torch.float32)
        states = (step.memory(op.memory).tensor, tables.runs, tables.sources, tables.targets)
        grid = (len(y), heads * ceil_div(value_dim, value_block))
        launch(grid, (y, *given, dt_bias, beta_bias, op.log_rate, *states), slice(1, 6))
        return {flow.result(op): y}

    return Fusion("triton_recurrence", flow.nodes(op, *norms, *dt_ops, *beta_ops), run)
