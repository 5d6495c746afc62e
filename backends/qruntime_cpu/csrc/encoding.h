// How quantized tensors lie in memory. These are the C++ twins of `Encoding` and `Packed`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace qruntime {

// These three are numbered as in describe.py.
enum class DType {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kUInt8,
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE8M0,
  kNone,
  kInt16
};
enum class Kind { kInt, kUInt, kFloat, kTable };
enum class Sharing { kRow, kMatrix, kStack };  // What the values that share a scale stay within.

constexpr int64_t size_of(DType type) {
  return type == DType::kFloat32 ? 4 : type <= DType::kBFloat16 || type == DType::kInt16 ? 2 : 1;
}
constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

constexpr int64_t kLineBytes = 64;

// Integer and table codes are held in panels of 16 rows, and a panel is a sequence of blocks of 32 columns.
// A block is `bits` cache lines, and a line has one 32-bit word for each row. Four consecutive columns make a quad,
// and byte j of a word always belongs to column j of a quad, so a shift and a mask leave one code in every byte.
constexpr int64_t kPanelRows = 16;
constexpr int64_t kBlockColumns = 32;
constexpr int kBlockQuads = 8;

// A code is cut into planes of 8, 4, 2 and 1 bits, from its low end: 7 bits have the last three, and 5 bits have 4
// and 1. A plane of `width` bits takes `width` lines, and each of its bytes serves 8 / width quads, the first lowest.
struct PlanePlace {
  int line;
  int bit;       // Where the piece is in its byte.
  int code_bit;  // Where it is in the code.
};

constexpr PlanePlace plane_place(int bits, int width, int quad) {
  const int before = bits & ~(2 * width - 1);
  return {before + quad * width / 8, quad * width % 8, before};
}

// What the sixteen codes of a table element stand for.
struct Table {
  float values[16];
  float unit = 0;  // If every value is an int8 times this, the integer kernels can take it. Otherwise 0.
  int excess = 0;  // Added to those integers, it makes `bytes`.
  uint8_t bytes[kLineBytes] = {};  // Four times over, for a shuffle of any width.

  explicit Table(const float* from) {
    std::copy_n(from, 16, values);
    for (const float step : {0.5f, 1.0f}) {
      const auto fits = [&](float value) { return std::abs(value / step) <= 127 && std::fmod(value, step) == 0; };
      if (std::all_of(values, values + 16, fits)) unit = step;
    }
    if (!unit) return;
    for (const float value : values) excess = std::max<int>(excess, std::abs(value / unit));
    if (excess > 16) excess = 128;
    for (int i = 0; i < kLineBytes; ++i) bytes[i] = values[i % 16] / unit + excess;
  }
};

struct Element {
  Kind kind;
  int bits;
  DType code;
  const Table* table = nullptr;

  // Signed codes are stored with this added, unless they are bytes in canonical rows.
  int stored_zero(bool in_panels = false) const {
    return kind == Kind::kInt && (bits < 8 || in_panels) ? 1 << (bits - 1) : 0;
  }

  // How wide the integers are that a code stands for, or 0 if it stands for other numbers.
  int integer_bits() const {
    if (table) return !table->unit ? 0 : table->excess < 128 ? 5 : 8;
    return kind == Kind::kFloat ? 0 : bits;
  }

  // The greatest number that a code stands for, before scaling.
  float greatest() const {
    if (kind == Kind::kInt) return (1 << (bits - 1)) - 1;
    if (kind == Kind::kUInt) return (1 << bits) - 1;
    if (kind == Kind::kFloat) return code == DType::kE4M3 ? 448 : code == DType::kE4M3Fnuz ? 240 : 57344;
    return *std::max_element(table->values, table->values + 16);
  }

  // The least that rounding gives, in a symmetric element. Below 8 bits, the extra negative code is worth having.
  float least() const {
    if (table) return *std::min_element(table->values, table->values + 16);
    return -greatest() - (bits < 8);
  }
};

// Sub-scales are small integers, which multiply one fp16 super-scale for each so many columns. So do their offsets.
constexpr int64_t kSuperColumns = 256;

