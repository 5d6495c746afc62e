// AVX-512 F, BW, DQ and VL, and VNNI where QRUNTIME_VNNI is set. portable.h says what each function means.
#pragma once

#include <immintrin.h>

namespace qruntime::ISA {

constexpr bool kHasDot = QRUNTIME_VNNI;
constexpr int kTileVectors = 4;

INLINE __m512i raw(Words v) { return (__m512i)v; }
INLINE __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
INLINE __m256i load_32_bytes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
// The general versions in simd.h would become a comparison and a blend.
INLINE Floats min(Floats a, Floats b) { return (Floats)_mm512_min_ps((__m512)b, (__m512)a); }
INLINE Floats max(Floats a, Floats b) { return (Floats)_mm512_max_ps((__m512)b, (__m512)a); }

INLINE Floats square_root(Floats v) { return (Floats)_mm512_sqrt_ps((__m512)v); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm512_cvtps_epi32((__m512)v); }

INLINE Ints load_int8(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load_16_bytes(from)); }
INLINE Words load_uint8(const void* from) { return (Words)_mm512_cvtepu8_epi32(load_16_bytes(from)); }
INLINE Words load_uint16(const void* from) { return (Words)_mm512_cvtepu16_epi32(load_32_bytes(from)); }
INLINE Shorts load_int8_as_shorts(const void* from) { return (Shorts)_mm512_cvtepi8_epi16(load_32_bytes(from)); }
INLINE Floats load_float16(const void* from) { return (Floats)_mm512_cvtph_ps(load_32_bytes(from)); }

INLINE void widen_float16(Shorts halves, Floats* to) {
  to[0] = (Floats)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
  to[1] = (Floats)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
}

INLINE void store_float16(void* to, Floats v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words shuffle_bytes(Words table, Words index) { return (Words)_mm512_shuffle_epi8(raw(table), raw(index)); }

INLINE void store_low_bytes(void* to, Words v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(raw(v)));
}

INLINE void store_low_shorts(void* to, Words v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(raw(v)));
}

INLINE Words byte_products(Words u, Words s) { return (Words)_mm512_maddubs_epi16(raw(u), raw(s)); }
INLINE Words short_products(Words a, Words b) { return (Words)_mm512_madd_epi16(raw(a), raw(b)); }

#if QRUNTIME_VNNI
INLINE Words dot_bytes(Words sum, Words u, Words s) { return (Words)_mm512_dpbusd_epi32(raw(sum), raw(u), raw(s)); }
INLINE Words dot_shorts(Words sum, Words a, Words b) { return (Words)_mm512_dpwssd_epi32(raw(sum), raw(a), raw(b)); }
#else
INLINE Words dot_bytes(Words sum, Words u, Words s) {
  return sum + short_products(byte_products(u, s), Words{} + 0x10001);
}
INLINE Words dot_shorts(Words sum, Words a, Words b) { return sum + short_products(a, b); }
#endif

#if QRUNTIME_BF16
// Each lane of `a` and `b` is a pair of bf16 values. Subnormal values count as zero.
INLINE Floats dot_bf16(Floats sum, Words a, Words b) {
  return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}

INLINE Words bf16_pairs(Floats low, Floats high) {
  const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  return (Words)_mm512_permutexvar_epi16(raw(order), (__m512i)_mm512_cvtne2ps_pbh((__m512)high, (__m512)low));
}
#endif

INLINE void load_transposed(const uint32_t* from, int64_t stride, Words* to) {
  __m512i rows[4];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm512_castsi128_si512(load_16_bytes(from + i * stride));
    rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 4) * stride), 1);
    rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 8) * stride), 2);
    rows[i] = _mm512_inserti32x4(rows[i], load_16_bytes(from + (i + 12) * stride), 3);
  }
  const __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
  const __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
  to[0] = (Words)_mm512_unpacklo_epi64(a, b);
  to[1] = (Words)_mm512_unpackhi_epi64(a, b);
  to[2] = (Words)_mm512_unpacklo_epi64(c, d);
  to[3] = (Words)_mm512_unpackhi_epi64(c, d);
}

class FloatTable {
 public:
  INLINE explicit FloatTable(const float* values) : values_(load<Floats>(values)) {}

  INLINE void look_up(Words codes, Floats* to) const {
    UNROLL
    for (int j = 0; j < 4; ++j) to[j] = (Floats)_mm512_permutexvar_ps(raw(codes >> (8 * j)), (__m512)values_);
  }

 private:
  Floats values_;
};

}  // namespace qruntime::ISA
