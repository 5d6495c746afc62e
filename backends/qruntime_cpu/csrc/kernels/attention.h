// Attention over the pages of a KV cache, with a running softmax, so that only one page's scores exist at a time.
#pragma once

#include <limits>

#include "kernels/activations.h"
#include "kernels/kv_pages.h"
#include "kernels/tile.h"

namespace qruntime::ISA {

constexpr int kScoreVectors = kPagePositions / kLanes;
// The greatest score of a query that has seen nothing. It is finite, so that differences from it are never NaN.
constexpr float kNoScore = -1e30f;

// Rows times part of a page: out[r] = out[r] * kept[r] + step[r] * the sum over k of rows[r][k] * matrix[k].
// With int16 pages, an item of a row or of the matrix is a pair of numbers. Other rows are fp32, and have no step.
struct PageMatmul {
  const void* const* rows;
  const float* steps;
  const uint8_t* matrix;
  int64_t stride;  // Of the matrix, in items.
  int64_t begin, end;
  float* const* out;
  const float* kept;  // Null if `out` is only written.
};

constexpr int64_t item_bytes(DType type) { return type == DType::kInt16 ? 4 : size_of(type); }

template <DType Type, int Rows, int Vectors>
NOINLINE void multiply_cached(const PageMatmul& matmul, int64_t column, Prefetcher& shared_prefetcher) {
  constexpr bool kPairs = Type == DType::kInt16;
  constexpr int kVectorBytes = kLanes * item_bytes(Type), kPrefetches = ceil_div(Vectors * kVectorBytes, kLineBytes);
  const int64_t stride = matmul.stride * item_bytes(Type), end = matmul.end;
  const uint8_t* matrix = matmul.matrix + matmul.begin * stride + column * item_bytes(Type);
  Prefetcher prefetch = shared_prefetcher;
  const uint8_t* x[Rows];
  std::conditional_t<kPairs, Words, Floats> sums[Rows][Vectors] = {}, values[Vectors];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = static_cast<const uint8_t*>(matmul.rows[r]);
  for (int64_t k = matmul.begin; k < end; ++k, matrix += stride) {
    UNROLL
    for (int i = 0; i < kPrefetches; ++i) prefetch();
    if constexpr (kPairs) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) values[v] = load<Words>(matrix + v * kVectorBytes);
      UNROLL
      for (int r = 0; r < Rows; ++r)
        multiply_add<Arithmetic::kWide>(sums[r], values, splat_word(load<uint32_t>(x[r] + 4 * k)));
    } else {
      UNROLL
      for (int v = 0; v < Vectors; ++v) values[v] = load_as_floats<Type>(matrix + v * kVectorBytes);
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats factor = splat(load<float>(x[r] + 4 * k));
        UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(values[v], factor, sums[r][v]);
      }
    }
  }
  const float* const kept = matmul.kept;
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    float* const out = matmul.out[r] + column;
    const Floats step = splat(matmul.steps[r]), share = splat(kept ? kept[r] : 0);
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats sum = kPairs ? to_floats((Ints)sums[r][v]) * step : (Floats)sums[r][v];
      store(out + v * kLanes, kept ? fma(load<Floats>(out + v * kLanes), share, sum) : sum);
    }
  }
  shared_prefetcher = prefetch;
}

