"""The one matmul kernel: any weight, float or 8-bit inputs, a matrix or a stack of experts.

It computes the transpose, `W @ x.T`. Hopper takes only its left operand from registers, which is where weights are
unpacked, and that operand needs 64 rows, which a few tokens do not have. Only 8-bit weights by many rows
of 8-bit x go the other way round, inside `byte_sums`.

`C` is a `Coding`, `S` the `Steps`, and `BM`, `BN`, `BK` and `STAGES` come from a `Tile`.
"""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import activate, to_int8_values
from qruntime_cuda.jit.row_tiles import read_tile
from qruntime_cuda.jit.scales import global_scales, row_scales
from qruntime_cuda.jit.sums import add_shifts, byte_sums, float_sums
from qruntime_cuda.specs import Weight


@triton.jit
def tile_position(row_tiles: tl.tensor) -> tl.tuple:
    """Programs go down bands of 8 row tiles, so that those that run together share their operands in L2."""
    program = tl.program_id(0)
    in_band = 8 * (tl.num_programs(0) // row_tiles)
    first = program // in_band * 8
    height = tl.minimum(row_tiles - first, 8)
    return first + program % in_band % height, program % in_band // height


@triton.jit
def _weight_rows(w: tl.tuple, column_tile: tl.tensor, S: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, BN)
    if S.stage == "gate_up":
        # Gate and up rows alternate in eights, since a thread holds rows r and r + 8 of the sums.
        n = column_tile * (BN // 2) + i // 16 * 8 + i % 8 + i // 8 % 2 * (w.N // 2)
    else:
        n = column_tile * BN + i
    return n.to(tl.int64)


@triton.jit
def _scale_and_bias(
    sums: tl.tensor, x_scales: tl.tensor, live: tl.tensor, w: tl.tuple, bias: tl.tensor, expert: tl.tensor,
    n: tl.tensor, C: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply the scales that hold for all of K. An int32 bias comes before them, and a float one after."""
    if bias is not None:
        addend = tl.load(bias + expert * w.N + n, (n < w.N) & (tl.program_id(1) == 0), 0)[:, None]
        if addend.dtype == tl.int32:
            sums = sums.to(tl.int64) + addend
    scale = tl.full((n.shape[0], 1), S.code_unit, tl.float32)
    if S.scaling != "weights" and not C.group:
        scale *= row_scales(w, expert, n, 0, C)[:, None]
    if C.has_global_scale:
        scale *= global_scales(w, expert, n)[:, None]
    y = sums.to(tl.float32) * scale
    if x_scales is not None and not S.x_group:
        y *= tl.load(x_scales, live, 0.0)[None, :]
    if bias is not None and addend.dtype != tl.int32:
        y += addend.to(tl.float32)
    return y


@triton.jit
def tile_result(
    x: tl.tensor, x_scale: tl.tensor, x_sums: tl.tensor, x_scale_stride: tl.tensor, x_rows: tl.tensor, live: tl.tensor,
    w: tl.tuple, bias: tl.tensor, expert: tl.tensor, n: tl.tensor, first_n: tl.tensor, first_step: tl.tensor,
    end_step: tl.tensor, C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 `[n, x_rows]`: some steps along K, with their scales, their offsets and the bias."""
    x_pointers = x + x_rows[None, :] * w.K + tl.arange(0, S.sums_run if S.scaling == "sums" else BK)[:, None]
    x_scales = x_scale + x_rows * x_scale_stride if x_scale is not None else None
    if x.dtype.element_ty.primitive_bitwidth == 8:
        sums = byte_sums(x_pointers, x_scales, live, w, expert, n, first_n, first_step, end_step, C, S, BK, STAGES)
    else:
        sums = float_sums(x_pointers, live, w, expert, n, first_step, end_step, C, S, BK)
    result = _scale_and_bias(sums, x_scales, live, w, bias, expert, n, C, S)
    if S.shift_run:
        k_start, k_end = first_step * BK, tl.minimum(end_step * BK, w.K)
        result = add_shifts(result, x_sums + x_rows * (w.K // S.shift_run), live, w, expert, n, k_start, k_end, C, S)
    return result


@triton.jit(do_not_specialize=["M", "row_tiles", "steps_per_split", "top_k"])
def matmul(
    y: tl.tensor, x: tl.tensor, x_scale: tl.tensor, x_sums: tl.tensor, bias: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, extra: tl.tensor, tiles: tl.tensor, slots: tl.tensor, slot_weights: tl.tensor,
    M: tl.tensor, row_tiles: tl.tensor, steps_per_split: tl.tensor, top_k: tl.tensor,
    x_scale_stride: tl.tensor, numbers: tl.tuple,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """y `[M, splits, N]` from x `[M, K]`. The grid is tiles by splits of K; `add_slices` sums the splits."""
    w = Weight(codes, scale, extra, *numbers)
    row_tile, column_tile = tile_position(row_tiles)
    first_step = tl.program_id(1) * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(w.K, BK))
    if tiles is not None:
        expert, start, end = read_tile(tiles, row_tile)
        if start >= end:  # The grid is sized for the worst routing.
            return
        routed = expert >= 0  # Other rows take one step, and then become zeros.
        expert, end_step = tl.maximum(expert, 0).to(tl.int64), tl.where(routed, end_step, first_step + 1)
    else:
        expert, start, end = tl.zeros((), tl.int64), row_tile * BM, M
    m = start.to(tl.int64) + tl.arange(0, BM)
    n, live = _weight_rows(w, column_tile, S, BN), m < end
    x_rows = (tl.load(slots + m, live, 0) // top_k).to(tl.int64) if S.stage == "gate_up" else m
    first_n = (column_tile * (BN // 2 if S.stage == "gate_up" else BN)).to(tl.int64)
    result = tile_result(
        x, x_scale, x_sums, x_scale_stride, x_rows, live, w, bias, expert, n, first_n, first_step, end_step,
        C, S, BK, STAGES,
    )  # fmt: skip

    width, column, inside = w.N, n, n < w.N
    if S.stage == "gate_up":
        if S.partial:  # The last tile's gate rows may run on into the up rows.
            inside &= (n < w.N // 2) | (tl.arange(0, BN) // 8 % 2 == 1)
        else:
            gate, up = result.reshape(BN // 16, 2, 8, BM).permute(0, 2, 3, 1).split()
            result = (activate(gate, tl.constexpr(S.activation)) * up).reshape(BN // 2, BM)
            width, column = w.N // 2, column_tile * (BN // 2) + tl.arange(0, BN // 2)
            inside = column < width
    elif S.activation is not None:
        result = activate(result, tl.constexpr(S.activation))
    if S.stage == "down":
        m = tl.load(slots + m, live, 0).to(tl.int64)
        result *= tl.load(slot_weights + m, live, 0.0)[None, :]
    if tiles is not None:
        result = tl.where(routed, result, 0.0)
    if y.dtype.element_ty == tl.int8:
        result = to_int8_values(result, -128.0)
    y_rows = m * tl.num_programs(1) + tl.program_id(1) if S.partial else m
    pointers = y + y_rows[None, :] * width + column[:, None]
    tl.store(pointers, result.to(y.dtype.element_ty), inside[:, None] & live[None, :])
