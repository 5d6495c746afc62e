// One strip of a product, from prepared inputs to finished outputs.
#pragma once

#include "kernels/direct_rows.h"
#include "kernels/stage.h"

namespace qruntime::ISA {

// A slice of x stays in the second-level cache while every tile of the strip passes over it.
NOINLINE inline void multiply_staged(const Strip& strip, Floats* totals) {
  const Plan& plan = *strip.plan;
  const Encoding& e = plan.weight;
  const int64_t tiles = ceil_div(strip.columns, kTileColumns);
  const int64_t tile_bytes = kTileColumns * e.row_bytes();
  const int64_t while_staging = e.in_panels ? 0 : tile_bytes / kStagedPerPrefetch;
  Prefetcher prefetch(strip.next_codes, tile_bytes, prefetches_per_tile(plan, strip.rows) + while_staging);
  Chunk chunk;
  for (int64_t k = 0; k < e.columns; k += kChunkWords * word_columns(plan.arithmetic)) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      stage(plan, strip.matrix, strip.first_column + tile * kTileColumns, k, chunk, prefetch);
      multiply_chunk(plan, chunk, strip.x, strip.rows, totals + tile * kTileVectors, kStripVectors, prefetch);
    }
  }
}

// Applies the global scale and the bias, and rounds to the output's dtype.
inline void write_outputs(const Strip& strip, Floats* totals) {
  const Encoding& e = strip.plan->weight;
  const int64_t first = strip.first_column, vectors = ceil_div(strip.columns, kLanes);
  if (const uint8_t* global_scale = strip.matrix.global_scale) {
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t column = first + v * kLanes;
      const Floats factor = e.row_global_scale ? load_some(global_scale + column * sizeof(float), e.rows - column)
                                               : splat(load<float>(global_scale));
      for (int64_t r = 0; r < strip.rows; ++r) totals[r * kStripVectors + v] *= factor;
    }
  }
  Floats bias[kStripVectors];
  if (strip.bias) {
    bias[vectors - 1] = Floats{};
    widen(strip.bias + first * size_of(strip.bias_type), strip.bias_type, reinterpret_cast<float*>(bias),
          strip.columns);
  }
  for (int64_t r = 0; r < strip.rows; ++r) {
    Floats* row = totals + r * kStripVectors;
    for (int64_t v = 0; strip.bias && v < vectors; ++v) row[v] += bias[v];
    narrow(reinterpret_cast<float*>(row), strip.out + (r * e.rows + first) * size_of(strip.out_type), strip.out_type,
           strip.columns);
  }
}

inline void multiply_strip(const Strip& strip) {
  Floats totals[kStripRows * kStripVectors];
  std::memset(totals, 0, strip.rows * kStripColumns * sizeof(float));
  if (!strip.direct) {
    multiply_staged(strip, totals);
  } else if (strip.plan->weight.in_panels) {
    multiply_panels_directly(strip, totals);
  } else {
    multiply_rows_directly(strip, totals);
  }
  write_outputs(strip, totals);
}

}  // namespace qruntime::ISA
