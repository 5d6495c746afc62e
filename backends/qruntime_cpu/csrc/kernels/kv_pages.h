// Rounds keys and values into the pages of a KV cache, and queries to go with them.
#pragma once

#include "kernels/rounding.h"

namespace qruntime::ISA {

template <class Function>
INLINE void with_cache_type(DType type, Function function) {
  with_constant<DType::kInt16, DType::kFloat16, DType::kFloat32, DType::kInt8>(type, function);
}

// The least exponent whose power of two is above `size`, but no less than -100.
INLINE int exponent_above(float size) { return max((load<int32_t>(&size) >> 23) - 126, -100); }

// For 16 bits it is a power of two, so that a cache that is read and written back stays the same. For fp16 it is 1,
// unless the head lies outside the range where fp16 has all its bits.
template <DType Type>
INLINE float head_step(const float* values, int64_t count, bool is_key) {
  const float largest = absmax(values, count);
  if (Type == DType::kInt8) return largest / 127;
  const int exponent = largest == 0 ? 0 : exponent_above(largest);
  if (Type == DType::kFloat16) return power_of_two(exponent - std::clamp(exponent, -4, 15));
  if (exponent > 128) return std::numeric_limits<float>::quiet_NaN();
  if (!is_key) return power_of_two(exponent - 15);
  // The dot product of two vectors that are at most so long fits in an int32.
  constexpr float kLongest = 46000;
  const auto squares = [&](float factor) __attribute__((always_inline)) {
    Floats sums = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats scaled = load_some(values + i, count - i) * factor;
      sums = fma(scaled, scaled, sums);
    }
    return fold(sums, kAdd);
  };
  // Where no square can overflow, their sum is scaled afterwards, so that it need not wait for the exponent.
  const float length = exponent > -40 && exponent < 40 ? squares(1) * power_of_two(30 - 2 * exponent)
                                                       : squares(power_of_two(15 - exponent));
  const int excess = exponent_above(length * (1 / (kLongest * kLongest)));
  return power_of_two(exponent - 15 + max(excess + 1, 0) / 2);
}

// Calls write(column, items) for each kLanes numbers of a padded head, and returns their step.
template <DType Type, class Write>
INLINE float round_head(const float* head, int64_t count, bool is_key, Write write) {
  const float step = Type == DType::kFloat32 ? 1 : head_step<Type>(head, count, is_key), inverse = 1 / step;
  for (int64_t i = 0; i < round_up(count, kHeadPadding); i += kLanes) {
    const Floats values = i < count ? load_some(head + i, count - i) : Floats{};
    uint8_t items[kLanes * size_of(Type)];
    if constexpr (Type == DType::kInt16) {
      store_low_shorts(items, (Words)round_to_ints(min(values * inverse, splat(32767))));
    } else {
      store_floats_as<Type>(items, Type == DType::kInt8 ? values / divisor(step) : values * inverse);
    }
    write(i, items);
  }
  return step;
}

inline float round_query(const float* query, const PageLayout& layout, int16_t* to) {
  return round_head<DType::kInt16>(query, layout.key_dim, true, [&](int64_t i, const uint8_t* items) {
    std::memcpy(to + i, items, kLanes * sizeof(int16_t));
  });
}

// Writes kLanes int16 values to every second place, and leaves those between alone.
INLINE void store_alternate_shorts(uint8_t* to, const uint8_t* shorts) {
#if QRUNTIME_VECTOR_BITS == 512 && !QRUNTIME_EMULATED
  _mm512_mask_storeu_epi16(to, 0x55555555, raw(load_uint16(shorts)));
#else
  UNROLL
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(to + 4 * lane, shorts + 2 * lane, 2);
#endif
}

// Threads store neighbouring positions at once, so this writes no byte of another's.
inline void store_position(const float* key, const float* value, const HeadCache& cache, int64_t position) {
  const PageLayout& layout = cache.layout;
  const int64_t slot = position % kPagePositions;
  uint8_t* page = cache.page_of(position);
  with_cache_type(layout.type, [&](auto type) {
    constexpr int64_t kSize = size_of(type), kTogether = type == DType::kInt16 ? 2 : 1;
    const float key_step = round_head<type>(key, layout.key_dim, true, [&](int64_t i, const uint8_t* items) {
      UNROLL
      for (int lane = 0; lane < kLanes; lane += kTogether) {
        std::memcpy(page + ((i + lane) * kPagePositions + slot * kTogether) * kSize, items + lane * kSize,
                    kTogether * kSize);
      }
    });
    uint8_t* row =
        page + layout.values_offset() + ((slot - slot % kTogether) * layout.value_width() + slot % kTogether) * kSize;
    const float value_step = round_head<type>(value, layout.value_dim, false, [&](int64_t i, const uint8_t* items) {
      if constexpr (kTogether == 1) std::memcpy(row + i * kSize, items, kLanes * kSize);
      if constexpr (kTogether == 2) store_alternate_shorts(row + i * 2 * kSize, items);
    });
    if (type == DType::kFloat32) return;
    store(page + layout.scales_offset() + slot * sizeof(float), key_step);
    store(page + layout.scales_offset() + (kPagePositions + slot) * sizeof(float), value_step);
  });
}

}  // namespace qruntime::ISA
