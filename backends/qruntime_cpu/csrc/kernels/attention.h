// Attention over the pages of a KV cache, with a running softmax, so that only one page's scores exist at a time.
#pragma once

#include <limits>

#include "kernels/activations.h"
#include "kernels/rounding.h"
#include "kernels/tile.h"

namespace qruntime::ISA {

constexpr int kScoreVectors = kPagePositions / kLanes;
// The greatest score of a query that has seen nothing. It is finite, so that differences from it are never NaN.
constexpr float kNoScore = -1e30f;

// Rows of floats times part of a page: out[r][column...] = (or +=) sum over k of rows[r][k] * matrix[k][column...].
struct PageMatmul {
  const float* const* rows;
  const uint8_t* matrix;
  int64_t stride;  // Of the matrix, in bytes.
  int64_t begin, end;
  float* const* out;
  bool adds;
};

template <DType Type, int Rows, int Vectors>
NOINLINE void multiply_cached(const PageMatmul& matmul, int64_t column, Prefetcher& shared_prefetcher) {
  constexpr int kPrefetches = ceil_div(Vectors * kLanes * size_of(Type), kLineBytes);
  const int64_t stride = matmul.stride, end = matmul.end;
  const uint8_t* matrix = matmul.matrix + matmul.begin * stride + column * size_of(Type);
  Prefetcher prefetch = shared_prefetcher;
  const float* x[Rows];
  Floats sums[Rows][Vectors];
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    x[r] = matmul.rows[r];
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = matmul.adds ? load<Floats>(matmul.out[r] + column + v * kLanes) : Floats{};
    }
  }
  for (int64_t k = matmul.begin; k < end; ++k, matrix += stride) {
    UNROLL
    for (int i = 0; i < kPrefetches; ++i) prefetch();
    Floats values[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) values[v] = load_as_floats<Type>(matrix + v * kLanes * size_of(Type));
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(x[r][k]);
      UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(values[v], factor, sums[r][v]);
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) store(matmul.out[r] + column + v * kLanes, sums[r][v]);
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

// One query's running softmax. Its weights are relative to the greatest score so far.
struct Softmax {
  Floats total = {};
  float greatest = kNoScore;

  // Turns a page's scores into weights, and rescales the query's sums if the greatest score has changed.
  INLINE void weigh(const Query& query, const PageContext& page, int64_t width, float* row) {
    const int32_t begin = std::clamp<int64_t>(query.begin - page.position, 0, kPagePositions);
    const int32_t end = std::clamp<int64_t>(query.end - page.position, 0, kPagePositions);
    const bool sees_all = begin == 0 && end == kPagePositions && !page.visible;
    Floats scores[kScoreVectors], top = splat(kNoScore);
    Ints seen[kScoreVectors];
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      scores[v] = load<Floats>(row + v * kLanes) * page.key_scales[v];
      if (query.bias && v * kLanes < end) {
        scores[v] = fma(load_some(query.bias + page.position + v * kLanes, end - v * kLanes), splat(kLog2E), scores[v]);
      }
      if (!sees_all) {
        const Ints place = lane_numbers() + v * kLanes;
        seen[v] = (place >= begin) & (place < end) & (page.visible ? page.visible[v] : ~Ints{});
        scores[v] = seen[v] ? scores[v] : splat(-std::numeric_limits<float>::infinity());
      }
      top = max(top, scores[v]);
    }
    if (const float page_greatest = fold(top, kMax); page_greatest > greatest) {
      const Floats factor = exp2(splat(greatest - page_greatest));
      for (int64_t i = 0; i < width; i += kLanes) store(query.partial + i, load<Floats>(query.partial + i) * factor);
      total *= factor, greatest = page_greatest;
    }
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      Floats weights = exp2(scores[v] - greatest);
      total += weights;
      if (page.value_scales) weights *= load<Floats>(page.value_scales + v * kLanes);
      store(row + v * kLanes, sees_all ? weights : (Floats)((Ints)weights & seen[v]));
    }
  }
};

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
  const PageLayout& layout = cache.layout;
  const int64_t width = layout.value_width(), bytes = layout.bytes();
  const int64_t turns =
      ceil_div(count, kTileRows) * layout.scales_offset() / min(kLineBytes, kTileColumns * size_of(Type));
  const Seen all(queries, count);
  Softmax softmax[kQueryRows];
  alignas(kLineBytes) float scores[kTileRows][kPagePositions] = {};
  const float* values[kQueryRows];
  float *partials[kQueryRows], *score_rows[kTileRows];
  for (int i = 0; i < kTileRows; ++i) score_rows[i] = scores[i];
  for (int i = 0; i < count; ++i) {
    values[i] = queries[i].values, partials[i] = queries[i].partial;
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
      multiply_cached<Type>({values + row, page, kPagePositions * size_of(Type), 0, layout.key_dim, score_rows, false},
                            rows, round_up(to, kHeadPadding), prefetch);
      for (int r = 0; r < rows; ++r) softmax[row + r].weigh(queries[row + r], context, width, scores[r]);
      multiply_cached<Type>(
          {score_rows, page + layout.values_offset(), width * size_of(Type), from, to, partials + row, true}, rows,
          width, prefetch);
    });
  }
  for (int i = 0; i < count; ++i) {
    partials[i][width] = softmax[i].greatest, partials[i][width + 1] = fold(softmax[i].total, kAdd);
  }
}

