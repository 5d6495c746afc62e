"""The activations that kernels fuse, and the names and classes that torch and transformers have for them."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _quick_gelu(y: Tensor) -> Tensor:
    return y * torch.sigmoid(1.702 * y)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "silu": F.silu,
}
_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
# Only a program's `activation` op has the last three.
_BY_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLUSquaredActivation": "relu2",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}


def without_alias(name: str) -> str:
    """Our name for what a transformers config calls an activation. Any other string stays as it is."""
    return _ALIASES.get(name, name)


def activation_of(function: object) -> str | None:
    """The name of one of torch's or transformers' activations. None for any other function."""
    if function is F.silu:
        return "silu"
    if type(function) is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    is_theirs = type(function).__module__ in ("torch.nn.modules.activation", "transformers.activations")
    return _BY_CLASS.get(type(function).__name__) if is_theirs else None


def fused_activation_of(function: object) -> str | None:
    """The same, but only if the `moe` kernels have it."""
    return name if (name := activation_of(function)) in ACTIVATIONS else None


def activation_name(name: str) -> str:
    """The key of `ACTIVATIONS` for a name, or for transformers' name of the same function."""
    key = without_alias(name.lower())
    if key not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: expected one of {', '.join(ACTIVATIONS)}, or a function")
    return key


def gated(name: str, gate_up: Tensor) -> Tensor:
    """`activation(gate) * up`, from `[rows, 2I]` with the gate first to `[rows, I]`."""
    gate, up = gate_up.chunk(2, -1)
    return ACTIVATIONS[name](gate) * up
