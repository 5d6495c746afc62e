"""The loops along K of `matmul`. Each returns a tile of `W @ x.T`, as `[weight rows, x rows]`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.codes import code_bytes, code_values, int8_sixty_fourths
from qruntime_cuda.jit.instructions import release_operands
from qruntime_cuda.jit.scales import apply_groups, fp16_gain, load_groups, row_scales


@triton.jit
def _load_x(pointers: tl.tensor, live: tl.tensor, k0: tl.tensor, K: tl.tensor, S: tl.constexpr) -> tl.tensor:
    mask = live[None, :]
    if S.ragged_k:
        mask &= k0 + tl.arange(0, pointers.shape[0])[:, None] < K
    return tl.load(pointers + k0, mask, 0.0)


@triton.jit
def float_sums(
    x_pointers: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor,
    first_step: tl.tensor, end_step: tl.tensor, C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    DTYPE: tl.constexpr = x_pointers.dtype.element_ty
    # 16-bit arithmetic handles two weights an instruction, but would blur fine codes and scales.
    FINE: tl.constexpr = C.kind != "table" and (C.bits == 8 or C.scale_type == "fp32")
    NO_ARITHMETIC: tl.constexpr = C.on_amd and tl.bfloat16 == DTYPE
    WIDE: tl.constexpr = S.scaling == "weights" and (FINE or NO_ARITHMETIC)
    UNPACKED: tl.constexpr = tl.float32 if WIDE and C.kind != "table" and (C.bits == 8 or NO_ARITHMETIC) else DTYPE
    sums = tl.zeros((n.shape[0], live.shape[0]), tl.float32)
    gain = None
    if S.scaling == "weights":
        if tl.float16 == DTYPE:
            gain, inverse_gain = fp16_gain(w, expert, n, first_step * BK, tl.minimum(end_step * BK, w.K), C)
        runs = tl.arange(0, BK // S.scale_run) * S.scale_run
    tl.assume(first_step < end_step)  # If the loop could be skipped, ptxas would wait for every wgmma in turn.
    for step in range(first_step, end_step):
        k0 = step * BK
        if S.int8_in_pairs:
            weights = int8_sixty_fourths(w, expert, n, k0, BK, S.ragged_k, DTYPE)
        else:
            weights = code_values(w, expert, n, k0, BK, S.ragged_k, C, UNPACKED)
        if WIDE:
            weights = weights.to(tl.float32)
        if S.scaling == "weights":
            weights = apply_groups(weights, load_groups(w, expert, n, k0 + runs, C), gain, C).to(DTYPE)
        sums = tl.dot(weights, _load_x(x_pointers, live, k0, w.K, S), sums, input_precision=S.fp32_dot)
        release_operands(S)
    if S.scaling == "weights" and tl.float16 == DTYPE:
        sums *= inverse_gain[:, None]
    return sums


@triton.jit
def _column(tile: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    if tile.shape[1] == 1:
        column = tile.reshape(tile.shape[0])
    elif tile.shape[1] == 2:
        column = tile.split()[INDEX]
    else:
        column = _column(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()[INDEX % 2], INDEX // 2)
    return column


@triton.jit
def _run_scales(
    x_scales: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor, first_n: tl.tensor,
    k0: tl.tensor, SKIPPED: tl.constexpr, C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What multiplies the sums of the run that is `SKIPPED` columns into the step from `k0`. It broadcasts to them.

    For NVIDIA, every run names the same loads of the whole step's scales, which Triton can then copy ahead of time.
    Its compiler for Radeons fails on tiles so narrow.
    """
    scales = tl.full((1, 1), 1.0, tl.float32)
    run = tl.minimum(k0 + SKIPPED, w.K - 1)  # The last step's runs may lie past K, where the sums are zero.
    if C.group and S.one_weight_scale:
        scales *= row_scales(w, expert, first_n, run // C.group, C)
        if S.stage == "gate_up":
            up = row_scales(w, expert, first_n + w.N // 2, run // C.group, C)
            scales = tl.where(tl.arange(0, n.shape[0])[:, None] // 8 % 2 == 1, up, scales)
    elif C.group and C.on_amd:
        scales = row_scales(w, expert, n, run // C.group, C)[:, None]
    elif C.group:
        of_step = load_groups(w, expert, n, k0 + tl.arange(0, BK // S.scale_run) * S.scale_run, C)[0]
        scales = _column(of_step, SKIPPED // S.scale_run).to(tl.float32)[:, None]
    if S.x_group and C.on_amd:
        scales = scales * tl.load(x_scales + run // S.x_group, live, 0.0)[None, :]
    elif S.x_group:
        k = k0 + tl.arange(0, BK // S.x_scale_run)[None, :] * S.x_scale_run
        of_x = tl.load(x_scales[:, None] + k // S.x_group, live[:, None] & (k < w.K), 0.0)
        scales = scales * _column(of_x, SKIPPED // S.x_scale_run)[None, :]
    return scales


@triton.jit
def _turned(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tile.T if S.x_on_the_left else tile


@triton.jit
def byte_sums(
    x_pointers: tl.tensor, x_scales: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor,
    first_n: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    C: tl.constexpr, S: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """On the 8-bit tensor cores. With groups, and in fp8, where they keep 14 bits, each run's sums move into fp32.

    Triton itself waits after every dot here: it overlaps only those that add straight into fp32 sums.
    """
    RUN: tl.constexpr = x_pointers.shape[0]
    sums = tl.zeros((n.shape[0], live.shape[0]), tl.float32 if S.scaling == "sums" else tl.int32)
    sums = _turned(sums, S)
    tl.assume(first_step < end_step)
    for step in tl.range(first_step, end_step, num_stages=STAGES):  # Named here, the stages cover the scales too.
        for skipped in tl.static_range(0, BK, RUN):
            k0 = step * BK + skipped
            weights = code_bytes(w, expert, n, k0, RUN, S.ragged_k, C, x_pointers.dtype.element_ty)
            x = _load_x(x_pointers, live, k0, w.K, S)
            if S.x_on_the_left:
                left, right = x.T, weights.T
            else:
                left, right = weights, x
            if S.scaling == "result":
                sums = tl.dot(left, right, sums, out_dtype=tl.int32)
            else:
                scales = _run_scales(x_scales, live, w, expert, n, first_n, step * BK, skipped, C, S, BK)
                sums += tl.dot(left, right, max_num_imprecise_acc=RUN).to(tl.float32) * _turned(scales, S)
    return _turned(sums, S)


@triton.jit
def _thirds(values: tl.tensor) -> tl.tuple:
    """Three bf16 that add up to each fp32, the largest first. Triton's own such matmul needs a second set of sums."""
    high = values.to(tl.bfloat16)
    rest = values.to(tl.float32) - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def add_shifts(
    result: tl.tensor, x_sums: tl.tensor, live: tl.tensor, w: tl.tuple, expert: tl.tensor, n: tl.tensor,
    k_start: tl.tensor, k_end: tl.tensor, C: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What `byte_sums` leaves out: each run's offset times its sum of x. That is a matmul too, with a short K."""
    tl.assume(k_start < k_end)
    for first in tl.range(k_start // S.shift_run, k_end // S.shift_run, 16, num_stages=1):
        run = first + tl.arange(0, 16)
        inside = run * S.shift_run < k_end
        scales, shifts = load_groups(w, expert, n, tl.where(inside, run * S.shift_run, w.K), C)
        offsets = -shifts.to(tl.float32) * scales.to(tl.float32) if C.shift == "zero_point" else shifts
        totals = tl.load(x_sums[None, :] + run[:, None], live[None, :] & inside[:, None], 0.0)
        left, right = _thirds(offsets), _thirds(totals)
        for i in tl.static_range(1 if offsets.dtype == tl.bfloat16 else 3):
            for j in tl.static_range(3 - i):
                result = tl.dot(left[i], right[j], result)
        release_operands(S)
    return result
