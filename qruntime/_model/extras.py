"""What a checkpoint or a calibration adds to a layer: static scales, and a window on its weight's transform."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._api.convert import dequantize, quantize
from qruntime._api.linear import linear
from qruntime._model.experts import is_transformers_experts
from qruntime._model.targets import is_gpt2_conv
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._tensor.arrangement import Arrangement
from qruntime._tensor.qtensor import QTensor, transformed, with_transform
from qruntime._torch_internals import registers, state_dict_hooks, submodules

SCALES = ("input_scale", "output_scale")
IN_WEIGHT = {"input_permutation": "permutation", "low_rank_down": "down", "low_rank_up": "up"}
"""The extras that become part of the weight, each with its name in a `Transform`."""
TENSORS = tuple(sorted((*SCALES, *IN_WEIGHT)))
_TRANSPOSED_FORWARDS = (nn.ConvTranspose1d.forward, nn.ConvTranspose2d.forward, nn.ConvTranspose3d.forward)


class Extras(nn.Module):
    """What a reader finds beside a weight's codes. With them, a linear layer computes

        y = linear(x[..., input_permutation], codes, bias, input_scale) + x @ low_rank_down.T @ low_rank_up.T

    and rounds y through `output_format` at `output_scale`. Each piece is optional.

    The permutation and the factors become part of the weight, of any layer. A convolution's factors multiply to
    `weight.flatten(1)`, and a stack's tensors have a leading axis. Only linear layers apply the static scales.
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
            if not hasattr(type(self), name):
                self.register_buffer(name, tensors.get(name))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.half()` must not round the scales."""
        scales = {name: getattr(self, name) for name in SCALES}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if scale is not None and getattr(self, name).dtype != scale.dtype:
                setattr(self, name, scale.to(getattr(self, name).device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"needs_upgrade": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("needs_upgrade", type(self) is Extras):
            _upgrade_parent(self, state)


def _from_weight(name: str) -> Any:
    def get(extras: "LayerExtras") -> Tensor | None:
        weight = extras.layer_parameters.get(extras.attribute)
        return getattr(weight._contents.transform, name) if isinstance(weight, QTensor) else None

    return property(get)


class LayerExtras(Extras):
    """A layer's child `extras`. It holds the static scales, and reads the rest from the layer's weight."""

    input_permutation, low_rank_down, low_rank_up = map(_from_weight, IN_WEIGHT.values())

    def __init__(self, layer: nn.Module, attribute: str, given: Extras) -> None:
        super().__init__(given.output_format, **{name: getattr(given, name) for name in SCALES})
        # Not the layer itself: a reference cycle would keep a deleted model's memory until the garbage collector runs.
        self.layer_parameters, self.attribute = registers(layer)[0], attribute


def transform_in(tensors: Mapping[str, Tensor | None]) -> Transform:
    """From tensors under the names of `Extras`."""
    found: dict[str, Any] = {own: tensors.get(name) for name, own in IN_WEIGHT.items()}
    return Transform(**found)


def split_extras(extras: Extras) -> tuple[Transform, Extras]:
    """What belongs to the weight, and what is left for the layer."""
    transform = transform_in({name: getattr(extras, name) for name in IN_WEIGHT})
    return transform, Extras(extras.output_format, **{name: getattr(extras, name) for name in SCALES})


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


def is_extras_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def supported_extras(layer: nn.Module, attribute: str = "weight") -> tuple[str, ...]:
    """Which of `TENSORS` version 1 of our format can give one of a layer's weights."""
    if attribute != "weight":
        return ("input_permutation",) if is_transformers_experts(layer) else ()
    if isinstance(layer, nn.Linear) or is_gpt2_conv(layer):
        return TENSORS
    is_convolution = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) or type(layer).forward in _TRANSPOSED_FORWARDS
    return ("low_rank_down", "low_rank_up") if is_convolution else ()


def extras_name(weight_name: str) -> str:
    """`fc.weight` has `fc.extras`, and `experts.down_proj` has `experts.down_proj_extras`."""
    is_usual = weight_name.rpartition(".")[2] == "weight"
    return weight_name.removesuffix("weight") + "extras" if is_usual else f"{weight_name}_extras"


def weight_name(name: str) -> str:
    """The inverse of `extras_name`."""
    is_usual = name.rpartition(".")[2] == "extras"
    return name.removesuffix("extras") + "weight" if is_usual else name.removesuffix("_extras")


def set_extras(layer: nn.Module, extras: Extras | None, attribute: str = "weight") -> None:
    """Attach extras to one of a layer's weights; None takes them off, and leaves the weight as it is.

    With a permutation or factors, the layer gets a weight of its own, whose transform they are.
    """
    name, transform = extras_name(attribute), NO_TRANSFORM if extras is None else split_extras(extras)[0]
    had_extras = isinstance(submodules(layer).get(name), Extras)
    if extras is None and not had_extras:
        return
    if extras is not None and rounds_statically(extras) and supported_extras(layer, attribute) != TENSORS:
        raise TypeError(f"{type(layer).__name__} cannot apply static scales; a linear layer can")
    if transform:
        old = getattr(layer, attribute)
        registers(layer)[0][attribute] = nn.Parameter(with_transform(old, transform), old.requires_grad)
    if had_extras:
        delattr(layer, name)
        if is_extras_forward(vars(layer).get("forward")):
            del layer.forward
    if extras is not None:
        setattr(layer, name, LayerExtras(layer, attribute, extras))
        if rounds_statically(extras):  # On the instance, so that the layer keeps its class and still pickles.
            vars(layer)["forward"] = functools.partial(_forward, layer, is_gpt2_conv(layer))
    hooks = state_dict_hooks(layer)
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _upgrade_state_dict]:
        del hooks[key]
    if any(isinstance(child, Extras) for child in layer.children()):
        layer.register_load_state_dict_pre_hook(_upgrade_state_dict)


# In the pickles and state dicts of release 0.1.0, permutations and factors lie beside the weight.

_conv_forward = _transposed_conv_forward = _forward  # Those pickles name these, and are rid of them before any call.
_set_state = nn.Module.__setstate__
_awaiting_layer: set[int] = set()  # The ids of old extras.
_UPGRADING = threading.RLock()


class _Unpickling:
    """Lives as long as the unpickler, whose memo holds the state dict that this is put in."""


def _upgrade_parent(extras: Extras, state: dict[str, Any]) -> None:
    """Old extras belong in their layer's weight, but pickle restores that layer later, and it may be of any class.

    So `nn.Module.__setstate__` is replaced until the layer arrives, or at the latest until the unpickling ends.
    """
    state["unpickling"] = marker = _Unpickling()
    weakref.finalize(marker, _stop_awaiting, id(extras))
    with _UPGRADING:
        _awaiting_layer.add(id(extras))
        nn.Module.__setstate__ = _set_state_and_upgrade  # type: ignore[method-assign]


def _stop_awaiting(extras_id: int) -> None:
    with _UPGRADING:
        _awaiting_layer.discard(extras_id)
        if not _awaiting_layer and nn.Module.__setstate__ is _set_state_and_upgrade:
            nn.Module.__setstate__ = _set_state  # type: ignore[method-assign]


def _set_state_and_upgrade(self: nn.Module, state: dict[str, Any]) -> None:
    _set_state(self, state)
    for name, child in list(vars(self).get("_modules", {}).items()):
        if id(child) in _awaiting_layer and isinstance(registers(self)[0].get(weight_name(name)), QTensor):
            if getattr(vars(self).get("_conv_forward"), "func", None) is _forward:
                del vars(self)["_conv_forward"]
            set_extras(self, child, weight_name(name))
            _stop_awaiting(id(child))


def _upgrade_state_dict(layer: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """`state` is torch's own copy of the dict."""
    for attribute, own in registers(layer)[0].items():
        keys = {name: f"{prefix}{extras_name(attribute)}.{name}" for name in IN_WEIGHT}
        if prefix + attribute in state and any(key in state for key in keys.values()):
            transform = transform_in({name: state.pop(key, None) for name, key in keys.items()})
            transform.check_values()
            weight = state[prefix + attribute]
            if isinstance(weight, QTensor):
                state[prefix + attribute] = with_transform(weight, transform)
            else:
                arrangement = getattr(own, "_arrangement", Arrangement())
                values = transformed(arrangement.store(weight.float()), transform, arrangement, weight.shape)
                state[prefix + attribute] = values.to(weight.dtype)
