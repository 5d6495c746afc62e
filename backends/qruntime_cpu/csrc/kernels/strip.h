// One strip of a product, from prepared inputs to finished outputs.
#pragma once

#include "kernels/direct_rows.h"
#include "kernels/stage.h"

namespace qruntime::ISA {

// Applies the global scale and the bias to finished sums, and rounds them to the output's dtype.
class OutputWriter {
 public:
  explicit OutputWriter(const Strip& strip) : strip_(strip), row_bytes_(strip.out_stride * size_of(strip.out_type)) {
    const Encoding& e = strip.plan->weight;
    const int64_t first = strip.first_column;
    out_ = strip.out + first * size_of(strip.out_type);
    const uint8_t* global_scale = strip.matrix.global_scale;
    for (int64_t v = 0; global_scale && v * kLanes < strip.columns; ++v) {
      const int64_t column = first + v * kLanes;
      factor_[v] = e.row_global_scale ? load_some(global_scale + column * sizeof(float), e.rows - column)
                                      : splat(load<float>(global_scale));
    }
    if (strip.bias)
      widen(strip.bias.from(first).memory, strip.bias.type, reinterpret_cast<float*>(bias_), strip.columns);
  }

  NOINLINE void write(const Floats* totals, int64_t first, int64_t count) const {
    const int64_t columns = strip_.columns;
    const bool is_scaled = strip_.matrix.global_scale, has_bias = bool(strip_.bias);
    with_float_type(strip_.out_type, [&](auto type) {
      for (int64_t row = first; row < first + count; ++row) {
        uint8_t* to = out_ + row * row_bytes_;
        for (int64_t v = 0; v * kLanes < columns; ++v) {
          Floats y = totals[row * kStripVectors + v];
          if (is_scaled) y *= factor_[v];
          if (has_bias) y += bias_[v];
          store_some<type>(to + v * kLanes * size_of(type), y, columns - v * kLanes);
        }
      }
    });
  }

 private:
  const Strip& strip_;
  const int64_t row_bytes_;
  uint8_t* out_;
  Floats factor_[kStripVectors], bias_[kStripVectors] = {};
};

// A slice of x stays in the second-level cache while every tile of the strip passes over it. A few rows' totals are
// cleared just before their first tile and written just after their last, while they are in the first-level cache.
NOINLINE inline void multiply_staged(const Strip& strip, const OutputWriter& writer, Floats* totals) {
  const Plan& plan = *strip.plan;
  const Encoding& e = plan.weight;
  const int64_t tiles = ceil_div(strip.columns, kTileColumns), step = kChunkWords * word_columns(plan.arithmetic);
  const int64_t tile_bytes = kTileColumns * e.row_bytes();
  const int64_t while_staging = e.in_panels ? 0 : tile_bytes / kStagedPerPrefetch;
  Prefetcher prefetch(strip.next_codes, e.transposed ? 0 : tile_bytes,
                      prefetches_per_tile(plan, strip.rows) + while_staging);
  Chunk chunk;
  for (int64_t k = 0; k < e.columns; k += step) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const bool is_first = k == 0 && tile == 0, is_last = k + step >= e.columns && tile + 1 == tiles;
      stage(plan, strip.matrix, strip.first_column + tile * kTileColumns, k, chunk, prefetch);
      const auto before = [&](int row, int count) {
        for (int i = 0; is_first && i < count * kStripVectors; ++i) totals[row * kStripVectors + i] = pinned(Floats{});
      };
      const auto after = [&](int row, int count) {
        if (is_last) writer.write(totals, row, count);
      };
      multiply_chunk(plan, chunk, strip.x, strip.rows, totals + tile * kTileVectors, kStripVectors, prefetch, before,
                     after);
    }
  }
}

inline void multiply_strip(const Strip& strip) {
  Floats totals[kStripRows * kStripVectors];
  const OutputWriter writer(strip);
  if (!strip.direct) return multiply_staged(strip, writer, totals);
  std::memset(totals, 0, strip.rows * kStripColumns * sizeof(float));
  strip.plan->weight.in_panels ? multiply_panels_directly(strip, totals) : multiply_rows_directly(strip, totals);
  writer.write(totals, 0, strip.rows);
}

}  // namespace qruntime::ISA
