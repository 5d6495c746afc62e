"""What a checkpoint or a calibration adds to a layer, beside its quantized weight."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.convert import dequantize, quantize
from qruntime._api.linear import linear
from qruntime._model.targets import is_gpt2_conv

TENSORS = ("input_permutation", "input_scale", "low_rank_down", "low_rank_up", "output_scale")


class Extras(nn.Module):
    """The child `extras` of a linear layer, which then computes

        y = linear(x[..., input_permutation], weight, bias, input_scale) + x @ low_rank_down.T @ low_rank_up.T

    and rounds y through `output_format` at `output_scale`. Each piece is optional.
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


def set_extras(layer: nn.Module, extras: Extras | None) -> None:
    """Attach extras to an `nn.Linear` or GPT-2 `Conv1D` whose weight is a QTensor; None takes them off."""
    if extras is None:
        if isinstance(getattr(layer, "extras", None), Extras):
            del layer.extras, layer.forward
        return
    if not (isinstance(layer, torch.nn.Linear) or is_gpt2_conv(layer)):
        raise TypeError(
            f"only linear layers take a permutation, low-rank factors or static scales, not {type(layer).__name__}"
        )
    layer.extras = extras
    # On the instance, so that the layer keeps its class and still pickles.
    layer.forward = functools.partial(_forward, layer, is_gpt2_conv(layer))  # type: ignore[method-assign]
