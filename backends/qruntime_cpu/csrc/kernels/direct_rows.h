// Few rows times a row-major weight of 8 bits or more. Here a vector runs along K, and its lanes are added up at the
// end.
#pragma once

#include "kernels/direct_panels.h"

namespace qruntime::ISA {

constexpr int kDotRows = 3;     // Of x.
constexpr int kDotWeights = 4;  // Rows of the weight.

// The two classes below multiply kColumns columns at a step. uint8 codes are centred, by flipping their top bit.
template <DType Code>
struct FloatDot {
  using Sum = Floats;
  static constexpr int kParts = is_float8(Code) ? 2 : 1;
  static constexpr int kColumns = kParts * kLanes, kCodeBytes = size_of(Code);
  static constexpr bool kHasRuns = false, kAsymmetric = Code == DType::kUInt8;
  static constexpr float kFactor = float8_factor(Code);

  INLINE static void load_weights(const uint8_t* from, Floats* to) {
    if constexpr (is_float8(Code)) {
      widen_float16(float8_to_float16<Code>(load_int8_as_shorts(from)), to);
    } else {
      *to = kAsymmetric ? to_floats((Ints)load_uint8(from) - 128) : load_as_floats<Code>(from);
    }
  }
  INLINE static Floats load_x(const uint8_t* row, int64_t column) { return load<Floats>(row + column * sizeof(float)); }
  INLINE static Floats add(Floats sum, Floats weights, Floats x) { return fma(weights, x, sum); }
  INLINE static Floats finish(Floats sum) { return sum; }
};

// x86 has no product of two signed bytes, so it takes both as int16.
template <DType Code>
struct IntegerDot {
  using Sum = Words;
  static constexpr int kParts = 1;
  static constexpr int kColumns = (kX86 ? 2 : 4) * kLanes, kCodeBytes = 1;
  static constexpr bool kHasRuns = true, kAsymmetric = Code == DType::kUInt8;
  static constexpr float kFactor = 1;

  INLINE static void load_weights(const uint8_t* from, Words* to) {
    *to = kX86 ? (Words)load_int8_as_shorts(from) : load<Words>(from);
    if (kAsymmetric) *to ^= kX86 ? 0xff80ff80 : 0x80808080;
  }
  INLINE static Words load_x(const uint8_t* row, int64_t column) {
    if (!kHasDot) return load<Words>(row + 2 * column);
    return kX86 ? (Words)load_int8_as_shorts(row + column) : load<Words>(row + column);
  }
  INLINE static Words add(Words sum, Words weights, Words x) {
    return multiply_add<kX86 ? Arithmetic::kWide : Arithmetic::kDot>(sum, weights, x);
  }
  INLINE static Floats finish(Words sum) { return to_floats((Ints)sum); }
};

template <class Dot, int Rows>
struct DotSums {
  typename Dot::Sum products[Rows][kDotWeights] = {};
  Floats inputs[Rows] = {};  // Float inputs have no runs to bring their sums, which offsets need.

  INLINE void add(const uint8_t* const* x, int64_t column, const uint8_t* const* weights, int64_t offset) {
    typename Dot::Sum values[Dot::kParts][Rows];
    UNROLL
    for (int part = 0; part < Dot::kParts; ++part) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        values[part][r] = Dot::load_x(x[r], column + part * kLanes);
        if constexpr (Dot::kAsymmetric && !Dot::kHasRuns) inputs[r] += values[part][r];
      }
    }
    UNROLL
    for (int w = 0; w < kDotWeights; ++w) {
      typename Dot::Sum codes[Dot::kParts];
      Dot::load_weights(weights[w] + offset * Dot::kCodeBytes, codes);
      UNROLL
      for (int part = 0; part < Dot::kParts; ++part) {
        UNROLL
        for (int r = 0; r < Rows; ++r) products[r][w] = Dot::add(products[r][w], codes[part], values[part][r]);
      }
    }
  }
};

// The rows of the weight that are multiplied together. They are far apart, so that each is a long stream of its own.
struct WeightRows {
  int64_t first, stride;
  int64_t ahead, ahead_step;  // Where each stream prefetches, from its row's start, and how that moves with each block.
};

