// Checks of attention, of rotations, and of whole blocks.
#pragma once

#include <deque>

#include "harness.h"
#include "plan.h"
#include "transformer.h"

namespace qruntime::check {

inline Projection projection_of(const Plan& plan, Tensor& tensor, Values bias) {
  const Weight w = tensor.weight();
  return {plan, w.data, w.scale, w.offset, w.global_scale, w.super_scale, bias};
}

inline const float* floats_in(const Bytes& bytes) { return reinterpret_cast<const float*>(bytes.data()); }

inline AttentionShape any_attention_shape() {
  const int64_t kv_heads = draw(1, 2);
  const bool causal = draw(0, 3);
  return {kv_heads * pick<int64_t>({1, 3, 8}), kv_heads, pick<int64_t>({6, 16, 40, 64, 112}),
          causal ? pick<int64_t>({0, 0, 5, 100}) : 0, causal};
}

// Keys and values are small integers with 127 among them, which every type of cache holds exactly.
inline void check_attention(const Kernels& kernels) {
  const AttentionShape shape = any_attention_shape();
  const int64_t heads = shape.heads, kv_heads = shape.kv_heads, size = shape.head_size, window = shape.window;
  const int64_t batch = draw(1, 2), tokens = pick<int64_t>({1, 1, draw(2, 5), draw(6, 30)});
  const int64_t past = pick<int64_t>({0, draw(1, 70), draw(120, tokens > 5 ? 140 : 400)}), total = past + tokens;
  const TileLayout layout = {pick({any_float_type(), any_float_type(), DType::kInt8}), size};
  const int64_t first = window ? std::max<int64_t>(past - window + 1, 0) / kTilePositions * kTilePositions : 0;
  const int64_t tiles = ceil_div(total - first, kTilePositions);
  Bytes memory(batch * kv_heads * tiles * layout.bytes(), 0xff), mask(draw(0, 1) * batch * total);
  const Cache cache = {memory.data(), layout, tiles, first};
  std::vector<float> keys(batch * kv_heads * total * size), values(keys.size()), queries(batch * tokens * heads * size);
  for (size_t i = 0; i < keys.size(); ++i)
    keys[i] = i % size ? draw(-127, 127) : 127, values[i] = i % size ? draw(-127, 127) : 127;
  for (float& query : queries) query = draw(-100, 100) / 2000.0f / std::sqrt(size);
  for (size_t i = 0, padding = draw(0, total); i < mask.size(); ++i) mask[i] = i >= padding && draw(0, 20);
  for (int64_t i = 0; i < batch * kv_heads * total; ++i) {
    if (i % total >= first)
      kernels.store_position(&keys[i * size], &values[i * size], layout, cache.head(i / total), i % total - first);
  }
  const Bytes bias = random_items(DType::kFloat32, draw(0, 1) * heads * tokens * total);
  Bytes sinks = random_items(DType::kBFloat16, draw(0, 1) * heads);
  const Bytes y = output_of(queries.size(), DType::kFloat32, [&](void* out) {
    const Attended attended(kernels, shape,
                            {batch, tokens, past, queries.data(), heads * size, data_or_null(mask),
                             bias.empty() ? nullptr : floats_in(bias), cache});
    for (int64_t row = 0; row < batch * tokens; ++row) {
      attended.merge(row, {data_or_null(sinks), DType::kBFloat16}, static_cast<float*>(out) + row * heads * size);
    }
  });

  for (int64_t i = 0; i < batch * tokens * heads; ++i) {
    const int64_t head = i % heads, token = i / heads % tokens, sequence = i / heads / tokens;
    const int64_t kv = (sequence * kv_heads + head / (heads / kv_heads)) * total;
    std::vector<double> sums(size);
    double all = sinks.empty() ? 0 : std::exp(item(sinks, DType::kBFloat16, head));
    for (int64_t position = 0; position < (shape.causal ? past + token + 1 : total); ++position) {
      if ((window && position <= past + token - window) || (!mask.empty() && !mask[sequence * total + position]))
        continue;
      double score = 0;
      for (int64_t d = 0; d < size; ++d) score += double{queries[i * size + d]} * keys[(kv + position) * size + d];
      const double weight =
          std::exp2(score) * (bias.empty() ? 1 : std::exp(floats_in(bias)[(head * tokens + token) * total + position]));
      all += weight;
      for (int64_t d = 0; d < size; ++d) sums[d] += weight * values[(kv + position) * size + d];
    }
    // A score's terms add up to at most 6.4 * sqrt(size) in size, and a value is at most 127.
    const double error = 127 * kRounding * (size * 6.4 * std::sqrt(size) + total + 16);
    for (int64_t d = 0; d < size; ++d) {
      require_close(floats_in(y)[i * size + d], all ? sums[d] / all : 0, error, DType::kFloat32, i * size + d);
    }
  }
}

inline void check_rotation(const Kernels& kernels) {
  const int64_t count = draw(1, 300), largest = int64_t{1} << draw(1, 8);
  const Bytes x = random_items(DType::kFloat32, count);
  std::vector<float> y(count);
  kernels.rotate(floats_in(x), y.data(), count, largest);
  for (int64_t first = 0, size = largest; first < count; first += size) {
    while (first + size > count) size /= size & 0x555 ? 4 : 2;
    for (int64_t i = 0; i < size; ++i) {
      double sum = 0;
      for (int64_t j = 0; j < size; ++j) {
        // A sign for each pair of digits in base 4 that add up to 3, or for each pair of set bits.
        const int64_t signs = size & 0x555 ? (i ^ j) & (i ^ j) >> 1 & 0x555 : i & j;
        sum += floats_in(x)[first + j] * (__builtin_popcountll(signs) % 2 ? -1 : 1) / std::sqrt(size);
      }
      require_close(y[first + i], sum, 16 * kRounding * 4 * std::sqrt(size), DType::kFloat32, first + i);
    }
  }
}

// Makes a random model, and owns its memory.
class RandomModel {
 public:
  RandomModel(const Kernels& kernels, bool rounds) : kernels_(kernels), rounds_(rounds) {
    const int64_t width = pick<int64_t>({draw(8, 70), 96}), inner = draw(1, 100), experts = pick({1, 1, 4});
    const AttentionShape shape = any_attention_shape();
    const int64_t queries = shape.heads * shape.head_size, keys = shape.kv_heads * shape.head_size;
    const Gate gate = {static_cast<Activation>(draw(1, 5)), static_cast<Gating>(draw(0, 2)), 3};
    const Attention attention = {
        residual(width),
        {projection(1, queries, width), projection(1, keys, width), projection(1, keys, width)},
        projection(1, width, queries),
        shape,
        0.1f,
        draw(0, 1) * 2.0f,
        draw(-1, 0),
        norm(shape.head_size),
        norm(keys),
        values(draw(0, 1) * shape.heads)};
    FeedForward feed_forward = {residual(width),
                                {projection(experts, gate.gating == Gating::kNone ? inner : 2 * inner, width)},
                                projection(experts, width, inner),
                                gate,
                                {},
                                2,
                                bool(draw(0, 1))};
    if (experts > 1) feed_forward.router = unquantized(1, experts, width, false);
    model = {width,       {{projection(1, kVocabulary, width, false), 0.5f}},
             norm(width), {{attention, feed_forward}, {attention, feed_forward}},
             norm(width), projection(1, kVocabulary, width),
             0.01f,       draw(0, 1) * 30.0f};
  }

