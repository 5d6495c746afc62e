#include "layout.h"

#include <cstring>

#include "buffer.h"
#include "threads.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are moved a word at a time");

namespace qruntime {
namespace {

// `count` low bits in every field of `field` bits.
constexpr uint64_t low_bits(int count, int field) {
  return ((uint64_t{1} << count) - 1) * (field == 64 ? 1 : ~uint64_t{0} / ((uint64_t{1} << field) - 1));
}

// Eight codes at a time: neighbours close ranks in pairs, then fours, then eights.
template <int Bits>
void pack_eights(const uint8_t* codes, int64_t eights, uint8_t* stream) {
  if (Bits == 8) return void(std::memcpy(stream, codes, 8 * eights));
  for (int64_t i = 0; i < eights; ++i) {
    uint64_t v;
    std::memcpy(&v, codes + 8 * i, 8);
    v = (v & low_bits(Bits, 16)) | (v >> 8 & low_bits(Bits, 16)) << Bits;
    v = (v & low_bits(2 * Bits, 32)) | (v >> 16 & low_bits(2 * Bits, 32)) << 2 * Bits;
    v = (v & low_bits(4 * Bits, 64)) | v >> 32 << 4 * Bits;
    std::memcpy(stream + Bits * i, &v, Bits);
  }
}

template <int Bits>
void unpack_eights(const uint8_t* stream, int64_t eights, uint8_t* codes) {
  if (Bits == 8) return void(std::memcpy(codes, stream, 8 * eights));
  for (int64_t i = 0; i < eights; ++i) {
    uint64_t v = 0;
#pragma GCC unroll 8
    for (int byte = 0; byte < Bits; ++byte) v |= uint64_t{stream[Bits * i + byte]} << 8 * byte;
    v = (v & low_bits(4 * Bits, 64)) | v >> 4 * Bits << 32;
    v = (v & low_bits(2 * Bits, 32)) | (v >> 2 * Bits & low_bits(2 * Bits, 32)) << 16;
    v = (v & low_bits(Bits, 16)) | (v >> Bits & low_bits(Bits, 16)) << 8;
    std::memcpy(codes + 8 * i, &v, 8);
  }
}

// Calls move(quad, line, mask, bit, code_bit) for each piece of each quad of a block.
template <int Bits, class Move>
void for_each_piece(Move move) {
#pragma GCC unroll 4
  for (int width = 8; width >= 1; width /= 2) {
    if (!(Bits & width)) continue;
#pragma GCC unroll 8
    for (int quad = 0; quad < kBlockQuads; ++quad) move(quad, plane_place(Bits, width, quad), low_bits(width, 8));
  }
}

// Between a row of codes and that row's word in each line of a panel.
template <int Bits>
void scatter_row(const uint8_t* codes, int64_t blocks, uint8_t* lines) {
  for (int64_t block = 0; block < blocks; ++block) {
    uint32_t quads[kBlockQuads], words[Bits] = {};
    std::memcpy(quads, codes + block * kBlockColumns, sizeof quads);
    for_each_piece<Bits>([&](int quad, PlanePlace place, uint32_t mask) {
      words[place.line] |= (quads[quad] >> place.code_bit & mask) << place.bit;
    });
    for (int line = 0; line < Bits; ++line) std::memcpy(lines + (block * Bits + line) * kLineBytes, words + line, 4);
  }
}

template <int Bits>
void gather_row(const uint8_t* lines, int64_t blocks, uint8_t* codes) {
  for (int64_t block = 0; block < blocks; ++block) {
    uint32_t quads[kBlockQuads] = {}, words[Bits];
    for (int line = 0; line < Bits; ++line) std::memcpy(words + line, lines + (block * Bits + line) * kLineBytes, 4);
    for_each_piece<Bits>([&](int quad, PlanePlace place, uint32_t mask) {
      quads[quad] |= (words[place.line] >> place.bit & mask) << place.code_bit;
    });
    for (int quad = 0; quad < kBlockQuads; ++quad)
      std::memcpy(codes + block * kBlockColumns + 4 * quad, quads + quad, 4);
  }
}

struct Movers {
  using Move = void (*)(const uint8_t* from, int64_t count, uint8_t* to);
  Move pack_eights, unpack_eights, scatter_row, gather_row;
};

template <int... Bits>
constexpr Movers kMovers[] = {{pack_eights<Bits>, unpack_eights<Bits>, scatter_row<Bits>, gather_row<Bits>}...};

const Movers& movers(int bits) { return kMovers<1, 2, 3, 4, 5, 6, 7, 8>[bits - 1]; }

// Between bytes in a canonical row and in a panel. It goes on to the end of a block.
void flip_signs(const Encoding& e, uint8_t* codes, int64_t count) {
  if (e.element.code != DType::kInt8 || e.element.bits < 8) return;
  for (int64_t i = 0; i < count; i += kBlockColumns) {
    for (int j = 0; j < kBlockColumns; ++j) codes[i + j] ^= 0x80;
  }
}

// Swaps the bits of `mask` with those that lie `distance` above them.
constexpr uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

// With 4 or 8 bits, word i of a canonical row holds the same codes as that row's word in line i of its panel. So a
// whole panel is a transposition of words, in which nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
template <bool Packing>
void transpose_panel(const Encoding& e, const uint8_t* from, uint8_t* to) {
  const int64_t row_bytes = e.row_bytes();
  const bool has_nibbles = e.element.bits == 4;
  const uint32_t signs = e.element.code == DType::kInt8 ? 0x80808080 : 0;
  for (int64_t offset = 0; offset < row_bytes; offset += 4) {
    uint32_t line[kPanelRows];
#pragma GCC unroll 16
    for (int lane = 0; lane < kPanelRows; ++lane)
      std::memcpy(line + lane, from + (Packing ? lane * row_bytes + offset : offset * kPanelRows + 4 * lane), 4);
    if (!has_nibbles) {
      for (uint32_t& word : line) word ^= signs;
    } else if (Packing) {
      for (uint32_t& word : line) word = swap_bits(swap_bits(word, 0xFF00, 8), 0xF000F0, 4);
    } else {
      for (uint32_t& word : line) word = swap_bits(swap_bits(word, 0xF000F0, 4), 0xFF00, 8);
    }
#pragma GCC unroll 16
    for (int lane = 0; lane < kPanelRows; ++lane)
      std::memcpy(to + (Packing ? offset * kPanelRows + 4 * lane : lane * row_bytes + offset), line + lane, 4);
  }
}

// Moves one row's `count` scales or offsets. A row of padding gets zeros.
void move_scales(const uint8_t* from, uint8_t* to, DType type, int64_t count, const Encoding& e, int64_t row,
                 bool packing) {
  if (!from) return;
  const auto move_as = [&](auto item) {
    constexpr int64_t kSize = sizeof item;
    for (int64_t group = 0; group < count; ++group) {
      const int64_t in_panel = (row / kPanelRows * count + group) * kPanelRows + row % kPanelRows;
      const int64_t in_grid = row * count + group;
      if (row < e.rows) std::memcpy(&item, from + (packing ? in_grid : in_panel) * kSize, kSize);
      std::memcpy(to + (packing ? in_panel : in_grid) * kSize, &item, kSize);
    }
  };
  size_of(type) == 4 ? move_as(uint32_t{}) : size_of(type) == 2 ? move_as(uint16_t{}) : move_as(uint8_t{});
}

}  // namespace

void pack_bits(const uint8_t* codes, int64_t count, int bits, uint8_t* stream) {
  const int64_t eights = count / 8, rest = count % 8;
  uint8_t last_codes[8] = {}, last_bytes[8];
  std::memcpy(last_codes, codes + 8 * eights, rest);
  movers(bits).pack_eights(codes, eights, stream);
  movers(bits).pack_eights(last_codes, 1, last_bytes);
  std::memcpy(stream + bits * eights, last_bytes, ceil_div(rest * bits, 8));
}

void unpack_bits(const uint8_t* stream, int64_t count, int bits, uint8_t* codes) {
  const int64_t eights = count / 8, rest = count % 8;
  uint8_t last_bytes[8] = {}, last_codes[8];
  std::memcpy(last_bytes, stream + bits * eights, ceil_div(rest * bits, 8));
  movers(bits).unpack_eights(stream, eights, codes);
  movers(bits).unpack_eights(last_bytes, 1, last_codes);
  std::memcpy(codes + 8 * eights, last_codes, rest);
}

void change_layout(const Weight& from, const WritableWeight& to) {
  const bool packing = to.encoding->in_panels;
  const Encoding& e = packing ? *to.encoding : *from.encoding;
  const int bits = e.element.bits;
  const int64_t blocks = ceil_div(e.columns, kBlockColumns);
  const int threads = threads_for(0.5 * e.matrices * e.rows * e.columns);
  const ThreadBuffers<uint8_t> scratch(threads, blocks * kBlockColumns);

  parallel_for(threads, e.matrices * e.panels(), [&](int64_t task, int thread) {
    const Weight source = from.matrix(task / e.panels());
    const WritableWeight target = to.matrix(task / e.panels());
    const int64_t panel = task % e.panels();
    uint8_t* codes = scratch[thread];
    const bool is_whole = e.columns % kBlockColumns == 0 && (panel + 1) * kPanelRows <= e.rows;
    const bool by_words = is_whole && (bits == 4 || bits == 8);
    if (by_words) {
      const int64_t start = panel * e.panel_bytes();
      (packing ? transpose_panel<true> : transpose_panel<false>)(e, source.data + start, target.data + start);
    }
    for (int64_t lane = 0, row = panel * kPanelRows; lane < kPanelRows && (packing || row < e.rows); ++lane, ++row) {
      const int64_t in_panel = panel * e.panel_bytes() + 4 * lane, in_rows = row * e.row_bytes();
      if (!by_words && packing) {
        const int64_t count = row < e.rows ? e.columns : 0;
        if (count) unpack_bits(source.data + in_rows, count, bits, codes);
        std::fill(codes + count, codes + blocks * kBlockColumns, 0);
        flip_signs(e, codes, count);
        movers(bits).scatter_row(codes, blocks, target.data + in_panel);
      } else if (!by_words) {
        movers(bits).gather_row(source.data + in_panel, blocks, codes);
        flip_signs(e, codes, e.columns);
        pack_bits(codes, e.columns, bits, target.data + in_rows);
      }
      if (e.scales_in_panels()) {
        move_scales(source.scale, target.scale, e.scale, e.row_scales(), e, row, packing);
        move_scales(source.offset, target.offset, e.offset, e.row_scales(), e, row, packing);
        move_scales(source.super_scale, target.super_scale, DType::kFloat16, e.row_super_scales(), e, row, packing);
      }
    }
  });
}

}  // namespace qruntime
