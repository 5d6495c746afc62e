// Attention over tiles of cached keys and values, with a running softmax, so that scores never leave the tile.
#pragma once

#include <limits>

#include "kernels/activations.h"
#include "kernels/rounding.h"
#include "kernels/tile.h"

namespace qruntime::ISA {

constexpr int kScoreVectors = kTilePositions / kLanes;
// The greatest score of a query that has seen nothing. It is finite, so that differences from it are never NaN.
constexpr float kNoScore = -1e30f;

// 2^x for x up to 127. Results below 2^-126 are zero.
INLINE Floats exp2(Floats x) {
  // Interpolates 2^r at the Chebyshev points of [-1/2, 1/2], with a relative error of 1e-7.
  constexpr float kFit[] = {1.33908633e-3f, 9.67603192e-3f, 5.55035711e-2f, 0.240221075f, 0.693147188f, 1.00000008f};
  const Floats bounded = max(x, splat(-127));
  const Ints n = round_to_ints(bounded);
  return polynomial(bounded - to_floats(n), kFit) * (Floats)(((Words)n + 127) << 23);
}

// Rows of floats times part of a tile: out[r][column...] = (or +=) sum over k of rows[r][k] * matrix[k][column...].
struct TileProduct {
  const float* const* rows;
  const uint8_t* matrix;
  int64_t stride;  // Of the matrix, in bytes.
  int64_t begin, end;
  float* const* out;
  bool adds;
};

template <DType Type, int Rows, int Vectors>
NOINLINE void multiply_cached(const TileProduct& product, int64_t column, Prefetcher& shared_prefetcher) {
  constexpr int kPrefetches = ceil_div(Vectors * kLanes * size_of(Type), kLineBytes);
  const int64_t stride = product.stride, end = product.end;
  const uint8_t* matrix = product.matrix + product.begin * stride + column * size_of(Type);
  Prefetcher prefetch = shared_prefetcher;
  const float* x[Rows];
  Floats sums[Rows][Vectors];
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    x[r] = product.rows[r];
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = product.adds ? load<Floats>(product.out[r] + column + v * kLanes) : Floats{};
    }
  }
  for (int64_t k = product.begin; k < end; ++k, matrix += stride) {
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
    for (int v = 0; v < Vectors; ++v) store(product.out[r] + column + v * kLanes, sums[r][v]);
  }
  shared_prefetcher = prefetch;
}

// `columns` is a multiple of kHeadPadding.
template <DType Type>
NOINLINE void multiply_cached(const TileProduct& product, int rows, int64_t columns, Prefetcher& prefetch) {
  with_constant<6, 3, 4, 2, 1, 5>(rows, [&](auto count) {
    int64_t column = 0;
    for (; column + kTileColumns <= columns; column += kTileColumns) {
      multiply_cached<Type, count, kTileVectors>(product, column, prefetch);
    }
    if constexpr (kTileColumns > kHeadPadding) {
      if (column + 2 * kLanes <= columns)
        multiply_cached<Type, count, 2>(product, column, prefetch), column += 2 * kLanes;
      if (column < columns) multiply_cached<Type, count, 1>(product, column, prefetch);
    }
  });
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// What a tile adds to its products.
struct TileContext {
  int64_t position;     // Of its first key.
  const float* scales;  // An int8 tile's: the keys', and then the values'.
  const Ints* visible;  // Null if no position is padding.
};

// One query's running softmax. Its weights are relative to the greatest score so far.
struct Softmax {
  Floats total = {};
  float greatest = kNoScore;

  // Turns a tile's scores into weights, and rescales the query's sums if the greatest score has changed.
  INLINE void weigh(const Query& query, const TileContext& tile, int64_t width, float* row) {
    const int32_t begin = max<int64_t>(query.begin - tile.position, 0);
    const int32_t end = std::clamp<int64_t>(query.end - tile.position, 0, kTilePositions);
    const bool sees_all = begin == 0 && end == kTilePositions && !tile.visible;
    Floats scores[kScoreVectors], top = splat(kNoScore);
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      scores[v] = load<Floats>(row + v * kLanes);
      if (tile.scales) scores[v] *= load<Floats>(tile.scales + v * kLanes);
      if (query.bias && v * kLanes < end) {
        scores[v] = fma(load_some(query.bias + tile.position + v * kLanes, end - v * kLanes), splat(kLog2E), scores[v]);
      }
      if (!sees_all) {
        const Ints place = lane_numbers() + v * kLanes, seen = (place >= begin) & (place < end);
        scores[v] =
            (tile.visible ? seen & tile.visible[v] : seen) ? scores[v] : splat(-std::numeric_limits<float>::infinity());
      }
      top = max(top, scores[v]);
    }
    if (const float tile_greatest = fold(top, kMax); tile_greatest > greatest) {
      const Floats factor = exp2(splat(greatest - tile_greatest));
      for (int64_t i = 0; i < width; i += kLanes) store(query.partial + i, load<Floats>(query.partial + i) * factor);
      total *= factor, greatest = tile_greatest;
    }
    UNROLL
    for (int v = 0; v < kScoreVectors; ++v) {
      const Floats weights = exp2(scores[v] - greatest);
      total += weights;
      store(row + v * kLanes,
            tile.scales ? weights * load<Floats>(tile.scales + kTilePositions + v * kLanes) : weights);
    }
  }
};

