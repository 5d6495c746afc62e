"""Describe a stored weight to the kernels, and dequantize one."""

import math

import torch
from torch import Tensor

from qruntime.backend import Encoding, Format, Packed, Problem, Run, Shape
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, launcher
from qruntime_cuda.layout import row_blocks
from qruntime_cuda.specs import Coding, Float8

_E2M1 = Format.parse("mxfp4").table


def group_size(format: Format, columns: int) -> int:
    """Columns that share a scale; 0 if the whole row does."""
    return format.group_size if format.group_size and format.group_size < columns else 0


def _table_words(table: tuple[float, ...], dtype: torch.dtype) -> tuple[int, ...]:
    by_byte = torch.tensor(table, dtype=dtype, device="cpu").view(torch.uint8).view(16, -1).T
    return tuple(by_byte.contiguous().view(torch.int32).flatten().tolist())


def _coding(encoding: Encoding, columns: int, gpu: Gpu, dtype: torch.dtype) -> Coding:
    format = encoding.format
    float8 = format.element if format.kind == "float8" else "float8_e4m3fn"
    scale_type = "fp32" if encoding.scale_dtype == torch.float32 else "half"
    if encoding.scale_dtype.itemsize == 1:
        scale_type = "e4m3" if encoding.scale_dtype == torch.float8_e4m3fn else "e8m0"
    return Coding(
        kind="e2m1" if format.table == _E2M1 else format.kind,
        bits=format.bits,
        largest=float(max(1, *map(abs, format.code_range))),
        float8=Float8.of(float8, gpu.reads_float8(float8)),
        table=_table_words(format.table, dtype) if format.table and format.table != _E2M1 else (),
        group=group_size(format, columns),
        rows_per_scale=format.block[0] if format.block else 1,
        scale_type=scale_type,  # type: ignore[arg-type]
        shift=None if encoding.offset_dtype is None else "zero_point" if encoding.has_zero_point else "offset",
        has_global_scale=encoding.has_global_scale,
        on_amd=gpu.is_amd,
    )


class WeightReader:
    """Everything about a weight `[N, K]` or `[E, N, K]` but its memory, for a kernel that computes in `dtype`."""

    def __init__(self, encoding: Encoding, shape: Shape, gpu: Gpu, dtype: torch.dtype, k_major: bool = False) -> None:
        """`k_major` is for 8-bit codes that are stored `[E, K, N]`."""
        format, (rows, columns) = encoding.format, shape[-2:]
        self.coding = _coding(encoding, columns, gpu, dtype)
        self._as_bytes = format.kind == "float8" and not gpu.reads_float8(format.element)
        *stack, grid_rows, groups = format.scale_shape(shape)
        if format.bits == 8:
            code_strides = (rows * columns, 1, rows) if k_major else (rows * columns, columns, 1)
            row_stride, group_stride = groups, 1
        else:
            code_strides = (row_blocks(format.bits, columns) * rows * 4, 4, 1)
            row_stride, group_stride = 1, grid_rows
        scale_strides = (grid_rows * groups * (math.prod(stack) > 1), row_stride * (grid_rows > 1), group_stride)
        base_pair = 0x43004300 if dtype == torch.bfloat16 and not gpu.is_amd else 0x64006400
        strides = (*code_strides, *scale_strides, int(encoding.row_global_scale))
        self.numbers = (rows, columns, *strides, base_pair, 0x0F0F0F0F)

    def tensors(self, parts: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor | None]:
        """With `numbers`, the fields of a `Weight`."""
        codes = parts[0].view(torch.uint8) if self._as_bytes else parts[0]
        return codes, parts[1], parts[2] if len(parts) > 2 else None

    def scale_run(self, step: int) -> int:
        """The longest aligned run of columns, within a step along K, that always has one scale."""
        return math.gcd(self.coding.group, step)


def bind_dequantize(problem: Problem, gpu: Gpu) -> Run:
    shape, dtype = problem.shape, problem.out_dtype
    reader = WeightReader(problem.encoding, shape, gpu, torch.float32)
    rows, columns = 32, 128
    grid = (math.prod(shape[:-2]) * ceil_div(shape[-2], rows) * ceil_div(shape[-1], columns), 1)
    fixed = (reader.numbers, reader.coding, rows, columns, reader.scale_run(columns))
    launch = launcher("dequantize", gpu, *fixed)

    def dequantize(w: Packed) -> Tensor:
        y = torch.empty(shape, dtype=dtype, device=w.device)
        launch(grid, (y, *reader.tensors(w.parts)), ())
        return y

    return dequantize
