// AVX2 with FMA and F16C, and AVX-VNNI where QRUNTIME_VNNI is set. portable.h says what each function means.
#pragma once

#include <immintrin.h>

namespace qruntime::ISA {

constexpr bool kHasDot = QRUNTIME_VNNI;
constexpr int kTileVectors = 2;

INLINE __m256i raw(Words v) { return (__m256i)v; }
INLINE __m128i load_8_bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
INLINE __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

INLINE Floats fma(Floats a, Floats b, Floats c) { return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
// The general versions in simd.h would become a comparison and a blend.
INLINE Floats min(Floats a, Floats b) { return (Floats)_mm256_min_ps((__m256)b, (__m256)a); }
INLINE Floats max(Floats a, Floats b) { return (Floats)_mm256_max_ps((__m256)b, (__m256)a); }

INLINE Floats square_root(Floats v) { return (Floats)_mm256_sqrt_ps((__m256)v); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm256_cvtps_epi32((__m256)v); }

INLINE Ints load_int8(const void* from) { return (Ints)_mm256_cvtepi8_epi32(load_8_bytes(from)); }
INLINE Words load_uint8(const void* from) { return (Words)_mm256_cvtepu8_epi32(load_8_bytes(from)); }
INLINE Words load_uint16(const void* from) { return (Words)_mm256_cvtepu16_epi32(load_16_bytes(from)); }
INLINE Shorts load_int8_as_shorts(const void* from) { return (Shorts)_mm256_cvtepi8_epi16(load_16_bytes(from)); }
INLINE Floats load_float16(const void* from) { return (Floats)_mm256_cvtph_ps(load_16_bytes(from)); }

INLINE void widen_float16(Shorts halves, Floats* to) {
  to[0] = (Floats)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
  asm("" : "+m"(halves));  // The upper half goes through memory, since the shuffle units are the busiest here.
  to[1] = load_float16(reinterpret_cast<const int16_t*>(&halves) + kLanes);
}

INLINE void store_float16(void* to, Floats v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words shuffle_bytes(Words table, Words index) { return (Words)_mm256_shuffle_epi8(raw(table), raw(index)); }

INLINE void store_low_bytes(void* to, Words v) {
  const __m256i low = raw(shuffle_bytes(v, Words{} + 0x0c080400));
  _mm_storel_epi64(static_cast<__m128i*>(to),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE void store_low_shorts(void* to, Words v) {
  const __m256i low = raw(v & 0xffff);
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE Words byte_products(Words u, Words s) { return (Words)_mm256_maddubs_epi16(raw(u), raw(s)); }
INLINE Words short_products(Words a, Words b) { return (Words)_mm256_madd_epi16(raw(a), raw(b)); }

#if QRUNTIME_VNNI
INLINE Words dot_bytes(Words sum, Words u, Words s) { return (Words)_mm256_dpbusd_avx_epi32(raw(sum), raw(u), raw(s)); }
INLINE Words dot_shorts(Words sum, Words a, Words b) {
  return (Words)_mm256_dpwssd_avx_epi32(raw(sum), raw(a), raw(b));
}
#else
INLINE Words dot_bytes(Words sum, Words u, Words s) {
  return sum + short_products(byte_products(u, s), Words{} + 0x10001);
}
INLINE Words dot_shorts(Words sum, Words a, Words b) { return sum + short_products(a, b); }
#endif

INLINE void load_transposed(const uint32_t* from, int64_t stride, Words* to) {
  __m256i rows[4];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_16_bytes(from + i * stride)),
                                      load_16_bytes(from + (i + 4) * stride), 1);
  }
  const __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
  to[0] = (Words)_mm256_unpacklo_epi64(a, b);
  to[1] = (Words)_mm256_unpackhi_epi64(a, b);
  to[2] = (Words)_mm256_unpacklo_epi64(c, d);
  to[3] = (Words)_mm256_unpackhi_epi64(c, d);
}

// AVX2 cannot permute 16 floats, so each of their four bytes is looked up on its own.
class FloatTable {
 public:
  INLINE explicit FloatTable(const float* values) {
    uint8_t bytes[4][32];
    for (int i = 0; i < 4 * 32; ++i) bytes[i % 4][i / 4] = reinterpret_cast<const uint8_t*>(values)[i % 64];
    std::memcpy(planes_, bytes, sizeof bytes);
  }

  INLINE void look_up(Words codes, Floats* to) const {
    // Interleaving gathers the bytes of four neighbours into one vector, so the codes are transposed first.
    constexpr uint32_t kFirst = 0x0c080400, kSecond = 0x0d090501, kThird = 0x0e0a0602, kFourth = 0x0f0b0703;
    codes = shuffle_bytes(codes, Words{kFirst, kSecond, kThird, kFourth, kFirst, kSecond, kThird, kFourth});
    __m256i bytes[4];
    UNROLL
    for (int i = 0; i < 4; ++i) bytes[i] = raw(shuffle_bytes(planes_[i], codes));
    const __m256i a = _mm256_unpacklo_epi8(bytes[0], bytes[1]), b = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
    const __m256i c = _mm256_unpackhi_epi8(bytes[0], bytes[1]), d = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
    to[0] = (Floats)_mm256_unpacklo_epi16(a, b);
    to[1] = (Floats)_mm256_unpackhi_epi16(a, b);
    to[2] = (Floats)_mm256_unpacklo_epi16(c, d);
    to[3] = (Floats)_mm256_unpackhi_epi16(c, d);
  }

 private:
  Words planes_[4];
};

}  // namespace qruntime::ISA
