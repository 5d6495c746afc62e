"""Describe formats to the C++ side, as the fields of the structs in csrc/encoding.h and csrc/kernels.h."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from qruntime.backend import CANONICAL, Encoding, Format, PartSpec, Shape

CPU = torch.device("cpu")

_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    None,
    torch.int16,
)
_KINDS = ("int", "uint", "float8", "table")
_ACTIVATIONS = (
    *(None, "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"),
    *("relu2", "sigmoid", "softplus", "tanh", "signed_sqrt", "relu6", "hardsigmoid", "hardswish"),
)


def dtype_number(dtype: torch.dtype | None) -> int:
    return _DTYPES.index(dtype)


def activation_number(name: str | None) -> int:
    return _ACTIVATIONS.index(name)


def rows_own_scales(format: Format) -> bool:
    return format.block[0] == 1 if format.block else format.granularity == "channel"


def _block_shape(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of a matrix that share a scale."""
    if format.block:
        return min(format.block[0], rows), min(format.block[1], columns)
    return 1 if format.granularity == "channel" else rows, columns


def encoding_fields(encoding: Encoding, shape: Shape) -> tuple[object, ...]:
    """A tensor of any rank is taken as a stack of matrices."""
    format = encoding.format
    rows, columns = (1, *shape)[-2:]
    block_rows, group = _block_shape(format, rows, columns)
    return (
        _KINDS.index(format.kind),
        format.bits,
        dtype_number(format.code_dtype),
        format.table,
        dtype_number(encoding.scale_dtype),
        dtype_number(encoding.offset_dtype),
        math.prod(shape[:-2]),
        rows,
        columns,
        block_rows,
        group,
        -(-columns // group),
        0 if rows_own_scales(format) else 2 if format.granularity == "tensor" else 1,
        encoding.row_global_scale,
        encoding.layout != CANONICAL,
        encoding.has_global_scale,
    )


def input_fields(
    dtype: torch.dtype, format: Format | None, columns: int, rotation: int = 0, may_use_bf16: bool = False
) -> tuple[int, ...]:
    if format is None:
        return dtype_number(dtype), dtype_number(None), columns, False, rotation, may_use_bf16
    group, one_scale = min(format.group_size or columns, columns), format.granularity == "tensor"
    return dtype_number(dtype), dtype_number(format.code_dtype), group, one_scale, rotation, False


def values_fields(tensor: Tensor | None) -> tuple[Tensor, int] | None:
    return None if tensor is None else (tensor, dtype_number(tensor.dtype))


def allocate(specs: Iterable[PartSpec]) -> tuple[Tensor, ...]:
    return tuple(torch.empty(size, dtype=dtype, device=CPU) for size, dtype in specs)