// `columns` is a multiple of kHeadPadding.
template <DType Type>
NOINLINE void multiply_cached(const PageMatmul& matmul, int rows, int64_t columns, Prefetcher& prefetch) {
  with_constant<6, 3, 4, 2, 1, 5>(rows, [&](auto count) {
    int64_t column = 0;
    for (; column + kTileColumns <= columns; column += kTileColumns) {
      multiply_cached<Type, count, kTileVectors>(matmul, column, prefetch);
    }
    if constexpr (kTileColumns > kHeadPadding) {
      if (column + 2 * kLanes <= columns)
        multiply_cached<Type, count, 2>(matmul, column, prefetch), column += 2 * kLanes;
      if (column < columns) multiply_cached<Type, count, 1>(matmul, column, prefetch);
    }
  });
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// What a page adds to its matmuls.
struct PageContext {
  int64_t position;                  // Of its first key.
  Floats key_scales[kScoreVectors];  // They make the scores powers of two.
  const float* value_scales;         // Null if there are none.
  const Ints* visible;               // Null if the mask hides no position.
};

// 2^(score - greatest). It is exactly 1 for the greatest, so that merging with an empty result changes no bit.
INLINE float weight_of(float score, float greatest) {
  const Floats gap = splat(score - greatest);
  return (gap == 0 ? splat(1) : exp2(gap))[0];
}

// One query's running softmax. Its weights are relative to the greatest score so far.
struct Softmax {
  Floats total = {};
  float greatest = kNoScore;

  // Turns a page's scores into weights. Returns the factor that makes the earlier sums relative to the same score.
  template <bool SeesAll>
  INLINE float weigh(const Query& query, const PageContext& page, float* row) {
    const int32_t begin = std::clamp<int64_t>(query.begin - page.position, 0, kPagePositions);
    const int32_t end = std::clamp<int64_t>(query.end - page.position, 0, kPagePositions);
    Floats scores[kScoreVectors], top = splat(greatest);
    Ints seen[kScoreVectors];
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      scores[v] = load<Floats>(row + v * kLanes) * page.key_scales[v];
      if constexpr (!SeesAll) {
        if (query.bias && v * kLanes < end) {
          const Floats bias = load_some(query.bias + page.position + v * kLanes, end - v * kLanes);
          scores[v] = fma(bias, splat(kLog2E), scores[v]);
        }
        const Ints place = lane_numbers() + v * kLanes;
        seen[v] = (place >= begin) & (place < end) & (page.visible ? page.visible[v] : ~Ints{});
        scores[v] = seen[v] ? scores[v] : splat(-std::numeric_limits<float>::infinity());
      }
      top = max(top, scores[v]);
    }
    const float earlier = std::exchange(greatest, fold(top, kMax)), kept = weight_of(earlier, greatest);
    Floats sum = total * kept;
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      Floats weights = exp2(scores[v] - greatest);
      sum += weights;
      if (page.value_scales) weights *= load<Floats>(page.value_scales + v * kLanes);
      store(row + v * kLanes, SeesAll ? weights : (Floats)((Ints)weights & seen[v]));
    }
    total = sum;
    return kept;
  }
};

// Rounds a page's weights to int16 in place, and returns their step. They add up to about 2^15, so that no sum of
// their products with int16 values overflows.
INLINE float round_weights(float* row) {
  Floats weights[kScoreVectors], sum = {};
  UNROLL
  for (int v = 0; v < kScoreVectors; ++v) sum += weights[v] = load<Floats>(row + v * kLanes);
  const float step = max(fold(sum, kAdd) * (1 / 32767.f), 0x1p-126f), inverse = 1 / step;
  UNROLL
  for (int v = 0; v < kScoreVectors; ++v)
    store_low_shorts(row + v * kLanes / 2, (Words)round_to_ints(weights[v] * inverse));
  return step;
}

// Says how many of a page's first `count` positions the mask shows.
INLINE int find_visible(const uint8_t* mask, int64_t count, Ints* visible) {
  Ints found = {};
  for (int v = 0; v < kScoreVectors; ++v) {
    visible[v] = v * kLanes < count ? load_some<DType::kUInt8>(mask + v * kLanes, count - v * kLanes) != 0 : Ints{};
    found -= visible[v];
  }
  return fold(found, kAdd);
}

// The positions that any of some queries see.
struct Seen {
  int64_t begin = INT64_MAX, end = 0;

  INLINE Seen(const Query* queries, int count) {
    for (const Query* q = queries; q < queries + count; ++q) {
      if (q->begin < q->end) begin = min(begin, q->begin), end = max(end, q->end);
    }
  }
};

