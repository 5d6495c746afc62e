// Fills a chunk from a weight in either layout. Rows past the end of the matrix repeat earlier ones.
#pragma once

#include "kernels/dequantize.h"
#include "kernels/tile.h"

namespace qruntime::ISA {

template <int Width>
NOINLINE void stage_panel_integers(const Weight& matrix, int64_t panel, Chunk& chunk) {
  BlockReader<bits_of(Width), kTilePanels> blocks(matrix, panel, chunk.column);
  const IntegerUnpacker<Width> unpack(matrix.encoding->element);
  constexpr int kWords = kQuadWords<Width>;
  for (int64_t first = 0, count = chunk.count / 4; first < count; first += kBlockQuads, blocks.next()) {
    UNROLL
    for (int word = 0; word < kBlockQuads * kWords; ++word) {
      UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Words bytes = unpack(blocks.vector(v), word / kWords);
        chunk.weights[first * kWords + word][v] = quad_word<Width>(bytes, word % kWords);
      }
    }
  }
}

inline void stage_panel_floats(const Weight& matrix, int64_t first_panel, int64_t count, Chunk& chunk) {
  for (int p = 0; p < kTilePanels; ++p) {
    Floats* to = reinterpret_cast<Floats*>(chunk.weights[0]) + p * kPanelVectors;
    if (has_regular_groups(*matrix.encoding)) {
      with_width(matrix.encoding->element, [&](auto width) {
        unpack_floats<width, true>(matrix, first_panel + p, chunk.column, count, to, kTileVectors);
      });
    } else {
      dequantize_blocks(matrix, first_panel + p, chunk.column, count, to, kTileVectors);
    }
  }
}

// Writes `count` 8-bit codes as the integer kernels take them: as bytes, or as int16 where there is no dot product.
INLINE void copy_integers(const uint8_t* codes, int64_t count, uint8_t flip, uint8_t* to) {
  constexpr int kSize = kHasDot ? 1 : 2, kStep = sizeof(Words) / kSize;
  const uint32_t flips = flip == 0 ? 0 : kHasDot ? 0x80808080 : 0xff80ff80;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    store(to + i * kSize, (kHasDot ? load<Words>(codes + i) : (Words)load_int8_as_shorts(codes + i)) ^ flips);
  }
  for (; i < count; ++i) {
    store(to + i * kSize,
          static_cast<std::conditional_t<kHasDot, int8_t, int16_t>>(static_cast<int8_t>(codes[i] ^ flip)));
  }
}

// Transposing takes long enough to be worth its own share of the prefetching.
constexpr int64_t kStagedPerPrefetch = 2 * kLineBytes;

// Converts a vector's worth of rows one by one, and then transposes them.
inline void stage_rows(const Plan& plan, const Weight& matrix, int64_t first_row, int64_t count, Chunk& chunk,
                       Prefetcher& prefetch) {
  constexpr int64_t kStride = kChunkWords + 16;  // An odd number of cache lines.
  alignas(kLineBytes) uint32_t words[kLanes][kStride];
  const Encoding& e = plan.weight;
  const int64_t column_bytes = 4 / word_columns(plan.arithmetic);
  if (e.element.code == DType::kFloat32 && count % 4 == 0 &&
      first_row + kTileColumns <= e.rows) {  // Nothing to convert.
    for (int64_t i = 0; i < kTileColumns * count * 4; i += kStagedPerPrefetch) prefetch();
    transpose(matrix.data + (first_row * e.columns + chunk.column) * 4, e.columns, kTileColumns, count, chunk.weights,
              kTileColumns);
    std::memset(chunk.weights + count, 0, (chunk.count - count) * sizeof chunk.weights[0]);
    return;
  }
  for (int v = 0; v < kTileVectors; ++v) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = min(first_row + v * kLanes + lane, e.rows - 1);
      const uint8_t* codes = matrix.data + row * e.row_bytes() + chunk.column * size_of(e.element.code);
      uint8_t* to = reinterpret_cast<uint8_t*>(words[lane]);
      for (int64_t i = 0; i < count * size_of(e.element.code); i += kStagedPerPrefetch) prefetch();
      if (plan.arithmetic == Arithmetic::kFloat) {
        dequantize_piece(matrix, {row, chunk.column, count, codes, reinterpret_cast<float*>(to)});
      } else {
        copy_integers(codes, count, plan.center ^ plan.excess, to);
      }
      if (count < chunk.count) std::fill(to + count * column_bytes, to + chunk.count * column_bytes, 0);
    }
    transpose(words, kStride, kLanes, chunk.count * column_bytes / 4, &chunk.weights[0][v], kTileColumns);
  }
}

// Unquantized weights that lie as [columns][rows] are in a chunk's order already.
inline void stage_transposed(const Weight& matrix, int64_t first_row, int64_t count, Chunk& chunk) {
  constexpr int64_t kColumnsAhead = 16;
  const Encoding& e = *matrix.encoding;
  const int64_t size = size_of(e.element.code), rows = min<int64_t>(kTileColumns, e.rows - first_row);
  std::memset(chunk.weights, 0, rows < kTileColumns || count < chunk.count ? chunk.count * sizeof chunk.weights[0] : 0);
  for (int64_t k = 0; k < count; ++k) {
    const uint8_t* from = matrix.data + ((chunk.column + k) * e.rows + first_row) * size;
    for (int64_t i = 0; i < rows * size; i += kLineBytes) __builtin_prefetch(from + kColumnsAhead * e.rows * size + i);
    widen(from, e.element.code, reinterpret_cast<float*>(chunk.weights[k]), rows);
  }
}

// Whether this tile's codes need no staging, but for their scales.
inline bool reads_in_place(const Plan& plan, int64_t first_row) {
  const Encoding& e = plan.weight;
  return kReadsBytesInPlace && e.in_panels && e.element.bits == 8 && plan.arithmetic == Arithmetic::kDot &&
         first_row / kPanelRows + kTilePanels <= e.panels();
}

// Stages `count` columns of the tile that begins at `first_row`.
inline void stage(const Plan& plan, const Weight& matrix, int64_t first_row, int64_t column, int64_t count,
                  Chunk& chunk, Prefetcher& prefetch, bool in_place) {
  const Encoding& e = plan.weight;
  const int64_t panel = first_row / kPanelRows;
  const bool in_float = plan.arithmetic == Arithmetic::kFloat;
  chunk.column = column;
  chunk.count = round_up(count, kShortestRun);

  if (e.transposed) {
    stage_transposed(matrix, first_row, count, chunk);
  } else if (!e.in_panels) {
    stage_rows(plan, matrix, first_row, count, chunk, prefetch);
  } else if (in_float) {
    stage_panel_floats(matrix, panel, count, chunk);
  } else if (!in_place) {
    with_integer_width(e.element, [&](auto width) { stage_panel_integers<width>(matrix, panel, chunk); });
  }
  if (in_float) return;

  ScaleReader reader(matrix, panel, kTilePanels, column, plan.center);
  Scales<kStripVectors> unusual;
  for (int64_t k = 0, run = 0; k < count; k += plan.run) {
    reader.advance(column + k, unusual);
    reader.get(0, unusual, chunk.scales[run++]);
  }
}

}  // namespace qruntime::ISA