// out[Rows][kStripColumns] = x * (kDotWeights rows)^T. Groups and runs are whole blocks.
template <class Dot, int Rows>
NOINLINE void direct_dot_tile(const Plan& plan, const Weight& matrix, const WeightRows& chosen,
                              const uint8_t* const* rows, float* out) {
  const Encoding& e = plan.weight;
  const int64_t columns = e.columns, whole_blocks = columns / kBlockColumns * kBlockColumns;
  // With one scale for each row on both sides, all the runs that int32 can hold are taken as one.
  const bool merged = !Dot::kAsymmetric && e.groups == 1 && plan.input.group == columns && columns < (1 << 17);
  const int64_t stretch = Dot::kHasRuns && !merged ? plan.run : e.group;
  const uint8_t *x[Rows], *weights[kDotWeights];
  int64_t first_scale[kDotWeights];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = rows[r];
  UNROLL
  for (int w = 0; w < kDotWeights; ++w) {
    const int64_t row = min(chosen.first + w * chosen.stride, e.rows - 1);
    weights[w] = matrix.data + row * columns * Dot::kCodeBytes;
    first_scale[w] = e.first_scale(row);
  }
  int64_t ahead = chosen.ahead;
  Floats totals[Rows][kDotWeights] = {};
  float scale[kDotWeights] = {}, offset[kDotWeights] = {};

  int64_t group = 0, group_start = 0;
  for (int64_t begin = 0, runs = plan.runs_offset; begin < columns; begin += stretch, runs += sizeof(Run)) {
    if (begin == group_start) {
      UNROLL
      for (int w = 0; w < kDotWeights; ++w) {
        const Affine<float> affine = Dot::kAsymmetric
                                         ? grid_affine(matrix, first_scale[w] + group)
                                         : Affine<float>{value_at(matrix.scale, e.scale, first_scale[w] + group), 0, 0};
        scale[w] = affine.scale * Dot::kFactor;
        offset[w] = (128 - affine.zero) * affine.scale + affine.offset;
      }
      ++group, group_start += e.group;
    }

    DotSums<Dot, Rows> sums;
    const int64_t end = min(begin + stretch, columns);
    int64_t k = begin;
    for (; k < min(end, whole_blocks); k += kBlockColumns) {
      UNROLL
      for (int w = 0; w < kDotWeights; ++w) {
        prefetch_far(weights[w] + ahead);
        if (Dot::kCodeBytes * kBlockColumns > kLineBytes) prefetch_far(weights[w] + ahead + kLineBytes);
      }
      ahead += chosen.ahead_step;
      UNROLL
      for (int i = 0; i < kBlockColumns; i += Dot::kColumns) sums.add(x, k + i, weights, k + i);
    }
    if (__builtin_expect(k < end, 0)) {
      uint8_t padded[kDotWeights][kBlockColumns * Dot::kCodeBytes] = {};
      const uint8_t* tails[kDotWeights];
      UNROLL
      for (int w = 0; w < kDotWeights; ++w) {
        for (int64_t i = 0; i < kBlockColumns * Dot::kCodeBytes; ++i) {
          padded[w][i] = i < (end - k) * Dot::kCodeBytes ? weights[w][k * Dot::kCodeBytes + i] : 0;
        }
        tails[w] = padded[w];
      }
      for (int64_t i = 0; k + i < end; i += Dot::kColumns) sums.add(x, k + i, tails, i);
    }

    UNROLL
    for (int r = 0; r < Rows; ++r) {
      static constexpr Run kUnscaled = {0, 1, 0};
      const Run& run = Dot::kHasRuns ? *reinterpret_cast<const Run*>(x[r] + runs) : kUnscaled;
      const Floats inputs = Dot::kHasRuns ? splat(run.sum / kLanes) : sums.inputs[r];
      UNROLL
      for (int w = 0; w < kDotWeights; ++w) {
        Floats scaled = Dot::finish(sums.products[r][w]) * scale[w];
        if (Dot::kAsymmetric) scaled = fma(inputs, splat(offset[w]), scaled);
        totals[r][w] = fma(scaled, splat(run.scale), totals[r][w]);
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < kDotWeights; ++w) out[r * kStripColumns + w * chosen.stride] = fold(totals[r][w], kAdd);
  }
}

template <class Dot>
void multiply_rows_with(const Strip& strip, float* totals) {
  const int64_t depth = strip.plan->weight.row_bytes(), stride = ceil_div(strip.columns, kDotWeights);
  // Where x takes several passes, each prefetches its share of the next rows.
  const int64_t passes = ceil_div(strip.rows, kDotRows), step = ceil_div(kBlockColumns * Dot::kCodeBytes, passes),
                share = depth / passes;
  prefetch_streams(strip.matrix.data + strip.first_column * depth, stride * depth, kDotWeights);
  for (int64_t column = 0; column < stride; ++column) {
    WeightRows chosen = {strip.first_column + column, stride, passes == 1 ? kStreamBytesAhead : depth, step};
    for_even_pieces(strip.rows, kDotRows, [&](int row, int count) {
      with_constant<1, 2, 3>(count, [&](auto rows) {
        direct_dot_tile<Dot, rows>(*strip.plan, strip.matrix, chosen, strip.x + row,
                                   totals + row * kStripColumns + column);
      });
      chosen.ahead += share;
    });
  }
}

inline void multiply_rows_directly(const Strip& strip, Floats* totals) {
  const DType code = strip.plan->weight.element.code;
  float* out = reinterpret_cast<float*>(totals);
  if (strip.plan->arithmetic == Arithmetic::kFloat) {
    with_constant<DType::kInt8, DType::kUInt8, DType::kE4M3, DType::kE5M2, DType::kE4M3Fnuz, DType::kE5M2Fnuz,
                  DType::kFloat32, DType::kFloat16, DType::kBFloat16>(
        code, [&](auto known) { multiply_rows_with<FloatDot<known>>(strip, out); });
  } else {
    with_constant<DType::kInt8, DType::kUInt8>(code,
                                               [&](auto known) { multiply_rows_with<IntegerDot<known>>(strip, out); });
  }
}

}  // namespace qruntime::ISA
