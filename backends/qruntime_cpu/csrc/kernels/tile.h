// Many rows times a staged chunk of weights. These kernels serve every format, since staging has unpacked it.
#pragma once

#include "kernels/sums.h"

namespace qruntime::ISA {

constexpr int kTileRows = 6;
constexpr int64_t kChunkWords = kTileColumns > 16 ? 128 : 256;
constexpr int64_t kShortestRun = 16;

// Words that the loops take at a turn. Wide tiles gain nothing from unrolling, and compilers then spill their sums.
constexpr int kTurnWords = kTileVectors > 2 ? 1 : 4;
constexpr int kTurnPrefetches = ceil_div(kTurnWords * kTileColumns, 32);

// Part of kTileColumns rows of a weight, small enough for the first-level cache.
struct Chunk {
  Words weights[kChunkWords][kTileVectors];  // For float arithmetic, floats with their scales applied.
  Scales<kTileVectors> scales[kChunkWords * 4 / kShortestRun];  // For each run.
  int64_t column, count;                                        // Along K. The count is padded to kShortestRun.
};

// totals[Rows][stride] += x * chunk^T
template <int Rows>
NOINLINE void float_tile(const Chunk& chunk, const uint8_t* const* rows, Floats* totals, int64_t stride,
                         Prefetcher& shared_prefetcher) {
  const float* x[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const float*>(rows[r]) + chunk.column;
  Prefetcher prefetch = shared_prefetcher;
  Floats sums[Rows][kTileVectors] = {};
  for (int64_t k = 0, count = chunk.count; k < count; k += kTurnWords) {
    prefetch();
    UNROLL
    for (int i = 0; i < kTurnWords; ++i) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(x[r][k + i]);
        UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = fma((Floats)chunk.weights[k + i][v], value, sums[r][v]);
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < kTileVectors; ++v) totals[r * stride + v] += sums[r][v];
  }
  shared_prefetcher = prefetch;
}

template <Arithmetic How, int Rows>
NOINLINE void integer_tile(const Plan& plan, const Chunk& chunk, const uint8_t* const* rows, Floats* totals,
                           int64_t stride, Prefetcher& shared_prefetcher) {
  constexpr int64_t kColumnBytes = 4 / word_columns(How);
  const bool asymmetric = plan.weight.offset != DType::kNone;
  const int64_t run_bytes = plan.run * kColumnBytes, last = (chunk.column + chunk.count) * kColumnBytes;
  const uint8_t* x[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = rows[r];
  const int64_t next_tile = Rows * plan.row_bytes;
  Prefetcher prefetch = shared_prefetcher;
  const Words* weights = chunk.weights[0];
  const Scales<kTileVectors>* scales = chunk.scales;
  int64_t runs = plan.runs_offset + (chunk.column >> __builtin_ctzll(plan.run)) * sizeof(Run);

  for (int64_t offset = chunk.column * kColumnBytes; offset < last; runs += sizeof(Run)) {
    const int64_t end = min(offset + run_bytes, last);
    RunSums<How, Rows, kTileVectors> sums(x, runs);
    UNROLL
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(x[r] + offset + next_tile);
    do {
      UNROLL
      for (int i = 0; i < kTurnPrefetches; ++i) prefetch();
      UNROLL
      for (int i = 0; i < kTurnWords; ++i, weights += kTileVectors) sums.add(weights, offset + 4 * i);
    } while ((offset += 4 * kTurnWords) < end);
    sums.add_to(totals, stride, *scales++, asymmetric);
  }
  shared_prefetcher = prefetch;
}

// How often the tiles will prefetch while `rows` of x pass over the whole depth of one tile's weights.
inline int64_t prefetches_per_tile(const Plan& plan, int64_t rows) {
  const int64_t turns = ceil_div(plan.weight.columns, word_columns(plan.arithmetic) * kTurnWords);
  return ceil_div(rows, kTileRows) * turns * (plan.arithmetic == Arithmetic::kFloat ? 1 : kTurnPrefetches);
}

inline void multiply_chunk(const Plan& plan, const Chunk& chunk, const uint8_t* const* x, int64_t rows, Floats* totals,
                           int64_t stride, Prefetcher& prefetch) {
  for_even_pieces(rows, kTileRows, [&](int row, int count) {
    with_constant<6, 5, 4, 3, 2, 1>(count, [&](auto known) {
      constexpr int kRows = known;
      Floats* to = totals + row * stride;
      if (plan.arithmetic == Arithmetic::kFloat) return float_tile<kRows>(chunk, x + row, to, stride, prefetch);
      const auto multiply = [&](auto how) { integer_tile<how, kRows>(plan, chunk, x + row, to, stride, prefetch); };
      if constexpr (kHasDot) {
        with_constant<Arithmetic::kDot>(plan.arithmetic, multiply);
      } else {
        with_constant<Arithmetic::kShort, Arithmetic::kWide, Arithmetic::kDot>(plan.arithmetic, multiply);
      }
    });
  });
}

}  // namespace qruntime::ISA