  static constexpr int64_t kVocabulary = 37;
  Transformer model;

 private:
  Values values(int64_t count, DType type = any_float_type()) {
    return {data_or_null(bytes_.emplace_back(random_items(type, count))), type};
  }

  Norm norm(int64_t size) {
    const DType type = any_float_type();
    return {size, values(size, type), values(draw(0, 1) * size, type), 1e-5f, float(draw(0, 1)), bool(draw(0, 1))};
  }

  // The norm after the branch keeps it in range, whatever the weights.
  Residual residual(int64_t width) {
    return {norm(width), norm(width), norm(draw(0, 1) * width), 0.1f, values(draw(0, 1) * width)};
  }

  Projection unquantized(int64_t matrices, int64_t rows, int64_t columns, bool transposed) {
    const Values weights = values(matrices * rows * columns);
    const Encoding e = float_encoding(weights.type, matrices, rows, columns, transposed);
    return {make_plan(kernels_, e, {DType::kFloat32, DType::kNone, columns, false}),
            weights.memory,
            reinterpret_cast<const uint8_t*>(&kUnitScale),
            nullptr,
            nullptr,
            nullptr};
  }

  Projection projection(int64_t matrices, int64_t rows, int64_t columns, bool is_layer = true) {
    if (draw(0, 3) == 0) return unquantized(matrices, rows, columns, is_layer && draw(0, 1));
    Encoding e = random_encoding(matrices, rows, columns);
    while (e.element.kind == Kind::kFloat || e.element.bits > 4)
      e = random_encoding(matrices, rows, columns);  // Others are huge.
    Tensor& weight = tensors_.emplace_back(as_kernels_take_it(random_tensor(e)));
    const InputFormat input = {DType::kFloat32, rounds_ ? DType::kInt8 : DType::kNone, std::min<int64_t>(columns, 32),
                               false};
    Projection p = projection_of(make_plan(kernels_, weight.e, input), weight, values(draw(0, 1) * matrices * rows));
    if (draw(0, 2)) return p.in_digits = make_digit_plan(kernels_, p.plan), p;
    p.channel_scale = values(matrices * columns), p.plan.input.rotation = pick({0, 16, 32});
    std::vector<int64_t>& order = orders_.emplace_back(matrices * columns);
    for (size_t i = 0; i < order.size(); ++i) order[i] = columns - 1 - i % columns;
    p.permutation = order.data();
    p.low_rank = {unquantized(matrices, 3, columns, false), unquantized(matrices, rows, 3, false)};
    return p;
  }

