"""A bias on a layer that was built without one. Smoothing that shifts a norm's outputs leaves these in a checkpoint."""

from typing import Any

from torch import Tensor, nn

from qruntime._model.layers import Linear
from qruntime._torch_internals import forward_hooks, plain_name


def add_bias_hook(norm: Any, inputs: Any, output: Tensor) -> Tensor:
    """Pickled models name it here."""
    shifted: Tensor = output + norm.bias.to(output.dtype)
    return shifted


def can_take_bias(layer: Any) -> bool:
    if type(layer) in (nn.Linear, Linear, nn.LayerNorm):
        return layer.bias is None and layer.weight is not None
    is_rms_norm = type(layer).__name__.endswith("RMSNorm") and isinstance(getattr(layer, "weight", None), Tensor)
    return is_rms_norm and layer.weight.dim() == 1 and not hasattr(layer, "bias")


def add_bias(layer: Any, bias: nn.Parameter) -> None:
    if not hasattr(layer, "bias"):  # Its forward knows of none. Other hooks must see the sum.
        layer.register_forward_hook(add_bias_hook, prepend=True)
    layer.bias, layer.has_added_bias = bias, True


def hooked_bias(norm: Any) -> Tensor | None:
    """What the hook adds to this norm's output."""
    return norm.bias if add_bias_hook in forward_hooks(norm)[1].values() else None


def added_bias_names(model: nn.Module) -> list[str]:
    """As in the state dict."""
    layers = (name for name, layer in model.named_modules() if vars(layer).get("has_added_bias"))
    return [plain_name(f"{name}.bias".removeprefix(".")) for name in layers]
