// Many rows times a staged chunk of weights. These kernels serve every format, since staging has unpacked it.
#pragma once

#include "kernels/sums.h"

namespace qruntime::ISA {

constexpr int kTileRows = 6;
constexpr int64_t kChunkWords = kTileColumns > 16 ? 128 : 256;
constexpr int64_t kShortestRun = 16;

// Whether 8-bit codes lie in their panels just as the multipliers take them.
constexpr bool kReadsBytesInPlace = kHasDot && kX86;

// Words that a loop takes at a turn. Wide tiles need little unrolling, and with more, compilers spill their sums.
constexpr int turn_words(Arithmetic how) { return kTileVectors == 2 ? 4 : how == Arithmetic::kFloat ? 2 : 1; }
// With these, two tiles of x can prefetch as many 8-bit weights as they use.
constexpr int turn_prefetches(Arithmetic how) {
  return ceil_div(turn_words(how) * word_columns(how) * kTileColumns, 2 * kLineBytes);
}

// Part of kTileColumns rows of a weight, small enough for the first-level cache.
struct Chunk {
  Words weights[kChunkWords][kTileVectors];  // For float arithmetic, floats with their scales applied.
  Scales<kTileVectors> scales[kChunkWords * 4 / kShortestRun];  // For each run.
  int64_t column, count;                                        // Along K. The count is padded to kShortestRun.
};

// Some columns of a chunk, and where they are in the rows of x.
struct ChunkPart {
  const Words* weights;
  const Scales<kTileVectors>* scales;
  int64_t column, count;
  int64_t panel_stride = 0;  // In vectors, if the weights are bytes that are read from their panels in place.
};

// The rows of x for one tile, and where their sums go.
struct TileRows {
  const uint8_t* const* x;
  const uint8_t* const* next_x;  // A chunk uses too little of each row for the processor's own prefetching.
  Floats* totals;                // [rows][stride]
  int64_t stride;

  INLINE TileRows(const uint8_t* const* all, int64_t rows, int first, int count, Floats* sums, int64_t sums_stride)
      : x(all + first), next_x(all + min<int64_t>(first + count, rows - count)), totals(sums), stride(sums_stride) {}

