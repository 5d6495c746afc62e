// Few rows times a weight in panels: codes are unpacked in registers, and multiplied at once.
#pragma once

#include "kernels/panel_codes.h"

namespace qruntime::ISA {

constexpr int kDirectRows = 4, kStripPanels = kStripColumns / kPanelRows;

// With more rows than the registers hold, the weights are read in several passes, and only the first meets memory. So
// that memory stays busy, each pass then fetches its share of the next strip.
struct Pass {
  int index, count;
};

// totals[Rows][kStripVectors] += x * panels^T, for int8 inputs whose runs are whole blocks, or with `Halves` half of
// one. The panels come in whole tiles, which take turns at each run.
template <int Width, int Rows, bool Halves = false>
NOINLINE void direct_integer_tiles(const Strip& strip, int64_t first_panel, int panels, const uint8_t* const* rows,
                                   Pass pass, Floats* totals) {
  constexpr int kWords = kQuadWords<Width>, kParts = Halves ? 2 : 1, kPartWords = kBlockQuads * kWords / kParts;
  const Plan& plan = *strip.plan;
  const int64_t depth = plan.runs_offset / kWords, step = plan.run * kParts;
  const bool asymmetric = strip.matrix.offset;
  // One panel's turn at widened bytes is so long that memory would see a single stream. So the prefetches go round
  // all the panels, a line for each quad.
  const bool spreads = Width == 8 && kWords == 2 && kTilePanels == 1 && !Halves && panels == kStripPanels;
  const uint8_t* x[Rows];
  UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = rows[r];
  const IntegerUnpacker<Width> unpack(plan.weight.element);
  const BlockReader<bits_of(Width), kTilePanels> start(strip.matrix, first_panel, 0);
  ScaleReader<is_table(Width)> reader(strip.matrix, first_panel, panels, 0, plan.center);
  Scales<kStripVectors> unusual;
  const int64_t panel_bytes = plan.weight.panel_bytes();
  const uint8_t* own_codes = strip.matrix.data + strip.first_column / kPanelRows * panel_bytes;
  const float pace = Rows > 1 ? 1.0f / pass.count : 1;
  const int64_t to_share = intptr_t(strip.next_codes) - intptr_t(own_codes) + int64_t(pass.index * panel_bytes * pace);

  for (int64_t begin = 0, runs = plan.runs_offset; begin < depth; begin += step) {
    const int64_t end = min(begin + step, depth), offset = start.offset_of(begin);
    const int64_t ahead =
        Rows > 1 && pass.count > 1 ? to_share + int64_t(offset * pace) - offset : start.distance_ahead(begin, panels);
    int64_t spread = ahead;
    UNROLL
    for (int part = 0; part < kParts; ++part, runs += sizeof(Run)) {
      reader.advance(begin + part * kBlockColumns / 2, unusual);
      for (int panel = 0; panel < panels; panel += kTilePanels) {
        auto blocks = start.moved(panel, begin);
        RunSums<kIntegerArithmetic<Width>, Rows, kTileVectors> sums(x, runs);
        int64_t k = begin;
        do {
          if (part == 0 && !spreads) blocks.prefetch(ahead, Rows == 1 || pass.count == 1);
          UNROLL
          for (int word = part * kPartWords; word < (part + 1) * kPartWords; ++word) {
            if (const int quad = word / kWords; spreads && word % kWords == 0)
              start.moved(quad % kStripPanels, begin).prefetch_line(spread + quad / kStripPanels * kLineBytes);
            Words weights[kTileVectors];
            UNROLL
            for (int v = 0; v < kTileVectors; ++v)
              weights[v] = quad_word<Width>(unpack(blocks.vector(v), word / kWords), word % kWords);
            sums.add(weights, k * kWords + 4 * word);
          }
          blocks.next(), spread += kBlockQuads / kStripPanels * kLineBytes;
        } while (!Halves && (k += kBlockColumns) < end);
        Scales<kTileVectors> scales = {};
        reader.get(panel, unusual, scales);
        sums.add_to(totals + panel * kPanelVectors, kStripVectors, scales, asymmetric);
      }
    }
  }
}

// One row leaves registers for more panels, which give memory more streams.
constexpr int float_panels(int rows) {
  return kPanelVectors == 1 ? (rows == 1 ? 4 : 2) : kPanelVectors == 2 && rows == 1 ? 2 : 1;
}

// totals[Rows][kStripVectors] = x * (float_panels(Rows) panels)^T, for float inputs and regular groups.
// `ScalesLast` is for int8 with one scale a row, which can wait for the finished sums.
template <int Width, int Rows, bool ScalesLast = false>
NOINLINE void direct_float_tile(const Weight& matrix, int64_t panel, const uint8_t* const* rows, Floats* totals) {
  constexpr int kFloatPanels = float_panels(Rows), kVectors = kFloatPanels * kPanelVectors;
  constexpr int kChains =
      kVectors < 4 && Rows * kVectors <= 4 ? 2 : 1;  // Enough separate sums to hide the latency of an addition.
  const int64_t columns = matrix.encoding->columns;
  const FloatUnpacker<Width> unpack(matrix.encoding->element);
  BlockReader<bits_of(Width), kFloatPanels> blocks(matrix, panel, 0);
  ScaleReader<Width == kTableCodes> reader(matrix, panel, kFloatPanels, 0, 0);
  Scales<kStripVectors> unusual;
  Scales<kVectors> scales = {};
  Floats sums[kChains][Rows][kVectors] = {};

  for (int64_t k = 0; k < columns; k += kBlockColumns, blocks.next()) {
    blocks.prefetch(blocks.distance_ahead(k, kFloatPanels));
    UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      if (!ScalesLast && quad % 4 == 0 && reader.advance(k + 4 * quad, unusual)) reader.get(0, unusual, scales);
      typename FloatUnpacker<Width>::Quad codes[kVectors];
      UNROLL
      for (int v = 0; v < kVectors; ++v) codes[v] = unpack.load_quad(blocks.vector(v), quad);
      UNROLL
      for (int j = 0; j < 4; ++j) {
        Floats weights[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (ScalesLast) {
            weights[v] = to_floats((Ints)((codes[v] ^ 0x80808080) << (24 - 8 * j)) >> 24);
          } else {
            weights[v] = unpack.column(codes[v], j, scales.scale[v], scales.offset[v]);
          }
        }
        UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats x = splat(reinterpret_cast<const float*>(rows[r])[k + 4 * quad + j]);
          UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[j % kChains][r][v] = pinned(fma(weights[v], x, sums[j % kChains][r][v]));
        }
      }
    }
  }
  if (ScalesLast && reader.advance(0, unusual)) reader.get(0, unusual, scales);
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats sum = kChains == 1 ? sums[0][r][v] : sums[0][r][v] + sums[kChains - 1][r][v];
      totals[r * kStripVectors + v] = ScalesLast ? sum * scales.scale[v] : sum;
    }
  }
}

