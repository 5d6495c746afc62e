// One strip of a product, from prepared inputs to finished outputs.
#pragma once

#include "kernels/direct_rows.h"
#include "kernels/outputs.h"
#include "kernels/stage.h"

namespace qruntime::ISA {

// The parts of a chunk that meet one row of x each: all of it, unless it spans several taps of a convolution.
class ChunkParts {
 public:
  ChunkParts(const Plan& input, const Chunk& chunk, bool has_taps) {
    const int64_t channels = input.weight.columns;
    for (int64_t done = 0; done < chunk.count; done += parts_[count_++].count) {
      const int64_t tap = has_taps ? (chunk.column + done) / channels : 0,
                    column = chunk.column + done - tap * channels;
      taps_[count_] = tap;
      parts_[count_] = {chunk.weights[done / word_columns(input.arithmetic)],
                        chunk.scales + (done ? done / input.run : 0), column,
                        has_taps ? min(chunk.count - done, channels - column) : chunk.count};
    }
  }

  template <class Function>
  INLINE void for_each(Function function) const {
    for (int i = 0; i < count_; ++i) function(taps_[i], parts_[i]);
  }

 private:
  static constexpr int kMost = kChunkWords * 4 / kShortestRun;
  int count_ = 0;
  int64_t taps_[kMost];
  ChunkPart parts_[kMost];
};

// A slice of x stays in the second-level cache while every tile of the strip passes over it. A few rows' totals are
// cleared just before their first tile and written just after their last, while they are in the first-level cache.
NOINLINE inline void multiply_staged(const Strip& strip, const OutputWriter& writer, Floats* totals) {
  const Plan &plan = *strip.plan, &input = strip.convolved ? *strip.convolved->pixel : plan;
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
      const ChunkParts parts(input, chunk, input.weight.columns < e.columns);
      for_even_pieces(strip.rows, kTileRows, [&](int row, int count) {
        Floats* sums = totals + row * kStripVectors;
        for (int i = 0; is_first && i < count * kStripVectors; ++i) sums[i] = pinned(Floats{});
        if (is_last) writer.prefetch(row, count);
        parts.for_each([&](int64_t tap, const ChunkPart& part) {
          const TileRows rows(strip.x + tap * strip.rows, strip.rows, row, count, sums + tile * kTileVectors,
                              kStripVectors);
          multiply_tile(input, part, rows, count, prefetch);
        });
        if (is_last) writer.write(totals, row, count);
      });
    }
  }
}

inline void multiply_strip(const Strip& strip) {
  Floats totals[(kStripRows + kLanes) * kStripVectors];
  const OutputWriter writer(strip);
  if (strip.direct) {
    std::memset(totals, 0, strip.rows * kStripColumns * sizeof(float));
    strip.plan->weight.in_panels ? multiply_panels_directly(strip, totals) : multiply_rows_directly(strip, totals);
    writer.write(totals, 0, strip.rows);
  } else {
    multiply_staged(strip, writer, totals);
  }
  if (strip.convolved && strip.convolved->pixels) writer.write_by_channel(totals);
}

}  // namespace qruntime::ISA
