// One strip of a matmul, from prepared inputs to finished outputs.
#pragma once

#include "kernels/direct_rows.h"
#include "kernels/outputs.h"
#include "kernels/stage.h"

#if defined(MATRIX_UNIT) && QRUNTIME_X86
#include "kernels/amx_tiles.h"
#elif defined(MATRIX_UNIT)
#include "kernels/i8mm_tiles.h"
#endif

namespace qruntime::ISA {

// The tiles of one strip, on the vector unit. A matrix unit's `MatrixTiles` has the same members.
class VectorTiles {
 public:
  VectorTiles(const Plan& plan, int64_t rows) : plan_(plan), rows_(rows) {}

  int64_t chunk_columns() const { return kChunkWords * word_columns(plan_.arithmetic); }

  // How often `multiply` will prefetch while the rows of x pass over the whole depth of one tile's weights.
  int64_t prefetches() const {
    const Arithmetic how = plan_.arithmetic;
    const int64_t turns = ceil_div(plan_.weight.columns, word_columns(how) * turn_words(how));
    return ceil_div(rows_, kTileRows) * turns * turn_prefetches(how);
  }

  bool reads_in_place(int64_t first_row) const { return ISA::reads_in_place(plan_, first_row); }

  // Puts freshly staged weights in the order that `multiply` takes.
  void arrange(Chunk&) const {}

  // Calls function(first, count) for the rows of each tile.
  template <class Function>
  INLINE void for_each_piece(Function function) const {
    for_even_pieces(rows_, kTileRows, function);
  }

  // totals += x * chunk^T, for `count` rows. Some of that may be left for the next call, or for `finish`.
  void multiply(const Plan& input, const ChunkPart& chunk, const TileRows& rows, int count, Prefetcher& prefetch) {
    multiply_tile(input, chunk, rows, count, prefetch);
  }

  void finish() {}

 private:
  const Plan& plan_;
  const int64_t rows_;
};

#if QRUNTIME_BF16
// Float weights are rounded to bf16 once they are staged, and one instruction then takes two columns.
class Bf16Tiles : public VectorTiles {
 public:
  using VectorTiles::VectorTiles;

  int64_t prefetches() const { return ceil_div(VectorTiles::prefetches(), 2); }

  void arrange(Chunk& chunk) const {
    for (int64_t k = 0; k < chunk.count / 2; ++k) {
      UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        chunk.weights[k][v] = bf16_pairs((Floats)chunk.weights[2 * k][v], (Floats)chunk.weights[2 * k + 1][v]);
    }
  }

