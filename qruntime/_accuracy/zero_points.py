"""Grids of `uint` elements that have a level at zero: `(code - zero_point) * step`, as vLLM's kernels need."""

import torch
from torch import Tensor

from qruntime._quant.format import Format

_CANDIDATES = 24


class WithZeroPoints(Format):
    """Asks whatever chooses a grid for offsets that are whole numbers of steps. What it packs has the plain format."""

    @staticmethod
    def of(format: Format) -> "WithZeroPoints":
        return WithZeroPoints(format.element, format.granularity, format.block)

    @property
    def plain(self) -> Format:
        return Format(self.element, self.granularity, self.block)

    def zero_points(self, step: Tensor, offset: Tensor) -> Tensor:
        """Those that come nearest to these offsets, in fp32."""
        return (-offset / step).nan_to_num_(0.0, 0.0, 0.0).round_().clamp_(*self.code_range)

    def covering(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Plain rounding's step and offset, for a range that is first widened to hold zero."""
        low, high, greatest = low.clamp(max=0), high.clamp(min=0), self.code_range[1]
        step = (high / greatest - low / greatest).to(self.scale_dtype).float()
        return step, -self.zero_points(step, low) * step


def search_zero_points(values: Tensor, importance: Tensor, format: WithZeroPoints) -> tuple[Tensor, Tensor]:
    """The step and the offset `[groups, 1, rows]` for values `[groups, size, rows]` and importance `[groups, 1, size]`.

    Each candidate is a step, with the zero point that centres the range. Its codes then get their best step by least
    squares. With the offset tied to the step, it takes more candidates than `search.py` needs.
    """
    low, high = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
    unit, greatest = torch.maximum(high, -low).clamp(min=1e-37), format.code_range[1]
    values, middle = values / unit, (low / unit + high / unit) / 2  # Squares then neither overflow nor vanish.
    levels, product = torch.empty_like(values), torch.empty_like(values)

    def trial(step: Tensor, zero: Tensor) -> Tensor:
        """The error less the values' own square, the refitted step, and the zero point."""
        torch.mul(values, (unit / step).nan_to_num_(0.0, 0.0, 0.0), out=levels).round_()
        levels.add_(zero).clamp_(0, greatest).sub_(zero)
        cross, square = importance @ torch.mul(levels, values, out=product), importance @ levels.square_()
        step = ((cross / square).nan_to_num_(0.0, 0.0, 0.0) * unit).to(format.scale_dtype).float()
        slope = step / unit
        return torch.stack([slope * (slope * square - 2 * cross), step, zero])

    def better(best: Tensor, other: Tensor) -> Tensor:
        return other.where(other[0] < best[0], best)

    full, offset = format.covering(low, high)
    best = trial(full, format.zero_points(full, offset))
    # The longer a group, the more steps its extremes lie beyond the bulk of its values.
    reach = min(2 * max(values.shape[1] / 64, 1) ** 0.5 / greatest, 0.6)
    for index in range(_CANDIDATES):
        step = full * (1 + reach / 2 - 1.5 * reach * index / (_CANDIDATES - 1))
        lean = (-0.3, 0.3)[index % 2]  # Where two zero points are about as central, both get their turn.
        best = better(best, trial(step, format.zero_points(step, middle * unit - step * (greatest / 2 + lean))))
    _, step, zero = better(best, trial(best[1], best[2]))
    return step, -zero * step
