// Unpacks the blocks of a panel. This is the only step in which the widths differ.
#pragma once

#include "kernels/scales.h"

namespace qruntime::ISA {

// The "widths" of 4-bit codes that index a table, and of those whose values need whole bytes where that is slower.
constexpr int kTableCodes = 0, kWideTableCodes = -1;
constexpr bool is_table(int width) { return width <= kTableCodes; }
constexpr int bits_of(int width) { return is_table(width) ? 4 : width; }

template <class Function>
INLINE void with_width(Element element, Function function) {
  with_constant<4, 8, kTableCodes, 1, 2, 3, 5, 6, 7>(element.table ? kTableCodes : element.bits, function);
}

template <class Function>
INLINE void with_integer_width(Element element, Function function) {
  if constexpr (!kHasDot) {
    if (element.table && element.integer_bits() == 8) return function(std::integral_constant<int, kWideTableCodes>{});
  }
  with_width(element, function);
}

// One stored code in each byte, for a vector of rows. `block` points to the first row's word in the first line.
template <int Bits>
INLINE Words unpack_quad(const uint8_t* block, int quad) {
  if (Bits == 8) return load<Words>(block + quad * kLineBytes);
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

// Gives the bytes to multiply with int8 inputs. Off x86, those that need all their 8 bits are signed.
template <int Width>
class IntegerUnpacker {
 public:
  INLINE explicit IntegerUnpacker(Element element) {
    if (!is_table(Width)) return;
    table_ = load<Words>(element.table->bytes) ^ (!kX86 && element.integer_bits() == 8 ? 0x80808080 : 0);
  }

  INLINE Words operator()(const uint8_t* block, int quad) const {
    const Words codes = unpack_quad<bits_of(Width)>(block, quad);
    return is_table(Width) ? shuffle_bytes(table_, codes) : Width == 8 && !kX86 ? codes ^ 0x80808080 : codes;
  }

 private:
  Words table_ = {};
};

template <int Width>
constexpr Arithmetic kIntegerArithmetic = kHasDot                                  ? Arithmetic::kDot
                                          : Width == 8 || Width == kWideTableCodes ? Arithmetic::kWide
                                          : Width > 5                              ? Arithmetic::kDot
                                                                                   : Arithmetic::kShort;

// A quad is this many words of weights: itself, or its two halves as int16.
template <int Width>
constexpr int kQuadWords = 4 / word_columns(kIntegerArithmetic<Width>);

template <int Width>
INLINE Words quad_word(Words bytes, int word) {
  if (kQuadWords<Width> == 1) return bytes;
  return shuffle_bytes(bytes, lane_starts() * 0x10001 + (0x80018000 + word * 0x20002));
}

// Turns a quad into four vectors of weights, one for each column. Integers wait as bytes until they are asked for.
template <int Width>
class FloatUnpacker {
 public:
  using Quad = Words;

  INLINE explicit FloatUnpacker(Element) {}
  INLINE Quad load_quad(const uint8_t* block, int quad) const { return unpack_quad<Width>(block, quad); }
  INLINE static Floats column(Quad codes, int j, Floats scale, Floats offset) {
    return exact_fma(to_floats(byte_at(codes, j)), scale, offset);
  }
};

template <>
class FloatUnpacker<kTableCodes> {
 public:
  struct Quad {
    Floats columns[4];
  };

  INLINE explicit FloatUnpacker(Element element) : table_(element.table->values) {}
  INLINE Quad load_quad(const uint8_t* block, int quad) const {
    Quad values;
    table_.look_up(unpack_quad<4>(block, quad), values.columns);
    return values;
  }
  INLINE static Floats column(const Quad& values, int j, Floats scale, Floats) { return values.columns[j] * scale; }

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
      : panel_bytes_(matrix.encoding->panel_bytes()), offset_(offset_of(column)) {
    UNROLL
    for (int p = 0; p < Panels; ++p) {
      panels_[p] = matrix.data + min(first_panel + p, matrix.encoding->panels() - 1) * panel_bytes_;
    }
  }

  INLINE BlockReader moved(int64_t panels, int64_t columns) const {
    BlockReader other = *this;
    other.offset_ += panels * panel_bytes_ + offset_of(columns);
    return other;
  }

  INLINE const uint8_t* vector(int v) const {
    return panels_[v / kPanelVectors] + offset_ + v % kPanelVectors * sizeof(Words);
  }

  INLINE static int64_t offset_of(uint64_t column) { return column / kBlockColumns * Bits * kLineBytes; }

  INLINE void next() { offset_ += Bits * kLineBytes; }

  // Where to prefetch when so many panels are read side by side. Near the end, each moves on to its successor.
  INLINE int64_t distance_ahead(int64_t column, int streams) const {
    const int64_t usual = kX86 && kStreamsToFirstLevel ? kFirstLevelBytesAhead : kStreamBytesAhead;
    const int64_t ahead = usual * (streams > 2 && (Bits < 8 || Panels > 1) ? 1 : 2);
    return offset_of(column) + ahead < panel_bytes_ ? ahead : ahead + (streams - 1) * panel_bytes_;
  }

  INLINE void prefetch_line(int64_t distance) const { prefetch_soon(panels_[0] + offset_ + distance); }

  // `is_soon` says that the lines are this strip's, or the first of the next.
  INLINE void prefetch(int64_t distance, bool is_soon = true) const {
    const auto line = [&](int i) { return panels_[i / Bits] + offset_ + distance + i % Bits * kLineBytes; };
    if (kX86 && kStreamsToFirstLevel && is_soon) {
      UNROLL
      for (int i = 0; i < Panels * Bits; ++i) __builtin_prefetch(line(i));
    } else {
      UNROLL
      for (int i = 0; i < Panels * Bits; ++i) prefetch_far(line(i));
    }
  }

 private:
  const uint8_t* panels_[Panels];
  int64_t panel_bytes_, offset_;
};

}  // namespace qruntime::ISA
