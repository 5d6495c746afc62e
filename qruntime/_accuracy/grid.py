"""`Grid`: the values that a matrix may take once its scales are chosen."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._accuracy.zero_points import WithZeroPoints
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.values import Quantized, code_values, nearest_codes, spread, spread_rows, widen

# Tables are rounded by look-up. e2m1's midpoints fall on the edges of these bins, and any table's close to one.
_TABLE_BINS = 1536


@functools.lru_cache(maxsize=16)
def level_of_bin(format: Format, device: torch.device) -> Tensor:
    low, high = format.code_range
    centres = low + (torch.arange(_TABLE_BINS, dtype=torch.float32, device=device) + 0.5) * ((high - low) / _TABLE_BINS)
    return code_values(nearest_codes(centres, format), format)


def snap_(scaled: Tensor, format: Format, out: Tensor | None = None) -> Tensor:
    """Replace finite values, already divided by their scale, with the nearest level: the number a code stands for.

    With `out`, the levels go there, and the values stay.
    """
    low, high = format.code_range
    out = scaled if out is None else out
    if format.kind != "table":
        return torch.clamp(scaled, max(low, -127), high, out=out).round_()
    bins = torch.sub(scaled, low, out=out).mul_(_TABLE_BINS / (high - low)).clamp_(0, _TABLE_BINS - 1).int()
    return out.copy_(level_of_bin(format, scaled.device).index_select(0, bins.flatten()).view(scaled.shape))


def storable(step: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """The nearest step that the format's scales can hold, in fp32."""
    if format.scale_dtype == torch.float8_e8m0fnu:
        return torch.where(step > 0, step.log2().round().clamp(-126, 127).exp2(), 0)
    if global_scale is not None:
        return widen(nearest_codes(step / global_scale, Format(dtype_name(format.scale_dtype)))) * global_scale
    return step.to(format.scale_dtype).float()


def reciprocal(step: Tensor) -> Tensor:
    """A step too small to invert counts as zero, and sends every value to level zero."""
    return step.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Grid:
    """A weight is `level * step + offset`. Both are fp32, hold storable values, and have the shape of the scales."""

    format: Format
    step: Tensor  # The scale, times nvfp4's global scale.
    offset: Tensor  # Zeros for a symmetric element.
    global_scale: Tensor | None = None

    def per_weight(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The step and the offset, ready to broadcast against the matrix."""
        return spread(self.step, self.format, shape), spread(self.offset, self.format, shape)

    def per_group(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The step and the offset as `[groups, N]`."""
        step, offset = (spread_rows(part, self.format, shape).T.contiguous() for part in (self.step, self.offset))
        return step, offset

    def nearest_levels(self, weight: Tensor) -> Tensor:
        step, offset = self.per_weight(weight.shape)
        return snap_((weight - offset).mul_(reciprocal(step)), self.format)

    def values(self, levels: Tensor) -> Tensor:
        step, offset = self.per_weight(levels.shape)
        return torch.addcmul(offset, levels, step)

    def pack(self, levels: Tensor) -> Packed:
        format = self.format
        if format.scale_dtype == torch.float8_e8m0fnu:
            # The exponent of an fp32 power of two is its e8m0 code; zero gets the least.
            scale = (self.step.view(torch.int32) >> 23).to(torch.uint8).view(format.scale_dtype)
        elif self.global_scale is not None:
            scale = nearest_codes(self.step / self.global_scale, Format(dtype_name(format.scale_dtype)))
        else:
            scale = self.step.to(format.scale_dtype)
        codes = nearest_codes(levels, format) if format.table else levels.to(format.code_dtype)
        if isinstance(format, WithZeroPoints):
            zeros = format.zero_points(self.step, self.offset).to(torch.uint8)
            return Packed.from_quantized(Quantized(format.plain, codes, scale, zero_point=zeros))
        offset = self.offset.to(format.scale_dtype) if format.kind == "uint" else None
        return Packed.from_quantized(Quantized(format, codes, scale, offset, global_scale=self.global_scale))
