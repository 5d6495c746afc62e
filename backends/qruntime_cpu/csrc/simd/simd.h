// The vector layer. Arithmetic is written with the compiler's own vector types; each instruction set adds the few
// functions that those lack. The build compiles all kernels once for each, inside the namespace ISA.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define QRUNTIME_X86 (QRUNTIME_VECTOR_BITS > 128)
#define QRUNTIME_PORTABLE (!QRUNTIME_X86 && !QRUNTIME_NEON)

// Where a vector operation is many instructions, unrolled and inlined kernels would take minutes to compile.
#if QRUNTIME_PORTABLE || QRUNTIME_EMULATED || defined(__SANITIZE_ADDRESS__)
#define INLINE inline
#define UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NOINLINE __attribute__((noinline))

namespace qruntime::ISA {

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};
template <class T, int Count>
using Vector = typename VectorOf<T, Count>::Type;

constexpr int kLanes = QRUNTIME_VECTOR_BITS / 32;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using UnsignedShorts = Vector<uint16_t, 2 * kLanes>;

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace qruntime::ISA

#if QRUNTIME_VECTOR_BITS == 512 && QRUNTIME_VNNI && (defined(__AVX512BF16__) || QRUNTIME_EMULATED)
#define QRUNTIME_BF16 1
#else
#define QRUNTIME_BF16 0
#endif

#if QRUNTIME_VECTOR_BITS == 512
#include "simd/avx512.h"
#elif QRUNTIME_VECTOR_BITS == 256
#include "simd/avx2.h"
#elif QRUNTIME_NEON
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace qruntime::ISA {

constexpr bool kX86 = QRUNTIME_X86;
constexpr bool kPortable = QRUNTIME_PORTABLE;

// Subtracting zero changes no bit, so this is only a broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat_word(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// All three give `a` if it is NaN.
template <class V>
INLINE V min(V a, V b) {
  return b < a ? b : a;
}
template <class V>
INLINE V max(V a, V b) {
  return b > a ? b : a;
}
INLINE Floats clamp(Floats a, float low, float high) { return min(max(a, splat(low)), splat(high)); }

// Like round_to_ints, up to 2^30. Floats from 2^22 on are at most half a unit from an integer.
INLINE Ints round_large_to_ints(Floats v) {
  return kPortable ? (max(v, -v) < 0x1p22f ? round_to_ints(v) : __builtin_convertvector(v, Ints)) : round_to_ints(v);
}

#if !QRUNTIME_X86
// Adds the two products of each lane's int16 values.
INLINE Words dot_shorts(Words sum, Words a, Words b) {
  const auto high = [](Words v) { return (Ints)v >> 16; };
  return sum + (Words)(high(a << 16) * high(b << 16)) + (Words)(high(a) * high(b));
}
#endif

// a * b + c, where the product is never rounded.
INLINE Floats exact_fma(Floats a, Floats b, Floats c) {
  if constexpr (kPortable) {
    using Doubles = Vector<double, kLanes>;
    const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
    return __builtin_convertvector(product + __builtin_convertvector(c, Doubles), Floats);
  }
  return fma(a, b, c);
}

// Lane i of the result is lane `pick(i)` of v. Compilers make one shuffle of this, and keep v in its register.
template <class V, class Pick, size_t... Lane>
INLINE auto picked(V v, Pick pick, std::index_sequence<Lane...>) {
  return Vector<std::decay_t<decltype(v[0])>, sizeof...(Lane)>{v[pick(Lane)]...};
}

// Lane i gets lane i ^ Mask.
template <int Mask, class V>
INLINE V exchanged(V v) {
  return picked(v, [](int lane) { return lane ^ Mask; }, std::make_index_sequence<sizeof(V) / 4>());
}

// Combines lane i with lanes i + 4, i + 8 and so on.
template <class V, class Combine>
INLINE auto fold_to_four(V v, Combine combine) {
  if constexpr (sizeof(V) == 64) v = combine(v, exchanged<8>(v));
  if constexpr (sizeof(V) >= 32) v = combine(v, exchanged<4>(v));
  return picked(v, [](int lane) { return lane; }, std::make_index_sequence<4>());
}

template <class V, class Combine>
INLINE auto fold(V v, Combine combine) {
  auto four = fold_to_four(v, combine);
  four = combine(four, exchanged<2>(four));
  return combine(four, exchanged<1>(four))[0];
}

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kMin = [](auto a, auto b) { return min(a, b); };
inline constexpr auto kMax = [](auto a, auto b) { return max(a, b); };

// Where each lane begins among the 16 bytes that `shuffle_bytes` picks from.
INLINE Words lane_starts() {
  static constexpr uint32_t kStarts[16] = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  return load<Words>(kStarts);
}

// Byte `index` of each lane, unsigned.
INLINE Ints byte_at(Words v, int index) {
  if (index == 3) return (Ints)(v >> 24);
  if (kPortable || index == 0) return (Ints)(v >> (8 * index) & 255);
  return (Ints)shuffle_bytes(v, lane_starts() + (0x80808000 + index));
}

// Has a sum updated right here. Compilers otherwise put off a long chain of additions, and spill its terms.
template <class V>
INLINE V pinned(V sum) {
#if QRUNTIME_VECTOR_BITS == 512 && defined(__AVX512F__) || QRUNTIME_VECTOR_BITS == 256 && defined(__AVX2__)
  asm volatile("" : "+v"(sum));
#elif QRUNTIME_NEON
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

// Calls `function` with `value` as a compile-time constant. It must be one of `Values`.
template <auto... Values, class T, class Function>
INLINE void with_constant(T value, Function function) {
  (void)((value == Values && (function(std::integral_constant<decltype(Values), Values>{}), true)) || ...);
}

}  // namespace qruntime::ISA