// A stack of matrices, with a scale for each `block_rows` x `group` values.
struct Encoding {
  Element element;
  DType scale;   // kInt8 for sub-scales.
  DType offset;  // kUInt8 for a zero point, kInt8 beside sub-scales, and kNone if symmetric.
  int64_t matrices, rows, columns;
  int64_t block_rows, group;  // No larger than the matrix.
  int64_t groups;             // Along a row.
  Sharing sharing;
  bool row_global_scale;
  bool in_panels;  // Otherwise canonical: rows of codes, and a row-major grid of scales.
  bool has_global_scale = false;
  bool transposed = false;  // Unquantized weights alone may lie as [columns][rows].

  bool one_scale() const { return sharing == Sharing::kStack; }

  int stored_zero() const { return element.stored_zero(in_panels); }

  int64_t panels() const { return ceil_div(rows, kPanelRows); }
  int64_t panel_bytes() const { return ceil_div(columns, kBlockColumns) * element.bits * kLineBytes; }
  int64_t row_bytes() const { return ceil_div(columns * element.bits, 8); }
  int64_t matrix_bytes() const { return in_panels ? panels() * panel_bytes() : rows * row_bytes(); }

  bool has_sub_scales() const { return scale == DType::kInt8; }
  // A 2-bit element's sub-scales are unsigned nibbles, the first of two in the low half of a byte.
  bool has_nibble_scales() const { return has_sub_scales() && element.bits == 2; }
  // How many of each are stored for one row. A super-scale is followed by that of the offsets, if there are any.
  int64_t row_scales() const { return groups >> has_nibble_scales(); }
  int64_t row_super_scales() const {
    return has_sub_scales() * columns / kSuperColumns * (offset == DType::kNone ? 1 : 2);
  }

  // Scales that rows do not share follow their codes into panels, as [panel][group][16 rows].
  bool scales_in_panels() const { return in_panels && sharing == Sharing::kRow; }
  int64_t scale_rows() const { return scales_in_panels() ? panels() * kPanelRows : ceil_div(rows, block_rows); }
  int64_t matrix_scales() const { return one_scale() ? 0 : row_scales() * scale_rows(); }
  // Where a row's scales begin in a row-major grid.
  int64_t first_scale(int64_t row) const { return (sharing == Sharing::kRow ? row : row / block_rows) * groups; }
};

// Unquantized weights are floats of 16 or 32 bits that all have this scale.
inline constexpr float kUnitScale = 1;

constexpr Encoding float_encoding(DType type, int64_t matrices, int64_t rows, int64_t columns, bool transposed) {
  const Element element = {Kind::kFloat, static_cast<int>(8 * size_of(type)), type};
  return {element, DType::kFloat32, DType::kNone, matrices, rows,  columns,   rows, columns,
          1,       Sharing::kStack, false,        false,    false, transposed};
}

// Floats of any of the three types, such as a bias. Null stands for none.
struct Values {
  const uint8_t* memory;
  DType type;

  explicit operator bool() const { return memory; }
  Values from(int64_t index) const { return {memory ? memory + index * size_of(type) : nullptr, type}; }
};

// The memory of a quantized tensor. Parts that the encoding lacks are null.
template <class Byte>
struct Parts {
  const Encoding* encoding;
  Byte *data, *scale, *offset, *global_scale, *super_scale = nullptr;

  Parts matrix(int64_t index) const {
    const Encoding& e = *encoding;
    const int64_t scales = index * e.matrix_scales();
    return {encoding,
            data + index * e.matrix_bytes(),
            scale + scales * size_of(e.scale),
            offset ? offset + scales * size_of(e.offset) : nullptr,
            e.row_global_scale ? global_scale + index * e.rows * sizeof(float) : global_scale,
            super_scale ? super_scale + index * e.scale_rows() * e.row_super_scales() * 2 : nullptr};
  }
};

using Weight = Parts<const uint8_t>;
using WritableWeight = Parts<uint8_t>;

}  // namespace qruntime
