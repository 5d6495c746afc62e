// From the sums of an op on images to its outputs.
#pragma once

#include "image_kernels.h"
#include "kernels/activations.h"

namespace qruntime::ISA {

constexpr int kSpanVectors = 4;
constexpr int64_t kSpanColumns = kSpanVectors * kLanes;

// Narrow layers end in part of a vector at every pixel, so this is worth a mask where there are masks.
#if QRUNTIME_VECTOR_BITS == 512 && !QRUNTIME_EMULATED
INLINE Floats load_lanes(const float* from, int count) {
  return (Floats)_mm512_maskz_loadu_ps((1u << count) - 1, from);
}
INLINE void store_lanes(float* to, Floats v, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)v); }
INLINE void store_code_lanes(int8_t* to, Floats v, int count) {
  _mm512_mask_cvtsepi32_storeu_epi8(to, (1u << count) - 1, (__m512i)round_to_ints(min(splat(127), v)));
}
#else
INLINE Floats load_lanes(const float* from, int count) { return load_some(from, count); }
INLINE void store_lanes(float* to, Floats v, int count) { store_some(to, v, count); }
INLINE void store_code_lanes(int8_t* to, Floats v, int count) {
  store_some<DType::kInt8>(to, v == v ? v : splat(127), count);
}
#endif

// Up to kSpanVectors of consecutive channels, the last of which may be partial.
template <int Vectors>
struct Span {
  int64_t column;
  int last_lanes;

  template <class Function>
  INLINE static void each(Function function) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) function(v);
  }

  INLINE Floats read(const float* row, int v) const {
    const float* from = row + column + v * kLanes;
    return v + 1 < Vectors ? load<Floats>(from) : load_lanes(from, last_lanes);
  }

  INLINE void write(float* row, const Floats (&y)[Vectors]) const {
    each([&](int v) {
      float* to = row + column + v * kLanes;
      v + 1 < Vectors ? store(to, y[v]) : store_lanes(to, y[v], last_lanes);
    });
  }

  // NaN becomes the greatest code.
  INLINE void write_codes(int8_t* row, const Floats (&y)[Vectors]) const {
#if QRUNTIME_VECTOR_BITS == 512 && !QRUNTIME_EMULATED
    if constexpr (Vectors == 4) {
      if (last_lanes ==
          kLanes) {  // Packing saturates too, and takes half the shuffles. It leaves the words transposed.
        const auto ints = [&](int v) { return (__m512i)round_to_ints(min(splat(127), y[v])); };
        const __m512i bytes =
            _mm512_packs_epi16(_mm512_packs_epi32(ints(0), ints(1)), _mm512_packs_epi32(ints(2), ints(3)));
        const auto transposed = [](int lane) { return lane % 4 * 4 + lane / 4; };
        return store(row + column, picked((Words)bytes, transposed, std::make_index_sequence<kLanes>()));
      }
    }
#endif
    each([&](int v) { store_code_lanes(row + column + v * kLanes, y[v], v + 1 < Vectors ? kLanes : last_lanes); });
  }
};

// Calls function(span) for the columns from `column` to `end`.
template <class Function>
INLINE void for_each_span(int64_t column, int64_t end, Function function) {
  for (; column < end; column += kSpanColumns) {
    const int count = min(end - column, kSpanColumns);
    with_constant<4, 3, 2, 1>(ceil_div(count, kLanes),
                              [&](auto vectors) { function(Span<vectors>{column, count - (vectors - 1) * kLanes}); });
  }
}

// An epilogue for one span, with its constants in registers.
template <int Vectors>
class SpanWriter {
 public:
  INLINE SpanWriter(const Epilogue& epilogue, Span<Vectors> span) : e_(epilogue), span_(span) {
    span.each([&](int v) {
      factor_[v] = e_.factor ? span.read(e_.factor, v) : splat(1);
      shift_[v] = e_.shift ? span.read(e_.shift, v) : Floats{};
    });
  }

  INLINE void write(int64_t row, Floats (&y)[Vectors]) const {
    const int64_t at = row * e_.width;
    span_.each([&](int v) { y[v] = fma(y[v], factor_[v], shift_[v]); });
    if (e_.residual) span_.each([&](int v) { y[v] += span_.read(e_.residual + at, v); });
    if (e_.activation != Activation::kNone) apply_activation(y);
    if (e_.floats) span_.write(e_.floats + at, y);
    UNROLL
    for (const CodeOutput& out : e_.codes) {
      if (!out.codes) break;
      Floats scaled[Vectors];
      span_.each([&](int v) { scaled[v] = fma(y[v], splat(out.inverse_scale), splat(out.zero_point)); });
      span_.write_codes(out.codes + at, scaled);
    }
  }

 private:
  INLINE void apply_activation(Floats (&y)[Vectors]) const {
    const auto is_done_by = [&](Activation known) __attribute__((always_inline)) {
      if (e_.activation != known) return false;
      span_.each([&](int v) __attribute__((always_inline)) { y[v] = activate_any(known, y[v]); });
      return true;
    };
    if (is_done_by(Activation::kRelu) || is_done_by(Activation::kSilu) || is_done_by(Activation::kRelu6) ||
        is_done_by(Activation::kHardswish)) {
      return;
    }
    float values[Vectors * kLanes];
    span_.each([&](int v) { store(values + v * kLanes, y[v]); });
    gate(e_.activation, values, nullptr, values, Vectors * kLanes);
    span_.each([&](int v) { y[v] = load<Floats>(values + v * kLanes); });
  }

  const Epilogue e_;  // A copy, since a store of codes could change any other memory as far as the compiler knows.
  const Span<Vectors> span_;
  Floats factor_[Vectors], shift_[Vectors];
};

}  // namespace qruntime::ISA
