// Unpacks the blocks of a panel. This is the only step in which the widths under 8 bits differ.
#pragma once

#include "kernels/scales.h"

namespace qruntime::ISA {

// The "width" of 4-bit codes that index a table.
constexpr int kTableCodes = 0;
constexpr int bits_of(int width) { return width == kTableCodes ? 4 : width; }

template <class Function>
INLINE void with_width(Element element, Function function) {
  with_constant<4, kTableCodes, 1, 2, 3, 5, 6, 7>(element.table() ? kTableCodes : element.bits, function);
}

// One stored code in each byte, for a vector of rows. `block` points to the first row's word in the first line.
template <int Bits>
INLINE Words unpack_quad(const uint8_t* block, int quad) {
  Words codes = {};
  UNROLL
  for (int width = 4; width >= 1; width /= 2) {
    if (!(Bits & width)) continue;
    const PlanePlace place = plane_place(Bits, width, quad);
    const Words words = load<Words>(block + place.line * kLineBytes);
    const int right = place.bit - place.code_bit;
    codes |= (right >= 0 ? words >> right : words << -right) & (((1u << width) - 1) << place.code_bit) * 0x01010101u;
  }
  return codes;
}

// The bytes to multiply with int8 inputs. An e2m1 value becomes `2 * value + 12`.
template <int Width>
INLINE Words unpack_integers(const uint8_t* block, int quad) {
  const Words codes = unpack_quad<bits_of(Width)>(block, quad);
  if (Width != kTableCodes) return codes;
#define E2M1_INTEGERS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
  static constexpr uint8_t kTable[64] = {E2M1_INTEGERS, E2M1_INTEGERS, E2M1_INTEGERS, E2M1_INTEGERS};
#undef E2M1_INTEGERS
  return shuffle_bytes(load<Words>(kTable), codes);
}

// Turns quads into four vectors of weights, one for each column.
template <int Width>
class FloatUnpacker {
 public:
  INLINE explicit FloatUnpacker(Element) {}

  INLINE void operator()(const uint8_t* block, int quad, Floats scale, Floats offset, Floats* to) const {
    const Words codes = unpack_quad<Width>(block, quad);
    UNROLL
    for (int j = 0; j < 4; ++j) to[j] = exact_fma(to_floats(byte_at(codes, j)), scale, offset);
  }
};

template <>
class FloatUnpacker<kTableCodes> {
 public:
  INLINE explicit FloatUnpacker(Element element) : table_(element.table()) {}

  INLINE void operator()(const uint8_t* block, int quad, Floats scale, Floats, Floats* to) const {
    table_.look_up(unpack_quad<4>(block, quad), to);
    UNROLL
    for (int j = 0; j < 4; ++j) to[j] *= scale;
  }

 private:
  FloatTable table_;
};

// Whether scales change only between halves of blocks, which is where the unpacking loops look for new ones.
inline bool has_regular_groups(const Encoding& e) { return e.groups == 1 || e.group % (kBlockColumns / 2) == 0; }

// Walks along the blocks of some panels. Panels past the end of the matrix repeat the last.
template <int Bits, int Panels>
class BlockReader {
 public:
  INLINE BlockReader(const Weight& matrix, int64_t first_panel, int64_t column)
      : panel_bytes_(matrix.encoding->panel_bytes()), offset_(column / kBlockColumns * kBlockBytes) {
    for (int p = 0; p < Panels; ++p) {
      panels_[p] = matrix.data + min(first_panel + p, matrix.encoding->panels() - 1) * panel_bytes_;
    }
  }

  INLINE const uint8_t* vector(int v) const {
    return panels_[v / kPanelVectors] + offset_ + v % kPanelVectors * sizeof(Words);
  }

  INLINE void next() { offset_ += kBlockBytes; }

  // Near the end of its panel, each stream moves on to the one that it will read next.
  INLINE void prefetch() const {
    int64_t ahead = offset_ + kBytesAhead;
    if (Panels > 1 && ahead >= panel_bytes_) ahead += (Panels - 1) * panel_bytes_;
    UNROLL
    for (int p = 0; p < Panels; ++p) {
      UNROLL
      for (int line = 0; line < Bits; ++line) __builtin_prefetch(panels_[p] + ahead + line * kLineBytes);
    }
  }

 private:
  static constexpr int64_t kBlockBytes = Bits * kLineBytes, kBytesAhead = 2048;

  const uint8_t* panels_[Panels];
  int64_t panel_bytes_, offset_;
};

}  // namespace qruntime::ISA
