"""Layers under either of torch's weight norms, whose weight is `g * v / norm(v)`. Only v is quantized."""

from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from qruntime._torch_internals import forward_hooks, is_weight_norm


class Normed(NamedTuple):
    """The paths of g and v from their layer."""

    magnitude: str
    direction: str
    axis: int
    """The one that the norm keeps."""


def _old_hook(layer: nn.Module) -> WeightNorm | None:
    hooks = forward_hooks(layer)[0].values()
    return next((hook for hook in hooks if isinstance(hook, WeightNorm) and hook.name == "weight"), None)


def weight_norm_of(layer: nn.Module) -> Normed | None:
    if hook := _old_hook(layer):
        return Normed("weight_g", "weight_v", hook.dim)
    if parametrize.is_parametrized(layer, "weight"):
        steps = list(layer.parametrizations.weight)  # type: ignore[union-attr, arg-type]
        if len(steps) == 1 and is_weight_norm(steps[0]):
            return Normed("parametrizations.weight.original0", "parametrizations.weight.original1", steps[0].dim)
    return None


def refresh_normed_weight(layer: nn.Module) -> None:
    """The older kind keeps the weight that it last computed, which would hold on to floats until the next call."""
    if (hook := _old_hook(layer)) and layer.weight_g.device == layer.weight_v.device:
        hook(layer, None)
