// One strip of quant_gmm, whose weight is [K, N] and whose sums are exact.
#pragma once

#include "kernels/activations.h"
#include "kernels/tile.h"

namespace qruntime::ISA {

// Products of two int8 values reach 2^14, so this many add up exactly in fp32.
constexpr int64_t kExactColumns = 1024;

// Stages one run. The lanes are in order already, so a word only has to gather its two or four rows.
inline void stage_columns(const GmmStrip& strip, int64_t first, int64_t k, Chunk& chunk) {
  constexpr int kWordRows = kHasDot ? 4 : 2, kBits = 32 / kWordRows;
  const Plan& plan = *strip.plan;
  const int64_t width = plan.weight.rows, count = min(plan.run, plan.weight.columns - k);
  const uint32_t flips = plan.excess * 0x01010101u;
  const int8_t* from = strip.matrix + k * width + first;
  int64_t stride = width;
  chunk.column = k;
  chunk.count = round_up(count, kShortestRun);

  int8_t padded[kChunkWords][kTileColumns];
  if (count < chunk.count || first + kTileColumns > width) {
    std::memset(padded, 0, chunk.count * kTileColumns);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(padded[i], from + i * width, min<int64_t>(kTileColumns, width - first));
    from = padded[0], stride = kTileColumns;
  }
  for (int64_t word = 0; word < chunk.count / kWordRows; ++word) {
    Words words[kTileVectors] = {};
    UNROLL
    for (int i = 0; i < kWordRows; ++i, from += stride) {
      __builtin_prefetch(from + 2 * kLineBytes, 0, 2);
      UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Words codes = kHasDot ? load_uint8(from + v * kLanes) : (Words)load_int8(from + v * kLanes) & 0xffff;
        words[v] |= codes << (i * kBits);
      }
    }
    UNROLL
    for (int v = 0; v < kTileVectors; ++v) chunk.weights[word][v] = words[v] ^ flips;
  }
}

inline void multiply_gmm_strip(const GmmStrip& strip) {
  const Plan& plan = *strip.plan;
  const int64_t depth = plan.weight.columns, first = strip.first_column;
  const int64_t stride = round_up(strip.columns, kStripColumns), outputs = strip.rows * stride;
  Floats vectors[kGmmStripOutputs / kLanes];
  float* sums = reinterpret_cast<float*>(vectors);
  double totals[kGmmStripOutputs];
  std::fill_n(totals, outputs, 0.0);
  Chunk chunk;
  std::fill_n(chunk.scales[0].scale, kTileVectors, splat(1));
  Prefetcher idle(&chunk, 0, 1);

  for (int64_t begin = 0; begin < depth; begin += kExactColumns) {
    std::fill_n(sums, outputs, 0.0f);
    for (int64_t k = begin; k < min(begin + kExactColumns, depth); k += plan.run) {
      for (int64_t column = 0; column < strip.columns; column += kTileColumns) {
        stage_columns(strip, first + column, k, chunk);
        for_even_pieces(strip.rows, kTileRows, [&](int row, int count) {
          const TileRows rows(strip.x, strip.rows, row, count, vectors + (row * stride + column) / kLanes,
                              stride / kLanes);
          multiply_tile(plan, {chunk.weights[0], chunk.scales, chunk.column, chunk.count}, rows, count, idle);
        });
      }
    }
    for (int64_t i = 0; i < outputs; i += kLanes) {
      UNROLL
      for (int lane = 0; lane < kLanes; ++lane) totals[i + lane] += sums[i + lane];
    }
  }

  for (int64_t r = 0; r < strip.rows; ++r) {
    for (int64_t i = 0; i < strip.columns; ++i)
      sums[i] = totals[r * stride + i] + (strip.bias ? strip.bias[first + i] : 0);
    const float token_scale = strip.token_scale ? strip.token_scale[r] : 1;
    for (int64_t i = 0; i < strip.columns; i += kLanes) {
      const Floats scaled = vectors[i / kLanes] * load_some(strip.scale + first + i, strip.columns - i) * token_scale;
      vectors[i / kLanes] = activate(strip.activation, scaled);
    }
    narrow(sums, strip.out + (r * plan.weight.rows + first) * size_of(strip.out_type), strip.out_type, strip.columns);
  }
}

}  // namespace qruntime::ISA
