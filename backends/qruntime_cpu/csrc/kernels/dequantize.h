// From codes to floats, with the very roundings of `Quantized.values`.
#pragma once

#include "kernels/panel_codes.h"

namespace qruntime::ISA {

// Some columns of a canonical row. `codes` and `to` begin at the first of them.
struct RowPiece {
  int64_t row, column, count;
  const uint8_t* codes;
  float* to;
};

template <DType Code>
NOINLINE void dequantize_piece_of(const Weight& matrix, const RowPiece& piece) {
  const Encoding& e = *matrix.encoding;
  const bool has_offset = e.offset <= DType::kInt8;
  for (int64_t group = e.groups == 1 ? 0 : piece.column / e.group, begin = 0; begin < piece.count; ++group) {
    const int64_t end = min((group + 1) * e.group - piece.column, piece.count);
    const Affine<float> affine = e.has_sub_scales() ? sub_scaled_affine(matrix, piece.row, group)
                                                    : grid_affine(matrix, e.first_scale(piece.row) + group);
    const float offset = has_offset ? affine.offset : -0.0f;  // Adding this keeps the sign of a zero.
    widen_from<Code>(piece.codes + begin * size_of(Code), piece.to + begin, end - begin, [&](Floats code) {
      return Code == DType::kUInt8 ? (code - affine.zero) * affine.scale + offset : code * affine.scale;
    });
    begin = end;
  }
}

inline void dequantize_piece(const Weight& matrix, RowPiece piece) {
  const Element element = matrix.encoding->element;
  DType type = element.bits < 8 ? DType::kUInt8 : element.code;
  if (const Table* table = element.table) {
    for (int64_t i = 0; i < piece.count; ++i) piece.to[i] = table->values[piece.codes[i]];
    piece.codes = reinterpret_cast<uint8_t*>(piece.to), type = DType::kFloat32;
  }
  with_dtype(type, [&](auto code) { dequantize_piece_of<code>(matrix, piece); });
}

inline void dequantize_row(const Weight& matrix, int64_t row, const uint8_t* codes, float* to) {
  dequantize_piece(matrix, {row, 0, matrix.encoding->columns, codes, to});
}

// Whole blocks of a panel, as to[column * stride + vector]. With `Scaled`, the groups must be regular.
template <int Width, bool Scaled>
NOINLINE void unpack_floats(const Weight& matrix, int64_t panel, int64_t column, int64_t count, Floats* to,
                            int64_t stride) {
  const FloatUnpacker<Width> unpack(matrix.encoding->element);
  BlockReader<bits_of(Width), 1> blocks(matrix, panel, column);
  ScaleReader<Width == kTableCodes> reader(matrix, panel, 1, column, 0);
  Scales<kStripVectors> unusual;
  Scales<kPanelVectors> scales = {};
  for (Floats& scale : scales.scale) scale = splat(1);
  for (int64_t k = column; k < column + count; k += kBlockColumns, blocks.next()) {
    UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad, to += 4 * stride) {
      if (Scaled && quad % 4 == 0 && reader.advance(k + 4 * quad, unusual)) reader.get(0, unusual, scales);
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto codes = unpack.load_quad(blocks.vector(v), quad);
        UNROLL
        for (int j = 0; j < 4; ++j) to[j * stride + v] = unpack.column(codes, j, scales.scale[v], scales.offset[v]);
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
    if (e.offset > DType::kInt8) std::fill_n(affine.offset, kPanelVectors, splat(-0.0f));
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
