"""The exact result of a convolution, as a matmul of its unfolded input."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._dispatch.convolution import Convolution, Finish
from qruntime._dispatch.interface import Precision
from qruntime._quant.format import Format
from qruntime.testing import _oracle as oracle
from qruntime.testing._bounds import Bounded

# A norm's factor and its shift each take a few fp32 steps.
_ROUNDINGS_OF_A_NORM = 8


def _unfolded(pixels: Tensor, conv: Convolution) -> Tensor:
    """From `[B, *size, channels]` to `[B * output pixels, taps * channels]`."""
    size = conv.output_size(pixels.shape[1:-1])
    padded = F.pad(pixels, [0, 0, *(side for pad in reversed(conv.padding) for side in (pad, pad))])
    taps = []
    for tap in itertools.product(*map(range, conv.kernel)):
        axes = zip(tap, conv.dilation, conv.stride, size, strict=True)
        taps.append(padded[:, *(slice(i * apart, i * apart + n * step, step) for i, apart, step, n in axes)])
    return torch.cat(taps, -1).flatten(0, -2)


def convolved(
    x: Tensor,
    w: oracle.ExactWeight,
    bias: Tensor | None,
    format: Format,
    conv: Convolution,
    finish: Finish,
    precision: Precision,
) -> Bounded:
    """`[B * output pixels, outputs]`."""
    groups = []
    for group, pixels in enumerate(x.movedim(1, -1).chunk(conv.groups, -1)):
        rows = oracle.rounded_input(pixels.flatten(0, -2), format, None, precision)
        rows = rows.map(lambda t, shape=pixels.shape: _unfolded(t.view(shape), conv))  # type: ignore[misc]
        own = oracle.ExactWeight(*(part.chunk(conv.groups)[group] for part in w))
        groups.append(oracle.matmul(rows, own, None if bias is None else bias.chunk(conv.groups)[group], precision))
    value, worst, spread = (torch.cat([getattr(y, name) for y in groups], 1) for name in ("value", "worst", "spread"))
    if finish.norm is None or finish.residual is None or finish.activation is None:
        return Bounded(value, worst, spread)
    scale, shift, mean, variance = (torch.as_tensor(part).double() for part in finish.norm[:4])
    factor, residual = (
        scale / (variance + finish.norm[4]).sqrt(),
        finish.residual.movedim(1, -1).flatten(0, -2).double(),
    )
    size = (
        (value.abs() + mean.abs() + (0 if bias is None else bias.abs())) * factor.abs() + shift.abs() + residual.abs()
    )
    own_error = _ROUNDINGS_OF_A_NORM * max(precision.operands, oracle.FP32_ROUNDING) * size
    errors = (error * factor.abs() + own_error for error in (worst, spread))
    return oracle.activate(Bounded((value - mean) * factor + shift + residual, *errors), finish.activation)
