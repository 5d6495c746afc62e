"""What a checkpoint or a calibration adds to a layer, beside its quantized weight."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.convert import dequantize, quantize
from qruntime._api.linear import linear
from qruntime._model.experts import is_transformers_experts
from qruntime._model.targets import is_gpt2_conv

TENSORS = ("input_permutation", "input_scale", "low_rank_down", "low_rank_up", "output_scale")
_TRANSPOSED_FORWARDS = (nn.ConvTranspose1d.forward, nn.ConvTranspose2d.forward, nn.ConvTranspose3d.forward)


class Extras(nn.Module):
    """The child `extras` of a linear layer, which then computes

        y = linear(x[..., input_permutation], weight, bias, input_scale) + x @ low_rank_down.T @ low_rank_up.T

    and rounds y through `output_format` at `output_scale`. Each piece is optional.

    A convolution takes only the low-rank factors, whose product is added to `weight.flatten(1)`. Each stack of
    transformers' experts takes only permutations, `[E, K]`.
    """

    input_permutation: Tensor | None  # int64 [K]: the stored weight's column j belongs to input permutation[j]
    input_scale: Tensor | None  # fp32, static, for the weight's input format
    low_rank_down: Tensor | None  # [rank, K]
    low_rank_up: Tensor | None  # [N, rank]
    output_scale: Tensor | None  # fp32, static

    def __init__(self, output_format: str | None = None, **tensors: Tensor | None) -> None:
        super().__init__()
        if unknown := tensors.keys() - set(TENSORS):
            raise TypeError(f"a layer has no extra named {', '.join(sorted(unknown))}")
        self.output_format = output_format
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` must not round the scales."""
        scales = {name: getattr(self, name) for name in ("input_scale", "output_scale")}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if scale is not None and getattr(self, name).dtype != scale.dtype:
                setattr(self, name, scale.to(getattr(self, name).device))
        return self


def _forward(layer: Any, is_transposed: bool, x: Tensor) -> Tensor:
    extras, w = layer.extras, layer.weight
    rows = x if extras.input_permutation is None else x.index_select(-1, extras.input_permutation)
    y = linear(
        rows,
        w.t() if is_transposed else w,
        None,
        layer.bias,
        input_format=w.input_format,
        input_scale=extras.input_scale,
    )
    if extras.low_rank_up is not None:
        y = y + F.linear(F.linear(x, extras.low_rank_down.to(x.dtype)), extras.low_rank_up.to(x.dtype))
    if extras.output_format is not None:
        y = dequantize(quantize(y, extras.output_format, scale=extras.output_scale))
    return y


def _low_rank_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    return (layer.extras.low_rank_up.float() @ layer.extras.low_rank_down.float()).view(layer.weight.shape).to(dtype)


def _conv_forward(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = type(layer)._conv_forward(layer, x, weight + _low_rank_weight(layer, weight.dtype), bias)
    return y


def _transposed_conv_forward(layer: Any, x: Tensor, output_size: list[int] | None = None) -> Tensor:
    weight, axes = layer.weight + _low_rank_weight(layer, layer.weight.dtype), len(layer.kernel_size)
    margin = layer._output_padding(x, output_size, layer.stride, layer.padding, layer.kernel_size, axes, layer.dilation)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[axes - 1]
    return convolve(x, weight, layer.bias, layer.stride, layer.padding, margin, layer.groups, layer.dilation)


def is_extras_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def supported_extras(layer: nn.Module) -> tuple[str, ...]:
    """Which of `TENSORS` this kind of layer can apply."""
    if isinstance(layer, nn.Linear) or is_gpt2_conv(layer):
        return TENSORS
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) or type(layer).forward in _TRANSPOSED_FORWARDS:
        return ("low_rank_down", "low_rank_up")
    return ("input_permutation",) if is_transformers_experts(layer) else ()


def extras_name(weight_name: str) -> str:
    """`fc.weight` has `fc.extras`, and `experts.down_proj` has `experts.down_proj_extras`."""
    is_usual = weight_name.rpartition(".")[2] == "weight"
    return weight_name.removesuffix("weight") + "extras" if is_usual else f"{weight_name}_extras"


def set_extras(layer: nn.Module, extras: Extras | None, attribute: str = "weight") -> None:
    """Attach extras to one of a layer's weights, which is a QTensor; None takes them off."""
    name = extras_name(attribute)
    if extras is None:
        if isinstance(getattr(layer, name, None), Extras):
            delattr(layer, name)
            vars(layer).pop("_conv_forward" if "_conv_forward" in vars(layer) else "forward", None)
        return
    supported = supported_extras(layer)
    if refused := [key for key in TENSORS if getattr(extras, key) is not None and key not in supported]:
        raise TypeError(f"{type(layer).__name__} cannot apply {', '.join(refused)}; a linear layer can")
    setattr(layer, name, extras)
    # On the instance, so that the layer keeps its class and still pickles.
    if supported == TENSORS:
        vars(layer)["forward"] = functools.partial(_forward, layer, is_gpt2_conv(layer))
    elif extras.low_rank_up is not None and layer.transposed:
        vars(layer)["forward"] = functools.partial(_transposed_conv_forward, layer)
    elif extras.low_rank_up is not None:
        vars(layer)["_conv_forward"] = functools.partial(_conv_forward, layer)