// Says how many of a tile's first `count` positions are not padding.
INLINE int find_visible(const uint8_t* mask, int64_t count, Ints* visible) {
  Ints found = {};
  for (int v = 0; v < kScoreVectors; ++v) {
    visible[v] = v * kLanes < count ? load_some<DType::kUInt8>(mask + v * kLanes, count - v * kLanes) != 0 : Ints{};
    found -= visible[v];
  }
  return fold(found, kAdd);
}

// Queries come in the order of their positions, so their ranges only move forward.
template <DType Type>
void attend_as(const Query* queries, int count, const TileLayout& layout, const uint8_t* tiles, const uint8_t* mask) {
  const int64_t width = layout.padded_size(), bytes = layout.bytes(), end = queries[count - 1].end;
  const int64_t first = queries[0].begin / kTilePositions * kTilePositions;
  const int64_t turns = ceil_div(count, kTileRows) * 2 * width * kTilePositions * size_of(Type) /
                        min(kLineBytes, kTileColumns * size_of(Type));
  Softmax softmax[kQueryRows];
  alignas(kLineBytes) float scores[kTileRows][kTilePositions];
  const float* values[kQueryRows];
  float *partials[kQueryRows], *score_rows[kTileRows];
  for (int i = 0; i < kTileRows; ++i) score_rows[i] = scores[i];
  for (int i = 0; i < count; ++i) {
    values[i] = queries[i].values, partials[i] = queries[i].partial;
    for (int64_t j = 0; j < width; j += kLanes) store(partials[i] + j, Floats{});
  }

  for (int64_t position = first; position < end; position += kTilePositions) {
    const uint8_t* tile = tiles + position / kTilePositions * bytes;
    Ints visible[kScoreVectors];
    const int seen = mask ? find_visible(mask + position, end - position, visible) : kTilePositions;
    if (!seen) continue;
    const TileContext context = {
        position, Type == DType::kInt8 ? reinterpret_cast<const float*>(tile + layout.scales_offset()) : nullptr,
        seen < kTilePositions ? visible : nullptr};
    Prefetcher prefetch(tile + (count > kTileRows ? bytes : 2 * kStreamBytesAhead), bytes, turns);
    for_even_pieces(count, kTileRows, [&](int row, int rows) {
      // Positions past these may never have been written, and zero times what they hold could be NaN.
      const int64_t from = max<int64_t>(queries[row].begin - position, 0);
      const int64_t to = min(queries[row + rows - 1].end - position, kTilePositions);
      if (from >= to) return;
      multiply_cached<Type>(
          {values + row, tile, kTilePositions * size_of(Type), 0, layout.head_size, score_rows, false}, rows,
          round_up(to, kHeadPadding), prefetch);
      for (int r = 0; r < rows; ++r) softmax[row + r].weigh(queries[row + r], context, width, scores[r]);
      multiply_cached<Type>(
          {score_rows, tile + layout.values_offset(), width * size_of(Type), from, to, partials + row, true}, rows,
          width, prefetch);
    });
  }
  for (int i = 0; i < count; ++i) {
    partials[i][width] = softmax[i].greatest, partials[i][width + 1] = fold(softmax[i].total, kAdd);
  }
}

