"""Convert one weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qruntime._accuracy.fit import fit, is_searchable
from qruntime._accuracy.grid import Grid
from qruntime._accuracy.moments import Moments
from qruntime._accuracy.zero_points import WithZeroPoints
from qruntime._model.recipe import Method
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._ops.convert import quantize_packed
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._tensor.qtensor import QTensor


@dataclass(frozen=True)
class Converted:
    weight: QTensor
    methods: list[str]
    """How each of its matrices was quantized."""
    input_scale: Tensor | None = None


def checked(target: Target, weight: Tensor) -> Tensor:
    weight = weight.detach()
    if not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{target.name} holds NaN or Inf; the model was left as it was")
    return weight


def _rounded_to_zero_points(stored: Tensor, format: WithZeroPoints) -> Packed:
    ranges = quantize_packed(stored, format.plain).named_parts()
    low = ranges["offset"].float()
    grid = Grid(format, *format.covering(low, low + ranges["scale"].float() * format.code_range[1]))
    return grid.pack(grid.nearest_levels(stored.float()))


def convert_weight(
    target: Target, weight: Tensor, scheme: Scheme, method: Method, moments: list[Moments] | None = None
) -> Converted:
    input_scale = None
    if scheme.static_inputs and scheme.inputs and moments:
        absmax = moments[0].absmax
        if absmax is not None and absmax > 0:
            input_scale = absmax / scheme.inputs.code_range[1]
            scheme = replace(scheme, inputs=Format(scheme.inputs.element, "tensor"))
    format = scheme.weights
    if scheme.zero_points and format.kind == "uint":
        format = WithZeroPoints.of(format)
    if method == "round" or weight.is_meta or not is_searchable(format):
        if isinstance(format, WithZeroPoints):
            packed = _rounded_to_zero_points(target.stored(weight), format)
            return Converted(target.wrap(packed, weight.dtype, scheme.inputs), ["round"], input_scale)
        return Converted(target.rounded(weight, scheme), ["round"], input_scale)
    packed, methods = fit(target.stored(weight), format, moments, peak=scheme.shared_peak)
    return Converted(target.wrap(packed, weight.dtype, scheme.inputs), methods, input_scale)


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


def quantize_weight(target: Target, weight: Tensor, scheme: Scheme, method: Method = "auto") -> QTensor:
    """Convert one weight with no knowledge of its inputs."""
    target = replace(target)
    target.arrange_for(scheme)
    with without_autocast(weight.device):
        return convert_weight(target, checked(target, weight), scheme, method).weight
