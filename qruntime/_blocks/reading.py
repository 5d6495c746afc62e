"""Read single layers into the pieces of a `Transformer`, and refuse whatever those cannot express."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qruntime._dispatch.blocks import Attention, FeedForward, Norm, Projection, Transformer
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.layouts import check_parts, relayout
from qruntime._model.added_bias import hooked_bias
from qruntime._model.experts import activation_of
from qruntime._model.extras import extras_name
from qruntime._model.layers import Linear
from qruntime._model.targets import is_gpt2_conv
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Packed
from qruntime._quant.values import FLOAT_DTYPES
from qruntime._tensor.qtensor import QTensor

T = TypeVar("T")


class Unreadable(Exception):
    """The model has to run its own forward. The message is the reason, for the user."""


class Reader:
    """Reads the layers of one model, whose own classes are all defined beside its class."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.model, self.backend = model, backend

    def refuse(self, part: object, problem: str) -> Unreadable:
        names = (name for name, own in (*self.model.named_modules(), *self.model.named_parameters()) if own is part)
        return Unreadable(f"{next(names, '') or type(part).__name__} {problem}")

    def own(self, module: nn.Module, *others: type) -> Any:
        """The module, if its class is the family's own or one of `others`."""
        if type(module).__module__ != type(self.model).__module__ and type(module) not in others:
            raise self.refuse(module, f"is a {type(module).__module__}.{type(module).__name__}, which is not supported")
        return module

    def floats(self, tensor: Tensor | None, *shape: int) -> Any:
        if tensor is None:
            return None
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
            raise self.refuse(tensor, f"is a {type(tensor).__name__} of {tensor.dtype}, which is not supported")
        self._check_device(tensor)
        if tensor.shape != shape or not tensor.is_contiguous() or tensor.is_neg() or 0 in shape:
            raise self.refuse(tensor, f"is not a contiguous tensor of the shape {shape}")
        return tensor.detach()

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device.type != (self.backend.device_type or tensor.device.type) or tensor.is_meta:
            raise self.refuse(tensor, f"is on {tensor.device}, apart from the rest of the model")

    def matrix(self, weight: Tensor, is_transposed: bool = False) -> Packed | Tensor:
        """`[..., N, K]`, without its transform, from a weight that shows that or, if `is_transposed`, `[..., K, N]`."""
        if not isinstance(weight, QTensor):
            shown = weight.mT if is_transposed else weight
            dense = weight if weight.is_contiguous() else weight.mT
            self.floats(dense, *dense.shape)
            return shown.detach()
        self._check_device(weight)
        if weight._arrangement.kind != ("transposed" if is_transposed else "plain") or weight.dtype not in FLOAT_DTYPES:
            raise self.refuse(
                weight, f"is a {weight._arrangement.kind} QTensor of {weight.dtype}, which is not supported"
            )
        packed = weight._contents.packed
        check_parts(packed)
        if not weight._contents.has_data or 0 in packed.shape:
            raise self.refuse(weight, "holds no data")
        layout = self.backend.layout_for(packed.encoding.in_layout(CANONICAL), packed.shape, packed.device)
        if self.backend.device_type and layout != packed.encoding.layout:  # A copy would miss later writes.
            raise self.refuse(weight, f"is not packed for the {self.backend.name} backend")
        return relayout(packed, layout)

    def projection(
        self, layer: Any, name: str = "weight", bias: Tensor | None = None, is_transposed: bool = False
    ) -> Projection:
        weight, extras = getattr(layer, name), getattr(layer, extras_name(name), None)
        matrix = self.matrix(weight, is_transposed)
        *stack, outputs, _ = matrix.shape
        options: dict[str, Any] = {}
        input_format = None
        if isinstance(weight, QTensor):
            input_format, options = weight.input_format, self._transform(weight)
            if extras is not None:
                options["input_scale"] = self._one_scale(extras.input_scale)
                options["output_format"] = extras.output_format and Format.parse(extras.output_format)
                options["output_scale"] = self._one_scale(extras.output_scale)
        return Projection(matrix, self.floats(bias, *stack, outputs), input_format, **options)

    def _transform(self, weight: QTensor) -> dict[str, Any]:
        transform, shape = weight._contents.transform, weight._contents.packed.shape
        transform.check_shapes(shape, shape)
        transform.check_values()
        tensors = transform.tensors
        if not all(t.is_contiguous() and t.device == weight.device and t.numel() for t in tensors.values()):
            raise self.refuse(weight, "has a transform whose tensors are empty, or not laid out as they were made")
        floats = {name: self.floats(tensor, *tensor.shape) for name, tensor in tensors.items() if name != "permutation"}
        return floats | {"permutation": transform.permutation, "rotation": transform.rotation}

    def _one_scale(self, scale: Tensor | None) -> Tensor | None:
        if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
            raise self.refuse(scale, "is a static scale, but not one fp32 number")
        return scale

    def linear(self, layer: Any) -> Projection:
        is_transposed = is_gpt2_conv(layer) and type(layer).__module__.startswith("transformers.")
        if not is_transposed:
            self.own(layer, nn.Linear, Linear)
        return self.projection(layer, "weight", layer.bias, is_transposed)

    def linears(self, owner: Any, *names: str) -> tuple[Projection, ...]:
        """Those of the named layers that the owner has."""
        return tuple(self.linear(getattr(owner, name)) for name in names if hasattr(owner, name))

    def table(self, embedding: Any) -> Packed | Tensor | None:
        """None for a table that only the layer itself can read."""
        if self.own(embedding, nn.Embedding).max_norm is not None:
            raise self.refuse(embedding, "has a max_norm, which is not supported")
        table = self.matrix(embedding.weight)
        is_whole = not embedding.weight._contents.transform if isinstance(table, Packed) else table.is_contiguous()
        return table if is_whole else None

    def norm(self, layer: Any, weight_offset: float = 0.0) -> Norm:
        if self.own(layer, nn.LayerNorm).weight is None:
            raise self.refuse(layer, "has no weight")
        weight = self.floats(layer.weight, layer.weight.numel())
        is_centered = type(layer) is nn.LayerNorm
        bias = self.floats(layer.bias if is_centered else hooked_bias(layer), len(weight))
        if bias is not None and bias.dtype != weight.dtype:
            raise self.refuse(layer, "has a weight and a bias of different dtypes")
        if is_centered:
            return Norm(weight, layer.eps, bias, centered=True)
        return Norm(weight, getattr(layer, "variance_epsilon", None) or layer.eps, bias, weight_offset=weight_offset)

    def activation(self, owner: Any, *names: str) -> str:
        function = next(getattr(owner, name) for name in names if hasattr(owner, name))
        if name := activation_of(function):
            return name
        raise self.refuse(owner, f"has the activation {type(function).__name__}, which is not supported")


