"""The activations that kernels fuse."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _quick_gelu(y: Tensor) -> Tensor:
    return y * torch.sigmoid(1.702 * y)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "silu": F.silu,
}
_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def activation_name(name: str) -> str:
    """The key of `ACTIVATIONS` for a name, or for transformers' name of the same function."""
    key = _ALIASES.get(name.lower(), name.lower())
    if key not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: expected one of {', '.join(ACTIVATIONS)}, or a function")
    return key


def gated(name: str, gate_up: Tensor) -> Tensor:
    """`activation(gate) * up`, from `[rows, 2I]` with the gate first to `[rows, I]`."""
    gate, up = gate_up.chunk(2, -1)
    return ACTIVATIONS[name](gate) * up
