// Prepares a row of x for the multipliers: as fp32 values, or as int8 codes and their runs.
#pragma once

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

// `values` has zeros up to `depth`, a whole number of blocks.
inline void prepare_codes(const Plan& plan, const float* values, int64_t depth, const float* scales,
                          uint8_t* prepared) {
  const int64_t columns = plan.weight.columns, run = plan.run;
  const int64_t group = plan.input.group < columns ? plan.input.group : depth;
  const bool wide = plan.arithmetic == Arithmetic::kWide, in_halves = plan.arithmetic == Arithmetic::kShort;
  const bool quantized = plan.input.source == DType::kInt8;
  const uint32_t excess = plan.excess;
  // The multipliers take e2m1 values doubled, which makes them integers.
  const float factor = plan.weight.element.table() ? 0.5f : 1.0f;
  const float lowest = quantized ? -128 : -127;
  Run* runs = reinterpret_cast<Run*>(prepared + plan.runs_offset);

  // Scales come first, in a loop of their own, since each is the end of a long chain of slow steps.
  Run* next = runs;
  for (int64_t begin = 0; begin < depth; begin += group) {
    const int64_t end = min(begin + group, depth);
    const float scale = begin >= columns ? 0 : scales ? *scales++ : absmax(values + begin, end - begin) / 127;
    for (int64_t k = begin; k < end; k += run) next++->scale = scale;
  }

  for (int64_t begin = 0; begin < depth; begin += run, ++runs) {
    const Floats step = divisor(quantized ? 1 : runs->scale);
    Ints sums = {};
    for (int64_t k = begin, end = min(begin + run, depth); k < end; k += kLanes) {
      const Ints codes = round_to_ints(clamp(without_nan(load<Floats>(values + k) / step), lowest, 127));
      sums += codes;
      wide ? store_low_shorts(prepared + 2 * k, (Words)codes) : store_low_bytes(prepared + k, (Words)codes);
    }
    const auto by_place = fold_to_four(sums, kAdd);
    const int32_t front = by_place[0] + by_place[1], back = by_place[2] + by_place[3];
    runs->start = in_halves ? (-excess * front & 0xffff) | (-excess * back) << 16 : -excess * (front + back);
    runs->scale *= factor;
    runs->sum = front + back;
  }
}

inline void prepare_row(const Plan& plan, const void* x, const float* scales, float* scratch, uint8_t* prepared) {
  const int64_t columns = plan.weight.columns, depth = round_up(columns, kBlockColumns);
  const bool in_float = plan.arithmetic == Arithmetic::kFloat;
  if (!in_float && plan.input.source == DType::kFloat32 && columns == depth) {
    return prepare_codes(plan, static_cast<const float*>(x), depth, scales, prepared);
  }
  float* values = in_float ? reinterpret_cast<float*>(prepared) : scratch;
  widen(x, plan.input.source, values, columns);
  std::fill(values + columns, values + depth, 0.0f);
  if (!in_float) return prepare_codes(plan, values, depth, scales, prepared);
  if (plan.input.code != DType::kNone) {
    round_through(plan.input, scales, values, columns, reinterpret_cast<uint8_t*>(scratch));
  }
}

}  // namespace qruntime::ISA