  template <int Rows>
  INLINE void prefetch_next(int64_t offset) const {
    UNROLL
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(next_x[r] + offset);
  }
};

// A word is one fp32 value, or with `InBf16` two columns' values.
template <bool InBf16>
INLINE Floats multiply_add_floats(Floats sum, Words weights, Words x) {
#if QRUNTIME_BF16
  if (InBf16) return dot_bf16(sum, weights, x);
#endif
  return fma((Floats)weights, (Floats)x, sum);
}

// totals += x * chunk^T. The values begin `start` bytes into each row of x.
template <int Rows, bool InBf16 = false>
NOINLINE void float_tile(const ChunkPart& chunk, const TileRows& rows, Prefetcher& shared_prefetcher,
                         int64_t start = 0) {
  constexpr int kTurnWords = turn_words(Arithmetic::kFloat), kColumnBytes = InBf16 ? 2 : 4;
  static_assert(turn_prefetches(Arithmetic::kFloat) == 1);
  start += chunk.column * kColumnBytes;
  const uint8_t* x[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = rows.x[r] + start;
  Prefetcher prefetch = shared_prefetcher;
  Floats sums[Rows][kTileVectors] = {};
  for (int64_t k = 0, words = chunk.count * kColumnBytes / 4; k < words; k += kTurnWords) {
    prefetch();
    if (4 * k % kLineBytes == 0) rows.prefetch_next<Rows>(start + 4 * k);
    UNROLL
    for (int i = 0; i < kTurnWords; ++i) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words word =
            InBf16 ? splat_word(load<uint32_t>(x[r] + 4 * (k + i))) : (Words)splat(load<float>(x[r] + 4 * (k + i)));
        UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sums[r][v] = multiply_add_floats<InBf16>(sums[r][v], chunk.weights[(k + i) * kTileVectors + v], word);
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < kTileVectors; ++v) rows.totals[r * rows.stride + v] += sums[r][v];
  }
  shared_prefetcher = prefetch;
}

// Where a prepared row has the `Run` with which the chunk begins.
INLINE int64_t first_run_offset(const Plan& plan, const ChunkPart& chunk) {
  return plan.runs_offset + (chunk.column >> __builtin_ctzll(plan.run)) * sizeof(Run);
}

// Ends one row's run on a matrix unit with the very steps of `integer_tile`, so that both give the same bits.
template <bool HasStart = true>
INLINE void finish_run(const uint8_t* const* row, int64_t runs, const Words* products,
                       const Scales<kTileVectors>& scales, bool asymmetric, Floats* totals) {
  RunSums<Arithmetic::kDot, 1, kTileVectors> sums(row, runs, HasStart);
  sums.add_sums(products);
  sums.add_to(totals, 0, scales, asymmetric);
}

template <Arithmetic How, int Rows, bool InPanels = false>
NOINLINE void integer_tile(const Plan& plan, const ChunkPart& chunk, const TileRows& rows,
                           Prefetcher& shared_prefetcher) {
  constexpr int kColumnBytes = 4 / word_columns(How), kTurnWords = turn_words(How), kPrefetches = turn_prefetches(How);
  const bool asymmetric = plan.weight.offset != DType::kNone;
  const int64_t run_bytes = plan.run * kColumnBytes, last = (chunk.column + chunk.count) * kColumnBytes;
  const uint8_t* x[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = rows.x[r];
  Prefetcher prefetch = shared_prefetcher;
  const Words* weights = chunk.weights;
  const int64_t panel_stride = chunk.panel_stride;
  const Scales<kTileVectors>* scales = chunk.scales;
  int64_t runs = first_run_offset(plan, chunk);

  for (int64_t offset = chunk.column * kColumnBytes; offset < last; runs += sizeof(Run)) {
    const int64_t end = min(offset + run_bytes, last);
    RunSums<How, Rows, kTileVectors> sums(x, runs);
    do {
      if (offset % kLineBytes == 0) rows.prefetch_next<Rows>(offset);
      UNROLL
      for (int i = 0; i < kPrefetches; ++i) prefetch();
      UNROLL
      for (int i = 0; i < kTurnWords; ++i, weights += InPanels ? kPanelVectors : kTileVectors) {
        Words own[kTileVectors];
        UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          own[v] = load<Words>(weights + (InPanels ? v / kPanelVectors * panel_stride + v % kPanelVectors : v));
        sums.add(own, offset + 4 * i);
      }
    } while ((offset += 4 * kTurnWords) < end);
    sums.add_to(rows.totals, rows.stride, *scales++, asymmetric);
  }
  shared_prefetcher = prefetch;
}

inline void multiply_tile(const Plan& plan, const ChunkPart& chunk, const TileRows& tile, int count,
                          Prefetcher& prefetch) {
  with_constant<6, 5, 4, 3, 2, 1>(count, [&](auto known) {
    constexpr int kRows = known;
    if (plan.arithmetic == Arithmetic::kFloat) return float_tile<kRows>(chunk, tile, prefetch);
    const auto multiply = [&](auto how) { integer_tile<how, kRows>(plan, chunk, tile, prefetch); };
    if constexpr (kReadsBytesInPlace) {
      if (chunk.panel_stride) return integer_tile<Arithmetic::kDot, kRows, true>(plan, chunk, tile, prefetch);
    }
    if constexpr (kHasDot) {
      with_constant<Arithmetic::kDot>(plan.arithmetic, multiply);
    } else {
      with_constant<Arithmetic::kShort, Arithmetic::kWide, Arithmetic::kDot>(plan.arithmetic, multiply);
    }
  });
}

}  // namespace qruntime::ISA
