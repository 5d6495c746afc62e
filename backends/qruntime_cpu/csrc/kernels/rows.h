// What happens to one row of activations between matmuls: norms, scales and RoPE.
#pragma once

#include <cmath>

#include "kernels/convert.h"

namespace qruntime::ISA {

// The sum of term(value) over a row.
template <class Term>
INLINE float sum_over(const float* values, int64_t count, Term term) {
  Floats even = {}, odd = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even += term(load<Floats>(values + i)), odd += term(load<Floats>(values + i + kLanes));
  }
  if (i + kLanes <= count) even += term(load<Floats>(values + i)), i += kLanes;
  float total = fold(even + odd, kAdd);
  for (; i < count; ++i) total += term(values[i]);
  return total;
}

inline void normalize(const Norm& norm, const float* from, float* to) {
  const int64_t count = norm.size;
  const float mean = norm.centered ? sum_over(from, count, [](auto v) { return v; }) / count : 0;
  const float variance = sum_over(from, count, [mean](auto v) { return (v - mean) * (v - mean); }) / count;
  const float factor = norm.scale / std::sqrt(variance + norm.epsilon), lift = norm.weight_offset;
  with_float_type(norm.weight.type, [&](auto type) {
    const uint8_t *weight = norm.weight.memory, *bias = norm.bias.memory;
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats result = (load_some(from + i, count - i) - mean) * factor;
      if (weight) result *= load_some<type>(weight + i * size_of(type), count - i) + lift;
      if (bias) result += load_some<type>(bias + i * size_of(type), count - i);
      store_some(to + i, result, count - i);
    }
  });
}

inline void scale_channels(const float* from, Values scales, float* to, int64_t count) {
  with_float_type(scales.type, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scale = load_some<type>(scales.memory + i * size_of(type), count - i);
      store_some(to + i, load_some(from + i, count - i) * scale, count - i);
    }
  });
}

inline void dot_rows(const float* x, const float* rows, int64_t count, int64_t width, float* to) {
  constexpr int kTogether = 4;  // Each sum is one long chain of steps.
  for (int64_t first = 0; first < count; first += kTogether) {
    Floats sums[kTogether] = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats values = load_some(x + i, width - i);
      UNROLL
      for (int r = 0; r < kTogether; ++r) {
        sums[r] = fma(values, load_some(rows + min(first + r, count - 1) * width + i, width - i), sums[r]);
      }
    }
    for (int r = 0; r < kTogether && first + r < count; ++r) to[first + r] = fold(sums[r], kAdd);
  }
}

inline void inverse_root(float* values, int64_t count, float epsilon) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_some(values + i, 1 / square_root(load_some(values + i, count - i) + epsilon), count - i);
  }
}

inline void gather_pixels(const void* from, DType type, int64_t stride, int64_t channels, int64_t pixels, float* to,
                          int64_t to_stride) {
  with_float_type(type, [&](auto known) {
    for (int64_t first = 0; first < channels; first += kLanes) {
      Floats by_channel[kLanes][kGatheredPixels / kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint8_t* values =
            static_cast<const uint8_t*>(from) + min(first + lane, channels - 1) * stride * size_of(known);
        __builtin_prefetch(values + 2 * kLineBytes, 0, 2);  // There are too many streams for the processor to follow.
        UNROLL
        for (int i = 0; i < kGatheredPixels; i += kLanes) {
          by_channel[lane][i / kLanes] = load_some<known>(values + i * size_of(known), max<int64_t>(pixels - i, 0));
        }
      }
      transpose(by_channel, kGatheredPixels, kLanes, kGatheredPixels, to + first, to_stride);
    }
  });
}

inline void apply_rope(const float* from, float* to, int64_t heads, int64_t head_dim, const float* table,
                       int64_t pairs) {
  for (int64_t head = 0; head < heads; ++head, from += head_dim, to += head_dim) {
    for (int64_t i = 0; i < pairs; i += kLanes) {
      const Floats cosine = load_some(table + i, pairs - i), sine = load_some(table + pairs + i, pairs - i);
      const Floats a = load_some(from + i, pairs - i), b = load_some(from + pairs + i, pairs - i);
      store_some(to + i, fma(a, cosine, -b * sine), pairs - i);
      store_some(to + pairs + i, fma(b, cosine, a * sine), pairs - i);
    }
    for (int64_t i = 2 * pairs; i < head_dim; i += kLanes) {
      store_some(to + i, load_some(from + i, head_dim - i), head_dim - i);
    }
  }
}

}  // namespace qruntime::ISA
