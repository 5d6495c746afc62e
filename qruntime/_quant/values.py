"""`Quantized`: unpacked codes with their scales, and the arithmetic that gives them their meaning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._quant.format import Format

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def widen(values: Tensor) -> Tensor:
    """Convert to fp32. 8-bit floats go through a table, since some devices cannot cast them."""
    if values.is_floating_point() and values.element_size() == 1:
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(values.dtype).float()
        return _look_up(table.to(values.device), values.view(torch.uint8))
    return values.float()


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def spread_rows(grid: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """Give every row of a tensor of `shape` its own row of scales: `[..., rows, groups]`. A view where possible."""
    if format.block and format.block[0] > 1 and len(shape) > 1:
        grid = grid.index_select(-2, torch.arange(shape[-2], device=grid.device) // format.block[0])
    return grid.expand(*shape[:-1], grid.shape[-1])


def spread(grid: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """Repeat scales or offsets until they broadcast against a tensor of `shape`."""
    grid = spread_rows(grid, format, shape)
    if format.group_size is None or grid.shape[-1] == 1:
        return grid
    return grid.unsqueeze(-1).expand(*grid.shape, format.group_size).flatten(-2)[..., : shape[-1]]


def code_values(codes: Tensor, format: Format) -> Tensor:
    """The fp32 number that each code stands for, before scaling."""
    if format.table:
        return _look_up(torch.tensor(format.table, dtype=torch.float32, device=codes.device), codes)
    return widen(codes)


def nearest_codes(scaled: Tensor, format: Format) -> Tensor:
    """Round fp32 values that are already divided by their scale: clamp, then round half to even.

    NaN gives the code for zero, except in fp8, which can hold it.
    """
    low, high = format.code_range
    if format.kind == "float8":
        return scaled.clamp(low, high).to(format.code_dtype)
    scaled = scaled.nan_to_num(0.0)
    if format.table:
        return _nearest_in_table(scaled, format.table)
    # Computed int8 codes stay symmetric; -128 only ever comes from outside.
    return scaled.clamp_(max(low, -127), high).round_().to(format.code_dtype)


def _nearest_in_table(scaled: Tensor, table: tuple[float, ...]) -> Tensor:
    levels = sorted(set(table))  # e2m1 has two zeros; the first stands for both.
    codes = [table.index(level) for level in levels]
    rank = torch.zeros_like(scaled, dtype=torch.uint8)
    for below, above, code_above in zip(levels, levels[1:], codes[1:], strict=False):
        middle = (below + above) / 2
        rank += scaled > middle if code_above % 2 else scaled >= middle
    return _look_up(torch.tensor(codes, dtype=torch.uint8, device=scaled.device), rank)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Canonical values, one code to an element. An asymmetric element has either `offset` or `zero_point`."""

    format: Format
    codes: Tensor
    scale: Tensor  # format.scale_shape(codes.shape)
    offset: Tensor | None = None  # float, shaped like scale
    zero_point: Tensor | None = None  # uint8, shaped like scale
    global_scale: Tensor | None = None  # nvfp4 only; fp32 (), or [..., rows, 1] where several matrices were joined

    def values(self) -> Tensor:
        """The fp32 tensor that this stands for."""
        format, shape = self.format, self.codes.shape
        scale = widen(self.scale)
        values = code_values(self.codes, format)
        if self.zero_point is not None:
            values = values - spread(self.zero_point.float(), format, shape)
        values = values * spread(scale, format, shape)
        if self.offset is not None:
            values += spread(self.offset.float(), format, shape)
        if self.global_scale is not None:
            values *= self.global_scale
        return values
