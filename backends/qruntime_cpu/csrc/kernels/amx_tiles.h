// Many rows times a staged chunk, on Intel's AMX. One instruction adds the products of 16 rows of up to 64 bytes and 16
// outputs, whose weights it takes just as a chunk or a panel holds them. `VectorTiles` says what the members mean.
#pragma once

#include "kernels/stage.h"

namespace qruntime::ISA {

class MatrixTiles {
 public:
  // Each run's sums are stored and scaled, at half the vector unit's usual rate. With runs of 16, VNNI is the faster.
  static constexpr int64_t kShortestRun = 32;

  // The shapes belong to the thread, which other libraries share. oneDNN changes them, so no strip relies on the last
  // one's. llama.cpp sets them only once, so a strip leaves them as it found them.
  MatrixTiles(const Plan& plan, int64_t rows)
      : plan_(plan),
        rows_(rows),
        step_(min(plan.run, kLineBytes)),
        height_(min<int64_t>(rows, kRows)),
        step_prefetches_(ceil_div(step_ * plan.weight.element.bits / 8, ceil_div(rows, kRows))) {
    // Tiles 0 to 3 hold sums, 4 holds x, and the weights take turns in 5 to 7.
    const uint8_t bytes = step_, words = step_ / 4, h = height_;
    const Shapes shapes = {1, 0, {}, {64, 64, 64, 64, bytes, 64, 64, 64}, {h, h, h, h, h, words, words, words}};
    _tile_storeconfig(&found_);
    configure(shapes);
  }
  MatrixTiles(const MatrixTiles&) = delete;
  ~MatrixTiles() { configure(found_); }  // Shapes that are all zero release the tiles.

  // A whole chunk crowds the first-level cache, which pays only where many rows share it.
  int64_t chunk_columns() const { return max<int64_t>(plan_.run, rows_ > 6 * kRows ? 4 * kChunkWords : 128); }

  int64_t prefetches() const {
    return ceil_div(rows_, kRows) * ceil_div(plan_.weight.columns, step_) * step_prefetches_;
  }

  // A last step that is not whole would read past the end of a panel.
  bool reads_in_place(int64_t first_row) const {
    return plan_.weight.columns % step_ == 0 && ISA::reads_in_place(plan_, first_row);
  }

  void arrange(Chunk&) const {}

  template <class Function>
  INLINE void for_each_piece(Function function) const {
    for (int row = 0; row < rows_; row += kRows) function(row, min<int>(rows_ - row, kRows));
  }

  void multiply(const Plan& input, const ChunkPart& chunk, const TileRows& rows, int count, Prefetcher& prefetch) {
    with_terms([&](auto... terms) { multiply_runs<terms...>(input, chunk, rows, count, prefetch); });
  }

  void finish() {
    if (!stored_.left) return;
    with_terms([&](auto... terms) { stored_.add_rows<terms...>(*stored_.scales, kRows); });
  }

 private:
  static constexpr int kRows = 16;
  static constexpr int64_t kGatheredBytes = kChunkWords * 4 + kLineBytes;  // An odd number of cache lines.

