// The ops in which each channel stays apart: depthwise convolutions, pools, upsampling and the sums for a norm.
#pragma once

#include "kernels/images/epilogue.h"

namespace qruntime::ISA {

template <int Vectors>
NOINLINE void blend_span(const BlendedPixels pixels, const Epilogue& epilogue, const Span<Vectors> span) {
  const SpanWriter<Vectors> writer(epilogue, span);
  const int64_t taps = pixels.taps, width = epilogue.width;
  for (int64_t i = 0; i < pixels.pixels; ++i) {
    const float* const* sources = pixels.sources + i * taps;
    Floats y[Vectors] = {};
    if (pixels.blend == Blend::kDepthwise) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        span.each(
            [&](int v) { y[v] = fma(span.read(sources[tap], v), span.read(pixels.weights + tap * width, v), y[v]); });
      }
    } else if (pixels.blend == Blend::kWeighted) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        span.each([&](int v) { y[v] = fma(span.read(sources[tap], v), splat(pixels.weights[i * taps + tap]), y[v]); });
      }
    } else {
      span.each([&](int v) { y[v] = span.read(sources[0], v); });
      for (int64_t tap = 1; tap < taps; ++tap) {
        span.each([&](int v) {
          const Floats next = span.read(sources[tap], v);
          y[v] = next == next ? max(y[v], next) : next;
        });
      }
    }
    writer.write(pixels.first_row + i, y);
  }
}

inline void blend_pixels(const BlendedPixels& pixels, const Epilogue& epilogue) {
  for_each_span(0, epilogue.width, [&](auto span) { blend_span(pixels, epilogue, span); });
}

template <int Vectors>
NOINLINE void sum_span(const float* x, int64_t rows, int64_t width, const float* center, float* to, Span<Vectors> span,
                       bool is_first) {
  Floats middle[Vectors], sums[Vectors], squares[Vectors];
  span.each([&](int v) {
    middle[v] = center ? span.read(center, v) : Floats{};
    sums[v] = is_first ? Floats{} : span.read(to, v), squares[v] = is_first ? Floats{} : span.read(to + width, v);
  });
  for (int64_t row = 0; row < rows; ++row) {
    span.each([&](int v) {
      const Floats distance = span.read(x + row * width, v) - middle[v];
      sums[v] += distance, squares[v] = fma(distance, distance, squares[v]);
    });
  }
  span.write(to, sums), span.write(to + width, squares);
}

// A few rows at a time, so that memory is read nearly in order.
inline void sum_columns(const float* x, int64_t rows, int64_t width, const float* center, float* sums) {
  constexpr int64_t kRows = 8;
  for (int64_t first = 0; first < rows; first += kRows) {
    for_each_span(0, width, [&](auto span) {
      sum_span(x + first * width, min(kRows, rows - first), width, center, sums, span, first == 0);
    });
  }
}

}  // namespace qruntime::ISA
