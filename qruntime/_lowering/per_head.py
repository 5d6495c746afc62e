"""One linear layer taken as a small matrix for each head, as latent attention needs."""

from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.layouts import relayout
from qruntime._lowering.graph import Expr, Graph
from qruntime._ops.convert import has_own_scales, quantize_packed, select_packed
from qruntime._program import LinearOp, Projection
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Packed
from qruntime._tensor.qtensor import QTensor

_INT8 = Format.parse("int8")


def linear_per_head(g: Graph, layer: Any, x: Expr, heads: int, rows: slice, transposed: bool = False) -> Expr:
    """Multiplies each head of x by some `rows` of that head's share of the weight, or by their transpose."""
    base, adapters = g.weights.lora(g.at(layer))
    whole = g.weights.linear(base)
    factors = [factor.weight for down, up, _ in adapters for factor in (down, up)]
    if whole.bias is not None or whole.output_format or any(isinstance(factor, Packed) for factor in factors):
        raise g.weights.refuse(layer, "has a bias, quantized outputs or a quantized adapter, in latent attention")

    def part(weight: Any) -> Tensor:
        matrices: Tensor = weight.unflatten(0, (heads, -1))[:, rows]
        return matrices.mT if transposed else matrices

    if isinstance(base.weight, QTensor):
        g.weights.copied += base.weight._contents.tensors
        keeps_codes = not transposed and not base.weight._contents.transform
        own = _same_codes(whole, heads, rows) if keeps_codes else None
        projection = _copy(g, own or part(base.weight.detach().dequantize()), whole.input_format)
    else:
        projection = Projection(part(whole.weight))
    y = g.op(LinearOp, x, projection)
    for down, up, scale in adapters:
        assert isinstance(down.weight, Tensor)
        shared = down.weight.expand(heads, -1, -1)
        first, second = (part(up.weight), shared.mT) if transposed else (shared, part(up.weight))
        y = y.add(g.op(LinearOp, g.op(LinearOp, x, Projection(first)), Projection(second)), scale)
    return y


def _same_codes(whole: Projection, heads: int, rows: slice) -> Packed | None:
    """None if those rows share scales with others."""
    weight = whole.weight
    if not isinstance(weight, Packed) or not has_own_scales(weight) or weight.encoding.has_global_scale:
        return None
    index = torch.arange(whole.outputs, device=weight.device).view(heads, -1)[:, rows]
    chosen = relayout(select_packed(weight, index.flatten()), CANONICAL)
    parts = tuple(part.unflatten(0, index.shape) for part in chosen.parts)
    return Packed(chosen.encoding, (*index.shape, whole.inputs), parts)


def _copy(g: Graph, weight: Packed | Tensor, input_format: Format | None) -> Projection:
    """Groups of codes cannot be transposed. The copy is int8 if the layer multiplies in int8, and else float."""
    is_int8 = input_format is not None and input_format.element == "int8"
    if isinstance(weight, Tensor):
        if not is_int8:
            return Projection(weight.contiguous())
        weight = relayout(quantize_packed(weight.contiguous(), _INT8), CANONICAL)
    weight = relayout(weight, g.weights.backend.layout_for(weight.encoding, weight.shape, weight.device))
    if input_format is None or not is_int8:
        return Projection(weight)
    return Projection(weight, input_format=input_format if input_format.group_size else _INT8)