// Memory delivers four streams a quarter faster than one, but only if they are long enough to get going.
constexpr int64_t kShortestStreamBytes = 8192;

// The kernels' own prefetching leaves out the start of each stream, and some of it is dropped on a new page.
inline void prefetch_starts(const Weight& matrix, int64_t first_panel, int panels) {
  const Encoding& e = *matrix.encoding;
  prefetch_streams(matrix.data + first_panel * e.panel_bytes(), e.panel_bytes(), panels);
  for (int64_t panel = first_panel; e.scales_in_panels() && panel < first_panel + panels; ++panel) {
    for (int64_t group = 0; group < kGroupsAhead; group += 2) {
      const int64_t index = (panel * e.row_scales() + group) * kPanelRows;
      prefetch_far(matrix.scale + index * size_of(e.scale));
      if (matrix.offset) prefetch_far(matrix.offset + index * size_of(e.offset));
    }
  }
}

inline void multiply_panels_directly(const Strip& strip, Floats* totals) {
  const Encoding& e = strip.plan->weight;
  const bool in_float = strip.plan->arithmetic == Arithmetic::kFloat;
  const int64_t first = strip.first_column / kPanelRows, panels = ceil_div(strip.columns, kPanelRows);
  const int together = in_float                                 ? float_panels(strip.rows)
                       : e.panel_bytes() < kShortestStreamBytes ? kTilePanels
                                                                : round_up(panels, kTilePanels);
  prefetch_starts(strip.matrix, first, together);
  for (int64_t panel = 0; panel < panels; panel += together) {
    const bool in_halves = !in_float && strip.plan->run < kBlockColumns;
    Pass pass = {0, int(ceil_div(strip.rows, kDirectRows))};
    for_even_pieces(strip.rows, in_halves ? 1 : kDirectRows, [&](int row, int count) {
      with_integer_width(e.element, [&](auto width) {
        constexpr int kWidth = decltype(width)::value;
        Floats* to = totals + row * kStripVectors + panel * kPanelVectors;
        const uint8_t* const* x = strip.x + row;
        if (in_halves) return direct_integer_tiles<kWidth, 1, true>(strip, first + panel, together, x, pass, to);
        if (kWidth == 8 && in_float && count == 1 && e.groups == 1 && e.element.kind == Kind::kInt)
          return direct_float_tile<8, 1, true>(strip.matrix, first + panel, x, to);
        with_constant<1, 2, 3, 4>(count, [&](auto rows) {
          if (in_float)
            return direct_float_tile<std::max(kWidth, kTableCodes), rows>(strip.matrix, first + panel, x, to);
          direct_integer_tiles<kWidth, rows>(strip, first + panel, together, x, pass, to);
        });
      });
      ++pass.index;
    });
  }
}

}  // namespace qruntime::ISA
