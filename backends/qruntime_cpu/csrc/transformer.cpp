#include "transformer.h"

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "quantize.h"

namespace qruntime {
namespace {

// One pass of some tokens through a model. The steps between two products are fused: whoever prepares a row for the
// next product first adds the last branch to it, normalizes it, gates it or merges its attention.
class Pass {
 public:
  Pass(const Kernels& kernels, const Transformer& model, const Step& step)
      : kernels_(kernels),
        model_(model),
        step_(step),
        width_(model.width),
        rows_(step.batch * step.tokens),
        stream_(rows_ * width_),
        branch_(rows_ * width_),
        wide_(rows_ * widest(model)) {}

  void run() {
    embed();
    measure_angles();
    for (size_t i = 0; i < model_.blocks.size(); ++i) {
      if (step_.poll) step_.poll();
      attention(model_.blocks[i].attention, step_.caches[i], i + 1 == model_.blocks.size());
      if (rows_) feed_forward(model_.blocks[i].feed_forward);
    }
    if (model_.blocks.empty()) drop_unwanted_rows();
    if (rows_) finish();
  }

 private:
  static int64_t widest(const Transformer& model) {
    int64_t most = model.width;
    for (const auto& [attention, feed_forward] : model.blocks) {
      most = std::max({most, Projections(attention.qkv).outputs(),
                       feed_forward.router ? feed_forward.router->outputs() : Projections(feed_forward.up).outputs()});
    }
    return most;
  }

  template <class Function>
  void for_rows(double nanoseconds, const Function& function) const {
    parallel_for(threads_for(rows_ * nanoseconds), rows_, [&](int64_t row, int) { function(row); });
  }

  // Fills `out` with the projections of the rows that row(index, scratch) gives.
  template <class Row>
  void project(Projections projections, float* out, double nanoseconds, const Row& row) const {
    Stretch weights[kMostStretches];
    const int count = std::min(projections.count, kMostStretches);
    for (int i = 0; i < count; ++i)
      weights[i] = {projections.first[i].data, projections.first[i].plan.weight.matrix_bytes()};
    read_ahead(weights, count);
    Operand operand(kernels_, projections, rows_, rows_);
    operand.fill(rows_, nanoseconds, nullptr, row);
    operand.multiply({{0, 0, rows_}}, nullptr, out);
  }

  void embed() {
    for (size_t i = 0; i < model_.embeddings.size(); ++i) {
      for (int64_t row = 0, size = model_.embeddings[i].table.outputs(); step_.ids[i] && row < rows_; ++row) {
        if (const int64_t id = step_.ids[i][row]; id < 0 || id >= size) {
          throw std::out_of_range("the id " + std::to_string(id) + " is outside an embedding of " +
                                  std::to_string(size) + " rows");
        }
      }
    }
    for_rows(2.0 * width_, [&](int64_t row) {
      float *x = &stream_[row * width_], *found = &branch_[row * width_];
      step_.x ? std::memcpy(x, step_.x + row * width_, width_ * sizeof(float))
              : std::memset(x, 0, width_ * sizeof(float));
      for (size_t i = 0; i < model_.embeddings.size(); ++i) {
        if (!step_.ids[i]) continue;
        const Projection& table = model_.embeddings[i].table;
        // Another thread could have written to the ids since they were checked.
        read_row(kernels_, table.weight(), std::min<uint64_t>(step_.ids[i][row], table.outputs() - 1), found);
        kernels_.add_scaled(x, found, model_.embeddings[i].scale, width_);
      }
      if (model_.first_norm) kernels_.normalize(model_.first_norm, x, x);
    });
  }

  // For each rotary embedding, [row][cosines, then sines].
  void measure_angles() {
    for (const Rotary& rotary : step_.rotaries) {
      float* all = angles_.emplace_back(rows_ * 2 * rotary.pairs).get();
      for_rows(15.0 * rotary.pairs, [&](int64_t row) {
        const float position = step_.positions ? step_.positions[row] : step_.past + row % step_.tokens;
        float* angles = all + row * 2 * rotary.pairs;
        for (int64_t i = 0; i < rotary.pairs; ++i) {
          const float angle = position * rotary.frequencies[i];
          angles[i] = std::cos(angle) * rotary.scale, angles[rotary.pairs + i] = std::sin(angle) * rotary.scale;
        }
      });
    }
  }

  // Adds the unfinished branch to a row of the stream, and gives that row after `norm`, which goes to `to`.
  const float* next_input(int64_t row, const Norm& norm, float* to) const {
    float *x = &stream_[row * width_], *branch = &branch_[row * width_];
    if (const Residual* last = unfinished_) {
      if (last->after) kernels_.normalize(last->after, branch, branch);
      if (last->channel_scale) kernels_.scale_channels(branch, last->channel_scale, branch, width_);
      kernels_.add_scaled(x, branch, last->scale, width_);
      if (last->after_sum) kernels_.normalize(last->after_sum, x, x);
    }
    if (!norm) return x;
    kernels_.normalize(norm, x, to);
    return to;
  }

  void project_stream(const Norm& norm, Projections projections, float* out) const {
    project(projections, out, 0.3 * width_,
            [&](int64_t row, float* scratch) { return next_input(row, norm, scratch); });
  }

