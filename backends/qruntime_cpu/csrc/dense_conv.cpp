#include "dense_conv.h"

#include <utility>

#include "buffer.h"
#include "threads.h"

namespace qruntime {
namespace {

constexpr int64_t kTasksPerThread = 4, kColumnUnit = 64, kWidestPatch = 64;
// A block's input and its outputs should stay in the second-level cache, beside the weights that pass through it.
constexpr int64_t kBlockBytes = 384 << 10, kMostBlockRows = 512, kFewestBlockRows = 2 * kTilePixels;

bool takes_patches(const DenseConv& conv) {
  const Window& w = conv.window;
  const bool is_flat = w.in[0] == 1 && w.out[0] == 1 && w.axes[0].kernel == 1 && w.axes[0].padding == 0;
  const bool has_small_halo = w.axes[2].halo() <= w.out[2] / 2 && w.axes[1].halo() <= 8 && w.axes[2].halo() <= 32;
  return !conv.in_float && conv.pixel_bytes % kLineBytes == 0 && w.taps() > 1 && is_flat && has_small_halo &&
         w.axes[1].stride == 1 && w.axes[2].stride == 1;
}

// Of about `rows` outputs each.
std::vector<PixelBlock> cut_into_blocks(const DenseConv& conv, int64_t rows) {
  const Window& w = conv.window;
  std::vector<PixelBlock> blocks;
  if (!conv.pitch) {
    const int64_t total = w.images * w.out_pixels(), units = ceil_div(total, kFewestBlockRows);
    for (int64_t i = 0, count = std::min(units, ceil_div(total, rows)); i < count; ++i) {
      const int64_t first = units * i / count * kFewestBlockRows, end = units * (i + 1) / count * kFewestBlockRows;
      blocks.push_back({first, 1, std::min(end, total) - first});
    }
    return blocks;
  }
  const int64_t width = conv.pitch - w.axes[2].halo(), height = w.out[1];
  const int64_t count = ceil_div(height, std::max<int64_t>(rows / width, 1));
  for (int64_t image = 0; image < w.images; ++image) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t top = height * i / count, lines = height * (i + 1) / count - top;
      for (int64_t left = 0; left < w.out[2]; left += width)
        blocks.push_back({(image * height + top) * w.out[2] + left, lines, std::min(width, w.out[2] - left)});
    }
  }
  return blocks;
}

std::vector<int32_t> step_offsets(const DenseConv& conv) {
  const Axis &high = conv.window.axes[1], &wide = conv.window.axes[2];
  std::vector<int32_t> offsets;
  for (int64_t k = 0; k < conv.depth_bytes(); k += kLineBytes) {
    const int64_t tap = k / conv.pixel_bytes;
    const int64_t row = tap / wide.kernel * high.dilation * conv.pitch + tap % wide.kernel * wide.dilation;
    offsets.push_back(conv.pitch ? row * conv.row_bytes + k % conv.pixel_bytes : k);
  }
  return offsets;
}

}  // namespace

void dense_conv(const Kernels& kernels, DenseConv conv) {
  const Window& w = conv.window;
  const int64_t outputs = conv.epilogue.width, rows = w.images * w.out_pixels();
  conv.pitch = takes_patches(conv) ? std::min(w.out[2], kWidestPatch) + w.axes[2].halo() : 0;
  // An odd number of lines spreads the rows of a tile over all the sets of a cache.
  conv.row_bytes = ((conv.pitch ? conv.pixel_bytes / kLineBytes : conv.steps()) | 1) * kLineBytes;
  const std::vector<int32_t> offsets = step_offsets(conv);
  conv.step_offsets = offsets.data();

  // Threads that split the rows all read the weights, and threads that split the columns all gather the input.
  const int threads = threads_for(outputs * conv.depth_bytes() * (0.05 + 0.001 * rows) + 0.2 * outputs * rows);
  const int64_t tasks = threads > 1 ? kTasksPerThread * threads : 1, spans = ceil_div(outputs, kColumnUnit);
  const int64_t most_rows = std::clamp(kBlockBytes / conv.row_bytes, kFewestBlockRows, kMostBlockRows);
  const bool splits_columns = outputs * conv.depth_bytes() > rows * conv.row_bytes;
  const int64_t wanted_blocks = splits_columns ? ceil_div(threads, spans) : tasks;
  const auto blocks = cut_into_blocks(conv, std::clamp(ceil_div(rows, wanted_blocks), kFewestBlockRows, most_rows));
  const int64_t count = blocks.size(), pieces = std::min(spans, splits_columns ? tasks : ceil_div(threads, count));

  int64_t held = 2 * kTilePixels;
  for (const PixelBlock& block : blocks) {
    const int64_t own = conv.pitch ? (block.lines + w.axes[1].halo()) * conv.pitch : block.width;
    held = std::max(held, round_up(own, kTilePixels) + 2 * kTilePixels);
  }
  const ThreadBuffers<uint8_t> bytes(threads, held * conv.row_bytes);
  const ThreadBuffers<int32_t> numbers(threads, 3 * held);
  const ThreadBuffers<const uint8_t*> starts(threads, held);
  const ThreadBuffers<std::pair<int64_t, int64_t>> last(threads, 1);  // The block that a thread holds, and its count.
  for (int thread = 0; thread < threads; ++thread) last[thread]->first = -1;

  // Each thread has a stretch of the tasks, and so one share of whichever is split.
  const int64_t shares = splits_columns && pieces % threads == 0 ? threads : 1, share = pieces / shares;
  parallel_for(threads, count * pieces, [&](int64_t task, int thread) {
    const int64_t block = task / share % count, piece = task / share / count * share + task % share;
    int32_t* own = numbers[thread];
    GatheredBlock gathered = {bytes[thread], own, last[thread]->second, starts[thread], own + held, own + 2 * held};
    if (last[thread]->first != block) kernels.images->gather_block(conv, blocks[block], gathered);
    *last[thread] = {block, gathered.count};
    kernels.images->convolve_block(conv, gathered, spans * piece / pieces * kColumnUnit,
                                   std::min(outputs, spans * (piece + 1) / pieces * kColumnUnit));
  });
}

}  // namespace qruntime
