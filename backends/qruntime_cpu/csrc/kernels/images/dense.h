// The matmul of a dense convolution. Its sums stay in registers or tiles over all the taps, and are scaled only once.
#pragma once

#include "kernels/images/epilogue.h"

namespace qruntime::ISA {

// Weights are taken in groups of about this size. Each row passes over one group while the next is being fetched.
constexpr int64_t kGroupBytes = 64 << 10;

using SpanSums = Words[kSpanVectors];

// Fetches a stretch of memory into the second-level cache, a few lines at each of so many calls.
class WeightPrefetcher {
 public:
  WeightPrefetcher(const uint8_t* from, int64_t bytes, int64_t calls)
      : next_(from), end_(from + bytes), lines_(ceil_div(bytes, calls * kLineBytes)) {}

  INLINE void operator()() {
    if (next_ >= end_) return;
    for (int64_t i = 0; i < lines_; ++i, next_ += kLineBytes) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const uint8_t *next_, *end_;
  int64_t lines_;
};

template <int Vectors>
NOINLINE void write_sums(const DenseConv& conv, const GatheredBlock& gathered, int64_t first, int64_t count,
                         const SpanSums* sums, const Span<Vectors> span) {
  const SpanWriter<Vectors> writer(conv.epilogue, span);
  const int32_t *rows = gathered.output_rows + first, *corrections = gathered.corrections + first;
  const bool in_float = conv.in_float;
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < 0) continue;
    Floats y[Vectors];
    const Words correction = splat_word(corrections[i]);
    in_float ? span.each([&](int v) { y[v] = (Floats)sums[i][v]; })
             : span.each([&](int v) { y[v] = to_floats((Ints)(sums[i][v] + correction)); });
    writer.write(rows[i], y);
  }
}

// The weights of `column` and the outputs after it in its panel. Past the last panel, that one is used again.
INLINE const uint8_t* weights_at(const DenseConv& conv, int64_t column) {
  const int64_t panel = min(column, conv.epilogue.width - 1) / kPanelRows;
  return conv.weights + panel * conv.panel_bytes() + column % kPanelRows * 4;
}

// sums[Rows][Vectors] = the rows at `starts` times the weights from `column` on.
template <bool InFloat, int Rows, int Vectors>
NOINLINE void multiply_pixels(const DenseConv& conv, const uint8_t* const* starts, int64_t column, Words* to,
                              WeightPrefetcher& prefetch) {
  const uint8_t *weights[Vectors], *rows[Rows];
  UNROLL
  for (int v = 0; v < Vectors; ++v) weights[v] = weights_at(conv, column + v * kLanes);
  UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = starts[r];
  const int64_t depth = conv.depth_bytes();
  std::conditional_t<InFloat, Floats, Words> sums[Rows][Vectors];
  UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = std::decay_t<decltype(**sums)>{};
  for (int64_t k = 0, step = 0; k < depth * kPanelRows; ++step) {
    prefetch();
    int64_t at = conv.step_offsets[step];
    for (const int64_t end = min(k + kLineBytes * kPanelRows, depth * kPanelRows); k < end;
         k += 4 * kPanelRows, at += 4) {
      Words own[Vectors];
      UNROLL
      for (int v = 0; v < Vectors; ++v) own[v] = load<Words>(weights[v] + k);
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words word = splat_word(load<uint32_t>(rows[r] + at));
        UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if constexpr (InFloat) sums[r][v] = pinned(fma((Floats)own[v], (Floats)word, sums[r][v]));
          if constexpr (!InFloat) sums[r][v] = pinned(dot_bytes(sums[r][v], own[v], word));
        }
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) to[r * kSpanVectors + v] = (Words)sums[r][v];
  }
}

// Up to `kRows` rows times one span. Without a dot product, the instructions that stand in for it need three registers.
template <bool InFloat>
struct VectorPiece {
  static constexpr int kRows = kTileVectors == 2 && !kHasDot && !InFloat ? 4 : 6;

