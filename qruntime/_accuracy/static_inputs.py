"""Make a layer's inputs fit one fixed scale, by moving the differences between their channels into the weight.

That is SmoothQuant (Xiao et al., 2022), with its strength chosen for each layer. Errors here are mean squares, as a
share of the output's, and follow from the sizes of the steps.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._accuracy.statistics import InputStats
from qruntime._quant.format import Format

# At 1, every channel would fill the range, and saturate as soon as it exceeds what the calibration saw.
_STRENGTHS = (0.3, 0.5, 0.7, 0.85)
# A plain weight is quicker and can be exported, so channels are scaled only against such an error, and for such a gain.
_NOTICEABLE_ERROR = 1e-3
_LEAST_GAIN = 3
_TOLERABLE_ERROR = 3e-3


@dataclass(frozen=True, eq=False)
class StaticInputs:
    channel_scale: Tensor | None
    input_scale: Tensor
    input_error: float
    weight_error: float
    zero_point: Tensor | None = None

    @property
    def is_tolerable(self) -> bool:
        """Not so where a few tokens are far larger than the rest, which no per-channel scale can fix."""
        return self.input_error <= _TOLERABLE_ERROR


def _least_step(format: Format) -> float:
    if format.kind != "float8":
        return 1.0
    limits = torch.finfo(format.code_dtype)
    return limits.tiny * limits.eps


def _weight_noise(weight: Tensor, format: Format, squares: Tensor) -> Tensor:
    """What rounding the weight adds to the output. Floats and tables are taken for integers of their width."""
    size = min(format.group_size or len(squares), len(squares))
    largest, energy = (F.pad(each, (0, -len(squares) % size)).unflatten(-1, (-1, size)) for each in (weight, squares))
    return (largest.abs().amax(-1) / 2 ** (format.bits - 1)).square().sum(0) @ energy.sum(-1) / 12


def _floored(sizes: Tensor) -> Tensor:
    """A channel that was quiet in the calibration may not stay so."""
    return sizes.clamp(min=sizes[sizes > 0].median() / 2)


def static_range(weight: Tensor, stats: InputStats) -> StaticInputs | None:
    """For a convolution's matrix: int8 with a zero point, since after a ReLU half of a symmetric range goes unused."""
    if stats.extent is None or stats.clipped_squares is None or not stats.extent.any():
        return None
    below, above = stats.extent.amax(1)
    scale, column_squares = (below + above) / 255, weight.float().square().sum(0)
    signal = (column_squares @ stats.clipped_squares / stats.rows).clamp(min=1e-37)
    error = scale.square() / 12 * column_squares.sum() / signal
    return StaticInputs(None, scale, float(error), 0, (below / scale).round() - 128)


def static_inputs(
    weight: Tensor, weights: Format, inputs: Format, stats: InputStats, may_scale: bool
) -> StaticInputs | None:
    """For a matrix `[N, K]` that is to get these formats. None if its inputs were all zeros."""
    absmax, squares = stats.absmax, stats.clipped_squares
    if absmax is None or squares is None or not absmax.any():
        return None
    weight, squares = weight.float(), squares / stats.rows
    column_squares = weight.square().sum(0)
    signal = (column_squares @ squares).clamp(min=1e-37)

    def with_scale(channel_scale: Tensor | None) -> StaticInputs:
        factors = torch.ones_like(absmax) if channel_scale is None else channel_scale
        input_scale = (absmax * factors).max() / inputs.code_range[1]
        input_noise = (input_scale * _least_step(inputs)).square() / 12 * (column_squares / factors.square()).sum()
        weight_noise = _weight_noise(weight / factors, weights, squares * factors.square())
        return StaticInputs(channel_scale, input_scale, float(input_noise / signal), float(weight_noise / signal))

    plain = with_scale(None)
    if not (may_scale and plain.input_error > _NOTICEABLE_ERROR):
        return plain
    input_sizes, weight_sizes = _floored(absmax), _floored(weight.abs().amax(0))
    scales = (weight_sizes ** (1 - strength) / input_sizes**strength for strength in _STRENGTHS)
    candidates = (with_scale(scale / scale.median()) for scale in scales)
    worthwhile = [each for each in candidates if each.input_error * _LEAST_GAIN <= plain.input_error]
    return min([plain, *worthwhile], key=lambda each: each.input_error + each.weight_error)
