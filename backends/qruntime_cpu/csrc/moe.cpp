#include "moe.h"

#include <cstring>

namespace qruntime {
namespace {

// Routed rows go through both matmuls a pass at a time, so that the values between them stay in cache.
constexpr int64_t kPassRows = 2 * kStripRows;

struct Routes {
  std::vector<int64_t> slots;  // Indices into `ids`, by expert and then by token.
  std::vector<RowGroup> groups;
};

Routes sort_by_expert(const int64_t* borrowed_ids, int64_t count, int64_t experts) {
  const std::vector<int64_t> ids(borrowed_ids, borrowed_ids + count);  // Both passes must see the same ones.
  const auto valid = [&](int64_t id) { return id >= 0 && id < experts; };
  std::vector<int64_t> next(experts);
  for (const int64_t id : ids) {
    if (valid(id)) ++next[id];
  }
  Routes routes;
  int64_t total = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t rows = next[expert];
    if (rows) routes.groups.push_back({expert, total, rows});
    next[expert] = total;
    total += rows;
  }
  routes.slots.resize(total);
  for (int64_t slot = 0; slot < count; ++slot) {
    if (valid(ids[slot])) routes.slots[next[ids[slot]]++] = slot;
  }
  return routes;
}

class Layer {
 public:
  Layer(const Kernels& kernels, const Projection& gate_up, const Gate& gate, const Projection& down,
        const MoeCall& call, int64_t pass_rows, int64_t most_rows)
      : kernels_(kernels),
        gate_(gate),
        call_(call),
        hidden_size_(down.outputs()),
        inner_size_(down.inputs()),
        wide_size_(gate_up.outputs()),
        token_bytes_(call.x_stride ? call.x_stride : hidden_size_ * size_of(gate_up.plan.input.source)),
        shares_tokens_(gate_up.prepares_rows_alone()),
        inputs_(kernels, &gate_up, 1, shares_tokens_ ? call.tokens : pass_rows, most_rows),
        gated_(kernels, &down, 1, pass_rows, most_rows),
        owners_(2 * pass_rows),
        outputs_(pass_rows * std::max(wide_size_, hidden_size_)) {
    if (shares_tokens_) inputs_.fill(call.tokens, 0, nullptr, [&](int64_t row, float*) { return token(row); });
  }

  // Adds the weighted outputs of these slots, whose groups count rows from the first of them.
  void add_pass(const int64_t* slots, int64_t rows, const std::vector<RowGroup>& groups, float* sums) {
    int64_t *tokens = owners_.get(), *experts = tokens + rows;
    for (int64_t row = 0; row < rows; ++row) tokens[row] = slots[row] / call_.top_k;
    for (const RowGroup& group : groups) std::fill_n(experts + group.first, group.count, group.matrix);
    if (!shares_tokens_) inputs_.fill(rows, 0, experts, [&](int64_t row, float*) { return token(tokens[row]); });
    inputs_.multiply(groups, shares_tokens_ ? tokens : nullptr, outputs_.get());
    gated_.fill(rows, 0.7 * inner_size_, experts, [&](int64_t row, float* scratch) {
      return gate_.apply(kernels_, &outputs_[row * wide_size_], inner_size_, scratch);
    });
    gated_.multiply(groups, nullptr, outputs_.get());

    // Threads share out the tokens, so each token's terms are added in the order of its experts.
    const int threads = std::min<int64_t>(call_.tokens, threads_for(0.2 * rows * hidden_size_));
    parallel_for(threads, threads, [&](int64_t share, int) {
      for (int64_t row = 0; row < rows; ++row) {
        if (tokens[row] % threads != share) continue;
        float* sum = sums + tokens[row] * hidden_size_;
        kernels_.add_scaled(sum, &outputs_[row * hidden_size_], call_.weights[slots[row]], sum, hidden_size_);
      }
    });
  }

 private:
  const void* token(int64_t index) const { return static_cast<const uint8_t*>(call_.x) + index * token_bytes_; }

  const Kernels& kernels_;
  const Gate& gate_;
  const MoeCall& call_;
  const int64_t hidden_size_, inner_size_, wide_size_, token_bytes_;
  const bool shares_tokens_;  // Whether each token is prepared once, for all its experts.
  Operand inputs_, gated_;
  Buffer<int64_t> owners_;  // Each row's token, and then each row's expert.
  Buffer<float> outputs_;
};

}  // namespace

const float* Gate::apply(const Kernels& kernels, float* y, int64_t width, float* scratch) const {
  if (gating != Gating::kPairs) {
    kernels.gate(activation, y, gating == Gating::kHalves ? y + width : nullptr, y, width);
    return y;
  }
  for (int64_t i = 0; i < width; ++i) {
    scratch[i] = std::min(y[2 * i], limit);
    y[i] = std::clamp(y[2 * i + 1], -limit, limit) + 1;
  }
  kernels.gate(activation, scratch, y, scratch, width);
  return scratch;
}

void moe(const Kernels& kernels, const Projection& gate_up, const Gate& gate, const Projection& down,
         const MoeCall& call) {
  const Routes routes = sort_by_expert(call.ids, call.tokens * call.top_k, down.plan.weight.matrices);
  const int64_t outputs = call.tokens * down.outputs();
  const bool in_place = call.out_type == DType::kFloat32;
  const Buffer<float> wide(in_place ? 0 : outputs);
  float* sums = in_place ? static_cast<float*>(call.out) : wide.get();
  std::memset(sums, 0, outputs * sizeof(float));

  Layer layer(kernels, gate_up, gate, down, call, std::min<int64_t>(routes.slots.size(), kPassRows),
              most_rows_in(routes.groups));
  for_each_pass(routes.groups, kPassRows, [&](int64_t first, int64_t rows, const std::vector<RowGroup>& groups) {
    layer.add_pass(&routes.slots[first], rows, groups, sums);
  });
  if (!in_place) kernels.narrow(sums, call.out, call.out_type, outputs);
}

}  // namespace qruntime
