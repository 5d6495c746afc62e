// 64-bit Arm with the dot product extension. portable.h says what each function means.
#pragma once

#include <arm_neon.h>

namespace qruntime::ISA {

constexpr bool kHasDot = true;
constexpr int kTileVectors = 4;

INLINE uint8x8_t load_4_bytes(const void* from) { return vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from))); }

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats square_root(Floats v) { return (Floats)vsqrtq_f32((float32x4_t)v); }
INLINE Ints round_to_ints(Floats v) { return (Ints)vcvtnq_s32_f32((float32x4_t)v); }

INLINE Ints load_int8(const void* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_4_bytes(from)))));
}
INLINE Words load_uint8(const void* from) { return (Words)vmovl_u16(vget_low_u16(vmovl_u8(load_4_bytes(from)))); }
INLINE Words load_uint16(const void* from) { return (Words)vmovl_u16(load<uint16x4_t>(from)); }
INLINE Shorts load_int8_as_shorts(const void* from) { return (Shorts)vmovl_s8(load<int8x8_t>(from)); }
INLINE Floats load_float16(const void* from) { return (Floats)vcvt_f32_f16(load<float16x4_t>(from)); }

INLINE void widen_float16(Shorts halves, Floats* to) {
  to[0] = (Floats)vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
  to[1] = (Floats)vcvt_high_f32_f16((float16x8_t)halves);
}

INLINE void store_float16(void* to, Floats v) { store(to, vcvt_f16_f32((float32x4_t)v)); }

INLINE Words shuffle_bytes(Words table, Words index) { return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }

INLINE void store_low_bytes(void* to, Words v) { store(to, shuffle_bytes(v, Words{} + 0x0c080400)[0]); }
INLINE void store_low_shorts(void* to, Words v) { store(to, vmovn_u32((uint32x4_t)v)); }

INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}

INLINE void load_transposed(const uint32_t* from, int64_t stride, Words* to) {
  uint32x4_t rows[4];
  UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = load<uint32x4_t>(from + i * stride);
  const uint32x4_t a = vzip1q_u32(rows[0], rows[2]), b = vzip1q_u32(rows[1], rows[3]);
  const uint32x4_t c = vzip2q_u32(rows[0], rows[2]), d = vzip2q_u32(rows[1], rows[3]);
  to[0] = (Words)vzip1q_u32(a, b);
  to[1] = (Words)vzip2q_u32(a, b);
  to[2] = (Words)vzip1q_u32(c, d);
  to[3] = (Words)vzip2q_u32(c, d);
}

class FloatTable {
 public:
  INLINE explicit FloatTable(const float* values) : bytes_(load<uint8x16x4_t>(values)) {}

  INLINE void look_up(Words codes, Floats* to) const {
    const Words first_bytes = codes << 2;
    UNROLL
    for (int j = 0; j < 4; ++j) {
      const Words spread = shuffle_bytes(first_bytes, (Words{0, 4, 8, 12} + j) * 0x01010101);
      to[j] = (Floats)vqtbl4q_u8(bytes_, (uint8x16_t)(spread + 0x03020100));
    }
  }

 private:
  uint8x16x4_t bytes_;
};

}  // namespace qruntime::ISA