template <class Function>
INLINE void with_cache_type(DType type, Function function) {
  with_constant<DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kInt8>(type, function);
}

inline void attend(const Query* queries, int count, const TileLayout& layout, const uint8_t* tiles,
                   const uint8_t* mask) {
  with_cache_type(layout.type, [&](auto type) { attend_as<type>(queries, count, layout, tiles, mask); });
}

inline void merge_spans(const float* partials, int64_t heads, int64_t spans, int64_t head_size, Values sinks,
                        float* out) {
  const TileLayout layout = {DType::kFloat32, head_size};
  const int64_t width = layout.padded_size(), stride = layout.partial_size();
  for (int64_t head = 0; head < heads; ++head, partials += spans * stride, out += head_size) {
    const float sink = sinks ? value_at(sinks.memory, sinks.type, head) * kLog2E : kNoScore;
    float greatest = sink;
    for (int64_t span = 0; span < spans; ++span) greatest = max(greatest, partials[span * stride + width]);
    const auto weight = [&](float score) { return score == greatest ? 1 : exp2(splat(score - greatest))[0]; };
    float total = sinks ? weight(sink) : 0, weights[kMostSpans];
    for (int64_t span = 0; span < spans; ++span) {
      weights[span] = weight(partials[span * stride + width]);
      total += weights[span] * partials[span * stride + width + 1];
    }
    const float share = total == 0 ? 0 : 1 / total;  // A token that sees only padding gets zeros.
    for (int64_t i = 0; i < head_size; i += kLanes) {
      Floats sum = {};
      for (int64_t span = 0; span < spans; ++span) {
        sum = fma(load<Floats>(partials + span * stride + i), splat(weights[span]), sum);
      }
      store_some(out + i, sum * share, head_size - i);
    }
  }
}

inline void store_position(const float* key, const float* value, const TileLayout& layout, uint8_t* tiles,
                           int64_t position) {
  const int64_t size = layout.head_size, slot = position % kTilePositions;
  uint8_t* tile = tiles + position / kTilePositions * layout.bytes();
  with_cache_type(layout.type, [&](auto type) {
    constexpr int64_t kSize = size_of(type);
    const auto step_for = [&](const float* values, int64_t index) {
      const float scale = absmax(values, size) / 127;
      store(tile + layout.scales_offset() + index * sizeof(float), scale);
      return divisor(scale);
    };
    constexpr bool kScaled = type == DType::kInt8;
    const Floats key_step = kScaled ? step_for(key, slot) : Floats{};
    const Floats value_step = kScaled ? step_for(value, kTilePositions + slot) : Floats{};
    uint8_t* value_row = tile + layout.values_offset() + slot * layout.padded_size() * kSize;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats keys = load_some(key + i, size - i), values = load_some(value + i, size - i);
      store_floats_as<type>(value_row + i * kSize, kScaled ? values / value_step : values);
      uint8_t narrow[sizeof(Floats)];
      store_floats_as<type>(narrow, kScaled ? keys / key_step : keys);
      UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {  // The padding has room for a whole vector.
        std::memcpy(tile + ((i + lane) * kTilePositions + slot) * kSize, narrow + lane * kSize, kSize);
      }
    }
  });
}

}  // namespace qruntime::ISA
