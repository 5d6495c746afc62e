#include "moe.h"

#include <cstring>

#include "product.h"
#include "threads.h"

namespace qruntime {
namespace {

// Routed rows go through both products a wave at a time, so that the values between them stay in cache.
constexpr int64_t kWaveRows = 2 * kStripRows;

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
  Layer(const Kernels& kernels, const MoePlan& plan, const MoeCall& call, int64_t wave_rows)
      : kernels_(kernels),
        plan_(plan),
        call_(call),
        hidden_size_(plan.down.weight.rows),
        inner_size_(plan.down.weight.columns),
        tokens_(plan.gate_up, call.tokens),
        gathered_(wave_rows),
        gated_(plan.down, wave_rows),
        products_(wave_rows * std::max(2 * inner_size_, hidden_size_)) {
    tokens_.fill(kernels, call.x, call.tokens, nullptr);
  }

  // Adds the weighted outputs of these slots, whose groups count rows from the first of them.
  void add_wave(const int64_t* slots, int64_t rows, const std::vector<RowGroup>& groups, float* sums) {
    for (int64_t row = 0; row < rows; ++row) gathered_[row] = tokens_.rows()[slots[row] / call_.top_k];
    multiply(kernels_, plan_.gate_up, call_.gate_up, gathered_.get(), groups,
             {products_.get(), DType::kFloat32, call_.gate_up_bias, plan_.bias_type});
    apply_gate(rows);
    multiply(kernels_, plan_.down, call_.down, gated_.rows(), groups,
             {products_.get(), DType::kFloat32, call_.down_bias, plan_.bias_type});
    add_weighted(slots, rows, sums);
  }

 private:
  void apply_gate(int64_t rows) {
    const int threads = threads_for(1.0 * rows * inner_size_);
    const ThreadBuffers<float> scratch(threads, inner_size_);
    parallel_for(threads, rows, [&](int64_t row, int thread) {
      float* gate = products_.get() + row * 2 * inner_size_;
      kernels_.gate(plan_.activation, gate, gate + inner_size_, inner_size_);
      kernels_.prepare_row(plan_.down, gate, nullptr, scratch[thread], gated_.rows()[row]);
    });
  }

  // Threads share out the tokens, so each token's terms are added in the order of its experts.
  void add_weighted(const int64_t* slots, int64_t rows, float* sums) {
    const int threads = std::min<int64_t>(call_.tokens, threads_for(0.2 * rows * hidden_size_));
    parallel_for(threads, threads, [&](int64_t share, int) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t token = slots[row] / call_.top_k;
        if (token % threads != share) continue;
        kernels_.add_scaled(sums + token * hidden_size_, products_.get() + row * hidden_size_,
                            call_.weights[slots[row]], hidden_size_);
      }
    });
  }

  const Kernels& kernels_;
  const MoePlan& plan_;
  const MoeCall& call_;
  const int64_t hidden_size_, inner_size_;
  PreparedRows tokens_;
  Buffer<const uint8_t*> gathered_;
  PreparedRows gated_;
  Buffer<float> products_;
};

}  // namespace

void moe(const Kernels& kernels, const MoePlan& plan, const MoeCall& call) {
  const Routes routes = sort_by_expert(call.ids, call.tokens * call.top_k, plan.down.weight.matrices);
  const int64_t outputs = call.tokens * plan.down.weight.rows;
  const bool in_place = plan.out_type == DType::kFloat32;
  const Buffer<float> wide(in_place ? 0 : outputs);
  float* sums = in_place ? static_cast<float*>(call.out) : wide.get();
  std::memset(sums, 0, outputs * sizeof(float));

  Layer layer(kernels, plan, call, std::min<int64_t>(routes.slots.size(), kWaveRows));
  for_each_wave(routes.groups, kWaveRows, [&](int64_t first, int64_t rows, const std::vector<RowGroup>& groups) {
    layer.add_wave(&routes.slots[first], rows, groups, sums);
  });
  if (!in_place) kernels.narrow(sums, call.out, plan.out_type, outputs);
}

}  // namespace qruntime
