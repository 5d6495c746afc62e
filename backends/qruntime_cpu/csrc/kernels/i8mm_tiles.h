// Many rows times a staged chunk, on Arm's i8mm. One instruction adds the products of 2 rows of 8 bytes and 2 outputs:
// twice the work of a dot product. `VectorTiles` says what the members mean.
#pragma once

#include "kernels/stage.h"

namespace qruntime::ISA {

class MatrixTiles {
 public:
  // For a tile and a run of 32, dot products take 192 instructions and 96 more to scale the sums. This takes 108, and
  // then 144, since it has to sort them first. A run of 16 would gain nothing.
  static constexpr int64_t kShortestRun = 32;

  MatrixTiles(const Plan& plan, int64_t rows) : rows_(rows), columns_(plan.weight.columns) {}

  int64_t chunk_columns() const { return 4 * kChunkWords; }

  int64_t prefetches() const { return ceil_div(rows_, kTileRows) * ceil_div(columns_, 8); }
  bool reads_in_place(int64_t) const { return false; }

  // Two words of four outputs become 8 bytes each of the first two outputs, and then the same of the other two.
  void arrange(Chunk& chunk) const {
    for (int64_t word = 0; word < chunk.count / 4; word += 2) {
      UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const uint32x4_t first = (uint32x4_t)chunk.weights[word][v], second = (uint32x4_t)chunk.weights[word + 1][v];
        chunk.weights[word][v] = (Words)vzip1q_u32(first, second);
        chunk.weights[word + 1][v] = (Words)vzip2q_u32(first, second);
      }
    }
  }

  template <class Function>
  INLINE void for_each_piece(Function function) const {
    for_even_pieces(rows_, kTileRows, function);
  }

  void multiply(const Plan& input, const ChunkPart& chunk, const TileRows& rows, int count, Prefetcher& prefetch) {
    with_constant<6, 5, 4, 3, 2, 1>(count, [&](auto known) { multiply_rows<known>(input, chunk, rows, prefetch); });
  }

  void finish() {}

 private:
  // Its lanes are x0·w0, x0·w1, x1·w0 and x1·w1. In assembly, so that the compiler uses i8mm nowhere else.
  INLINE static Words add_products(Words sums, Words x, Words weights) {
    asm volatile(".arch_extension i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(weights));
    return sums;
  }

  // An odd last row makes a pair with itself.
  template <int Rows>
  NOINLINE static void multiply_rows(const Plan& input, const ChunkPart& chunk, const TileRows& rows,
                                     Prefetcher& shared_prefetcher) {
    constexpr int kPairs = (Rows + 1) / 2;
    const bool asymmetric = input.weight.offset != DType::kNone;
    const uint8_t* x[2 * kPairs];
    UNROLL
    for (int r = 0; r < 2 * kPairs; ++r) x[r] = rows.x[min(r, Rows - 1)];
    Prefetcher prefetch = shared_prefetcher;
    const Words* weights = chunk.weights;
    const Scales<kTileVectors>* scales = chunk.scales;
    const int64_t last = chunk.column + chunk.count;

    for (int64_t k = chunk.column, runs = first_run_offset(input, chunk); k < last; runs += sizeof(Run), ++scales) {
      const int64_t end = min(k + input.run, last);
      Words sums[kPairs][2 * kTileVectors] = {};
      do {
        if (k % kLineBytes == 0) rows.prefetch_next<Rows>(k);
        prefetch();
        Words pairs[kPairs];
        UNROLL
        for (int p = 0; p < kPairs; ++p)
          pairs[p] = (Words)vcombine_u8(vld1_u8(x[2 * p] + k), vld1_u8(x[2 * p + 1] + k));
        UNROLL
        for (int i = 0; i < 2 * kTileVectors; ++i) {
          const Words two_outputs = *weights++;
          UNROLL
          for (int p = 0; p < kPairs; ++p) sums[p][i] = add_products(sums[p][i], pairs[p], two_outputs);
        }
      } while ((k += 8) < end);

      UNROLL
      for (int r = 0; r < Rows; ++r) {
        Words row[kTileVectors];
        UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const uint64x2_t low = (uint64x2_t)sums[r / 2][v], high = (uint64x2_t)sums[r / 2][kTileVectors + v];
          row[v] = (Words)(r % 2 ? vzip2q_u64(low, high) : vzip1q_u64(low, high));
        }
        finish_run(x + r, runs, row, *scales, asymmetric, rows.totals + r * rows.stride);
      }
    }
    shared_prefetcher = prefetch;
  }

  const int64_t rows_, columns_;
};

}  // namespace qruntime::ISA
