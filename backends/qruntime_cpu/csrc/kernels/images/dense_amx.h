// The matmul of a dense convolution, on AMX. Tiles 0 to 3 hold sums, 4 and 5 pixels, and 6 and 7 weights.
#pragma once

#include "kernels/images/dense.h"

namespace qruntime::ISA {

// Gives all eight tiles their full size. Other libraries share the thread, so it leaves the shapes as it found them.
class FullTiles {
 public:
  FullTiles() {
    _tile_storeconfig(&found_);
    configure({1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}});
  }
  FullTiles(const FullTiles&) = delete;
  ~FullTiles() { configure(found_); }

  // GCC does not know which memory the instructions on tiles touch, and could move a load or store past them.
  INLINE static void fence() { asm volatile("" ::: "memory"); }

 private:
  struct alignas(kLineBytes) Shapes {
    uint8_t palette, first_row, unused[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  INLINE static void configure(const Shapes& shapes) {
    asm volatile("" ::"r"(&shapes) : "memory");
    _tile_loadconfig(&shapes);
    fence();
  }

  Shapes found_;
};

// One or two tiles of pixels times two panels.
template <bool TwoTiles>
INLINE void multiply_on_tiles(const DenseConv& conv, const uint8_t* upper, const uint8_t* lower, int64_t column,
                              Words* sums, WeightPrefetcher& prefetch) {
  const uint8_t *left = weights_at(conv, column), *right = weights_at(conv, column + kPanelRows);
  const int64_t stride = conv.row_bytes;
  _tile_zero(0);
  _tile_zero(1);
  if (TwoTiles) _tile_zero(2);
  if (TwoTiles) _tile_zero(3);
  for (const int32_t *offset = conv.step_offsets, *end = offset + conv.steps(); offset < end; ++offset) {
    // The hint keeps the weights from evicting the pixels, which the next tap or the next panels use again.
    _tile_loadd(4, upper + *offset, stride);
    _tile_stream_loadd(6, left, kLineBytes);
    _tile_dpbsud(0, 4, 6);
    _tile_stream_loadd(7, right, kLineBytes);
    _tile_dpbsud(1, 4, 7);
    if (TwoTiles) {
      _tile_loadd(5, lower + *offset, stride);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
    left += kLineBytes * kPanelRows, right += kLineBytes * kPanelRows;
    prefetch();
  }
  FullTiles::fence();
  _tile_stored(0, sums, sizeof(SpanSums));
  _tile_stored(1, sums + 1, sizeof(SpanSums));
  if (TwoTiles) _tile_stored(2, sums + kTilePixels * kSpanVectors, sizeof(SpanSums));
  if (TwoTiles) _tile_stored(3, sums + kTilePixels * kSpanVectors + 1, sizeof(SpanSums));
  FullTiles::fence();
}

inline void convolve_on_tiles(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end) {
  const FullTiles tiles;
  SpanSums sums[2 * kTilePixels];
  const auto multiply = [&](int64_t turn, int64_t first, int64_t last, WeightPrefetcher& prefetch) {
    const int64_t top = turn * 2 * kTilePixels, count = min(2 * kTilePixels, gathered.count - top);
    const uint8_t *upper = gathered.starts[top], *lower = gathered.starts[top + count - kTilePixels];
    prefetch_outputs(conv.epilogue, gathered.output_rows + top, count, first, last);
    for (int64_t v = 0; first + v * kLanes < last; v += 2) {
      count > kTilePixels ? multiply_on_tiles<true>(conv, upper, lower, first + v * kLanes, &sums[0][v], prefetch)
                          : multiply_on_tiles<false>(conv, upper, lower, first + v * kLanes, &sums[0][v], prefetch);
    }
    for_each_span(first, last, [&](auto span) { write_sums(conv, gathered, top, count, sums, span); });
  };
  for_each_turn(conv, column, end, ceil_div(gathered.count, 2 * kTilePixels), 2, multiply);
}

}  // namespace qruntime::ISA
