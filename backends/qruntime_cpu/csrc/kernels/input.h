// Prepares a row of x for the multipliers: as fp32 values, or as int8 codes and their runs.
#pragma once

#include <cmath>

#include "kernels/rotation.h"
#include "kernels/rounding.h"

namespace qruntime::ISA {

inline Element input_element(const InputFormat& input) {
  return {input.code == DType::kInt8 ? Kind::kInt : Kind::kFloat, 8, input.code};
}

// Replaces values by what they come back as from the input's format. `codes` is scratch.
inline void round_through(const InputFormat& input, const float* scales, float* values, int64_t count, uint8_t* codes) {
  const Element element = input_element(input);
  for (int64_t begin = 0; begin < count; begin += input.group) {
    const int64_t size = min(input.group, count - begin);
    float* group = values + begin;
    const float scale = scales ? *scales++ : absmax(group, size) / element.greatest();
    if (input.source != input.code) {
      encode(group, size, size, &scale, nullptr, element, codes);
      widen(codes, input.code, group, size);
    }
    for (int64_t i = 0; i < size; i += kLanes) store_some(group + i, load_some(group + i, size - i) * scale, size - i);
  }
}

// From the sums of each lane's codes.
INLINE Run finished_run(const Plan& plan, Ints sums, float scale) {
  const uint32_t excess = plan.excess;
  const auto by_place = fold_to_four(sums, kAdd);
  const int32_t front = by_place[0] + by_place[1], back = by_place[2] + by_place[3];
  const uint32_t start = plan.arithmetic == Arithmetic::kShort ? (-excess * front & 0xffff) | (-excess * back) << 16
                                                               : -excess * (front + back);
  return {start, scale * plan.input_factor(), static_cast<float>(front + back)};
}

// `values` has zeros up to `depth`, a whole number of blocks.
inline void prepare_codes(const Plan& plan, const float* values, int64_t depth, const float* scales,
                          uint8_t* prepared) {
  const int64_t columns = plan.weight.columns, run = plan.run;
  const int64_t group = plan.input.group < columns ? plan.input.group : depth;
  const bool wide = plan.arithmetic == Arithmetic::kWide, quantized = plan.input.source == DType::kInt8;
  const float lowest = quantized ? -128 : -127;
  const bool is_measured = !scales && !quantized;  // Then a finite scale has only finite values, within its range.
  Run* runs = reinterpret_cast<Run*>(prepared + plan.runs_offset);

  // Scales come first, in a loop of their own, since each is the end of a long chain of slow steps.
  Run* next = runs;
  for (int64_t begin = 0; begin < depth; begin += group) {
    const int64_t end = min(begin + group, depth);
    const float scale = begin >= columns ? 0 : scales ? *scales++ : absmax(values + begin, end - begin) / 127;
    for (int64_t k = begin; k < end; k += run) next++->scale = scale;
  }

  for (int64_t begin = 0; begin < depth; begin += run, ++runs) {
    const float scale = quantized ? 1 : runs->scale;
    Ints sums = {};
    const auto write_codes = [&](auto scaled) __attribute__((always_inline)) {
      for (int64_t k = begin, end = min(begin + run, depth); k < end; k += kLanes) {
        const Ints codes = round_to_ints(scaled(load<Floats>(values + k)));
        sums += codes;
        wide ? store_low_shorts(prepared + 2 * k, (Words)codes) : store_low_bytes(prepared + k, (Words)codes);
      }
    };
    if (is_measured && FixedDivisor::takes(scale)) {
      write_codes(FixedDivisor(scale));
    } else {
      write_codes([lowest, step = divisor(scale)](Floats x) { return clamp(without_nan(x / step), lowest, 127); });
    }
    *runs = finished_run(plan, sums, runs->scale);
  }
}

inline void prepare_digits(const Plan& plan, const float* values, int64_t depth, uint8_t* prepared) {
  const int64_t stride = plan.row_bytes / kDigits;
  for (int64_t begin = 0, runs = plan.runs_offset; begin < depth; begin += plan.run, runs += sizeof(Run)) {
    const int64_t end = min(begin + plan.run, depth);
    const float largest = absmax(values + begin, end - begin);
    // The largest is below 2^30 units. A unit may be as small as any float, so it comes in two factors.
    const int unit = max((load<int32_t>(&largest) >> 23) - 126 - 30, -149), half = unit / 2;
    Ints sums[kDigits] = {};
    for (int64_t k = begin; k < end; k += kLanes) {
      const Floats scaled = load<Floats>(values + k) * power_of_two(-half) * power_of_two(half - unit);
      // Adding 128 to each of the lower bytes does the carrying that makes them signed.
      const Words digits =
          ((Words)round_large_to_ints(clamp(without_nan(scaled), -0x1p30f, 0x1p30f)) + 0x808080) ^ 0x808080;
      UNROLL
      for (int d = 0; d < kDigits; ++d) {
        const Ints digit = (Ints)(digits << (24 - 8 * d)) >> 24;
        sums[d] += digit;
        store_low_bytes(prepared + d * stride + k, (Words)digit);
      }
    }
    UNROLL
    for (int d = 0; d < kDigits; ++d) {
      const float scale = std::isfinite(largest) ? power_of_two(half) * power_of_two(unit - half + 8 * d)
                                                 : std::numeric_limits<float>::quiet_NaN();
      store(prepared + d * stride + runs, finished_run(plan, sums[d], scale));
    }
  }
}

inline void prepare_row(const Plan& plan, const void* x, const float* scales, float* scratch, uint8_t* prepared) {
  const int64_t columns = plan.weight.columns, depth = round_up(columns, kBlockColumns);
  const bool in_float = plan.arithmetic == Arithmetic::kFloat;
  const auto as_integers = [&](const float* values) {
    plan.digit_rows ? prepare_digits(plan, values, depth, prepared)
                    : prepare_codes(plan, values, depth, scales, prepared);
  };
  const bool is_wide = plan.input.source == DType::kFloat32;
  const int64_t rotation = plan.input.rotation;
  if (!in_float && is_wide && !rotation && columns == depth) return as_integers(static_cast<const float*>(x));
  float* values = in_float ? reinterpret_cast<float*>(prepared) : scratch;
  if (!(is_wide && rotation)) widen(x, plan.input.source, values, columns);
  if (rotation) rotate(is_wide ? static_cast<const float*>(x) : values, values, columns, rotation);
  std::fill(values + columns, values + depth, 0.0f);
  if (!in_float) return as_integers(values);
  if (plan.bf16_offset) narrow(values, prepared + plan.bf16_offset, DType::kBFloat16, depth);
  if (plan.input.code != DType::kNone) {
    round_through(plan.input, scales, values, columns, reinterpret_cast<uint8_t*>(scratch));
  }
}

}  // namespace qruntime::ISA
