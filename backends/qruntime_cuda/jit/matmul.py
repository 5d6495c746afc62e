"""The one product kernel: any weight, float or 8-bit inputs, a matrix or a stack of experts.

It computes the transpose, `W @ x.T`. Hopper takes only its left operand from registers, which is where weights are
unpacked, and that operand needs 64 rows, which a few tokens do not have.

`C` is a `Coding`, `S` the `Steps`, and `BM`, `BN`, `BK` and `STAGES` come from a `Tile`.
"""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import activate, to_int8_values
from qruntime_cuda.jit.weights import apply_groups, code_values, fp16_gain, global_scales, load_groups, row_scales


@triton.jit
def _tile_position(row_tiles: tl.tensor) -> tl.tuple:
    """Programs go down bands of 8 row tiles, so that those that run together share their operands in L2."""
    program = tl.program_id(0)
    in_band = 8 * (tl.num_programs(0) // row_tiles)
    first = program // in_band * 8
    height = tl.minimum(row_tiles - first, 8)
    return first + program % in_band % height, program % in_band // height


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _group_ends(routes: tl.tuple, index: tl.tensor, M: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Running totals that never decrease and stay within 0..M, whatever the list holds."""
    listed = tl.load(routes.group_list + index, (index >= 0) & (index < routes.experts), 0)
    listed = tl.minimum(tl.maximum(listed, 0), M)
    if S.counts:
        ends = tl.minimum(tl.cumsum(listed, 0), M).to(tl.int32)
    else:
        ends = tl.associative_scan(listed.to(tl.int32), 0, _larger)
    return tl.where(index < routes.experts, ends, M)


@triton.jit
def _find_rows(routes: tl.tuple, row_tile: tl.tensor, M: tl.tensor, S: tl.constexpr, BM: tl.constexpr) -> tl.tuple:
    """A tile's expert, its first row, and its group's end. The rows past the last group are expert E's."""
    index = tl.arange(0, S.expert_block)
    starts, ends = _group_ends(routes, index - 1, M, S), _group_ends(routes, index, M, S)
    tiles = tl.cdiv(ends - starts, BM)
    within = row_tile - (tl.cumsum(tiles, 0) - tiles)
    found = (within >= 0) & (within < tiles)
    expert, start = tl.sum(tl.where(found, index, 0)), tl.sum(tl.where(found, starts + within * BM, 0))
    return expert, start, tl.sum(tl.where(found, ends, 0))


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
def _load_x(pointers: tl.tensor, live: tl.tensor, k0: tl.tensor, K: tl.tensor, S: tl.constexpr) -> tl.tensor:
    mask = live[None, :]
    if S.ragged_k:
        mask &= k0 + tl.arange(0, pointers.shape[0])[:, None] < K
    return tl.load(pointers + k0, mask, 0.0)


@triton.jit
def _float_sums(
    x_pointers: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    DTYPE: tl.constexpr = x_pointers.dtype.element_ty
    # 16-bit arithmetic handles two weights an instruction, but would blur fine codes and scales.
    WIDE: tl.constexpr = S.scaling == "weights" and C.kind != "table" and (C.bits == 8 or C.scale_type == "fp32")
    sums = tl.zeros((n.shape[0], live.shape[0]), tl.float32)
    gain = None
    if S.scaling == "weights":
        if tl.float16 == DTYPE:
            gain, inverse_gain = fp16_gain(w, expert, n, first_step * BK, tl.minimum(end_step * BK, w.K), C)
        runs = tl.arange(0, BK // S.scale_run) * S.scale_run
    tl.assume(first_step < end_step)  # If the loop could be skipped, ptxas would wait for every wgmma in turn.
    for step in range(first_step, end_step):
        k0 = step * BK
        weights = code_values(w, expert, n, k0, BK, S.ragged_k, C, tl.float32 if WIDE and C.bits == 8 else DTYPE)
        if WIDE:
            weights = weights.to(tl.float32)
        if S.scaling == "weights":
            weights = apply_groups(weights, load_groups(w, expert, n, k0 + runs, C), gain, C).to(DTYPE)
        sums = tl.dot(weights, _load_x(x_pointers, live, k0, w.K, S), sums, input_precision="tf32x3")
    if S.scaling == "weights" and tl.float16 == DTYPE:
        sums *= inverse_gain[:, None]
    return sums


@triton.jit
def _x_group_scales(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Loads each twice: given fewer values than threads, Triton has every thread fetch all that it will use."""
    return tl.load(pointers[:, None] + tl.zeros((1, 2), tl.int32), live[:, None], 0.0).split()[0]


@triton.jit
def _byte_sums(
    x_pointers: tl.tensor, x_scales: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """int8 by int8 or fp8 by fp8. fp8 tensor cores keep about 14 bits, so each step's sums move into fp32."""
    sums = tl.zeros((n.shape[0], live.shape[0]), tl.float32 if S.scaling == "sums" else tl.int32)
    tl.assume(first_step < end_step)
    for step in tl.range(first_step, end_step, num_stages=STAGES):  # Named here, the stages cover the scales too.
        k0 = step * BK
        weights = code_values(w, expert, n, k0, BK, S.ragged_k, C, w.codes.dtype.element_ty)
        x = _load_x(x_pointers, live, k0, w.K, S)
        if S.scaling == "sums":
            part = tl.dot(weights, x, max_num_imprecise_acc=BK).to(tl.float32)
            if C.group and S.x_group:
                x_scale = _x_group_scales(x_scales + k0 // S.x_group, live)
                part *= row_scales(w, expert, n, k0 // C.group, C)[:, None] * x_scale[None, :]
            elif C.group:
                part *= row_scales(w, expert, n, k0 // C.group, C)[:, None]
            elif S.x_group:
                part *= _x_group_scales(x_scales + k0 // S.x_group, live)[None, :]
            sums += part
        else:
            sums = tl.dot(weights, x, sums, out_dtype=tl.int32)
    return sums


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
    scale = tl.full((n.shape[0], 1), 1.0, tl.float32)
    if S.scaling != "weights" and not C.group:
        scale *= row_scales(w, expert, n, 0, C)[:, None]
    if C.has_global_scale:
        scale *= global_scales(w, expert, n)[:, None]
    if x_scales is not None and not S.x_group:
        scale = scale * tl.load(x_scales, live, 0.0)[None, :]
    y = sums.to(tl.float32) * scale
    if bias is not None and addend.dtype != tl.int32:
        y += addend.to(tl.float32)
    return y


@triton.jit(do_not_specialize=["M", "row_tiles", "steps_per_split"])
def matmul(
    y: tl.tensor, x: tl.tensor, x_scale: tl.tensor, x_scale_stride: tl.tensor, w: tl.tuple, bias: tl.tensor,
    routes: tl.tuple, M: tl.tensor, row_tiles: tl.tensor, steps_per_split: tl.tensor,
    C: tl.constexpr, S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """y `[splits, M, N]` from x `[M, K]`. The grid is tiles by splits of K; `add_slices` sums the splits."""
    row_tile, column_tile = _tile_position(row_tiles)
    first_step = tl.program_id(1) * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(w.K, BK))
    if S.expert_block:
        expert, start, end = _find_rows(routes, row_tile, M, S, BM)
        if start == end:  # The grid is sized for the worst routing.
            return
        routed = expert < routes.experts  # Other rows take one step, and then become zeros.
        expert, end_step = tl.where(routed, expert, 0).to(tl.int64), tl.where(routed, end_step, 1)
    else:
        expert, start, end = tl.zeros((), tl.int64), row_tile * BM, M
    m = start.to(tl.int64) + tl.arange(0, BM)
    n, live = _weight_rows(w, column_tile, S, BN), m < end
    x_rows = (tl.load(routes.slots + m, live, 0) // routes.top_k).to(tl.int64) if S.stage == "gate_up" else m
    x_pointers = x + x_rows[None, :] * w.K + tl.arange(0, BK)[:, None]
    x_scales = x_scale + x_rows * x_scale_stride if x_scale is not None else None

    if x.dtype.element_ty.primitive_bitwidth == 8:
        sums = _byte_sums(x_pointers, x_scales, live, w, expert, n, first_step, end_step, C, S, BK, STAGES)
    else:
        sums = _float_sums(x_pointers, live, w, expert, n, first_step, end_step, C, S, BK)
    result = _scale_and_bias(sums, x_scales, live, w, bias, expert, n, C, S)

    if S.stage == "gate_up":
        gate, up = result.reshape(BN // 16, 2, 8, BM).permute(0, 2, 3, 1).split()
        result, width = (activate(gate, S) * up).reshape(BN // 2, BM), w.N // 2
    else:
        width = w.N
        if S.activation is not None:
            result = activate(result, S)
    if S.stage == "down":
        m = tl.load(routes.slots + m, live, 0).to(tl.int64)
        result *= tl.load(routes.slot_weights + m, live, 0.0)[None, :]
    if S.expert_block:
        result = tl.where(routed, result, 0.0)
    if y.dtype.element_ty == tl.int8:
        result = to_int8_values(result, -128.0)
    column = (column_tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    y_rows = tl.program_id(1).to(tl.int64) * M + m[None, :]
    tl.store(y + y_rows * width + column, result.to(y.dtype.element_ty), (column < width) & live[None, :])
