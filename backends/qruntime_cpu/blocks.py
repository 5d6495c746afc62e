"""A whole transformer in one native call. Each tuple here holds the fields of a struct in csrc/transformer.h."""

import math

import torch
from torch import Tensor

from qruntime.backend import (
    Attention,
    BlocksKernel,
    Encoding,
    FeedForward,
    Format,
    Norm,
    Packed,
    Projection,
    Residual,
    RunStep,
    Step,
    Transformer,
)
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, activation_number, dtype_number, encoding_fields, input_fields, values_fields

Fields = tuple[object, ...]

_GATINGS = ("none", "halves", "pairs")
_ANY_ROWS = 1 << 31


def _norm(norm: Norm | None) -> Fields | None:
    if norm is None:
        return None
    return (
        len(norm.weight),
        values_fields(norm.weight),
        values_fields(norm.bias),
        norm.epsilon,
        norm.weight_offset,
        norm.centered,
    )


def _residual(residual: Residual) -> Fields:
    norms = map(_norm, (residual.before, residual.after, residual.after_sum))
    return *norms, residual.scale, values_fields(residual.channel_scale)


def _rounding(format: Format | None, scale: Tensor | None, columns: int, rotation: int = 0) -> Fields | None:
    if format is None:
        return None
    encoding = Encoding.default(format, None if scale is None else scale.dtype)
    return encoding_fields(encoding, (_ANY_ROWS, columns)), rotation, scale


def _weight(w: Packed | Tensor) -> Fields:
    if isinstance(w, Packed):
        return True, encoding_fields(w.encoding, w.shape), w.parts
    return False, (dtype_number(w.dtype), math.prod(w.shape[:-2]), *w.shape[-2:], not w.is_contiguous()), w


def _projection(p: Projection) -> Fields:
    format, is_static = p.input_format, p.input_scale is not None
    is_byte = format and format.bits == 8 and format.kind != "uint"
    if format and is_byte and is_static:  # All its groups have the one scale.
        format = Format(format.element, "tensor")
    in_kernels = format and is_byte and format.granularity in ("channel", "group", "tensor")
    spans_rows = format and format.granularity == "tensor" and not is_static
    rounding = _rounding(format, p.input_scale, p.inputs, p.rotation) if spans_rows or not in_kernels else None
    return (
        *_weight(p.weight),
        input_fields(torch.float32, format if in_kernels else None, p.inputs, 0 if rounding else p.rotation),
        values_fields(p.bias),
        p.input_scale if in_kernels else None,
        values_fields(p.channel_scale),
        p.permutation,
        rounding,
        _rounding(p.output_format, p.output_scale, p.outputs),
        tuple(_projection(Projection(factor)) for factor in (p.down, p.up) if factor is not None),
    )


def _attention(a: Attention) -> Fields:
    return (
        _residual(a.residual),
        tuple(map(_projection, a.qkv)),
        _projection(a.output),
        *(a.heads, a.kv_heads, a.head_size, a.window or 0, a.causal),
        *(a.scale, a.clip or 0, -1 if a.rotary is None else a.rotary),
        *(_norm(a.query_norm), _norm(a.key_norm), values_fields(a.sinks)),
    )


def _feed_forward(f: FeedForward) -> Fields:
    return (
        _residual(f.residual),
        tuple(map(_projection, f.up)),
        _projection(f.down),
        *(activation_number(f.activation), _GATINGS.index(f.gating), f.limit),
        *(f.router and _projection(f.router), f.top_k, f.renormalizes),
    )


def _transformer(model: Transformer) -> Fields:
    return (
        model.width,
        tuple(item for table, scale in model.embeddings for item in (_projection(Projection(table)), scale)),
        _norm(model.first_norm),
        tuple(item for first, second in model.blocks for item in (_attention(first), _feed_forward(second))),
        _norm(model.last_norm),
        model.head and _projection(model.head),
        model.head_scale,
        model.head_cap or 0,
    )


class Blocks(BlocksKernel):
    def __init__(self, isa: str, kernels: "_native.Kernels") -> None:
        self.name, self.kernels = f"blocks_{isa}", kernels

    def bind(self, model: Transformer) -> RunStep:
        plan = _native.plan_blocks(self.kernels, _transformer(model))

        def run(step: Step) -> Tensor:
            # Naming the model here keeps alive the tensors that the plan points into.
            outputs = model.head.outputs if model.head else model.width
            out = torch.empty(step.batch, step.kept, outputs, dtype=torch.float32, device=CPU)
            caches: list[object] = []
            for tiles in step.caches:
                caches += tiles.memory, tiles.count, tiles.first
            fields = (
                dtype_number(step.caches[0].memory.dtype if caches else None),
                *(step.batch, step.tokens, step.past, step.kept, step.x, tuple(step.ids), step.positions),
                tuple([item for angles, scale in step.rotaries for item in (angles, angles.numel(), scale)]),
                *(step.mask, step.bias, tuple(caches), out if step.kept else None),
            )
            _native.blocks(plan, fields)
            return out

        return run
