"""Linear layers and experts. Layers on one input share its quantizing, and experts take the router's int32 ids."""

import torch

from qruntime._program import LinearOp, MoeOp, NormOp, ProgramOp, Projection
from qruntime._program.device import Dataflow, Fusion, Step, Tensors, whole
from qruntime.backend import ACTIVATIONS, CANONICAL, Packed, Problem
from qruntime_ascend.dense import integer_matmul, weight_only_matmul
from qruntime_ascend.inputs import bfloat16_rows, integer_rows, is_float_or_int8
from qruntime_ascend.layout import Storage
from qruntime_ascend.limits import HALF_DTYPES, Chip, is_integer_pair
from qruntime_ascend.moe import RoutedMoe
from qruntime_ascend.program.rows import RmsNorm


def _packed(p: Projection) -> Packed | None:
    """Its weight, if the vendor's matmul does all that the layer does. Our layouts hold only weights that it takes."""
    w = p.weight
    is_ours = isinstance(w, Packed) and w.encoding.layout != CANONICAL and not w.encoding.has_sub_scales
    return w if isinstance(w, Packed) and is_ours and p.is_plain and is_float_or_int8(p.input_format) else None


def linear(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    dtype = flow.program.dtype
    if not isinstance(op, LinearOp) or dtype not in HALF_DTYPES:
        return None
    format = op.projection.input_format
    layers = {
        each: (Storage(w.encoding, w.shape), w)
        for each in flow.readers(op.x)
        if isinstance(each, LinearOp) and flow.is_free(each) and each.projection.input_format == format
        if not each.projection.stack and (w := _packed(each.projection))
    }
    if op not in layers:
        return None
    pairs = {each: is_integer_pair(w.format, op.x.width, format) for each, (_, w) in layers.items()}
    is_integer, layers = pairs[op], {each: held for each, held in layers.items() if pairs[each] == pairs[op]}
    norm = RmsNorm.of(flow, flow.producer(op.x, NormOp, shared=True))
    by_token = is_integer and not op.projection.couples_rows
    if not (by_token and norm and norm.can_quantize) or flow.is_read_beyond(op.x, list(layers)):
        norm = None

    def in_int8(step: Step, tensors: Tensors) -> Tensors:
        assert format
        if norm:
            rows, results = norm.run_to_int8(tensors)
        else:
            rows, results = integer_rows(whole(tensors[op.x], dtype).contiguous(), format), {}
        for each, (storage, w) in layers.items():
            results[flow.result(each)] = integer_matmul(*rows, storage.weight(w), each.projection.bias, dtype)
        return results

    def in_bfloat16(step: Step, tensors: Tensors) -> Tensors:
        x = bfloat16_rows(whole(tensors[op.x], dtype).contiguous(), format)
        return {
            flow.result(each): weight_only_matmul(x, storage.weight(w), each.projection.bias)
            for each, (storage, w) in layers.items()
        }

    nodes = flow.nodes(*layers, *((norm.op, norm.add) if norm else ()))
    return Fusion("int8_linear", nodes, in_int8) if is_integer else Fusion("weight_only_linear", nodes, in_bfloat16)


def moe(chip: Chip, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, MoeOp) or op.on_host or op.gating != "halves" or op.function not in ACTIVATIONS:
        return None
    up, down, dtype, kernel = _packed(op.up), _packed(op.down), flow.program.dtype, RoutedMoe(chip)
    if up is None or down is None or op.up.input_format != op.down.input_format:
        return None
    problem = Problem(
        "moe", flow.program.device, up.encoding, up.shape, dtype, dtype, op.up.input_format,
        activation=op.function, down_encoding=down.encoding, down_shape=down.shape,
    )  # fmt: skip
    if not kernel.offers(problem) or kernel.why_not(problem):
        return None
    experts = kernel.bind(problem)

    def run(step: Step, tensors: Tensors) -> Tensors:
        x, ids, weights = (
            each.contiguous() for each in (whole(tensors[op.x], dtype), tensors[op.ids], tensors[op.weights])
        )
        weights = weights if weights.dtype == torch.bfloat16 else weights.float()
        return {flow.result(op): experts(x, up, down, ids, weights, op.up.bias, op.down.bias)}

    return Fusion("routed_moe", flow.nodes(op), run)
