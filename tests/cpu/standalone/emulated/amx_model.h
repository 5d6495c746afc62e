// A model of AMX's tiles, from Intel's description of the instructions. Whatever the processor would refuse aborts.
//
// QRUNTIME_PLANTED_FAULT makes it wrong on purpose, for the check of the fall-back: "sign" reads the weights as signed,
// "lane" has one sum of a tile off by one, and "zero" makes clearing a tile do nothing.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace emulated::amx {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Shapes {
  uint8_t palette, first_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct State {
  Shapes shapes;  // Palette 0 means that the thread has none.
  uint8_t tiles[kTiles][kMostRows][kMostRowBytes];
};

inline thread_local State state;
inline thread_local int64_t products = 0;

inline const std::string& planted_fault() {
  static const std::string fault = std::getenv("QRUNTIME_PLANTED_FAULT") ? std::getenv("QRUNTIME_PLANTED_FAULT") : "";
  return fault;
}

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX: %s\n", rule);
  std::abort();
}

inline void read_shapes(void* memory) { std::memcpy(memory, &state.shapes, sizeof state.shapes); }

inline void configure(const void* memory) {
  state = {};
  if (static_cast<const Shapes*>(memory)->palette == 0) return;
  std::memcpy(&state.shapes, memory, sizeof state.shapes);
  const Shapes& s = state.shapes;
  require(s.palette == 1 && s.first_row == 0, "an unknown palette");
  for (uint8_t byte : s.reserved) require(byte == 0, "a reserved byte is set");
  for (int t = 0; t < 16; ++t) {
    require(s.rows[t] <= (t < kTiles ? kMostRows : 0) && s.row_bytes[t] <= kMostRowBytes, "a tile is too large");
    require(!s.rows[t] == !s.row_bytes[t], "a tile has only one of its sizes");
  }
}

struct Tile {
  int rows, row_bytes;
  uint8_t (*bytes)[kMostRowBytes];

  explicit Tile(int number) {
    require(state.shapes.palette && number < kTiles && state.shapes.rows[number], "a tile is used with no shape");
    rows = state.shapes.rows[number], row_bytes = state.shapes.row_bytes[number], bytes = state.tiles[number];
    require(row_bytes % 4 == 0, "a row is not whole words");
  }
};

inline void zero(int number) {
  const Tile tile(number);
  if (planted_fault() != "zero") std::memset(tile.bytes, 0, sizeof state.tiles[0]);
}

inline void load(int number, const void* from, int64_t stride) {
  const Tile tile(number);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(tile.bytes[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
}

inline void store(int number, void* to, int64_t stride) {
  const Tile tile(number);
  for (int r = 0; r < tile.rows; ++r) std::memcpy(static_cast<char*>(to) + r * stride, tile.bytes[r], tile.row_bytes);
}

// C[m][n] += A[m][4k + i] * B[k][4n + i], for signed A and unsigned B. The sums wrap around.
__attribute__((no_sanitize("address"))) inline void multiply_signed_by_unsigned(int sums, int first, int second) {
  require(sums != first && sums != second && first != second, "a tile is two operands");
  const Tile c(sums), a(first), b(second);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, "the shapes do not match");
  const int sign_bit = planted_fault() == "sign" ? 0x80 : 0;
  for (int m = 0; m < c.rows; ++m) {
    uint32_t row[kMostRowBytes / 4];
    std::memcpy(row, c.bytes[m], sizeof row);
    for (int k = 0; k < b.rows; ++k) {
      for (int i = 0; i < b.row_bytes; ++i) {
        row[i / 4] += static_cast<int8_t>(a.bytes[m][4 * k + i % 4]) * ((b.bytes[k][i] ^ sign_bit) - sign_bit);
      }
    }
    if (m == 15 && sums == 3 && planted_fault() == "lane") ++row[15];
    std::memcpy(c.bytes[m], row, sizeof row);
  }
  ++products;
}

}  // namespace emulated::amx

#define _tile_loadconfig emulated::amx::configure
#define _tile_storeconfig emulated::amx::read_shapes
#define _tile_zero emulated::amx::zero
#define _tile_loadd emulated::amx::load
#define _tile_stream_loadd emulated::amx::load
#define _tile_stored emulated::amx::store
#define _tile_dpbsud emulated::amx::multiply_signed_by_unsigned
