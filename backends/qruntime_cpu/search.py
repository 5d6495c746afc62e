"""The CPU's kernel for the op `qruntime::search_ranges`, the inner loop of `quantize_model`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime.backend import Encoding, Format
from qruntime_cpu import _native
from qruntime_cpu.describe import allocate, dtype_number, encoding_fields

_TABLE_BINS = 1536  # As in csrc/search.h.


def search_ranges(
    kernels: "_native.Kernels",
    weight: Tensor,
    importance: Tensor,
    format: str,
    moves: Tensor,
    round_sizes: Sequence[int],
    level_of_bin: Tensor | None,
) -> list[Tensor]:
    encoding, shape = Encoding.default(Format.parse(format)), tuple(weight.shape)
    sizes = [(importance, shape[1:]), (moves, (sum(round_sizes), 2)), (level_of_bin, (_TABLE_BINS,))]
    for tensor, size in sizes[: 3 if encoding.format.table else 2]:  # The extension trusts its arguments.
        if tensor is None or (tensor.shape, tensor.dtype, tensor.is_contiguous()) != (size, torch.float32, True):
            raise ValueError(f"search_ranges needs a contiguous fp32 tensor of the shape {size}")
    parts = allocate(encoding.canonical_parts(shape).values())
    x, fields = (weight.contiguous(), dtype_number(weight.dtype)), encoding_fields(encoding, shape)
    _native.search_ranges(kernels, *x, fields, parts, importance, moves, tuple(round_sizes), level_of_bin)
    return list(parts)


@functools.cache
def register_search(cap: str) -> None:
    kernel = functools.partial(search_ranges, _native.choose_kernels(cap)[1])
    torch.library.impl("qruntime::search_ranges", "cpu", kernel)