  void multiply(const Plan& input, const ChunkPart& chunk, const TileRows& rows, int count, Prefetcher& prefetch) {
    with_constant<6, 5, 4, 3, 2, 1>(
        count, [&](auto known) { float_tile<known, true>(chunk, rows, prefetch, input.bf16_offset); });
  }
};
#endif

// The parts of a chunk that meet one row of x each: all of it, unless it spans several taps of a convolution.
class ChunkParts {
 public:
  // `panels` is where the chunk begins in the weight, if it was left there.
  ChunkParts(const Plan& input, const Encoding& weight, const Chunk& chunk, const uint8_t* panels) {
    const bool has_taps = input.weight.columns < weight.columns;
    const int64_t channels = input.weight.columns;
    for (int64_t done = 0; done < chunk.count; done += parts_[count_++].count) {
      const int64_t tap = has_taps ? (chunk.column + done) / channels : 0,
                    column = chunk.column + done - tap * channels;
      taps_[count_] = tap;
      parts_[count_] = {chunk.weights[done / word_columns(input.arithmetic)],
                        chunk.scales + (done ? done / input.run : 0), column,
                        has_taps ? min(chunk.count - done, channels - column) : chunk.count};
      if (!panels) continue;
      parts_[count_].weights = reinterpret_cast<const Words*>(panels + done * kPanelRows);
      parts_[count_].panel_stride = weight.panel_bytes() / sizeof(Words);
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
template <class Tiles>
NOINLINE void multiply_staged(const Strip& strip, const OutputWriter* writer, Floats* totals) {
  const Plan &plan = *strip.plan, &input = strip.convolved ? *strip.convolved->pixel : plan;
  const Encoding& e = plan.weight;
  const int64_t tiles = ceil_div(strip.columns, kTileColumns);
  const int64_t tile_bytes = kTileColumns * e.row_bytes();
  const int64_t while_staging = e.in_panels ? 0 : tile_bytes / kStagedPerPrefetch;
  Tiles unit(plan, strip.rows);
  const int64_t step = unit.chunk_columns();
  Prefetcher prefetch(strip.next_codes, e.transposed ? 0 : tile_bytes, unit.prefetches() + while_staging);
  Chunk chunk;
  for (int64_t k = 0; k < e.columns; k += step) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const bool is_first = k == 0 && tile == 0, is_last = k + step >= e.columns && tile + 1 == tiles;
      const int64_t first_row = strip.first_column + tile * kTileColumns;
      const bool in_place = unit.reads_in_place(first_row);
      stage(plan, strip.matrix, first_row, k, min(step, e.columns - k), chunk, prefetch, in_place);
      unit.arrange(chunk);
      const uint8_t* panels =
          in_place ? strip.matrix.data + first_row / kPanelRows * e.panel_bytes() + k * kPanelRows : nullptr;
      const ChunkParts parts(input, e, chunk, panels);
      int written = 0;
      unit.for_each_piece([&](int row, int count) {
        Floats* sums = totals + row * kStripVectors;
        for (int i = 0; is_first && i < count * kStripVectors; ++i) sums[i] = pinned(Floats{});
        parts.for_each([&](int64_t tap, const ChunkPart& part) {
          const TileRows rows(strip.x + tap * strip.rows, strip.rows, row, count, sums + tile * kTileVectors,
                              kStripVectors);
          unit.multiply(input, part, rows, count, prefetch);
        });
        if (is_last && writer) writer->write(totals, written, row - written), written = row;
      });
      unit.finish();
      if (is_last && writer) writer->write(totals, written, strip.rows - written);
    }
  }
}

// `writer` may be null, to leave the results in `totals`.
inline void multiply_rows(const Strip& strip, const OutputWriter* writer, Floats* totals) {
#ifdef MATRIX_UNIT
  if (!strip.direct && strip.plan->on_matrix_unit && strip.rows >= kFewestMatrixRows)
    return multiply_staged<MatrixTiles>(strip, writer, totals);
#endif
#if QRUNTIME_BF16
  if (!strip.direct && strip.plan->bf16_offset && strip.rows >= kFewestBf16Rows)
    return multiply_staged<Bf16Tiles>(strip, writer, totals);
#endif
  if (!strip.direct) return multiply_staged<VectorTiles>(strip, writer, totals);
  std::memset(totals, 0, strip.rows * kStripColumns * sizeof(float));
  strip.plan->weight.in_panels ? multiply_panels_directly(strip, totals) : multiply_rows_directly(strip, totals);
  if (writer) writer->write(totals, 0, strip.rows);
}

// Each digit is a row of its own, and their totals are added from the smallest up.
inline void multiply_digits(Strip strip, Floats* totals) {
  const uint8_t* digits[kStripRows];
  const int64_t rows = strip.rows;
  for (int64_t i = 0; i < rows * kDigits; ++i)
    digits[i] = strip.x[i / kDigits] + i % kDigits * (strip.plan->row_bytes / kDigits);
  strip.x = digits, strip.rows *= kDigits;
  multiply_rows(strip, nullptr, totals);
  for (int64_t i = 0; i < rows * kStripVectors; ++i) {
    const Floats* parts = totals + i / kStripVectors * kDigits * kStripVectors + i % kStripVectors;
    totals[i] = parts[0] + parts[kStripVectors] + parts[2 * kStripVectors] + parts[3 * kStripVectors];
  }
}

inline void multiply_strip(const Strip& strip) {
  Floats totals[(kStripRows + kLanes) * kStripVectors];
  const OutputWriter writer(strip);
  if (strip.plan->digit_rows) {
    multiply_digits(strip, totals);
    return writer.write(totals, 0, strip.rows);
  }
  multiply_rows(strip, &writer, totals);
  if (strip.convolved && strip.convolved->pixels) writer.write_by_channel(totals);
}

}  // namespace qruntime::ISA
