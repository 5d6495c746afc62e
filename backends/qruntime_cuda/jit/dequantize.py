"""Expand a matrix or a stack, with the reference's fp32 arithmetic."""

import triton
import triton.language as tl

from qruntime_cuda.jit.codes import code_values
from qruntime_cuda.jit.scales import apply_groups, global_scales, load_groups
from qruntime_cuda.specs import Weight


@triton.jit
def dequantize(
    y: tl.tensor, codes: tl.tensor, scale: tl.tensor, extra: tl.tensor, numbers: tl.tuple,
    C: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SCALE_RUN: tl.constexpr,
) -> None:  # fmt: skip
    w = Weight(codes, scale, extra, *numbers)
    row_tiles, column_tiles = tl.cdiv(w.N, BN), tl.cdiv(w.K, BK)
    k0 = tl.program_id(0) % column_tiles * BK
    row_tile = (tl.program_id(0) // column_tiles).to(tl.int64)
    expert, n = row_tile // row_tiles, row_tile % row_tiles * BN + tl.arange(0, BN)
    groups = load_groups(w, expert, n, k0 + tl.arange(0, BK // SCALE_RUN) * SCALE_RUN, C)
    values = apply_groups(code_values(w, expert, n, k0, BK, True, C, tl.float32), groups, None, C)
    if C.has_global_scale:
        values *= global_scales(w, expert, n)[:, None]
    k = k0 + tl.arange(0, BK)[None, :]
    tl.store(y + (expert * w.N + n[:, None]) * w.K + k, values.to(y.dtype.element_ty), (n[:, None] < w.N) & (k < w.K))
