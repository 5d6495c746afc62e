// Between fp32 and every other dtype.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace qruntime::ISA {

constexpr bool is_float8(DType type) { return type >= DType::kE4M3 && type <= DType::kE5M2Fnuz; }

// Every fp8 value is an fp16 value times this.
constexpr float float8_factor(DType type) { return type == DType::kE4M3 ? 256 : type == DType::kE4M3Fnuz ? 128 : 1; }

// From sign-extended fp8 codes to the bits of those fp16 values.
template <DType Type>
INLINE Shorts float8_to_float16(Shorts codes) {
  const UnsignedShorts bits = (UnsignedShorts)codes;
  if constexpr (Type == DType::kE5M2) {
    return (Shorts)(bits << 8);
  } else if constexpr (Type == DType::kE4M3) {
    // Bit 14 holds a copy of the sign. It must be clear, except for NaN, the only code that carries into it.
    const UnsignedShorts moved = bits << 7;
    return (Shorts)(moved ^ ((moved + 0x80) & 0x4000));
  } else if constexpr (Type == DType::kE4M3Fnuz) {
    return (Shorts)(bits << 7 & 0xbfff) | (codes == -128);
  } else {
    // Halving lowers the exponent of a normal number, and shifts the smallest ones.
    const Shorts size = (Shorts)(bits << 8 & 0x7fff);
    return max(size - 0x400, size >> 1) | (Shorts)(bits & 0x8000) | (codes == -128);
  }
}

template <DType Type>
INLINE Floats load_as_floats(const void* from) {
  if constexpr (Type == DType::kFloat32) {
    return load<Floats>(from);
  } else if constexpr (Type == DType::kFloat16) {
    return load_float16(from);
  } else if constexpr (Type == DType::kBFloat16) {
    return (Floats)(load_uint16(from) << 16);
  } else if constexpr (Type == DType::kInt8) {
    return to_floats(load_int8(from));
  } else if constexpr (Type == DType::kUInt8) {
    return to_floats((Ints)load_uint8(from));
  } else if constexpr (Type == DType::kE8M0) {
    // The top bit of the mantissa turns zero into 2^-127, and infinity into NaN.
    const Words exponent = load_uint8(from);
    return (Floats)(exponent << 23 | ((Words)((exponent == 0) | (exponent == 255)) & 0x400000));
  } else {
    uint16_t halves[kLanes];
    store_low_shorts(halves, (Words)float8_to_float16<Type>((Shorts)load_int8(from)));
    return load_float16(halves) * float8_factor(Type);
  }
}

// Rounds half to even. int8 saturates, and takes NaN to zero.
template <DType Type>
INLINE void store_floats_as(void* to, Floats values) {
  if constexpr (Type == DType::kFloat32) {
    store(to, values);
  } else if constexpr (Type == DType::kFloat16) {
    store_float16(to, values);
  } else if constexpr (Type == DType::kBFloat16) {
    const Words bits = (Words)values;
    store_low_shorts(to, values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : splat_word(0x7fc0));
  } else {
    store_low_bytes(to, (Words)round_to_ints(clamp(values == values ? values : Floats{}, -128, 127)));
  }
}

// Up to a vector of values, followed by zeros.
template <DType Type = DType::kFloat32>
INLINE Floats load_some(const void* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_as_floats<Type>(from);
  uint8_t padded[sizeof(Floats)] = {};
  std::memcpy(padded, from, count * size_of(Type));
  return load_as_floats<Type>(padded);
}

template <DType Type = DType::kFloat32>
INLINE void store_some(void* to, Floats values, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store_floats_as<Type>(to, values);
  uint8_t padded[sizeof(Floats)];
  store_floats_as<Type>(padded, values);
  std::memcpy(to, padded, count * size_of(Type));
}

template <class Function>
INLINE void with_dtype(DType type, Function function) {
  with_constant<DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kInt8, DType::kUInt8, DType::kE4M3,
                DType::kE5M2, DType::kE4M3Fnuz, DType::kE5M2Fnuz, DType::kE8M0>(type, function);
}

template <class Function>
INLINE void with_float_type(DType type, Function function) {
  with_constant<DType::kFloat32, DType::kBFloat16, DType::kFloat16>(type, function);
}

// to = change(from)
template <DType Type, class Change>
INLINE void widen_from(const uint8_t* from, float* to, int64_t count, Change change) {
  int64_t i = 0;
  if constexpr (is_float8(Type)) {
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      Floats values[2];
      widen_float16(float8_to_float16<Type>(load_int8_as_shorts(from + i)), values);
      store(to + i, change(values[0] * float8_factor(Type)));
      store(to + i + kLanes, change(values[1] * float8_factor(Type)));
    }
  }
  for (; i + kLanes <= count; i += kLanes) store(to + i, change(load_as_floats<Type>(from + i * size_of(Type))));
  if (i < count) store_some(to + i, change(load_some<Type>(from + i * size_of(Type), count - i)), count - i);
}

NOINLINE inline void widen(const void* from, DType type, float* to, int64_t count) {
  with_dtype(type, [&](auto known) {
    widen_from<known>(static_cast<const uint8_t*>(from), to, count, [](Floats v) { return v; });
  });
}

NOINLINE inline void narrow(const float* from, void* to, DType type, int64_t count) {
  with_constant<DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kInt8>(type, [&](auto known) {
    uint8_t* bytes = static_cast<uint8_t*>(to);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store_floats_as<known>(bytes + i * size_of(known), load<Floats>(from + i));
    if (i < count) store_some<known>(bytes + i * size_of(known), load_some(from + i, count - i), count - i);
  });
}

NOINLINE inline float widen_one(const uint8_t* from, DType type) {
  const Words padded = splat_word(size_of(type) == 2 ? load<uint16_t>(from) : *from);
  float value = 0;
  with_dtype(type, [&](auto known) { value = load_as_floats<known>(&padded)[0]; });
  return value;
}

INLINE float value_at(const uint8_t* values, DType type, int64_t index) {
  if (__builtin_expect(type == DType::kFloat32, 1)) return load<float>(values + index * sizeof(float));
  return widen_one(values + index * size_of(type), type);
}

// to[j * to_stride + i] = from[i * from_stride + j] in 32-bit words. Rows come in whole vectors, and columns in fours.
INLINE void transpose(const void* from, int64_t from_stride, int64_t rows, int64_t columns, void* to,
                      int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += 4) {
      Words four[4];
      load_transposed(static_cast<const uint32_t*>(from) + i * from_stride + j, from_stride, four);
      UNROLL
      for (int n = 0; n < 4; ++n) store(static_cast<uint32_t*>(to) + (j + n) * to_stride + i, four[n]);
    }
  }
}

}  // namespace qruntime::ISA