  struct alignas(kLineBytes) Shapes {
    uint8_t palette, first_row, unused[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  struct SpacedRows {
    const uint8_t* first;
    int64_t stride;
  };

  // GCC does not know that loading a tile reads memory, and could move a store past it.
  INLINE static void fence() { asm volatile("" ::: "memory"); }

  INLINE static void configure(const Shapes& shapes) {
    asm volatile("" ::"r"(&shapes) : "memory");  // GCC believes that only 8 bytes are read, and would drop the others.
    _tile_loadconfig(&shapes);
    fence();
  }

  // A run's integer sums, which wait in memory to be scaled and added to the totals.
  struct StoredRun {
    const Words* sums;  // [rows][kTileVectors]
    const Scales<kTileVectors>* scales;
    const uint8_t* const* x;
    int64_t runs, next_column;  // In each row of x: its `Run`, and what the tiles will need after the next run.
    Floats* totals;
    int left;  // Rows.

    // `own` is a copy of the scales, which stays in registers however the totals are written.
    template <bool Asymmetric, bool HasStart>
    INLINE void add_rows(const Scales<kTileVectors>& own, int most) {
      for (const int end = max(left - most, 0); left > end; --left) {
        __builtin_prefetch(*x + next_column), __builtin_prefetch(*x + runs + kLineBytes);
        finish_run<HasStart>(x++, runs, sums, own, Asymmetric, totals);
        sums += kTileVectors, totals += kStripVectors;
      }
    }
  };

  template <class Function>
  INLINE void with_terms(Function function) const {
    with_constant<false, true>(plan_.weight.offset != DType::kNone, [&](auto asymmetric) {
      with_constant<false, true>(plan_.excess != 0, [&](auto has_start) { function(asymmetric, has_start); });
    });
  }

  // The vector unit scales the last run, a few rows at a time, while the tiles multiply this one.
  template <bool Asymmetric, bool HasStart>
  NOINLINE void multiply_runs(const Plan& input, const ChunkPart& chunk, const TileRows& rows, int count,
                              Prefetcher& shared_prefetcher) {
    Prefetcher prefetch = shared_prefetcher;
    const SpacedRows x = evenly_spaced(chunk, rows.x, count);
    const int64_t step = step_, prefetches = step_prefetches_, length = input.run, last = chunk.count;
    const int64_t next_word = chunk.panel_stride ? 1 : kTileVectors, stride = next_word * sizeof(Words);
    const int64_t next_vector = chunk.panel_stride ? chunk.panel_stride : 1;
    const int share = ceil_div(height_, 4), step_share = ceil_div(share * step, min(length, last));
    const Words* weights = chunk.weights;
    const Scales<kTileVectors>* scales = chunk.scales;
    StoredRun stored = stored_;
    for (int64_t k = 0, runs = first_run_offset(input, chunk); k < last; runs += sizeof(Run)) {
      const Scales<kTileVectors> own = *(stored.left ? stored.scales : scales);
      const auto add_rows = [&](int most) __attribute__((always_inline)) {
        fence();
        stored.add_rows<Asymmetric, HasStart>(own, most);
        fence();
      };
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (const int64_t end = min(k + length, last); k < end; k += step, weights += step / 4 * next_word) {
        // x is signed and the weights are unsigned, as for VNNI. The hint keeps x from evicting them.
        _tile_stream_loadd(4, x.first + k, x.stride);
        _tile_loadd(5, weights, stride);
        _tile_dpbsud(0, 4, 5);
        _tile_loadd(6, weights + next_vector, stride);
        _tile_dpbsud(1, 4, 6);
        add_rows(step_share);
        _tile_loadd(7, weights + 2 * next_vector, stride);
        _tile_dpbsud(2, 4, 7);
        _tile_loadd(5, weights + 3 * next_vector, stride);
        _tile_dpbsud(3, 4, 5);
        for (int64_t i = 0; i < prefetches; ++i) prefetch();
        add_rows(step_share);
      }
      Words* sums = sums_[turn_ ^= 1][0];
      _tile_stored(0, sums, kTileVectors * sizeof(Words));
      _tile_stored(1, sums + 1, kTileVectors * sizeof(Words));
      add_rows(share);
      _tile_stored(2, sums + 2, kTileVectors * sizeof(Words));
      _tile_stored(3, sums + 3, kTileVectors * sizeof(Words));
      add_rows(kRows);
      stored = {sums, scales++, rows.x, runs, chunk.column + k + kLineBytes, rows.totals, count};
    }
    stored_ = stored, shared_prefetcher = prefetch;
  }

  // A tile's rows lie at equal distances. An expert's tokens and a convolution's pixels may not, and are then copied.
  INLINE SpacedRows evenly_spaced(const ChunkPart& chunk, const uint8_t* const* x, int count) {
    if (count == height_ && (chunk.count & (step_ - 1)) == 0) {
      const int64_t stride = x[1] - x[0];
      bool is_even = true;
      for (int r = 2; r < count; ++r) is_even &= x[r] - x[r - 1] == stride;
      if (is_even) return {x[0] + chunk.column, stride};
    }
    const int64_t whole = chunk.count / kLineBytes * kLineBytes, last = chunk.count;
    for (int r = 0; r < count; ++r) {
      const uint8_t* from = x[r] + chunk.column;
      for (int64_t k = 0; k < whole; k += kLineBytes) store(&x_[r][k], pinned(load<Words>(from + k)));
      if (whole == last) continue;
      store(&x_[r][whole], Words{});
      for (int64_t k = whole; k < last; k += 16) std::memcpy(&x_[r][k], from + k, 16);
    }
    fence();
    return {x_[0], kGatheredBytes};
  }

  const Plan& plan_;
  const int64_t rows_, step_, height_, step_prefetches_;
  StoredRun stored_ = {};
  int turn_ = 0;
  Shapes found_;
  alignas(kLineBytes) uint8_t x_[kRows][kGatheredBytes];  // Rows past the last are multiplied too, and then ignored.
  Words sums_[2][kRows][kTileVectors];
};

}  // namespace qruntime::ISA
