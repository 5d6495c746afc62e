// Copies the input of a block of a dense convolution's outputs into rows that the matmul can take.
#pragma once

#include "image_kernels.h"
#include "simd/simd.h"

namespace qruntime::ISA {

// These two write whole vectors, and so up to a cache line too much. Their callers go through memory in order.
INLINE void fill_bytes(uint8_t* to, uint8_t byte, int64_t count) {
  for (int64_t i = 0; i < count; i += sizeof(Words)) store(to + i, pinned(splat_word(byte * 0x01010101u)));
}

INLINE void copy_bytes(uint8_t* to, const uint8_t* from, int64_t count, const uint8_t* end) {
  if (end - from < count + kLineBytes) return void(std::memcpy(to, from, count));
  for (int64_t i = 0; i < count; i += sizeof(Words)) store(to + i, pinned(load<Words>(from + i)));
}

// The count is a multiple of a cache line.
INLINE int32_t sum_codes(const uint8_t* codes, int64_t count) {
  Words sums = {};
  for (int64_t i = 0; i < count; i += sizeof(Words))
    sums += dot_bytes(Words{}, splat_word(0x01010101), load<Words>(codes + i));
  return fold((Ints)sums, kAdd);
}

inline void list_rows(const DenseConv& conv, const PixelBlock block, const uint8_t* row, int64_t stride,
                      GatheredBlock gathered) {
  const int64_t excess = conv.excess, bytes = conv.steps() * kLineBytes;
  for (int64_t i = 0; i < gathered.count; ++i, row += stride) {
    gathered.starts[i] = row, gathered.output_rows[i] = i < block.width ? block.first + i : -1;
    gathered.corrections[i] = excess ? -excess * sum_codes(row, bytes) : 0;
  }
}

inline void unfold_block(const DenseConv& conv, const PixelBlock block, GatheredBlock& gathered) {
  const Window window = conv.window;
  const Axis wide = window.axes[2];
  const int64_t bytes = conv.pixel_bytes, depth = conv.depth_bytes(), stride = conv.row_bytes;
  const int64_t padded = round_up(depth, kLineBytes);
  const uint8_t *x = conv.x, *end = x + window.images * window.in_pixels() * bytes, padding = conv.padding;
  uint8_t *row = gathered.rows, *to = row;
  window.for_each_line(block.first, block.width, [&](int64_t start, int64_t column) __attribute__((always_inline)) {
    if (start >= 0 && wide.dilation == 1 && column >= 0 && column + wide.kernel <= window.in[2]) {
      copy_bytes(to, x + (start + column) * bytes, wide.kernel * bytes, end);
      to += wide.kernel * bytes;
    } else {
      for (int64_t tap = 0; tap < wide.kernel; ++tap, column += wide.dilation, to += bytes) {
        start >= 0 && window.is_inside(2, column) ? copy_bytes(to, x + (start + column) * bytes, bytes, end)
                                                  : fill_bytes(to, padding, bytes);
      }
    }
    if (to - row < depth) return;
    fill_bytes(to, 0, padded - depth);
    to = row += stride;
  });

  gathered.count = round_up(block.width, conv.tile_rows());
  fill_bytes(row, 0, (gathered.count - block.width) * stride);
  list_rows(conv, block, gathered.rows, stride, gathered);
}

// For a stride of 1 on one plane, and pixels of whole cache lines. A tile may run on into the next line of the patch,
// and its rows that lie in the halo between the two give no output.
inline void copy_patch(const DenseConv& conv, const PixelBlock block, GatheredBlock& gathered) {
  const Window window = conv.window;
  const Axis high = window.axes[1], wide = window.axes[2];
  const int64_t bytes = conv.pixel_bytes, stride = conv.row_bytes, pitch = conv.pitch, excess = conv.excess;
  const int64_t image = block.first / window.out_pixels(), top = block.first / window.out[2] % window.out[1];
  const int64_t left = wide.source(block.first % window.out[2], 0);
  const uint8_t *x = conv.x + image * window.in_pixels() * bytes, padding = conv.padding;
  uint8_t* to = gathered.rows;
  int32_t* const sums = gathered.row_sums;
  for (int64_t line = 0, index = 0; line < block.lines + high.halo(); ++line) {
    const int64_t y = high.source(top + line, 0);
    for (int64_t column = left; column < left + pitch; ++column, ++index, to += stride) {
      if (!window.is_inside(1, y) || !window.is_inside(2, column)) {
        fill_bytes(to, padding, bytes);
        sums[index] = static_cast<int8_t>(padding) * bytes;
        continue;
      }
      const uint8_t* from = x + (y * window.in[2] + column) * bytes;
      for (int64_t i = 0; i < bytes; i += sizeof(Words)) store(to + i, pinned(load<Words>(from + i)));
      sums[index] = sum_codes(from, bytes);
    }
  }

  // Each pixel's sum becomes that of the window that begins there.
  for (int64_t i = 0; i < block.lines * pitch; i += kLanes) {
    Words total = {};
    for (int64_t b = 0; b < high.kernel; ++b) {
      for (int64_t c = 0; c < wide.kernel; ++c)
        total += load<Words>(sums + i + b * high.dilation * pitch + c * wide.dilation);
    }
    store(sums + i, total * static_cast<uint32_t>(-excess));
  }

  int64_t count = 0;
  for (int64_t line = 0, column = 0, tile = conv.tile_rows(); line < block.lines;) {
    for (const int64_t end = count + tile; count < end; ++count) {
      const bool exists = line < block.lines && column < block.width;
      gathered.starts[count] = gathered.rows + (line * pitch + column) * stride;
      gathered.output_rows[count] = exists ? block.first + line * window.out[2] + column : -1;
      gathered.corrections[count] = exists ? sums[line * pitch + column] : 0;
      if (++column == pitch) column = 0, ++line;
    }
    if (column >= block.width) column = 0, ++line;
  }
  gathered.count = count;
}

// Whether each output's row is one pixel of x. The last tile of a matrix unit would read past the end.
inline bool is_unfolded_already(const DenseConv& conv) {
  const Window& w = conv.window;
  bool is_pointwise = !conv.on_matrix_unit && conv.pixel_bytes % kLineBytes == 0 && w.taps() == 1;
  for (int i = 0; i < 3; ++i) is_pointwise &= w.axes[i].stride == 1 && w.axes[i].padding == 0 && w.in[i] == w.out[i];
  return is_pointwise;
}

inline void gather_block(const DenseConv& conv, const PixelBlock& block, GatheredBlock& gathered) {
  if (!is_unfolded_already(conv))
    return conv.pitch ? copy_patch(conv, block, gathered) : unfold_block(conv, block, gathered);
  gathered.count = block.width;
  list_rows(conv, block, conv.x + block.first * conv.pixel_bytes, conv.pixel_bytes, gathered);
}

}  // namespace qruntime::ISA
