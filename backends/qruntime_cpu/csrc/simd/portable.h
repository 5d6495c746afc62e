// The "scalar" instruction set: plain C++ for any processor. It defines what the other three headers implement.
#pragma once

#include <cmath>

namespace qruntime::ISA {

// Whether dot_bytes is exact for all 8-bit weights.
constexpr bool kHasDot = true;
// The width of a register tile.
constexpr int kTileVectors = 4;

// a * b + c. Only here may the product be rounded.
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats square_root(Floats v) {
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}

// Half to even, for magnitudes below 2^22: adding 1.5 * 2^23 leaves the integer in the low bits.
INLINE Ints round_to_ints(Floats v) { return (Ints)((Words)(v + 0x1.8p23f) - 0x4b400000); }

template <class From, class To>
INLINE To load_converted(const void* from) {
  return __builtin_convertvector(load<Vector<From, sizeof(To) / sizeof(To{}[0])>>(from), To);
}

INLINE Ints load_int8(const void* from) { return load_converted<int8_t, Ints>(from); }
INLINE Words load_uint8(const void* from) { return load_converted<uint8_t, Words>(from); }
INLINE Words load_uint16(const void* from) { return load_converted<uint16_t, Words>(from); }
INLINE Shorts load_int8_as_shorts(const void* from) { return load_converted<int8_t, Shorts>(from); }

INLINE void store_low_bytes(void* to, Words v) { store(to, __builtin_convertvector(v, Vector<uint8_t, kLanes>)); }
INLINE void store_low_shorts(void* to, Words v) { store(to, __builtin_convertvector(v, Vector<uint16_t, kLanes>)); }

INLINE Floats load_float16(const void* from) {
  const Words half = load_uint16(from), size = half & 0x7fff;
  const Words normal = (size << 13) + (size >= 0x7c00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  return (Floats)((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

// Two vectors of floats from one of fp16 bits.
INLINE void widen_float16(Shorts halves, Floats* to) {
  for (int i = 0; i < 2; ++i) to[i] = load_float16(reinterpret_cast<const int16_t*>(&halves) + i * kLanes);
}

INLINE void store_float16(void* to, Floats v) {
  const Words size = (Words)v & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
  Words half = size < (113 << 23) ? subnormal : normal;
  half = size >= (143 << 23) ? Words{} + 0x7c00 : half;
  half = size > 0x7f800000 ? Words{} + 0x7e00 : half;
  store_low_shorts(to, half | ((Words)v >> 16 & 0x8000));
}

// Each byte of `index` picks one from the same 16 bytes of `table`, or gives zero if its top bit is set.
INLINE Words shuffle_bytes(Words table, Words index) {
  using Bytes = Vector<uint8_t, 16>;
  Bytes picked = (Bytes)index;
  for (int i = 0; i < 16; ++i) picked[i] = picked[i] & 0x80 ? 0 : ((Bytes)table)[picked[i] & 15];
  return (Words)picked;
}

// Adds the four products of each lane's bytes. Both are signed, except on x86, where the first are unsigned.
INLINE Words dot_bytes(Words sum, Words a, Words b) {
  const auto even = [](Words v) { return (Shorts)((UnsignedShorts)v << 8) >> 8; };
  const auto add_halves = [](Shorts v) { return (Words)(((Ints)((Words)v << 16) >> 16) + ((Ints)v >> 16)); };
  return sum + add_halves(even(a) * even(b)) + add_halves(((Shorts)a >> 8) * ((Shorts)b >> 8));
}

// Four words from each of kLanes rows: lane i of to[j] is from[i * stride + j].
INLINE void load_transposed(const uint32_t* from, int64_t stride, Words* to) {
  for (int j = 0; j < 4; ++j) {
    const auto word = [&](int i) { return load<uint32_t>(from + i * stride + j); };
    to[j] = Words{word(0), word(1), word(2), word(3)};
  }
}

// Sixteen floats.
class FloatTable {
 public:
  INLINE explicit FloatTable(const float* values) : values_(values) {}

  // to[j] gets the values for byte j of each lane.
  INLINE void look_up(Words codes, Floats* to) const {
    for (int j = 0; j < 4; ++j) {
      const Words index = codes >> (8 * j) & 15;
      to[j] = Floats{values_[index[0]], values_[index[1]], values_[index[2]], values_[index[3]]};
    }
  }

 private:
  const float* values_;
};

}  // namespace qruntime::ISA
