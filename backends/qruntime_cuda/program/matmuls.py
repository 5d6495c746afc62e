"""Linear layers and experts. A split of K is left unsummed, for the kernel that reads it."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from qruntime._program import LinearOp, MoeOp, ProgramOp, Projection, RouteOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors, whole
from qruntime.backend import ACTIVATIONS, CANONICAL, Packed, Problem
from qruntime_cuda.experts import SlotSorter, moe_matmuls, moe_variant
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import next_power_of_two
from qruntime_cuda.layout import Planes
from qruntime_cuda.matmul import JoinedMatmul, Matmul
from qruntime_cuda.program.operands import OperandLauncher
from qruntime_cuda.program.rows import RowChain, RowKernel, chain_ending_in
from qruntime_cuda.rounding import can_round_to
from qruntime_cuda.specs import Columns, Routing

T = TypeVar("T")

_MOST_JOINED, _MOST_EXPERTS = 3, 4096


@functools.lru_cache(maxsize=256)
def _shared(make: Callable[..., T], biases: tuple[torch.dtype | None, ...], *arguments: object) -> T:
    """Every layer of a model asks for the same few matmuls. Each launches with one dtype of bias."""
    return make(*arguments)


def _bias_dtype(p: Projection) -> torch.dtype | None:
    return None if p.bias is None else p.bias.dtype


def _packed(p: Projection) -> Packed | None:
    """Its weight, if the matmul kernel does all that the layer does."""
    w = p.weight
    if not isinstance(w, Packed) or not p.is_plain or (p.input_format and not can_round_to(p.input_format)):
        return None
    is_laid_out = w.encoding.layout == (Planes.name if w.format.bits < 8 else CANONICAL)
    return w if is_laid_out and not w.encoding.has_sub_scales else None


def _kind(op: ProgramOp) -> Hashable:
    """Equal for the layers that can share a launch, and None for one that cannot."""
    if not isinstance(op, LinearOp) or op.projection.stack or (w := _packed(p := op.projection)) is None:
        return None
    # Below 8 bits the stride of the scales' groups is taken to be N.
    if p.outputs % 16 or (w.format.bits < 8 and w.format.scale_shape(w.shape)[0] != p.outputs):
        return None
    return w.encoding, p.input_format, _bias_dtype(p), w.format.scale_shape(w.shape)[0] > 1


def linear(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    """With the other layers on the same input, and the one-row ops before them."""
    if not isinstance(op, LinearOp) or op.projection.stack or (w := _packed(op.projection)) is None:
        return None
    dtype, inputs, kind = flow.program.dtype, op.projection.input_format, _kind(op)
    if not flow.is_decode and inputs and inputs.kind == w.format.kind == "float8":  # `_scaled_mm` may take it.
        return None
    alike = (x for x in flow.readers(op.x) if isinstance(x, LinearOp) and flow.is_free(x) and _kind(x) == kind)
    layers = list(alike)[-_MOST_JOINED:] if kind else [op]
    weights = [x.projection.weight for x in layers if isinstance(x.projection.weight, Packed)]
    biases, sizes = [x.projection.bias for x in layers], tuple(x.projection.outputs for x in layers)
    problem = Problem("linear", flow.program.device, w.encoding, (sum(sizes), op.x.width), dtype, dtype, inputs)
    common = (_bias_dtype(op.projection),), problem, gpu
    matmul = _shared(JoinedMatmul, *common, sizes) if len(layers) > 1 else _shared(Matmul, *common)
    chain = chain_ending_in(flow, flow.producer(op.x, ProgramOp, shared=True))  # type: ignore[type-abstract]
    is_shared = flow.is_read_beyond(op.x, layers)
    if chain is None or (is_shared and chain.last_norm is None):  # The residual stream stays in fp32.
        chain = RowChain(op.x)
    prepare = RowKernel(gpu, chain, dtype, matmul.quantizer, is_shared and bool(chain.ops))
    results = list(zip(map(flow.result, layers), itertools.accumulate(sizes, initial=0), sizes, strict=False))

    def run(step: Step, tensors: Tensors) -> Tensors:
        found, prepared = prepare.run(tensors, op.x)
        if isinstance(matmul, JoinedMatmul):
            y = matmul.multiply_each(*prepared.operand, weights, biases)
        else:
            y = matmul.multiply(*prepared.operand, w, biases[0])
        return found | {value: y.narrow(-1, start, size) for value, start, size in results}

    return Fusion("triton_linear", flow.nodes(*chain.ops, *layers), run, matmul.variant)


def moe(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    """Its result is each expert's share, which the residual sum adds up."""
    if not isinstance(op, MoeOp) or op.on_host or op.gating != "halves" or op.function not in ACTIVATIONS:
        return None
    up, down, dtype, top_k = _packed(op.up), _packed(op.down), flow.program.dtype, op.ids.width
    if up is None or down is None or op.up.input_format != op.down.input_format:
        return None
    problem = Problem(
        "moe", flow.program.device, up.encoding, up.shape, dtype, dtype, op.up.input_format,
        activation=op.function, down_encoding=down.encoding, down_shape=down.shape,
    )  # fmt: skip
    first, second = _shared(moe_matmuls, (_bias_dtype(op.up), _bias_dtype(op.down)), problem, gpu)
    sort, inner = SlotSorter(first, second), Value(second.K)
    prepare = RowKernel(gpu, RowChain(op.x), dtype, first.quantizer, False)
    gated, gate = (
        RowKernel(gpu, chain, dtype, second.quantizer, False)
        for chain in (RowChain(inner), RowChain(inner, inner, op.function))
    )

    def run(step: Step, tensors: Tensors) -> Tensors:
        x, weights = tensors[op.x], whole(tensors[op.weights], torch.float32).contiguous()
        to_first, to_second = sort(x, tensors[op.ids].contiguous(), weights)
        y = first.multiply(*prepare(x).operand, up, op.up.bias, to_first, top_k)
        hidden = gate(y[..., second.K :], y[..., : second.K]) if y.dim() == 3 else gated(y)
        shares = second.multiply(*hidden.operand, down, op.down.bias, to_second)
        return {flow.result(op): shares.view(len(x), -1, second.N)}

    return Fusion("triton_moe", flow.nodes(op), run, lambda rows: moe_variant(first, second, rows * top_k))


def router(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, RouteOp) or op.logits.width > _MOST_EXPERTS or op.score not in ("softmax", "sigmoid"):
        return None
    experts, numbers = op.logits.width, (float(op.epsilon), float(op.scale))
    blocks = [next_power_of_two(count) for count in (op.groups, experts // op.groups, op.top_k)]
    routing = Routing(experts, op.top_k, op.groups, op.top_groups, op.score, op.renormalizes, *numbers, *blocks)
    launch = OperandLauncher("top_experts", gpu, routing, Columns(), num_warps=1 if experts <= 512 else 4)

    def run(step: Step, tensors: Tensors) -> Tensors:
        logits = tensors[op.logits]
        results: list[Tensor] = [logits.new_empty(len(logits), op.top_k, dtype=x.dtype) for x in flow.results(op)]
        launch((len(logits), 1), (*results, logits, op.bias, op.expert_scales), slice(2, 3))
        return dict(zip(flow.results(op), results, strict=True))

    return Fusion("triton_router", flow.nodes(op), run)
