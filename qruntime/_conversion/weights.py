"""Convert one weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qruntime._accuracy.balance import balanced
from qruntime._accuracy.fit import fit, is_searchable
from qruntime._accuracy.grid import Grid
from qruntime._accuracy.static_inputs import static_inputs, static_range
from qruntime._accuracy.statistics import InputStats, OutputHessian
from qruntime._accuracy.zero_points import WithZeroPoints
from qruntime._conversion.recording import is_down_projection
from qruntime._model.extras import Extras, set_extras
from qruntime._model.install import set_weight
from qruntime._model.recipe import Method, rotation_for
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._ops.convert import quantize_packed
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor


@dataclass(frozen=True)
class Converted:
    weight: QTensor
    methods: list[str]
    """How each of its matrices was quantized."""
    input_scale: Tensor | None = None
    is_too_uneven: bool = False
    """Whether its inputs were to have a static scale, and kept dynamic ones because that would cost too much."""
    has_outliers: bool = False
    input_zero_point: Tensor | None = None


def checked(target: Target, weight: Tensor) -> Tensor:
    weight = weight.detach()
    if not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{target.name} holds NaN or Inf; the model was left as it was")
    return weight


def _rounded(stored: Tensor, format: Format) -> Packed:
    if not isinstance(format, WithZeroPoints):
        return quantize_packed(stored, format)
    ranges = quantize_packed(stored, format.plain).named_parts()
    low = ranges["offset"].float()
    grid = Grid(format, *format.covering(low, low + ranges["scale"].float() * format.code_range[1]))
    return grid.pack(grid.nearest_levels(stored.float()))


def convert_weight(
    target: Target,
    weight: Tensor,
    scheme: Scheme,
    method: Method,
    stats: list[InputStats] | None = None,
    outputs: OutputHessian | None = None,
    importance: Tensor | None = None,
) -> Converted:
    """`stats` are those of the inputs after the scheme's rotation. `importance` guides a search that has none."""
    transform, inputs, input_scale = Transform(rotation=scheme.rotation), scheme.inputs, None
    stored = transform.to_stored(target.stored(weight))
    has_outliers = scheme.has_outliers and importance is not None
    is_searched = method != "round" and not weight.is_meta and (is_searchable(scheme.weights) or has_outliers)
    may_transform, static = scheme.may_transform and not scheme.rotation, None
    if scheme.static_inputs and inputs and stats:
        is_conv = target.role == "conv"
        static = (
            static_range(stored, stats[0])
            if is_conv
            else static_inputs(stored, scheme.weights, inputs, stats[0], may_transform)
        )
    zero_point = None
    if static and static.zero_point is not None:  # The weight keeps its input format, for use outside of its layer.
        input_scale, zero_point = (static.input_scale, static.zero_point) if static.is_tolerable else (None, None)
    elif static and inputs and stats and static.is_tolerable:
        inputs, input_scale = Format(inputs.element, "tensor"), static.input_scale
        if static.channel_scale is not None:
            transform, stats = Transform(static.channel_scale), [stats[0].scaled(static.channel_scale)]
            stored = transform.to_stored(stored)
    elif static and inputs:
        inputs = inputs if inputs.granularity == "group" else Format(inputs.element)
        if may_transform and not is_searched:  # The search knows the inputs only as they were recorded.
            transform = Transform(rotation=rotation_for(stored.shape[-1]))
            stored = transform.to_stored(stored)
    format = (
        WithZeroPoints.of(scheme.weights) if scheme.zero_points and scheme.weights.kind == "uint" else scheme.weights
    )
    if is_searched:
        shares_inputs = target.role == "experts" and not is_down_projection(target)
        known = stats if is_searchable(format) else None
        packed, methods = fit(
            stored, format, known, importance, outputs=outputs, shares_inputs=shares_inputs, peak=scheme.shared_peak
        )
    else:
        packed, methods = _rounded(stored, format), ["round"]
    if target.role == "conv" and stats and stats[0].rows and method != "round" and "gptq" not in methods:
        packed = balanced(packed, stored, *stats[0].mean_and_variance()) if format.kind in ("int", "uint") else packed
    q = target.wrap(packed, weight.dtype, inputs, transform)
    return Converted(
        q, methods, input_scale, static is not None and input_scale is None, scheme.has_outliers, zero_point
    )


def install(target: Target, converted: Converted) -> None:
    set_weight(target.owners, converted.weight)
    if converted.input_scale is not None:
        for owner in target.owners:
            zero_point = None if converted.input_zero_point is None else converted.input_zero_point.clone()
            set_extras(owner.module, Extras(input_scale=converted.input_scale.clone(), input_zero_point=zero_point))


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


def quantize_weight(target: Target, weight: Tensor, scheme: Scheme, method: Method = "auto") -> QTensor:
    """Convert one weight with no knowledge of its inputs."""
    target = replace(target)
    target.arrange_for(scheme)
    with without_autocast(weight.device):
        return convert_weight(target, checked(target, weight), scheme, method).weight