// A query's result does not depend on the others: the positions that only they see add exact zeros to its sums.
template <DType Type>
void attend_as(const Query* queries, int count, float scale, const HeadCache& cache, const uint8_t* mask) {
  constexpr int kItemNumbers = item_bytes(Type) / size_of(Type);
  const PageLayout& layout = cache.layout;
  const int64_t width = layout.value_width(), bytes = layout.bytes();
  const int64_t turns =
      ceil_div(count, kTileRows) * layout.scales_offset() / min(kLineBytes, kTileColumns * item_bytes(Type));
  const Seen all(queries, count);
  Softmax softmax[kQueryRows];
  alignas(kLineBytes) float scores[kTileRows][kPagePositions] = {};
  const void *values[kQueryRows], *weight_rows[kTileRows];
  float *partials[kQueryRows], *score_rows[kTileRows];
  float query_steps[kQueryRows], weight_steps[kTileRows] = {}, kept[kTileRows];
  for (int i = 0; i < kTileRows; ++i) weight_rows[i] = score_rows[i] = scores[i];
  for (int i = 0; i < count; ++i) {
    values[i] = queries[i].values, query_steps[i] = queries[i].step, partials[i] = queries[i].partial;
    for (int64_t j = 0; j < width; j += kLanes) store(partials[i] + j, Floats{});
  }

  for (int64_t position = all.begin & -kPagePositions; position < all.end; position += kPagePositions) {
    const uint8_t* page = cache.page_of(position);
    Ints visible[kScoreVectors];
    const int shown = mask ? find_visible(mask + position, all.end - position, visible) : kPagePositions;
    if (!shown) continue;
    const float* scales =
        Type == DType::kFloat32 ? nullptr : reinterpret_cast<const float*>(page + layout.scales_offset());
    PageContext context = {
        position, {}, scales ? scales + kPagePositions : nullptr, shown < kPagePositions ? visible : nullptr};
    for (int v = 0; v < kScoreVectors; ++v) {
      context.key_scales[v] = (scales ? load<Floats>(scales + v * kLanes) : splat(1)) * (scale * kLog2E);
    }
    // A sequence's pages mostly follow each other in memory.
    Prefetcher prefetch(page + (count > kTileRows ? bytes : 2 * kStreamBytesAhead), bytes, turns);
    for_even_pieces(count, kTileRows, [&](int row, int rows) {
      // Positions past these may never have been written, and zero times what they hold could be NaN.
      const Seen some(queries + row, rows);
      const int64_t from = max<int64_t>(some.begin - position, 0), to = min(some.end - position, kPagePositions);
      if (from >= to) return;
      multiply_cached<Type>({values + row, query_steps + row, page, kPagePositions, 0,
                             ceil_div(layout.key_dim, kItemNumbers), score_rows, nullptr},
                            rows, round_up(to, kHeadPadding), prefetch);
      for (int r = 0; r < rows; ++r) {
        const Query& query = queries[row + r];
        const bool sees_all =
            query.begin <= position && query.end >= position + kPagePositions && !context.visible && !query.bias;
        kept[r] = sees_all ? softmax[row + r].weigh<true>(query, context, scores[r])
                           : softmax[row + r].weigh<false>(query, context, scores[r]);
      }
      for (int r = 0; Type == DType::kInt16 && r < rows; ++r) weight_steps[r] = round_weights(scores[r]);
      multiply_cached<Type>({weight_rows, weight_steps, page + layout.values_offset(), width, from / kItemNumbers,
                             ceil_div(to, kItemNumbers), partials + row, kept},
                            rows, width, prefetch);
    });
  }
  for (int i = 0; i < count; ++i) {
    partials[i][width] = softmax[i].greatest, partials[i][width + 1] = fold(softmax[i].total, kAdd);
  }
}

inline void attend(const Query* queries, int count, float scale, const HeadCache& cache, const uint8_t* mask) {
  with_cache_type(cache.layout.type, [&](auto type) { attend_as<type>(queries, count, scale, cache, mask); });
}

inline void merge_partial(float* sum, const float* next, const PageLayout& layout) {
  const int64_t width = layout.value_width();
  const float greatest = max(sum[width], next[width]);
  const float own = weight_of(sum[width], greatest), other = weight_of(next[width], greatest);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(sum + i, fma(load<Floats>(next + i), splat(other), load<Floats>(sum + i) * own));
  }
  sum[width] = greatest, sum[width + 1] = sum[width + 1] * own + next[width + 1] * other;
}

inline void finish_partial(const float* partial, const PageLayout& layout, const float* sink, float* out) {
  const int64_t width = layout.value_width(), count = layout.value_dim;
  const float greatest = sink ? max(partial[width], *sink * kLog2E) : partial[width];
  const float own = weight_of(partial[width], greatest);
  const float total = partial[width + 1] * own + (sink ? weight_of(*sink * kLog2E, greatest) : 0);
  const float share = total == 0 ? 0 : own / total;  // A query that sees nothing gets zeros.
  for (int64_t i = 0; i < count; i += kLanes) store_some(out + i, load<Floats>(partial + i) * share, count - i);
}

}  // namespace qruntime::ISA