  const Kernels& kernels_;
  const bool rounds_;
  std::deque<Bytes> bytes_;
  std::deque<Tensor> tensors_;
  std::deque<std::vector<int64_t>> orders_;
};

// The Python tests hold the scalar kernels to the reference backend, and this holds the others to the scalar ones.
inline void check_blocks(const Kernels& kernels) {
  const bool rounds = draw(0, 1);
  const int64_t batch = draw(1, 2), tokens = pick<int64_t>({draw(2, 6), draw(7, 40)}), prompt = tokens - 1;
  const std::mt19937 start = generator;
  const auto run_on = [&](const Kernels& chosen) {
    generator = start;
    const RandomModel random(chosen, rounds);
    const AttentionShape shape = random.model.blocks[0].attention.shape;
    const TileLayout layout = {rounds ? pick({DType::kBFloat16, DType::kInt8}) : DType::kFloat32, shape.head_size};
    const Bytes frequencies = random_items(DType::kFloat32, shape.head_size / 2);
    std::vector<int64_t> ids(batch * tokens);
    for (int64_t& id : ids) id = draw(0, RandomModel::kVocabulary - 1);
    return output_of(batch * 2 * RandomModel::kVocabulary, DType::kFloat32, [&](void* out) {
      Bytes first(batch * shape.kv_heads * layout.bytes(), 0xff), second = first;
      Step step = {batch,
                   prompt,
                   0,
                   1,
                   nullptr,
                   {ids.data()},
                   nullptr,
                   {{floats_in(frequencies), shape.head_size / 2, 1}},
                   nullptr,
                   nullptr,
                   {{first.data(), layout, 1, 0}, {second.data(), layout, 1, 0}},
                   static_cast<float*>(out),
                   nullptr};
      run_step(chosen, random.model, step);
      step.tokens = 1, step.past = prompt, step.ids = {&ids[batch * prompt]},
      step.out += batch * RandomModel::kVocabulary;
      run_step(chosen, random.model, step);
    });
  };
  const Bytes found = run_on(kernels), expected = rounds ? found : run_on(choose_kernels("scalar"));
  double distance = 0, size = 0;
  for (size_t i = 0; i < found.size() / sizeof(float); ++i) {
    distance += std::pow(floats_in(found)[i] - floats_in(expected)[i], 2), size += std::pow(floats_in(expected)[i], 2);
  }
  // Weights this large make softmaxes sharp, which amplifies fp32's roundings a thousandfold at times.
  require(std::sqrt(distance) <= 0x1p-10 * std::sqrt(size), "the result is not finite, or not the scalar kernels'");
}

}  // namespace qruntime::check
