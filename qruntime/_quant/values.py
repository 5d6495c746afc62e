"""`Quantized`: unpacked codes with their scales, and the arithmetic that gives them their meaning."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._quant.format import Format

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The value of each byte of each 8-bit float. Devices that cannot cast these dtypes get by with the tables.
_BYTE_VALUES = {
    dtype: tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().tolist())
    for dtype in (getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))
}


def gathered(part: Tensor) -> Tensor:
    """`part.contiguous()`. Apple's GPUs can copy 8-bit floats only as one block, so those go as bytes."""
    if part.dtype in _BYTE_VALUES and not part.is_contiguous():
        return part.view(torch.uint8).contiguous().view(part.dtype)
    return part.contiguous()


def widen(values: Tensor) -> Tensor:
    """Convert to fp32. 8-bit floats go through a table, which is also faster than the CPU's cast."""
    if values.dtype not in _BYTE_VALUES:
        return values.float()
    return _look_up(_constant(_BYTE_VALUES[values.dtype], torch.float32, values), values.view(torch.uint8))


def _upload(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made on the CPU, where a compiler that traces this can read the values."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device)


@functools.cache
def _resident(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It outlives the call, so another thread makes it: outside the caller's modes, and a CUDA graph's memory pool."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_upload, numbers, dtype, device).result()


def _constant(numbers: tuple[float, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """A table on the device of `like`. It is uploaded once, since a graph that is being captured can hold no upload."""
    is_traced = type(like) not in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
    return (_upload if is_traced else _resident)(numbers, dtype, like.device)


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


def has_integer_levels(format: Format) -> bool:
    """Whether its codes stand for small integers, or for halves of them, so that products can be summed exactly."""
    if table := format.table:
        return any(all(value % unit == 0 and abs(value) <= 127 * unit for value in table) for unit in (1, 0.5))
    return format.kind != "float8"


def code_values(codes: Tensor, format: Format) -> Tensor:
    """The fp32 number that each code stands for, before scaling."""
    if format.table:
        return _look_up(_constant(format.table, torch.float32, codes), codes)
    return widen(codes)


def nearest_codes(scaled: Tensor, format: Format) -> Tensor:
    """Round fp32 values that are already divided by their scale: clamp, then round half to even.

    NaN gives the code for zero, except in fp8, which can hold it.
    """
    low, high = format.code_range
    if format.kind == "float8":
        return _nearest_fp8(scaled.clamp(low, high), format.code_dtype)
    scaled = scaled.nan_to_num(0.0)
    if format.table:
        return _nearest_in_table(scaled, format.table)
    # Computed int8 codes stay symmetric; -128 only ever comes from outside.
    return scaled.clamp_(max(low, -127), high).round_().to(format.code_dtype)


def _nearest_fp8(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits that a cast gives, for values in range. NPUs and Apple's GPUs have no such cast.

    The low 7 bits of an 8-bit float count up its magnitudes: `steps` to each power of two, and as many below.
    """
    levels = _BYTE_VALUES[dtype]
    steps = levels.index(2.0) - levels.index(1.0)
    least = 127 + round(math.log2(levels[steps]))  # Exponents have fp32's bias.
    magnitude, is_nan = scaled.abs().nan_to_num(0.0), scaled != scaled
    exponent = (magnitude.view(torch.int32) >> 23).clamp(min=least)
    inverse = ((254 - exponent) * 2**23).view(torch.float32)  # Of that power of two.
    codes = (magnitude * inverse * steps).round().int() + (exponent - least) * steps
    sign = (scaled.view(torch.int32) < 0).int() * 128
    if math.isnan(_BYTE_VALUES[dtype][128]):  # The "fnuz" types keep their NaN where -0 would be.
        codes = torch.where(is_nan, 128, torch.where(codes == 0, 0, codes + sign))
    else:
        codes = torch.where(is_nan, 127, codes) + sign
    return codes.to(torch.uint8).view(dtype)


def _nearest_in_table(scaled: Tensor, table: tuple[float, ...]) -> Tensor:
    levels = sorted(set(table))  # e2m1 has two zeros; the first stands for both.
    codes = [table.index(level) for level in levels]
    rank = torch.zeros_like(scaled, dtype=torch.uint8)
    for below, above, code_above in zip(levels, levels[1:], codes[1:], strict=False):
        middle = (below + above) / 2
        rank += scaled > middle if code_above % 2 else scaled >= middle
    return _look_up(_constant(tuple(codes), torch.uint8, scaled), rank)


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
