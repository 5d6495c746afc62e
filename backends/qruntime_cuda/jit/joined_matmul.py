"""Up to three matrices of one format that multiply the same x, such as those of q, k and v, in one launch."""

import triton
import triton.language as tl

from qruntime_cuda.jit.matmul import tile_position, tile_result
from qruntime_cuda.specs import Weight


@triton.jit
def _one_of(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """With no branch: Triton 3.6 for AMD aborts on one that gives different pointers."""
    chosen = tl.where(which == 0, first, second)
    if third is not None:
        chosen = tl.where(which == 2, third, chosen)
    return chosen


@triton.jit(do_not_specialize=["M", "row_tiles", "steps_per_split"])
def joined_matmul(
    y: tl.tensor, x: tl.tensor, x_scale: tl.tensor, x_sums: tl.tensor,
    bias: tl.tensor, codes: tl.tensor, scale: tl.tensor, extra: tl.tensor,
    bias_2: tl.tensor, codes_2: tl.tensor, scale_2: tl.tensor, extra_2: tl.tensor,
    bias_3: tl.tensor, codes_3: tl.tensor, scale_3: tl.tensor, extra_3: tl.tensor,
    M: tl.tensor, row_tiles: tl.tensor, steps_per_split: tl.tensor, x_scale_stride: tl.tensor, numbers: tl.tuple,
    SIZES: tl.constexpr, C: tl.constexpr, S: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """y is `[M, splits, sum of N]`, and `SIZES` a `JoinedSizes`. `numbers` are those of the first `Weight`."""
    own = Weight(codes, scale, extra, *numbers)
    row_tile, column_tile = tile_position(row_tiles)
    FIRST_TILES: tl.constexpr = (SIZES.first + BN - 1) // BN
    SECOND_TILES: tl.constexpr = (SIZES.second + BN - 1) // BN
    which = (column_tile >= FIRST_TILES).to(tl.int32) + (column_tile >= FIRST_TILES + SECOND_TILES).to(tl.int32)
    column_tile -= _one_of(which, 0, FIRST_TILES, FIRST_TILES + SECOND_TILES)
    N = _one_of(which, SIZES.first, SIZES.second, SIZES.third)
    skipped = _one_of(which, 0, SIZES.first, SIZES.first + SIZES.second)
    codes, scale = _one_of(which, codes, codes_2, codes_3), _one_of(which, scale, scale_2, scale_3)
    if bias is not None:
        bias = _one_of(which, bias, bias_2, bias_3)
    if extra is not None:
        extra = _one_of(which, extra, extra_2, extra_3)
    w = Weight(
        codes, scale, extra, N, own.K, own.code_expert_stride, own.code_row_stride, own.code_column_stride,
        own.scale_expert_stride, own.scale_row_stride, N if C.bits < 8 else own.scale_group_stride,
        own.global_scale_stride, own.base_pair, own.low_nibbles,
    )  # fmt: skip

    first_step = tl.program_id(1) * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(w.K, BK))
    m, first_n = row_tile.to(tl.int64) * BM + tl.arange(0, BM), column_tile.to(tl.int64) * BN
    n, live, expert = first_n + tl.arange(0, BN), m < M, tl.zeros((), tl.int64)
    result = tile_result(
        x, x_scale, x_sums, x_scale_stride, m, live, w, bias, expert, n, first_n, first_step, end_step, C, S, BK, STAGES
    )
    y_rows = m * tl.num_programs(1) + tl.program_id(1) if S.partial else m
    pointers = y + y_rows[None, :] * (SIZES.first + SIZES.second + SIZES.third) + skipped + n[:, None]
    tl.store(pointers, result.to(y.dtype.element_ty), (n < N)[:, None] & live[None, :])
