#include "attention.h"

#include "threads.h"

namespace qruntime {
namespace {

// Positions are split until there are about this many tasks. The number of threads has no say, so neither has it in
// the result.
constexpr int64_t kEnoughTasks = kMostSpans, kShortestSpan = 2 * kTilePositions;

int64_t first_seen(const AttentionShape& shape, int64_t position) {
  return shape.window ? std::max<int64_t>(position - shape.window + 1, 0) : 0;
}

int64_t span_length(int64_t length, int64_t tasks) {
  const int64_t spans = std::max<int64_t>(kEnoughTasks / tasks, 1);
  return std::max(round_up(ceil_div(length, spans), kTilePositions), kShortestSpan);
}

}  // namespace

Attended::Attended(const Kernels& kernels, const AttentionShape& shape, const AttentionCall& call)
    : kernels_(kernels),
      shape_(shape),
      pieces_(ceil_div(call.tokens * shape.heads / shape.kv_heads, kQueryRows)),
      first_(first_seen(shape, call.past) / kTilePositions * kTilePositions),
      length_(call.past + call.tokens - first_),
      span_(span_length(length_, call.batch * shape.kv_heads * pieces_)),
      spans_(ceil_div(length_, span_)),
      stride_(call.cache.layout.partial_size()),
      partials_(call.batch * call.tokens * shape.heads * spans_ * stride_) {
  const double per_value = 0.1 * shape.kv_heads + 0.04 * call.tokens * shape.heads;
  const int threads = threads_for(per_value * call.batch * length_ * shape.head_size);
  parallel_for(threads, call.batch * shape.kv_heads * pieces_ * spans_, [&](int64_t task, int) { attend(call, task); });
}

// The query heads of one KV head are rows of one product, so the cache is read once for all of them.
void Attended::attend(const AttentionCall& call, int64_t task) const {
  const int64_t span = task % spans_, piece = task / spans_ % pieces_, kv_head = task / spans_ / pieces_;
  const int64_t sequence = kv_head / shape_.kv_heads, group = shape_.heads / shape_.kv_heads;
  const int64_t all_rows = call.tokens * group, first_row = all_rows * piece / pieces_;
  const int64_t rows = all_rows * (piece + 1) / pieces_ - first_row;
  const int64_t total = call.past + call.tokens, origin = call.cache.first_position;
  const int64_t begin = first_ + span * span_, end = std::min(begin + span_, total);

  Query queries[kQueryRows];
  for (int64_t i = 0, token = first_row / group, member = first_row % group; i < rows; ++i) {
    const int64_t head = kv_head % shape_.kv_heads * group + member, row = sequence * call.tokens + token;
    const int64_t position = call.past + token;
    queries[i] = {call.queries + row * call.query_stride + head * shape_.head_size,
                  call.bias ? call.bias + (head * call.tokens + token) * total + origin : nullptr,
                  std::max(first_seen(shape_, position), begin) - origin,
                  std::min(shape_.causal ? position + 1 : total, end) - origin,
                  &partials_[((row * shape_.heads + head) * spans_ + span) * stride_]};
    if (++member == group) member = 0, ++token;
  }
  kernels_.attend(queries, rows, call.cache.layout, call.cache.head(kv_head),
                  call.mask ? call.mask + sequence * total + origin : nullptr);
}

void Attended::merge(int64_t row, Values sinks, float* out) const {
  kernels_.merge_spans(&partials_[row * shape_.heads * spans_ * stride_], shape_.heads, spans_, shape_.head_size, sinks,
                       out);
}

}  // namespace qruntime
