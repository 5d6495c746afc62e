// What each instruction set provides for images. An image is rows of pixels, and a row holds one pixel's channels.
#pragma once

#include "kernels.h"

namespace qruntime {

// Depth, height and width. Fewer axes have leading sizes of 1.
struct Axis {
  int64_t kernel, stride, dilation, padding;  // The padding is that before the input.

  int64_t source(int64_t out, int64_t tap) const { return out * stride + tap * dilation - padding; }
  int64_t halo() const { return (kernel - 1) * dilation; }
};

// How the kernel of a convolution or a pool slides over a batch.
struct Window {
  Axis axes[3];
  int64_t images, in[3], out[3];

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  int64_t in_pixels() const { return in[0] * in[1] * in[2]; }
  int64_t out_pixels() const { return out[0] * out[1] * out[2]; }
  bool is_inside(int axis, int64_t index) const { return uint64_t(index) < uint64_t(in[axis]); }

  // For `count` output rows, and each line of the kernel in turn, calls function(start, column). The line of the input
  // begins at the row `start`, which is -1 in the padding, and the kernel's first tap is at that column of it.
  template <class Function>
  __attribute__((always_inline)) void for_each_line(int64_t first, int64_t count, Function function) const {
    int64_t x = first % out[2], y = first / out[2] % out[1], z = first / out[2] / out[1] % out[0];
    for (int64_t image = first / out_pixels(); count > 0; --count) {
      for (int64_t a = 0; a < axes[0].kernel; ++a) {
        for (int64_t b = 0; b < axes[1].kernel; ++b) {
          const int64_t plane = axes[0].source(z, a), line = axes[1].source(y, b);
          const bool exists = is_inside(0, plane) && is_inside(1, line);
          function(exists ? ((image * in[0] + plane) * in[1] + line) * in[2] : -1, axes[2].source(x, 0));
        }
      }
      if (++x < out[2]) continue;
      if (x = 0; ++y < out[1]) continue;
      if (y = 0; ++z == out[0]) z = 0, ++image;
    }
  }
};

// An output in int8: clamp(round(y * inverse_scale + zero_point)).
struct CodeOutput {
  int8_t* codes;
  float inverse_scale, zero_point;
};
constexpr int kMostCodeOutputs = 2;

// y = activation(sums * factor + shift + residual), stored as floats, as codes or both. Any pointer may be null.
// The residual and the outputs are [rows][width], and the floats may overwrite the residual.
struct Epilogue {
  int64_t width;
  const float *factor, *shift, *residual;
  Activation activation;
  float* floats;
  CodeOutput codes[kMostCodeOutputs];
};

// How each output pixel comes from its taps, channel by channel.
enum class Blend {
  kCopy,       // There is one tap.
  kDepthwise,  // The weights are [taps][width].
  kWeighted,   // The weights are [pixels][taps].
  kMaximum,
};

constexpr int64_t kMostTaps = 1024;

struct BlendedPixels {
  Blend blend;
  const float* const* sources;  // [pixels][taps]
  const float* weights;
  int64_t taps, first_row, pixels;
};

constexpr int64_t kTilePixels = 16;

// A convolution that sums all of its products before it scales them: of int8 codes that share one scale, or of floats.
//
// A thread first copies the input of a block of outputs to its own memory, in rows that are `row_bytes` apart. The
// block is either unfolded, with all the taps of one output in a row, or a patch of the padded image, with one pixel in
// a row. Either way, each step multiplies the 64 bytes at some offset from each output's row. A matrix unit takes tiles
// of 16 consecutive rows, and the vector unit any rows.
struct DenseConv {
  Window window;
  const uint8_t* x;
  int64_t pixel_bytes;
  bool in_float, on_matrix_unit;
  uint8_t padding;         // The byte that stands for zero.
  const uint8_t* weights;  // [panels][words][16 outputs]. A word is a float or four codes, and steps are whole.
  int excess;              // What was added to the codes of the weights.
  int64_t row_bytes;
  const int32_t* step_offsets;
  int64_t pitch;  // The pixels in a line of a patch, or 0 to unfold.
  Epilogue epilogue;

  int64_t tile_rows() const { return on_matrix_unit ? kTilePixels : 1; }
  int64_t depth_bytes() const { return window.taps() * pixel_bytes; }
  int64_t steps() const { return ceil_div(depth_bytes(), kLineBytes); }
  int64_t panel_bytes() const { return steps() * kLineBytes * kPanelRows; }
};

// Some lines of `width` outputs, from the row `first` on. An unfolded block is one line, which may span images.
struct PixelBlock {
  int64_t first, lines, width;
};

// A thread's copy of a block's input. The last three have an item for each of `count` outputs, which are whole tiles.
struct GatheredBlock {
  uint8_t* rows;
  int32_t* row_sums;
  int64_t count;
  const uint8_t** starts;
  int32_t *output_rows, *corrections;  // An output row is -1 for none. A correction cancels the excess.
};

struct ImageKernels {
  void (*gather_block)(const DenseConv& conv, const PixelBlock& block, GatheredBlock& gathered);
  // Computes the outputs from `column` to `end`, which are multiples of 64 or the last.
  void (*convolve_block)(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end);
  void (*blend_pixels)(const BlendedPixels& pixels, const Epilogue& epilogue);
  // The sums of each column's distances from `center`, which may be null, and then the sums of their squares.
  void (*sum_columns)(const float* x, int64_t rows, int64_t width, const float* center, float* sums);
};

}  // namespace qruntime
