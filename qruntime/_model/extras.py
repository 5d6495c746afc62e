"""A layer's `extras`: the static scales of its inputs and outputs, from a checkpoint or from calibration."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.conv import static_conv
from qruntime._api.convert import dequantize, quantize
from qruntime._api.linear import linear
from qruntime._legacy import OLD_EXTRAS, upgrade_pickled_extras, upgrade_state_dict
from qruntime._model.experts import is_transformers_experts
from qruntime._model.targets import is_gpt2_conv
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import conv_padding, has_torchs_conv_forward, registers, state_dict_hooks, submodules

SCALES = ("input_scale", "output_scale", "input_zero_point")
_CONV_FORWARDS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_TRANSPOSED_FORWARDS = (nn.ConvTranspose1d.forward, nn.ConvTranspose2d.forward, nn.ConvTranspose3d.forward)


class Extras(nn.Module):
    """Static scales. With them, a linear layer rounds its input at `input_scale`, through the weight's input format,
    and its output at `output_scale`, through `output_format`. Each is optional.

    A convolution rounds its input to int8, and takes only an `input_scale` together with an `input_zero_point`.
    """

    input_scale: Tensor | None  # fp32
    output_scale: Tensor | None  # fp32
    input_zero_point: Tensor | None  # fp32: the code that stands for zero

    def __init__(
        self,
        output_format: str | None = None,
        *,
        input_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        input_zero_point: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.output_format = output_format
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("output_scale", output_scale)
        self.register_buffer("input_zero_point", input_zero_point)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` must not round the scales."""
        scales = {name: getattr(self, name) for name in SCALES}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if scale is not None and getattr(self, name).dtype != scale.dtype:
                setattr(self, name, scale.to(getattr(self, name).device))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        registers(self)[1].setdefault("input_zero_point", None)
        upgrade_pickled_extras(self, state, weight_name, set_extras)


def _from_weight(field: str) -> property:
    def get(extras: "LayerExtras") -> Tensor | None:
        weight = extras.layer_parameters.get(extras.attribute)
        return getattr(weight._contents.transform, field) if isinstance(weight, QTensor) else None

    return property(get)


class LayerExtras(Extras):
    """A layer's child `extras`. It holds the static scales, and shows the permutation and factors of the weight."""

    input_permutation, low_rank_down, low_rank_up = map(_from_weight, OLD_EXTRAS.values())

    def __init__(self, layer: nn.Module, attribute: str, given: Extras) -> None:
        super().__init__(given.output_format, **{name: getattr(given, name) for name in SCALES})
        # Not the layer itself: a reference cycle would keep a deleted model's memory until the garbage collector runs.
        self.layer_parameters, self.attribute = registers(layer)[0], attribute


def rounds_statically(extras: Extras) -> bool:
    return extras.input_scale is not None or extras.output_format is not None


def _forward(layer: Any, is_transposed: bool, x: Tensor) -> Tensor:
    extras, w = layer.extras, layer.weight.t() if is_transposed else layer.weight
    if not isinstance(w, QTensor):  # It has become a float weight.
        return F.linear(x, w, layer.bias)
    y = linear(x, w, None, layer.bias, input_format=w.input_format, input_scale=extras.input_scale)
    if extras.output_format is not None:
        y = dequantize(quantize(y, extras.output_format, scale=extras.output_scale))
    return y


def _static_conv_forward(layer: Any, input: Tensor) -> Tensor:
    x, w, extras, padding = input, layer.weight, layer.extras, layer.padding
    if not isinstance(w, QTensor):
        return type(layer).forward(layer, x)
    if x.dim() == w.dim() - 1:
        return _static_conv_forward(layer, x[None])[0]
    if isinstance(padding, str) or layer.padding_mode != "zeros":
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x, padding = F.pad(x, conv_padding(layer), mode), [0] * (w.dim() - 2)
    geometry = (layer.stride, padding, layer.dilation, layer.groups)
    return static_conv(x, w, layer.bias, *geometry, extras.input_scale, extras.input_zero_point)


def is_extras_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func in (_forward, _static_conv_forward)


def is_plain_convolution(layer: nn.Module) -> bool:
    return type(layer).forward in _CONV_FORWARDS and has_torchs_conv_forward(layer)


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_gpt2_conv(layer)


def takes_static_scales(layer: nn.Module, attribute: str, extras: Extras) -> bool:
    if extras.input_zero_point is None:
        return attribute == "weight" and _is_linear(layer)
    is_for_inputs = extras.input_scale is not None and extras.output_format is None
    return attribute == "weight" and is_plain_convolution(layer) and is_for_inputs


def shows_transform(layer: nn.Module, attribute: str, transform: Transform) -> bool:
    """Whether a loaded layer gets `extras` so that they show this transform of its weight."""
    if attribute != "weight":
        return is_transformers_experts(layer) and transform.permutation is not None
    if _is_linear(layer):
        return transform.permutation is not None or transform.up is not None
    is_convolution = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) or type(layer).forward in _TRANSPOSED_FORWARDS
    return is_convolution and transform.up is not None


def extras_name(weight_name: str) -> str:
    """`fc.weight` has `fc.extras`, and `experts.down_proj` has `experts.down_proj_extras`."""
    is_usual = weight_name.rpartition(".")[2] == "weight"
    return weight_name.removesuffix("weight") + "extras" if is_usual else f"{weight_name}_extras"


def weight_name(name: str) -> str:
    """The inverse of `extras_name`."""
    is_usual = name.rpartition(".")[2] == "extras"
    return name.removesuffix("extras") + "weight" if is_usual else name.removesuffix("_extras")


def set_extras(layer: nn.Module, extras: Extras | None, attribute: str = "weight") -> None:
    """Attach extras to one of a layer's weights. None takes them off."""
    name = extras_name(attribute)
    had_extras = isinstance(submodules(layer).get(name), Extras)
    if extras is None and not had_extras:
        return
    if extras is not None and rounds_statically(extras) and not takes_static_scales(layer, attribute, extras):
        takers = "a linear layer" if extras.input_zero_point is None else "with a zero point, only a convolution"
        raise TypeError(f"{type(layer).__name__} cannot apply static scales; {takers} can")
    if had_extras:
        delattr(layer, name)
        if is_extras_forward(vars(layer).get("forward")):
            del layer.forward
    if extras is not None:
        setattr(layer, name, LayerExtras(layer, attribute, extras))
        # On the instance, so that the layer keeps its class and still pickles.
        if extras.input_zero_point is not None:
            vars(layer)["forward"] = functools.partial(_static_conv_forward, layer)
        elif rounds_statically(extras):
            vars(layer)["forward"] = functools.partial(_forward, layer, is_gpt2_conv(layer))
    hooks = state_dict_hooks(layer)
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _upgrade_state_dict]:
        del hooks[key]
    if any(isinstance(child, Extras) for child in layer.children()):
        layer.register_load_state_dict_pre_hook(_upgrade_state_dict)


def _upgrade_state_dict(layer: nn.Module, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """`state` is torch's own copy of the dict."""
    for attribute, weight in registers(layer)[0].items():
        upgrade_state_dict(state, prefix + attribute, prefix + extras_name(attribute), weight)


_conv_forward = _transposed_conv_forward = _forward  # Pickles of release 0.1.0 name these, and never call them.
