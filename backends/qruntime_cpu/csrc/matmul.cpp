#include "matmul.h"

#include <cmath>
#include <cstring>

#include "threads.h"

namespace qruntime {
namespace {

// Enough for threads that run at different speeds to finish together.
constexpr int64_t kTasksPerThread = 8;

constexpr int64_t kPassRows = 4 * kStripRows;

int64_t scales_in_row(const Plan& plan) {
  return plan.input.one_scale ? 0 : ceil_div(plan.weight.columns, plan.input.group);
}

int threads_for_rows(int64_t rows, int64_t columns) {
  return std::min<int64_t>(rows, threads_for(0.3 * rows * columns));
}

// Rows that are multiplied together. Which kernel they take depends on their whole group, and never on the number of
// threads, so the result does not either.
struct RowBlock {
  int64_t matrix, first, count;
  int64_t group_rows;
};

std::vector<RowBlock> cut_into_blocks(const std::vector<RowGroup>& groups, int64_t limit) {
  std::vector<RowBlock> blocks;
  blocks.reserve(groups.size());
  for (const RowGroup& group : groups) {
    const int64_t pieces = ceil_div(group.count, limit);
    for (int64_t i = 0; i < pieces; ++i) {
      const int64_t begin = group.count * i / pieces, end = group.count * (i + 1) / pieces;
      blocks.push_back({group.matrix, group.first + begin, end - begin, group.count});
    }
  }
  return blocks;
}

// A rough time for one thread: reading the weights, and multiplying them.
double nanoseconds(const Plan& plan, const std::vector<RowGroup>& groups) {
  const double per_product = plan.arithmetic == Arithmetic::kFloat || plan.digit_rows ? 0.03 : 0.01;
  double per_weight = 0;
  for (const RowGroup& group : groups) per_weight += 0.007 * plan.weight.element.bits + per_product * group.count;
  return per_weight * plan.weight.rows * plan.weight.columns;
}

}  // namespace

std::vector<RowGroup> read_group_list(const int64_t* list, int64_t matrices, bool counts, int64_t rows) {
  std::vector<RowGroup> groups;
  for (int64_t matrix = 0, first = 0; matrix < matrices; ++matrix) {
    // The list has been checked, but another thread could have written to it since.
    const int64_t entry = std::clamp<int64_t>(list[matrix], 0, rows);
    const int64_t count = std::min(counts ? entry : entry - first, rows - first);
    if (count <= 0) continue;
    groups.push_back({matrix, first, count});
    first += count;
  }
  return groups;
}

float tensor_scale(const Kernels& kernels, const Plan& plan, const void* x, int64_t rows) {
  const InputFormat& input = plan.input;
  const int64_t columns = plan.weight.columns;
  const int threads = threads_for_rows(rows, columns);
  const ThreadBuffers<float> scratch(threads, columns);
  const Buffer<float> sizes(rows);
  parallel_for(threads, rows, [&](int64_t row, int thread) {
    float low, high;
    kernels.widen(static_cast<const uint8_t*>(x) + row * columns * size_of(input.source), input.source, scratch[thread],
                  columns);
    if (input.rotation) kernels.rotate(scratch[thread], scratch[thread], columns, input.rotation);
    kernels.find_ranges(scratch[thread], columns, columns, &low, &high);
    sizes[row] = std::max(std::abs(low), std::abs(high));
  });
  float low, high;
  kernels.find_ranges(sizes.get(), rows, rows, &low, &high);
  return high / Element{input.code == DType::kInt8 ? Kind::kInt : Kind::kFloat, 8, input.code}.greatest();
}

PreparedRows::PreparedRows(const Plan& plan, int64_t rows) : plan_(plan), bytes_(rows * plan.row_bytes), rows_(rows) {
  for (int64_t row = 0; row < rows; ++row) rows_[row] = bytes_.get() + row * plan.row_bytes;
}

void PreparedRows::fill(const Kernels& kernels, const void* x, int64_t count, const float* scales) const {
  const InputFormat& input = plan_.input;
  const int64_t columns = plan_.weight.columns, source_bytes = columns * size_of(input.source);
  const uint8_t* source = static_cast<const uint8_t*>(x);
  const int threads = threads_for_rows(count, columns);
  const ThreadBuffers<float> scratch(threads, columns);

  const int64_t row_scales = scales_in_row(plan_);
  parallel_for(threads, count, [&](int64_t row, int thread) {
    kernels.prepare_row(plan_, source + row * source_bytes, scales ? scales + row * row_scales : nullptr,
                        scratch[thread], rows_[row]);
  });
}

void multiply(const Kernels& kernels, const Matmul* matmuls, int count, const std::vector<RowGroup>& groups) {
  double time = 0;
  for (int i = 0; i < count; ++i) time += nanoseconds(*matmuls[i].plan, groups);
  const int threads = threads_for(time);

  // Large strips are the most efficient. They get narrower, and then shorter, until every thread has several.
  int64_t width = kStripColumns, height = kStripRows;
  for (int i = 0; i < count; ++i) height = matmuls[i].plan->digit_rows ? kStripRows / kDigits : height;
  std::vector<RowBlock> blocks = cut_into_blocks(groups, height);
  const auto strips_of = [&](int which) { return ceil_div(matmuls[which].plan->weight.rows, width); };
  const auto count_strips = [&] {
    int64_t strips = 0;
    for (int i = 0; i < count; ++i) strips += strips_of(i);
    return strips;
  };
  const auto too_few = [&] {
    return threads > 1 && int64_t(blocks.size()) * count_strips() < kTasksPerThread * threads;
  };
  const bool keeps_width = blocks[0].count <= 2;  // Memory sets the pace, and wide strips give it more streams.
  while (too_few() && !keeps_width && width > kernels.tile_columns) width /= 2;
  // A router has a few hundred rows, which would leave most of a large machine idle.
  const bool may_split_tiles = count == 1 && !matmuls->plan->weight.in_panels && blocks[0].count <= 4;
  while (may_split_tiles && width > kPanelRows && int64_t(blocks.size()) * count_strips() < threads) width /= 2;
  while (too_few() && height > kStripRows / 4) blocks = cut_into_blocks(groups, height /= 2);

  const int64_t strips = count_strips();
  parallel_for(threads, blocks.size() * strips, [&](int64_t task, int) {
    const size_t index = task / strips;
    int64_t strip = task % strips, which = 0;
    while (strip >= strips_of(which)) strip -= strips_of(which++);
    const RowBlock& block = blocks[index];
    const auto& [plan, weight, x, output] = matmuls[which];
    const Encoding& e = plan->weight;
    const Weight matrix = weight.matrix(block.matrix);
    const int64_t column = strip * width;
    const int64_t strip_bytes = e.in_panels ? width / kPanelRows * e.panel_bytes() : width * e.row_bytes();
    const uint8_t* next = matrix.data + strip * strip_bytes;
    if (strip + 1 < strips_of(which)) {
      next += strip_bytes;
    } else if (which + 1 < count) {
      next = matmuls[which + 1].weight.matrix(block.matrix).data;
    } else if (index + 1 < blocks.size()) {
      next = matmuls[0].weight.matrix(blocks[index + 1].matrix).data;
    }
    kernels.multiply_strip({plan, matrix, x + block.first, block.count, column, std::min(width, e.rows - column),
                            block.group_rows * (plan->digit_rows ? kDigits : 1) <= plan->direct_rows, next,
                            output.bias.from(block.matrix * e.rows),
                            static_cast<uint8_t*>(output.values) + block.first * output.stride * size_of(output.type),
                            output.type, output.stride});
  });
}

void grouped_gemm(const Kernels& kernels, const Plan& plan, const Weight& weight, const void* x, int64_t rows,
                  const float* input_scales, const std::vector<RowGroup>& groups, const Output& output) {
  const int64_t used = rows_in(groups);
  const int64_t out_bytes = plan.weight.rows * size_of(output.type);
  std::memset(static_cast<uint8_t*>(output.values) + used * out_bytes, 0, (rows - used) * out_bytes);
  if (used == 0) return;

  const InputFormat& input = plan.input;
  const uint8_t* source = static_cast<const uint8_t*>(x);
  float shared_scale;
  if (input.one_scale && !input_scales) {
    shared_scale = tensor_scale(kernels, plan, source, rows);  // Unused rows count too.
    input_scales = &shared_scale;
  }
  PreparedRows prepared(plan, std::min(used, kPassRows));
  for_each_pass(groups, kPassRows, [&](int64_t first, int64_t count, const std::vector<RowGroup>& pass) {
    prepared.fill(kernels, source + first * plan.weight.columns * size_of(input.source), count,
                  input_scales ? input_scales + first * scales_in_row(plan) : nullptr);
    Matmul part = {&plan, weight, prepared.rows(), output};
    part.output.values = static_cast<uint8_t*>(output.values) + first * out_bytes;
    multiply(kernels, &part, 1, pass);
  });
}

}  // namespace qruntime