template <class Function>
INLINE void with_cache_type(DType type, Function function) {
  with_constant<DType::kFloat16, DType::kFloat32, DType::kInt8>(type, function);
}

inline void attend(const Query* queries, int count, float scale, const HeadCache& cache, const uint8_t* mask) {
  with_cache_type(cache.layout.type, [&](auto type) { attend_as<type>(queries, count, scale, cache, mask); });
}

// 2^(score - greatest). It is exactly 1 for the greatest, so that merging with an empty result changes no bit.
INLINE float weight_of(float score, float greatest) { return score == greatest ? 1 : exp2(splat(score - greatest))[0]; }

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

// For fp16 it is 1, or the power of two that brings a head into the range where fp16 has all its bits.
template <DType Type>
INLINE float head_scale(const float* values, int64_t count) {
  const float largest = absmax(values, count);
  if (Type == DType::kInt8) return largest / 127;
  const int exponent = largest == 0 ? 0 : max((load<int32_t>(&largest) >> 23) - 126, -100);
  return ((Floats)splat_word((exponent - std::clamp(exponent, -4, 15) + 127) << 23))[0];
}

inline void store_position(const float* key, const float* value, const HeadCache& cache, int64_t position) {
  const PageLayout& layout = cache.layout;
  const int64_t slot = position % kPagePositions;
  uint8_t* page = cache.page_of(position);
  with_cache_type(layout.type, [&](auto type) {
    constexpr int64_t kSize = size_of(type);
    // Calls write(column, vector) for a head, once its scale is stored at `index`.
    const auto scaled = [&](const float* head, int64_t count, int64_t index, auto write) {
      const float scale = type == DType::kFloat32 ? 1 : head_scale<type>(head, count);
      if (type != DType::kFloat32) store(page + layout.scales_offset() + index * sizeof(float), scale);
      for (int64_t i = 0; i < round_up(count, kHeadPadding); i += kLanes) {
        const Floats values = i < count ? load_some(head + i, count - i) : Floats{};
        write(i, scale == 1 ? values : values / divisor(scale));
      }
    };
    uint8_t* value_row = page + layout.values_offset() + slot * layout.value_width() * kSize;
    scaled(value, layout.value_dim, kPagePositions + slot,
           [&](int64_t i, Floats values) { store_floats_as<type>(value_row + i * kSize, values); });
    scaled(key, layout.key_dim, slot, [&](int64_t i, Floats values) {
      uint8_t narrow[sizeof(Floats)];
      store_floats_as<type>(narrow, values);
      UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(page + ((i + lane) * kPagePositions + slot) * kSize, narrow + lane * kSize, kSize);
      }
    });
  });
}

}  // namespace qruntime::ISA
