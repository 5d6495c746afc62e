// From floats to codes, bit for bit as the reference backend rounds them.
#pragma once

#include <limits>

#include "kernels/convert.h"

namespace qruntime::ISA {

// The bits of floats without their sign are ordered as integers, with NaN above infinity.
INLINE Ints size_bits(Floats values) { return (Ints)values & 0x7fffffff; }

// NaN if any value is.
INLINE float absmax(const float* values, int64_t count) {
  Ints largest = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    largest = max(largest, max(size_bits(load<Floats>(values + i)), size_bits(load<Floats>(values + i + kLanes))));
  }
  for (; i < count; i += kLanes) largest = max(largest, size_bits(load_some(values + i, count - i)));
  const int32_t bits = fold(largest, kMax);
  return load<float>(&bits);
}

INLINE float power_of_two(int exponent) { return ((Floats)splat_word((exponent + 127) << 23))[0]; }

inline void find_ranges(const float* values, int64_t count, int64_t group, float* low, float* high) {
  for (int64_t begin = 0; begin < count; begin += group) {
    const int64_t end = min(begin + group, count);
    Floats least = splat(values[begin]), greatest = least;
    Ints nans = {};
    const auto include = [&](Floats v) {
      least = min(least, v);
      greatest = max(greatest, v);
      nans |= v != v;
    };
    int64_t i = begin;
    for (; i + kLanes <= end; i += kLanes) include(load<Floats>(values + i));
    for (; i < end; ++i) include(splat(values[i]));
    const bool spoiled = fold(nans, kMin);
    *low++ = spoiled ? std::numeric_limits<float>::quiet_NaN() : fold(least, kMin);
    *high++ = spoiled ? std::numeric_limits<float>::quiet_NaN() : fold(greatest, kMax);
  }
}

// A scale of zero belongs to a group of zeros.
INLINE Floats divisor(float scale) { return splat(scale == 0 ? 1 : scale); }
INLINE Floats without_nan(Floats values) { return values == values ? values : Floats{}; }

// Gives the bits of a division several times as fast: one correction of the product with the rounded reciprocal is
// exact (Brisebarre, Muller and Raina, 2004). That needs fused multiply-adds, and no overflow or underflow.
class FixedDivisor {
 public:
  INLINE static bool takes(float divisor) { return !kPortable && divisor > 0x1p-60f && divisor < 0x1p60f; }
  INLINE explicit FixedDivisor(float divisor) : negated_(splat(-divisor)), reciprocal_(splat(1 / divisor)) {}

  INLINE Floats operator()(Floats values) const {
    const Floats estimate = values * reciprocal_;
    return fma(fma(estimate, negated_, values), reciprocal_, estimate);
  }

 private:
  Floats negated_, reciprocal_;
};

// Each of these takes values that are already divided by their scale, and gives stored codes.
class IntegerRounder {
 public:
  INLINE explicit IntegerRounder(Element element)
      : high_(element.greatest()),
        low_(element.kind == Kind::kUInt ? 0 : max(-high_ - 1, -127.0f)),
        zero_(element.stored_zero()) {}

  INLINE Words operator()(Floats scaled) const {
    return (Words)(round_to_ints(clamp(without_nan(scaled), low_, high_)) + zero_);
  }

 private:
  float high_, low_;
  int zero_;
};

class Float8Rounder {
 public:
  INLINE explicit Float8Rounder(Element element)
      : limit_(element.greatest()),
        signed_zero_(element.code == DType::kE4M3 || element.code == DType::kE5M2),
        dropped_bits_(element.code == DType::kE4M3 || element.code == DType::kE4M3Fnuz ? 20 : 21),
        rebias_(127 - (dropped_bits_ == 20 ? 8 : 16) + signed_zero_) {}

  INLINE Words operator()(Floats scaled) const {
    const Words size = (Words)size_bits(clamp(scaled, -limit_, limit_));
    const Words half = (size >> dropped_bits_ & 1) + ((1 << (dropped_bits_ - 1)) - 1);
    const Words normal = (size - (rebias_ << 23) + half) >> dropped_bits_;
    // Adding a float whose last bit is worth one subnormal step makes the processor round.
    const Words anchor = splat_word((rebias_ + 1 + dropped_bits_) << 23);
    const Words subnormal = (Words)((Floats)size + (Floats)anchor) - anchor;
    const Words code = (Ints)size < (rebias_ + 1) << 23 ? subnormal : normal, sign = (Words)scaled >> 31 << 7;
    if (signed_zero_) return (scaled == scaled ? code : splat_word(0x7f)) | sign;
    return scaled == scaled ? (code == 0 ? code : code | sign) : splat_word(0x80);
  }

 private:
  float limit_;
  bool signed_zero_;
  int dropped_bits_, rebias_;
};

// A tie goes to the even code. Of two codes with one value, the first is used.
class TableRounder {
 public:
  explicit TableRounder(const Table& table) {
    const float* values = table.values;
    for (int code = 0; code < 16; ++code) {
      if (std::find(values, values + code, values[code]) == values + code) codes_[levels_++] = code;
    }
    std::sort(codes_, codes_ + levels_, [&](int a, int b) { return values[a] < values[b]; });
    for (int i = 1; i < levels_; ++i) {
      const float middle = (double{values[codes_[i - 1]]} + values[codes_[i]]) / 2;
      least_[i] = codes_[i] % 2 ? std::nextafter(middle, INFINITY) : middle;
    }
  }

  INLINE Words operator()(Floats scaled) const {
    scaled = without_nan(scaled);
    Words code = splat_word(codes_[0]);
    for (int i = 1; i < levels_; ++i) code = scaled >= least_[i] ? splat_word(codes_[i]) : code;
    return code;
  }

 private:
  int levels_ = 0, codes_[16];  // In the order of their values.
  float least_[16];             // What rounds to each.
};

inline void encode(const float* values, int64_t count, int64_t group, const float* scale, const float* offset,
                   Element element, uint8_t* codes) {
  const auto encode_with = [&](const auto round) {
    for (int64_t begin = 0; begin < count; begin += group) {
      const int64_t end = min(begin + group, count);
      const Floats step = divisor(*scale++), origin = splat(offset ? *offset++ : 0);
      // A vector may run into the next group, which then writes those codes again.
      for (int64_t i = begin; i < end; i += kLanes) {
        const Words rounded = round((load_some(values + i, count - i) - origin) / step);
        if (i + kLanes <= count) {
          store_low_bytes(codes + i, rounded);
        } else {
          for (int64_t lane = 0; i + lane < count; ++lane) codes[i + lane] = rounded[lane];
        }
      }
    }
  };
  if (element.table) return encode_with(TableRounder(*element.table));
  if (element.kind == Kind::kFloat) return encode_with(Float8Rounder(element));
  encode_with(IntegerRounder(element));
}

}  // namespace qruntime::ISA