  static void multiply(const DenseConv& conv, const uint8_t* const* starts, int64_t count, int64_t column, int64_t end,
                       SpanSums* sums, WeightPrefetcher& prefetch) {
    const uint8_t* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = starts[min<int64_t>(r, count - 1)];
    for (int v = 0, left = ceil_div(end - column, kLanes), taken; left > 0; v += taken, left -= taken) {
      taken = left >= kTileVectors ? kTileVectors : min(left, 2);
      with_constant<4, 2, 1>(taken, [&](auto vectors) {
        if constexpr (vectors <= kTileVectors) {
          const auto kernel =
              count == kRows ? multiply_pixels<InFloat, kRows, vectors> : multiply_pixels<InFloat, kRows - 1, vectors>;
          kernel(conv, rows, column + v * kLanes, &sums[0][v], prefetch);
        }
      });
    }
  }
};

// Starts to fetch the floats that an epilogue will read and write.
INLINE void prefetch_outputs(const Epilogue& e, const int32_t* rows, int64_t count, int64_t column, int64_t end) {
  for (const float* floats : {e.residual, e.floats == e.residual ? nullptr : static_cast<const float*>(e.floats)}) {
    for (int64_t i = 0; floats && i < count; ++i) {
      for (int64_t c = column; rows[i] >= 0 && c < end; c += kLineBytes / 4)
        __builtin_prefetch(floats + rows[i] * e.width + c, 0, 2);
    }
  }
}

// Calls multiply(turn, column, end, prefetch) for so many turns and every span. A turn prefetches `calls` times a step.
template <class Multiply>
INLINE void for_each_turn(const DenseConv& conv, int64_t column, int64_t end, int64_t turns, int calls,
                          Multiply multiply) {
  const int64_t group = round_up(ceil_div(kGroupBytes, conv.steps() * kLineBytes), 64), outputs = conv.epilogue.width;
  for (; column < end; column += group) {
    const int64_t last = min(column + group, end), next = last < outputs ? last : 0;
    const int64_t bytes = next == column ? 0 : ceil_div(min(group, outputs - next), kPanelRows) * conv.panel_bytes();
    WeightPrefetcher prefetch(weights_at(conv, next), bytes,
                              turns * ceil_div(last - column, kSpanColumns) * conv.steps() * calls);
    for (int64_t turn = 0; turn < turns; ++turn) {
      for (int64_t first = column; first < last; first += kSpanColumns)
        multiply(turn, first, min(first + kSpanColumns, last), prefetch);
    }
  }
}

// The rows are cut evenly, so that nearly every piece has one of the two sizes that there are kernels for.
template <bool InFloat>
void convolve_on_vectors(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end) {
  using Piece = VectorPiece<InFloat>;
  constexpr int64_t kPieces = 3;  // In a turn.
  SpanSums sums[kPieces * Piece::kRows];
  const int64_t pieces = ceil_div(gathered.count, Piece::kRows), size = gathered.count / pieces,
                larger = gathered.count % pieces;
  const auto start = [&](int64_t piece) { return min(piece * size + min(piece, larger), gathered.count); };
  const auto multiply = [&](int64_t turn, int64_t first, int64_t last, WeightPrefetcher& prefetch) {
    const int64_t top = start(turn * kPieces), bottom = start((turn + 1) * kPieces);
    for (int64_t piece = turn * kPieces, row = top, count; row < bottom; row += count) {
      count = start(++piece) - row;
      prefetch_outputs(conv.epilogue, gathered.output_rows + row, count, first, last);
      Piece::multiply(conv, gathered.starts + row, count, first, last, sums + (row - top), prefetch);
    }
    for_each_span(first, last, [&](auto span) { write_sums(conv, gathered, top, bottom - top, sums, span); });
  };
  for_each_turn(conv, column, end, ceil_div(pieces, kPieces), kPieces, multiply);
}

}  // namespace qruntime::ISA
