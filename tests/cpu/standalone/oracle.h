// Random operands, and what they mean in double precision. Nothing here uses the kernels.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace qruntime::check {

// Every buffer has its exact size, so that the sanitizer sees the first byte out of bounds.
using Bytes = std::vector<uint8_t>;

inline std::mt19937 generator;
inline std::string current_case;

inline int64_t draw(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

template <class T>
T pick(std::initializer_list<T> options) {
  return options.begin()[draw(0, options.size() - 1)];
}

inline DType any_float_type() { return pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }
inline DType any_float8_type() { return pick({DType::kE4M3, DType::kE5M2, DType::kE4M3Fnuz, DType::kE5M2Fnuz}); }

inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

template <class T>
T* data_or_null(std::vector<T>& values) {
  return values.empty() ? nullptr : values.data();
}

struct FloatFields {
  int exponent_bits, mantissa_bits, bias;
};

inline FloatFields fields_of(DType type) {
  constexpr FloatFields kFields[] = {{8, 23, 127}, {5, 10, 15}, {8, 7, 127}, {},        {},
                                     {4, 3, 7},    {5, 2, 15},  {4, 3, 8},   {5, 2, 16}};
  return kFields[static_cast<int>(type)];
}

inline double decode(uint32_t bits, DType type) {
  if (type == DType::kInt8) return static_cast<int8_t>(bits);
  if (type == DType::kUInt8) return bits;
  if (type == DType::kE8M0) return bits == 255 ? NAN : std::ldexp(1.0, int(bits) - 127);
  const auto [exponent_bits, mantissa_bits, bias] = fields_of(type);
  const int top = (1 << exponent_bits) - 1, exponent = bits >> mantissa_bits & top;
  const uint32_t mantissa = bits & ((1 << mantissa_bits) - 1);
  const double sign = bits >> (exponent_bits + mantissa_bits) ? -1 : 1;
  if (type == DType::kE4M3 ? (bits & 0x7f) == 0x7f : type >= DType::kE4M3Fnuz && bits == 0x80) return NAN;
  if (exponent == top && (type <= DType::kBFloat16 || type == DType::kE5M2)) return mantissa ? NAN : sign * INFINITY;
  return sign *
         std::ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
}

inline double item(const Bytes& bytes, DType type, int64_t index) {
  uint32_t bits = 0;
  std::memcpy(&bits, &bytes.at(index * size_of(type)), size_of(type));
  return decode(bits, type);
}

// Floats from 1/8 to 4 in size, or any finite codes. With `extreme`, only the integer codes that strain sums most.
inline Bytes random_items(DType type, int64_t count, bool positive = false, bool extreme = false) {
  Bytes bytes(count * size_of(type));
  for (int64_t i = 0; i < count; ++i) {
    uint32_t bits = extreme ? 0x80 : draw(0, 255);
    if (type == DType::kE8M0) bits = draw(124, 128);
    if (type <= DType::kBFloat16 || (positive && type == DType::kE4M3)) {
      const auto [exponent_bits, mantissa_bits, bias] = fields_of(type);
      const uint32_t sign = positive ? 0 : draw(0, 1);
      bits = (sign << exponent_bits | (bias + (extreme ? 0 : draw(-3, 1)))) << mantissa_bits;
      if (!extreme) bits |= draw(0, (1 << mantissa_bits) - 1);
    }
    if (!std::isfinite(decode(bits, type))) bits = 0;
    std::memcpy(&bytes[i * size_of(type)], &bits, size_of(type));
  }
  return bytes;
}

// The relative size of one rounding.
inline double rounding_of(DType type) { return std::ldexp(1.0, -1 - fields_of(type).mantissa_bits); }

inline void require_close(double found, double exact, double error, DType type, int64_t index) {
  const double smallest_normal = std::ldexp(1.0, 1 - fields_of(type).bias);
  const double allowed = error + rounding_of(type) * std::max(std::abs(exact) + error, smallest_normal);
  const bool overflows = type == DType::kFloat16 && std::isinf(found) && std::abs(exact) + error > 65504;
  if (overflows || std::abs(found - exact) <= allowed) return;
  require(false, "output " + std::to_string(index) + " is " + std::to_string(found) + ", not " + std::to_string(exact));
}

// A quantized tensor in either layout.
struct Tensor {
  Encoding e;
  Bytes data, scale, offset, global_scale, super_scale;

  explicit Tensor(const Encoding& encoding) : e(encoding), data(e.matrices * e.matrix_bytes()) {
    const int64_t scales = std::max<int64_t>(e.matrices * e.matrix_scales(), 1);
    scale = Bytes(scales * size_of(e.scale));
    if (e.offset != DType::kNone) offset = Bytes(scales * size_of(e.offset));
    super_scale = Bytes(2 * e.matrices * e.scale_rows() * e.row_super_scales());
    if (e.has_global_scale) global_scale = Bytes(4 * (e.row_global_scale ? e.matrices * e.rows : 1));
  }

  Weight weight() {
    return {&e, data.data(), scale.data(), data_or_null(offset), data_or_null(global_scale), data_or_null(super_scale)};
  }
  WritableWeight writable() {
    return {&e, data.data(), scale.data(), data_or_null(offset), data_or_null(global_scale), data_or_null(super_scale)};
  }
  bool operator==(const Tensor& other) const {
    return data == other.data && scale == other.scale && offset == other.offset && global_scale == other.global_scale &&
           super_scale == other.super_scale;
  }

  struct Value {
    double exact;
    double size;  // Of the terms behind it: kernels apply codes, their shift and offsets separately.
  };

  // Canonical only. `row` counts through the whole stack.
  Value value(int64_t row, int64_t column) const {
    const Element element = e.element;
    uint32_t code = 0;
    for (int64_t i = 0, bit = column * element.bits; i < element.bits; ++i, ++bit) {
      code |= (data[row * e.row_bytes() + bit / 8] >> bit % 8 & 1) << i;
    }
    const int half = element.kind <= Kind::kUInt ? 1 << (element.bits - 1) : 0;
    const double number = element.table       ? element.table->values[code]
                          : element.bits == 8 ? decode(code, element.code)
                                              : double(code) - (element.kind == Kind::kInt ? half : 0);
    const int64_t band = row / e.rows * ceil_div(e.rows, e.block_rows) + row % e.rows / e.block_rows;
    const int64_t index = e.one_scale() ? 0 : band * e.groups + column / e.group;
    const auto read = [&](const Bytes& values, DType type, int which) {
      if (!e.has_sub_scales()) return item(values, type, index);
      const int64_t super = (row * e.columns + column) / 256 * (offset.empty() ? 1 : 2) + which;
      const double sub = element.bits == 2 ? values[index / 2] >> index % 2 * 4 & 15 : item(values, type, index);
      return sub * item(super_scale, DType::kFloat16, super);
    };
    double step = read(scale, e.scale, 0), origin = offset.empty() ? 0 : read(offset, e.offset, 1);
    if (e.offset == DType::kUInt8) origin *= -step;
    if (!global_scale.empty()) step *= item(global_scale, DType::kFloat32, e.row_global_scale ? row : 0);
    return {number * step + origin, (std::abs(number) + half) * std::abs(step) + std::abs(origin)};
  }
};

// Tables of small integers' halves, of whole bytes, and of other numbers.
inline const Table* any_table(int index) {
  static constexpr float kValues[3][16] = {
      {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6},
      {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
      {-1, -0.7, -0.53, -0.39, -0.28, -0.18, -0.09, 0, 0.08, 0.16, 0.25, 0.34, 0.44, 0.56, 0.72, 1}};
  static const Table tables[] = {Table(kValues[0]), Table(kValues[1]), Table(kValues[2])};
  return &tables[index];
}

// Half are the common integer formats, which have the most kernels.
inline Encoding random_encoding(int64_t matrices, int64_t rows, int64_t columns) {
  const Kind kind =
      draw(0, 1) ? pick({Kind::kInt, Kind::kUInt}) : std::min(static_cast<Kind>(draw(0, 6)), Kind::kTable);
  const Table* table = kind == Kind::kTable ? any_table(pick({0, 0, 1, 2})) : nullptr;
  const int integer_bits = pick<int>({4, 8, int(draw(kind == Kind::kInt ? 2 : 1, 7)), int(draw(2, 7))});
  const int bits = kind <= Kind::kUInt ? integer_bits : kind == Kind::kFloat ? 8 : 4;
  const DType code = kind == Kind::kInt ? DType::kInt8 : kind == Kind::kFloat ? any_float8_type() : DType::kUInt8;
  const DType usual_scale = table == any_table(0) ? pick({DType::kE8M0, DType::kE4M3}) : DType::kBFloat16;
  if (columns % kSuperColumns == 0 && bits > 1 && bits < 8 && draw(0, 2)) {
    const int64_t group = pick({16, 32});
    current_case += " sub-scales, kind " + std::to_string(int(kind)) + " bits " + std::to_string(bits);
    const DType offset = kind == Kind::kUInt ? DType::kInt8 : DType::kNone;
    return {{kind, bits, code, table}, DType::kInt8,  offset, matrices, rows, columns, 1, group,
            columns / group,           Sharing::kRow, false,  false};
  }
  const DType scale = draw(0, 1) ? usual_scale : any_float_type();
  const DType offset = kind == Kind::kUInt ? pick({scale, scale, DType::kUInt8, any_float_type()}) : DType::kNone;
  const Sharing sharing = pick({Sharing::kRow, Sharing::kRow, Sharing::kRow, Sharing::kMatrix, Sharing::kStack});
  const int64_t group = sharing == Sharing::kStack
                            ? columns
                            : std::min(columns, pick<int64_t>({7, 16, 32, 48, 64, 64, 96, 128, columns, columns}));
  const int64_t block_rows = sharing == Sharing::kRow     ? 1
                             : sharing == Sharing::kStack ? rows
                                                          : std::min(rows, pick<int64_t>({5, 16, 128}));
  const bool has_global_scale = usual_scale == DType::kE4M3, row_global_scale = has_global_scale && draw(0, 1);
  current_case += " kind " + std::to_string(int(kind)) + " bits " + std::to_string(bits) + " block " +
                  std::to_string(block_rows) + "x" + std::to_string(group) + " shape " + std::to_string(matrices) +
                  "x" + std::to_string(rows) + "x" + std::to_string(columns);
  return {{kind, bits, code, table},
          scale,
          offset,
          matrices,
          rows,
          columns,
          block_rows,
          group,
          ceil_div(columns, group),
          sharing,
          row_global_scale,
          false,
          has_global_scale};
}

// With `extreme`, each row repeats its least or its greatest code.
inline Tensor random_tensor(const Encoding& e, bool extreme = false) {
  Tensor t(e);
  t.data = random_items(e.element.code, t.data.size());
  for (int64_t row = 0; row < e.matrices * e.rows; ++row) {
    uint8_t* codes = &t.data[row * e.row_bytes()];
    const int flip = e.element.bits == 8 && e.element.kind == Kind::kInt ? 0x80 : 0;
    if (extreme && e.element.kind != Kind::kFloat) std::fill_n(codes, e.row_bytes(), (row % 2 ? 0xff : 0) ^ flip);
    if (const int used = e.columns * e.element.bits % 8) codes[e.row_bytes() - 1] &= (1 << used) - 1;
  }
  t.scale = random_items(e.scale, t.scale.size() / size_of(e.scale), true);
  if (!t.offset.empty()) t.offset = random_items(e.offset, t.offset.size() / size_of(e.offset));
  t.global_scale = random_items(DType::kFloat32, t.global_scale.size() / 4, true);
  t.super_scale = random_items(DType::kFloat16, t.super_scale.size() / 2);
  return t;
}

// The nearest int8 or fp8 value, with ties to the even code.
inline double nearest(float scaled, DType code) {
  if (code == DType::kInt8) return std::nearbyint(std::clamp(scaled, -127.0f, 127.0f));
  const FloatFields fields = fields_of(code);
  const float limit = Element{Kind::kFloat, 8, code}.greatest();
  scaled = std::clamp(scaled, -limit, limit);
  const double step = std::ldexp(1.0, std::max(std::ilogb(scaled), 1 - fields.bias) - fields.mantissa_bits);
  return std::nearbyint(scaled / step) * step;
}

// The values that a matmul must use for x. `scales` are static, or empty.
inline std::vector<double> rounded_input(const Bytes& x, int64_t columns, const InputFormat& format,
                                         std::vector<float> scales) {
  std::vector<double> values(x.size() / size_of(format.source));
  for (size_t i = 0; i < values.size(); ++i) values[i] = item(x, format.source, i);
  if (format.code == DType::kNone) return values;
  const int64_t groups = ceil_div(columns, format.group);
  const auto owner = [&](int64_t i) {
    return format.one_scale ? 0 : i / columns * groups + i % columns / format.group;
  };
  if (scales.empty()) {
    const float greatest = Element{format.code == DType::kInt8 ? Kind::kInt : Kind::kFloat, 8, format.code}.greatest();
    scales.resize(owner(values.size() - 1) + 1);
    for (size_t i = 0; i < values.size(); ++i)
      scales[owner(i)] = std::max(scales[owner(i)], float(std::abs(values[i])) / greatest);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const float scale = scales[owner(i)];
    values[i] = (format.source == format.code ? values[i] : nearest(float(values[i]) / scale, format.code)) * scale;
  }
  return values;
}

inline double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kGelu:
      return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

}  // namespace qruntime::check