  // From a token's projections to its finished queries, and its keys and values in the cache.
  void place_token(const Attention& layer, const Cache& cache, int64_t row, float* queries) const {
    const auto [heads, kv_heads, size, window, causal] = layer.shape;
    float *keys = queries + heads * size, *values = keys + kv_heads * size, *end = values + kv_heads * size;
    for (float* at = queries; layer.query_norm && at < keys; at += layer.query_norm.size) {
      kernels_.normalize(layer.query_norm, at, at);
    }
    for (float* at = keys; layer.key_norm && at < values; at += layer.key_norm.size) {
      kernels_.normalize(layer.key_norm, at, at);
    }
    for (float* at = queries; layer.clip && at < end; ++at) *at = std::clamp(*at, -layer.clip, layer.clip);
    const int64_t pairs = layer.rotary < 0 ? 0 : step_.rotaries[layer.rotary].pairs;
    const float* angles = pairs ? &angles_[layer.rotary][row * 2 * pairs] : nullptr;
    kernels_.turn_heads(queries, heads, size, angles, pairs, layer.scale * kLog2E);
    kernels_.turn_heads(keys, kv_heads, size, angles, pairs, 1);
    const int64_t sequence = row / step_.tokens, position = step_.past + row % step_.tokens - cache.first_position;
    for (int64_t head = 0; head < kv_heads; ++head) {
      kernels_.store_position(keys + head * size, values + head * size, cache.layout,
                              cache.head(sequence * kv_heads + head), position);
    }
  }

  void attention(const Attention& layer, const Cache& cache, bool is_last) {
    const int64_t stride = Projections(layer.qkv).outputs();
    project_stream(layer.residual.before, layer.qkv, wide_.get());
    for_rows(0.5 * stride, [&](int64_t row) { place_token(layer, cache, row, &wide_[row * stride]); });
    // The last block has now given the cache all that it will. A scale that spans rows needs them all, though.
    const bool drops = is_last && !spans_rows(model_.blocks.back());
    if (drops && !step_.kept) return drop_unwanted_rows();
    const Attended attended(
        kernels_, layer.shape,
        {step_.batch, step_.tokens, step_.past, wide_.get(), stride, step_.mask, step_.bias, cache});
    if (drops) drop_unwanted_rows();
    project(layer.output, branch_.get(), attended.nanoseconds_to_merge(), [&](int64_t row, float* scratch) {
      attended.merge(drops ? source_of_kept(row) : row, layer.sinks, scratch);
      return scratch;
    });
    unfinished_ = &layer.residual;
  }

  static bool spans_rows(const Block& block) {
    const FeedForward& layer = block.feed_forward;
    return block.attention.output.input_rounding || layer.up[0].input_rounding || layer.down.input_rounding;
  }

  int64_t source_of_kept(int64_t row) const { return (row / step_.kept + 1) * (step_.tokens - step_.kept) + row; }

  void drop_unwanted_rows() {
    if (rows_ == step_.batch * step_.kept) return;
    rows_ = step_.batch * step_.kept;
    for (int64_t row = 0; row < rows_; ++row) {
      for (const Buffer<float>* rows : {&stream_, &branch_}) {
        std::copy_n(&(*rows)[source_of_kept(row) * width_], width_, &(*rows)[row * width_]);
      }
    }
  }

  void feed_forward(const FeedForward& layer) {
    if (layer.router) {
      experts(layer);
    } else {
      const int64_t stride = Projections(layer.up).outputs(), inner = layer.down.inputs();
      project_stream(layer.residual.before, layer.up, wide_.get());
      project(layer.down, branch_.get(), 0.5 * inner, [&](int64_t row, float* scratch) {
        return layer.gate.apply(kernels_, &wide_[row * stride], inner, scratch);
      });
    }
    unfinished_ = &layer.residual;
  }

  void experts(const FeedForward& layer) {
    const int64_t count = layer.router->outputs(), top_k = layer.top_k;
    const Buffer<float> x(rows_ * width_), weights(rows_ * top_k);
    const Buffer<int64_t> ids(rows_ * top_k);
    project(*layer.router, wide_.get(), 0.3 * width_, [&](int64_t row, float*) {
      float* to = &x[row * width_];
      const float* input = next_input(row, layer.residual.before, to);
      return static_cast<const float*>(std::memmove(to, input, width_ * sizeof(float)));
    });
    for_rows(1.0 * count * top_k, [&](int64_t row) {
      choose_experts(&wide_[row * count], count, top_k, layer.renormalizes, &ids[row * top_k], &weights[row * top_k]);
    });
    moe(kernels_, layer.up[0], layer.gate, layer.down,
        {x.get(), rows_, top_k, ids.get(), weights.get(), branch_.get(), DType::kFloat32});
  }

  void finish() {
    drop_unwanted_rows();
    if (!rows_) return;
    if (!model_.head) {
      return for_rows(0.3 * width_, [&](int64_t row) {
        float* to = step_.out + row * width_;
        std::memmove(to, next_input(row, model_.last_norm, to), width_ * sizeof(float));
      });
    }
    project_stream(model_.last_norm, *model_.head, step_.out);
    if (model_.head_scale == 1 && !model_.head_cap) return;
    const int64_t outputs = model_.head->outputs();
    for_rows(0.3 * outputs, [&](int64_t row) {
      kernels_.scale_and_cap(step_.out + row * outputs, outputs, model_.head_scale, model_.head_cap);
    });
  }

  const Kernels& kernels_;
  const Transformer& model_;
  const Step& step_;
  const int64_t width_;
  int64_t rows_;
  const Buffer<float> stream_, branch_;  // [rows][width]
  const Buffer<float> wide_;             // The outputs of a branch's first products.
  std::vector<Buffer<float>> angles_;
  const Residual* unfinished_ = nullptr;  // Whose branch has yet to be added to the stream.
};

}  // namespace

void run_step(const Kernels& kernels, const Transformer& model, const Step& step) {
  // A block has about 12 * width^2 weights.
  const double weights =
      12.0 * model.width * model.width * model.blocks.size() + (model.head ? model.head->outputs() * model.width : 0);
  with_team(threads_for(weights * (0.03 + 0.01 * step.batch * step.tokens)), [&] { Pass(kernels, model, step).run(); });
}

}  // namespace qruntime
