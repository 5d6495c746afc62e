// Stands in for the compiler's header, so that the x86 kernels' source runs on any processor.
// SIMDe does the emulating. Its version 0.7 lacks a few intrinsics, which are written here from their definitions.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cmath>
#include <cstring>

#include "amx_model.h"

namespace emulated {

// Converts every lane as C++ does.
template <class Result, class To, class From, class Source>
Result convert(Source source) {
  From from[sizeof(Source) / sizeof(From)];
  To to[sizeof(Result) / sizeof(To)];
  std::memcpy(from, &source, sizeof from);
  for (size_t i = 0; i < sizeof to / sizeof(To); ++i) to[i] = static_cast<To>(from[i]);
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

// Applies a narrower intrinsic to both halves.
template <class Result, class SourceHalf, class Source, class Function>
Result by_halves(Source source, Function function) {
  SourceHalf from[2];
  std::memcpy(from, &source, sizeof from);
  const decltype(function(from[0])) to[2] = {function(from[0]), function(from[1])};
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

// SIMDe's own rounds the product.
template <class V>
V fused(V a, V b, V c) {
  for (size_t i = 0; i < sizeof(V) / sizeof(float); ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline float bf16_value(uint32_t bits) {
  float value;
  std::memcpy(&value, &(bits <<= 16), sizeof value);
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
}

// The upper pair is added first.
inline __m512 dot_bf16(__m512 sum, __m512i a, __m512i b) {
  uint16_t left[32], right[32];
  std::memcpy(left, &a, sizeof left), std::memcpy(right, &b, sizeof right);
  for (int i = 31; i >= 0; --i) sum[i / 2] = std::fma(bf16_value(left[i]), bf16_value(right[i]), sum[i / 2]);
  return sum;
}

inline __m512i to_bf16(__m512 high, __m512 low) {
  uint32_t from[32];
  uint16_t to[32];
  std::memcpy(from, &low, sizeof low), std::memcpy(from + 16, &high, sizeof high);
  for (int i = 0; i < 32; ++i) {
    const bool is_nan = (from[i] & 0x7fffffff) > 0x7f800000;
    to[i] = (is_nan ? from[i] | 0x400000 : from[i] + 0x7fff + (from[i] >> 16 & 1)) >> 16;
  }
  return _mm512_loadu_si512(to);
}

}  // namespace emulated

#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

#define __m512bh __m512i
#define _mm512_dpbf16_ps emulated::dot_bf16
#define _mm512_cvtne2ps_pbh emulated::to_bf16
#define _mm256_fmadd_ps emulated::fused
#define _mm512_fmadd_ps emulated::fused
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi32 emulated::convert<__m512i, int32_t, uint8_t>
#define _mm512_cvtepu16_epi32 emulated::convert<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi8 emulated::convert<__m128i, uint8_t, uint32_t>
#define _mm512_cvtepi32_epi16 emulated::convert<__m256i, uint16_t, uint32_t>
#define _mm512_cvtps_epi32(v) emulated::by_halves<__m512i, __m256>(v, [](__m256 h) { return _mm256_cvtps_epi32(h); })
#define _mm512_cvtph_ps(v) emulated::by_halves<__m512, __m128i>(v, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(v, mode) \
  emulated::by_halves<__m256i, __m256>(v, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
