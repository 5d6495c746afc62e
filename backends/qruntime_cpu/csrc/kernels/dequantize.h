// From codes to floats, with the very roundings of `Quantized.values`.
#pragma once

#include "kernels/panel_codes.h"

namespace qruntime::ISA {

// `count` columns of a canonical row from `column` on. `codes` and `to` begin at that column.
inline void dequantize_columns(const Weight& matrix, int64_t row, int64_t column, int64_t count, const uint8_t* codes,
                               float* to) {
  const Encoding& e = *matrix.encoding;
  if (const float* table = e.element.table()) {
    for (int64_t i = 0; i < count; ++i) to[i] = table[codes[i]];
  } else {
    widen(codes, e.element.bits < 8 ? DType::kUInt8 : e.element.code, to, count);
  }
  const int64_t first_scale = e.first_scale(row);
  const bool has_offset = e.offset < DType::kInt8;
  for (int64_t group = e.groups == 1 ? 0 : column / e.group, i = 0; i < count; ++group) {
    const Affine<float> affine = grid_affine(matrix, first_scale + group);
    const float offset = has_offset ? affine.offset : -0.0f;  // Adding this keeps the sign of a zero.
    const int64_t end = min((group + 1) * e.group - column, count);
    for (; i + kLanes <= end; i += kLanes) store(to + i, (load<Floats>(to + i) - affine.zero) * affine.scale + offset);
    for (; i < end; ++i) to[i] = (to[i] - affine.zero) * affine.scale + offset;
  }
}

inline void dequantize_row(const Weight& matrix, int64_t row, const uint8_t* codes, float* to) {
  dequantize_columns(matrix, row, 0, matrix.encoding->columns, codes, to);
}

// Whole blocks of a panel, as to[column * stride + vector]. With `Scaled`, the groups must be regular.
template <int Width, bool Scaled>
NOINLINE void unpack_floats(const Weight& matrix, int64_t panel, int64_t column, int64_t count, Floats* to,
                            int64_t stride) {
  const FloatUnpacker<Width> unpack(matrix.encoding->element);
  BlockReader<bits_of(Width), 1> blocks(matrix, panel, column);
  ScaleReader<1> reader(matrix, panel, column, 0);
  Scales<kPanelVectors> scales = {};
  for (Floats& scale : scales.scale) scale = splat(1);
  for (int64_t k = column; k < column + count; k += kBlockColumns, blocks.next()) {
    UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad, to += 4 * stride) {
      if (Scaled && quad % 4 == 0) reader.advance(k + 4 * quad, scales);
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats weights[4];
        unpack(blocks.vector(v), quad, scales.scale[v], scales.offset[v], weights);
        UNROLL
        for (int j = 0; j < 4; ++j) to[j * stride + v] = weights[j];
      }
    }
  }
}

// The same for groups of any size: first the codes, then their scales.
inline void dequantize_blocks(const Weight& matrix, int64_t panel, int64_t column, int64_t count, Floats* to,
                              int64_t stride) {
  const Encoding& e = *matrix.encoding;
  with_width(e.element, [&](auto width) { unpack_floats<width, false>(matrix, panel, column, count, to, stride); });
  for (int64_t group = column / e.group, i = 0; i < count; ++group) {
    PanelAffine affine;
    read_panel_affine(matrix, min(panel, e.panels() - 1), group, affine);
    if (e.offset >= DType::kInt8) std::fill_n(affine.offset, kPanelVectors, splat(-0.0f));
    for (const int64_t end = min((group + 1) * e.group - column, count); i < end; ++i) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats& value = to[i * stride + v];
        value = (value - affine.zero[v]) * affine.scale[v] + affine.offset[v];
      }
    }
  }
}

inline void dequantize_panel(const Weight& matrix, int64_t panel, int64_t column, float* to) {
  Floats by_column[kDequantizeColumns][kPanelVectors];
  const int64_t count = min(kDequantizeColumns, matrix.encoding->columns - column);
  dequantize_blocks(matrix, panel, column, count, by_column[0], kPanelVectors);
  transpose(by_column, kPanelRows, round_up(count, kLanes), kPanelRows, to, kDequantizeColumns);
}

}  // namespace qruntime::ISA
