// Hadamard rotations of blocks of a row, as fast transforms. `rotation_blocks` in the core defines them.
#pragma once

#include <cmath>

#include "kernels/convert.h"

namespace qruntime::ISA {

// The 4 x 4 step gives each value half the sum of its four, less the value opposite. This takes it within a vector.
template <int Stride>
INLINE Floats mix_lanes(Floats v) {
  const Floats pairs = v + exchanged<Stride>(v);
  return fma(pairs + exchanged<2 * Stride>(pairs), splat(0.5f), -exchanged<3 * Stride>(v));
}

// The same step between values that are `stride` apart, a V at a time.
template <class V>
INLINE void mix_fours(float* values, int64_t count, int64_t stride) {
  for (float* block = values; block < values + count; block += 4 * stride) {
    for (float* at = block; at < block + stride; at += sizeof(V) / sizeof(float)) {
      const V a = load<V>(at), b = load<V>(at + stride), c = load<V>(at + 2 * stride), d = load<V>(at + 3 * stride);
      const V half = ((a + b) + (c + d)) * 0.5f;
      store(at, half - d), store(at + stride, half - c), store(at + 2 * stride, half - b),
          store(at + 3 * stride, half - a);
    }
  }
}

// `size` is a power of 4, and divides `count`.
inline void rotate_by_fours(const float* from, float* to, int64_t count, int64_t size) {
  int64_t stride = 1;
  if (size >= 16) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats mixed = mix_lanes<1>(load<Floats>(from + i));
      if constexpr (kLanes == 16) store(to + i, mix_lanes<4>(mixed));
      if constexpr (kLanes < 16) store(to + i, mixed);
    }
    if (kLanes < 16) mix_fours<Vector<float, 4>>(to, count, 4);
    for (stride = 16; stride < size; stride *= 4) mix_fours<Floats>(to, count, stride);
  } else {
    std::memmove(to, from, count * sizeof(float));
    if (size == 4) mix_fours<float>(to, count, 1);
  }
}

// Sylvester's matrix, for the other powers of 2.
inline void rotate_by_twos(const float* from, float* to, int64_t count, int64_t size) {
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for (int64_t i = 0; i < count; ++i) to[i] = from[i] * factor;
  for (int64_t stride = 1; stride < size; stride *= 2) {
    const auto mix = [&](auto item) {
      using V = decltype(item);
      for (float* block = to; block < to + count; block += 2 * stride) {
        for (float* at = block; at < block + stride; at += sizeof(V) / sizeof(float)) {
          const V a = load<V>(at), b = load<V>(at + stride);
          store(at, a + b), store(at + stride, a - b);
        }
      }
    };
    stride >= kLanes ? mix(Floats{}) : mix(0.0f);
  }
}

// What is left of a row after its whole blocks is rotated in ever smaller powers of 4.
inline void rotate(const float* from, float* to, int64_t count, int64_t size) {
  for (int64_t done = 0; done < count;) {
    const bool by_fours = size & 0x5555555555555555;
    const int64_t whole = (count - done) & -size;
    (by_fours ? rotate_by_fours : rotate_by_twos)(from + done, to + done, whole, size);
    done += whole, size /= by_fours ? 4 : 2;
  }
}

}  // namespace qruntime::ISA
