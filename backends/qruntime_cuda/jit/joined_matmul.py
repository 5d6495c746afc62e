"""Up to three matrices of one format that multiply the same x, such as those of q, k and v, in one launch."""

import triton
import triton.language as tl

from qruntime_cuda.jit.matmul import tile_position, tile_result
from qruntime_cuda.specs import Weight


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
    N, skipped = tl.full((), SIZES.first, tl.int32), tl.zeros((), tl.int32)
    if column_tile >= FIRST_TILES:
        column_tile -= FIRST_TILES
        N, skipped, codes, scale = tl.full((), SIZES.second, tl.int32), skipped + SIZES.first, codes_2, scale_2
        if bias_2 is not None:
            bias = bias_2
        if extra_2 is not None:
            extra = extra_2
        if codes_3 is not None:  # noqa: SIM102  Only this one is known when it compiles.
            if column_tile >= SECOND_TILES:
                column_tile -= SECOND_TILES
                N, skipped, codes, scale = tl.full((), SIZES.third, tl.int32), skipped + SIZES.second, codes_3, scale_3
                if bias_3 is not None:
                    bias = bias_3
                if extra_3 is not None:
                    extra = extra_3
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
