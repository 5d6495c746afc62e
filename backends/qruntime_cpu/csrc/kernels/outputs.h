// From a strip's finished sums to its outputs.
#pragma once

#include "kernels/activations.h"
#include "kernels/sums.h"

namespace qruntime::ISA {

// Applies the global scale and the bias, and whatever follows a convolution, and rounds to the output's dtype.
class OutputWriter {
 public:
  explicit OutputWriter(const Strip& strip) : strip_(strip) {
    const int64_t first = strip.first_column, left = strip.plan->weight.rows - first;
    const uint8_t* global_scale = strip.matrix.global_scale;
    const float* factors = strip.convolved ? strip.convolved->factors : nullptr;
    is_scaled_ = global_scale || factors;
    for (int64_t v = 0, i = 0; is_scaled_ && i < strip.columns; ++v, i += kLanes) {
      factor_[v] = factors ? load_some(factors + first + i, left - i) : splat(1);
      if (!global_scale) continue;
      factor_[v] *= strip.plan->weight.row_global_scale
                        ? load_some(global_scale + (first + i) * sizeof(float), left - i)
                        : splat(load<float>(global_scale));
    }
    if (strip.bias)
      widen(strip.bias.from(first).memory, strip.bias.type, reinterpret_cast<float*>(bias_), strip.columns);
  }

  // Outputs that have their channels first wait in `totals` for `write_by_channel`.
  NOINLINE void write(Floats* totals, int64_t first, int64_t count) const {
    const Convolved* convolved = strip_.convolved;
    const uint8_t* residual = convolved ? convolved->residual : nullptr;
    const Activation activation = convolved ? convolved->activation : Activation::kNone;
    const bool is_scaled = is_scaled_, has_bias = bool(strip_.bias), waits = convolved && convolved->pixels;
    const bool prefetches = !waits && strip_.rows > kRowsAhead;
    const int64_t columns = strip_.columns;
    uint8_t* const out = strip_.out;
    // `left` is how many of the columns from `v` on exist.
    const auto finish = [&](auto type, auto vectors, int64_t row, int64_t v,
                            int64_t left) __attribute__((always_inline)) {
      const int64_t at = (offset_of(row) + v * kLanes) * size_of(type), step = kLanes * size_of(type);
      constexpr int kVectors = decltype(vectors)::value;
      Floats y[kVectors], *sums = totals + row * kStripVectors + v;
      const auto each = [&](auto function) __attribute__((always_inline)) {
        UNROLL
        for (int i = 0; i < kVectors; ++i) function(i);
      };
      each([&](int i) { y[i] = sums[i]; });
      if (is_scaled) each([&](int i) { y[i] *= factor_[v + i]; });
      if (has_bias) each([&](int i) { y[i] += bias_[v + i]; });
      if (residual) each([&](int i) { y[i] += load_some<type>(residual + at + i * step, left); });
      if (activation == Activation::kRelu) each([&](int i) { y[i] = max(y[i], Floats{}); });
      if (activation > Activation::kRelu) {
        each([&](int i) { sums[i] = y[i]; });
        gate(activation, reinterpret_cast<float*>(sums), nullptr, reinterpret_cast<float*>(sums), kVectors * kLanes);
        each([&](int i) { y[i] = sums[i]; });
      }
      if (waits) return each([&](int i) { sums[i] = y[i]; });
      each([&](int i) { store_some<type>(out + at + i * step, y[i], left); });
    };
    with_float_type(strip_.out_type, [&](auto type) {
      for (int64_t row = first; row < first + count; ++row) {
        int64_t v = 0;
        // Each row is a stream of its own, too short for the processor to follow. The last lead to the next strip's.
        const int64_t later = row + kRowsAhead,
                      ahead = later < strip_.rows ? offset_of(later) : offset_of(later - strip_.rows) + columns;
        for (int64_t i = 0; prefetches && i < columns * size_of(type); i += kLineBytes) {
          prefetch_far(out + ahead * size_of(type) + i);
        }
        for (; (v + 4) * kLanes <= columns; v += 4) finish(type, std::integral_constant<int, 4>(), row, v, kLanes);
        for (; v * kLanes < columns; ++v) finish(type, std::integral_constant<int, 1>(), row, v, columns - v * kLanes);
      }
    });
  }

  // To [images][channels][pixels]. `totals` has a vector's worth of spare rows at its end.
  NOINLINE void write_by_channel(const Floats* totals) const {
    const int64_t pixels = strip_.convolved->pixels, channels = strip_.out_stride;
    with_float_type(strip_.out_type, [&](auto type) {
      for (int64_t done = 0, length; done < strip_.rows; done += length) {
        const int64_t image = (strip_.convolved->first_row + done) / pixels,
                      pixel = (strip_.convolved->first_row + done) % pixels;
        length = min(strip_.rows - done, pixels - pixel);
        for (int64_t column = 0; column < strip_.columns; column += 4) {
          uint8_t* to =
              strip_.out + ((image * channels + strip_.first_column + column) * pixels + pixel) * size_of(type);
          const int64_t count = min<int64_t>(4, strip_.columns - column);
          for (int64_t i = 0; i < length; i += kLanes) {
            Words four[4];
            load_transposed(reinterpret_cast<const uint32_t*>(totals) + (done + i) * kStripColumns + column,
                            kStripColumns, four);
            UNROLL
            for (int n = 0; n < 4; ++n) {
              if (n < count) store_some<type>(to + (n * pixels + i) * size_of(type), (Floats)four[n], length - i);
            }
          }
        }
      }
    });
  }

 private:
  static constexpr int64_t kRowsAhead = 32;

  INLINE int64_t offset_of(int64_t row) const { return row * strip_.out_stride + strip_.first_column; }

  const Strip& strip_;
  bool is_scaled_;
  Floats factor_[kStripVectors], bias_[kStripVectors] = {};
};

}  // namespace qruntime::ISA
