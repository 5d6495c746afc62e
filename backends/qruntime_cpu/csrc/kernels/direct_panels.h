// Few rows times a weight in panels: codes are unpacked in registers, and multiplied at once.
#pragma once

#include "kernels/panel_codes.h"

namespace qruntime::ISA {

constexpr int kStripVectors = kStripColumns / kLanes;
constexpr int kDirectRows = 4;

// totals[Rows][kStripVectors] += x * (kTilePanels panels)^T, for int8 inputs whose runs are whole blocks.
template <int Width, int Rows>
NOINLINE void direct_integer_tile(const Plan& plan, const Weight& matrix, int64_t panel, const uint8_t* const* rows,
                                  Floats* totals) {
  constexpr Arithmetic kHow = kHasDot || Width > 5 ? Arithmetic::kDot : Arithmetic::kShort;
  const int64_t depth = plan.runs_offset, run = plan.run;
  const bool asymmetric = matrix.offset;
  const uint8_t* x[Rows];
  std::copy_n(rows, Rows, x);
  BlockReader<bits_of(Width), kTilePanels> blocks(matrix, panel, 0);
  ScaleReader<kTilePanels> reader(matrix, panel, 0, plan.center);
  Scales<kTileVectors> scales = {};

  for (int64_t k = 0, runs = plan.runs_offset; k < depth; runs += sizeof(Run)) {
    const int64_t begin = k, end = min(k + run, depth);
    RunSums<kHow, Rows, kTileVectors> sums(x, runs);
    do {
      blocks.prefetch();
      UNROLL
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        Words weights[kTileVectors];
        UNROLL
        for (int v = 0; v < kTileVectors; ++v) weights[v] = unpack_integers<Width>(blocks.vector(v), quad);
        sums.add(weights, k + 4 * quad);
      }
      blocks.next();
    } while ((k += kBlockColumns) < end);
    reader.advance(begin, scales);
    sums.add_to(totals, kStripVectors, scales, asymmetric);
  }
}

constexpr int kFloatPanels = kPanelVectors == 1 ? 2 : 1;

// totals[Rows][kStripVectors] = x * (kFloatPanels panels)^T, for float inputs and regular groups.
template <int Width, int Rows>
NOINLINE void direct_float_tile(const Plan& plan, const Weight& matrix, int64_t panel, const uint8_t* const* rows,
                                Floats* totals) {
  constexpr int kVectors = kFloatPanels * kPanelVectors;
  constexpr int kChains = Rows * kVectors <= 4 ? 2 : 1;  // Enough separate sums to hide the latency of an addition.
  const int64_t columns = plan.weight.columns;
  const FloatUnpacker<Width> unpack(plan.weight.element);
  BlockReader<bits_of(Width), kFloatPanels> blocks(matrix, panel, 0);
  ScaleReader<kFloatPanels> reader(matrix, panel, 0, 0);
  Scales<kVectors> scales = {};
  Floats sums[kChains][Rows][kVectors] = {};

  for (int64_t k = 0; k < columns; k += kBlockColumns, blocks.next()) {
    blocks.prefetch();
    UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      if (quad % 4 == 0) reader.advance(k + 4 * quad, scales);
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats weights[4];
        unpack(blocks.vector(v), quad, scales.scale[v], scales.offset[v], weights);
        UNROLL
        for (int j = 0; j < 4; ++j) {
          UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Floats x = splat(reinterpret_cast<const float*>(rows[r])[k + 4 * quad + j]);
            sums[j % kChains][r][v] = fma(weights[j], x, sums[j % kChains][r][v]);
          }
        }
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[r * kStripVectors + v] = kChains == 1 ? sums[0][r][v] : sums[0][r][v] + sums[kChains - 1][r][v];
    }
  }
}

inline void multiply_panels_directly(const Strip& strip, Floats* totals) {
  const Plan& plan = *strip.plan;
  const bool in_float = plan.arithmetic == Arithmetic::kFloat;
  for (int64_t column = 0; column < strip.columns; column += (in_float ? kFloatPanels : kTilePanels) * kPanelRows) {
    for_even_pieces(strip.rows, kDirectRows, [&](int row, int count) {
      with_width(plan.weight.element, [&](auto width) {
        with_constant<1, 2, 3, 4>(count, [&](auto rows) {
          constexpr int kWidth = decltype(width)::value;
          (in_float ? direct_float_tile<kWidth, rows>
                    : direct_integer_tile<kWidth, rows>)(plan, strip.matrix, (strip.first_column + column) / kPanelRows,
                                                         strip.x + row, totals + row * kStripVectors + column / kLanes);
        });
      });
    });
  }
}

}  // namespace qruntime::ISA