def check_sizes(model: Transformer) -> Transformer:
    """Raise unless all the pieces fit each other: native code trusts that."""
    width = model.width
    fits = [table.shape[1:] == (width,) for table, _ in model.embeddings]
    fits += [_takes([model.head], width)] if model.head else []
    norms = [model.first_norm, model.last_norm]
    for attention, feed_forward in model.blocks:
        fits += _attention_fits(attention, width), _feed_forward_fits(feed_forward, width)
        for residual in (attention.residual, feed_forward.residual):
            norms += residual.before, residual.after, residual.after_sum
    if not all(fits) or any(norm and len(norm.weight) != width for norm in norms):
        raise Unreadable("the sizes of its layers do not fit each other, or its config")
    return model


def _takes(projections: Iterable[Projection], inputs: int, stack: tuple[int, ...] = ()) -> bool:
    return all(p.inputs == inputs and tuple(p.weight.shape[:-2]) == stack for p in projections)


def _attention_fits(a: Attention, width: int) -> bool:
    queries, keys = a.heads * a.head_size, a.kv_heads * a.head_size
    return (
        min(a.heads, a.kv_heads, 1 if a.window is None else a.window) > 0
        and a.heads % a.kv_heads == 0
        and _takes(a.qkv, width)
        and [p.outputs for p in a.qkv] in ([queries, keys, keys], [queries + 2 * keys])
        and _takes([a.output], queries)
        and a.output.outputs == width
        and (a.query_norm is None or len(a.query_norm.weight) in (a.head_size, queries))
        and (a.key_norm is None or len(a.key_norm.weight) in (a.head_size, keys))
    )


def _feed_forward_fits(f: FeedForward, width: int) -> bool:
    stack, inner = (f.router.outputs,) if f.router else (), f.down.inputs
    return (
        _takes(f.up, width, stack)
        and [p.outputs for p in f.up] in ([[inner]] if f.gating == "none" else [[inner, inner], [2 * inner]])
        and _takes([f.down], inner, stack)
        and f.down.outputs == width
        and (f.router is None or (_takes([f.router], width) and 0 < f.top_k <= f.router.outputs))
    )
