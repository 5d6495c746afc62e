// Checks of attention, of the recurrence, of rotations, and of whole plans.
#pragma once

#include <deque>
#include <utility>

#include "executor/executor.h"
#include "harness.h"

namespace qruntime::check {

inline Projection projection_of(const Plan& plan, Tensor& tensor, Values bias) {
  const Weight w = tensor.weight();
  return {plan, w.data, w.scale, w.offset, w.global_scale, w.super_scale, bias};
}

inline const float* floats_in(const Bytes& bytes) { return reinterpret_cast<const float*>(bytes.data()); }

inline Ref floats_at(int64_t buffer, int64_t width) { return {buffer, 0, 4 * width, width}; }

template <class T>
uint8_t* bytes_of(std::vector<T>& values) {
  return reinterpret_cast<uint8_t*>(values.data());
}

inline AttentionStage any_attention() {
  AttentionStage a = {};
  a.kv_heads = draw(1, 2), a.heads = a.kv_heads * pick<int64_t>({1, 3, 8});
  a.key_dim = pick<int64_t>({6, 16, 40, 64, 112}), a.value_dim = pick<int64_t>({a.key_dim, a.key_dim, 24});
  a.scale = 0.7f, a.causal = draw(0, 3), a.window = pick<int64_t>({0, 0, 5, 100});
  return a;
}

// Keys and values are small integers with 127 among them, which every type of cache holds exactly.
inline void check_attention(const Kernels& kernels) {
  constexpr int64_t kDistances = 21;
  AttentionStage a = any_attention();
  const bool is_cached = draw(0, 3);
  const int64_t batch = draw(1, 2), tokens = pick<int64_t>({1, 1, draw(2, 5), draw(6, 30), is_cached ? 1 : 150});
  const int64_t past = is_cached * pick<int64_t>({0, draw(1, 70), draw(120, tokens > 5 ? 140 : 400)});
  const int64_t total = past + tokens, pages = ceil_div(total, kPagePositions), capacity = batch * pages + 1;
  const int64_t q_width = a.heads * a.key_dim, k_width = a.kv_heads * a.key_dim, v_width = a.kv_heads * a.value_dim;
  a.page_type = pick({DType::kFloat32, DType::kFloat16, DType::kInt16, DType::kInt16, DType::kInt8});
  const PageLayout layout = {a.page_type, a.key_dim, a.value_dim};
  std::vector<float> queries(batch * tokens * q_width), keys(batch * total * k_width), values(batch * total * v_width);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = i % a.key_dim ? draw(-127, 127) : 127;
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % a.value_dim ? draw(-127, 127) : 127;
  for (float& query : queries) query = draw(-100, 100) / 2000.0f / std::sqrt(a.key_dim);
  Bytes memory(a.kv_heads * capacity * layout.bytes(), 0xff), mask(batch * tokens);
  Bytes bias = random_items(DType::kFloat32, kDistances * a.heads), sinks = random_items(DType::kBFloat16, a.heads);
  for (uint8_t& shown : mask) shown = draw(0, 5) > 0;

  std::vector<std::vector<int32_t>> tables(batch);
  std::vector<float> new_keys, new_values;
  for (int64_t i = 0; i < batch * total; ++i) {
    const int64_t sequence = i / total, position = i % total;
    if (position % kPagePositions == 0)
      tables[sequence].push_back(capacity - 1 - position / kPagePositions * batch - sequence);
    const float *key = &keys[i * k_width], *value = &values[i * v_width];
    if (position >= past) new_keys.insert(new_keys.end(), key, key + k_width);
    if (position >= past) new_values.insert(new_values.end(), value, value + v_width);
    for (int64_t head = 0; position < past && head < a.kv_heads; ++head) {
      const HeadCache cache = {layout, &memory[head * capacity * layout.bytes()], tables[sequence].data()};
      kernels.store_position(key + head * a.key_dim, value + head * a.value_dim, cache, position);
    }
  }
  a.q = floats_at(0, q_width), a.k = floats_at(1, k_width), a.v = floats_at(2, v_width);
  a.out = floats_at(3, a.heads * a.value_dim), a.state = a.table = is_cached ? 0 : -1;
  if (!is_cached && draw(0, 1)) a.key_mask = {4, 0, 1, 1};
  if (draw(0, 1)) a.bias = {bias.data(), DType::kFloat32};
  for (int64_t i = 0; i < kDistances; ++i) a.buckets.push_back(i);
  if (draw(0, 1)) a.sinks = {sinks.data(), DType::kBFloat16};
  const Bytes y = output_of(batch * tokens * a.out.width, DType::kFloat32, [&](void* out) {
    Step step = {kernels,
                 {Rows(std::vector(batch, tokens))},
                 std::vector(batch, past),
                 {tables},
                 {},
                 {},
                 {{memory.data(), layout.type, capacity}},
                 {bytes_of(queries), bytes_of(new_keys), bytes_of(new_values), static_cast<uint8_t*>(out), mask.data()},
                 nullptr};
    run_plan({{{{}, a}}, {}, 1e9}, step);
  });

  for (int64_t i = 0; i < batch * tokens * a.heads; ++i) {
    const int64_t head = i % a.heads, token = i / a.heads % tokens, sequence = i / a.heads / tokens;
    std::vector<double> sums(a.value_dim);
    double all = a.sinks ? std::exp(item(sinks, DType::kBFloat16, head)) : 0;
    for (int64_t position = 0; position < (a.causal ? past + token + 1 : total); ++position) {
      const int64_t distance = position - past - token;
      const int64_t kv = (sequence * total + position) * a.kv_heads + head / (a.heads / a.kv_heads);
      if ((a.window && std::abs(distance) >= a.window) || (a.key_mask && !mask[sequence * total + position])) continue;
      double score = 0;
      for (int64_t d = 0; d < a.key_dim; ++d) score += double{queries[i * a.key_dim + d]} * keys[kv * a.key_dim + d];
      const int64_t row = std::clamp<int64_t>(distance + kDistances / 2, 0, kDistances - 1);
      const double weight = std::exp(score * a.scale + (a.bias ? floats_in(bias)[row * a.heads + head] : 0));
      all += weight;
      for (int64_t d = 0; d < a.value_dim; ++d) sums[d] += weight * values[kv * a.value_dim + d];
    }
    // A score's terms add up to at most 6.4 * sqrt(key_dim) in size, and a value is at most 127.
    double error = 127 * kRounding * (a.key_dim * 6.4 * std::sqrt(a.key_dim) + total + 16);
    // In int16, a query's step is at most 2^-19, and each of a page's weights is off by at most 2^-16 of their sum.
    if (a.page_type == DType::kInt16) error += 127 * (2 * a.key_dim * 127 * 0x1p-20 + kPagePositions * 0x1p-16);
    for (int64_t d = 0, at = i * a.value_dim; d < a.value_dim; ++d, ++at) {
      require_close(floats_in(y)[at], all ? sums[d] / all : 0, error, DType::kFloat32, at);
    }
  }
}

// Two sequences, in two steps. The second continues from a slot that the first wrote before its last token.
inline void check_recurrence(const Kernels& kernels) {
  const int64_t key_heads = draw(1, 2), heads = key_heads * draw(1, 2), tokens = pick<int64_t>({2, draw(3, 70)});
  const int64_t key_dim = pick<int64_t>({5, 16, 64}), value_dim = pick<int64_t>({7, 32, 72}), cut = draw(1, tokens - 1);
  const int64_t keys = key_heads * key_dim, values = heads * value_dim, width = 2 * keys + values + 2 * heads;
  std::vector<float> x(2 * tokens * width), log_rate(heads, -1);
  for (size_t i = 0; i < x.size(); ++i) {
    const int64_t column = i % width;
    x[i] = column < 2 * keys + values ? draw(-100, 100) / 100.0f / (column < 2 * keys ? std::sqrt(key_dim) : 1)
                                      : draw(0, 100) / 100.0f;
  }
  const auto part = [&](int64_t first, int64_t count) { return Ref{0, 4 * first, 4 * width, count}; };
  const RecurrenceStage stage = {part(0, keys),
                                 part(keys, keys),
                                 part(2 * keys, values),
                                 part(width - 2 * heads, heads),
                                 part(width - heads, heads),
                                 floats_at(1, values),
                                 {bytes_of(log_rate), DType::kFloat32},
                                 0,
                                 key_dim,
                                 draw(0, 1) == 1};
  const int64_t slot_floats = heads * round_up(value_dim, kStateColumns) * key_dim;
  const Bytes y = output_of(2 * tokens * values, DType::kFloat32, [&](void* out) {
    std::vector<float> slots(2 * slot_floats, NAN);
    std::fill_n(slots.begin(), slot_floats, 0);
    const auto run = [&](int64_t first, std::vector<int64_t> counts, std::vector<int64_t> sources, int64_t saved_row) {
      Step step = {kernels,
                   {Rows(counts)},
                   {},
                   {},
                   sources,
                   {},
                   {{bytes_of(slots), DType::kFloat32, 2}},
                   {bytes_of(x) + 4 * first * width, static_cast<uint8_t*>(out) + 4 * first * values},
                   nullptr};
      for (int64_t row = 0; row < step.tokens().total(); ++row) step.targets.push_back(row == saved_row);
      run_plan({{{{}, stage}}, {}, 1e9}, step);
    };
    run(0, {tokens, tokens}, {0, 0}, tokens + cut - 1);
    const Bytes whole(static_cast<uint8_t*>(out), static_cast<uint8_t*>(out) + 8 * tokens * values);
    run(tokens + cut, {tokens - cut}, {1}, -1);
    require(std::memcmp(whole.data(), out, whole.size()) == 0, "its bits depend on where a step ends");
  });

  for (int64_t column = 0; column < 2 * values; ++column) {
    const int64_t head = column % values / value_dim, key = head / (heads / key_heads) * key_dim;
    std::vector<double> state(key_dim);
    for (int64_t token = 0, row = column / values * tokens; token < tokens; ++token, ++row) {
      const float *in = &x[row * width], *q = in + key, *k = in + keys + key;
      double recalled = 0, sum = 0;
      for (int64_t i = 0; i < key_dim; ++i)
        recalled += k[i] * (state[i] *= std::exp(-std::exp(-1.0) * in[width - 2 * heads + head]));
      const double u = in[width - heads + head] * (in[2 * keys + column % values] - stage.delta * recalled);
      for (int64_t i = 0; i < key_dim; ++i) sum += q[i] * (state[i] += k[i] * u);
      const int64_t at = row * values + column % values;
      require_close(floats_in(y)[at], sum, kRounding * (token + 1) * (key_dim + 8), DType::kFloat32, at);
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

// Makes a plan with every kind of stage and row op, and owns its memory. Its buffers 0 to 2 are the ids, the positions
// and the result. Its rows are the tokens, and then the kept ones.
class RandomPlan {
 public:
  RandomPlan(const Kernels& kernels, bool rounds) : kernels_(kernels), rounds_(rounds) {
    const int64_t width = pick<int64_t>({2 * draw(4, 35), 96}), inner = draw(1, 100), experts = 6;
    const Ref embedded = value(width), table = value(4);
    pending_ = {EmbeddingOp{{0, 0, 8, 1}, embedded, projection(1, kVocabulary, width, false), 0.5f},
                RopeTableOp{{1, 0, 8, 1}, table, values(2), {0, 0}, 1}};

    AttentionStage a = attention = any_attention();
    const std::vector<Ref> qkv =
        linear(norm(embedded), {a.heads * a.key_dim, a.kv_heads * a.key_dim, a.kv_heads * a.value_dim});
    a.q = value(qkv[0].width), a.k = value(qkv[1].width), a.v = norm(qkv[2]), a.out = value(a.heads * a.value_dim);
    pending_.push_back(RopeOp{norm(qkv[0]), table, a.q, a.key_dim});
    pending_.push_back(ClampOp{norm(qkv[1]), a.k, -2, 2});
    a.scale = 0.1f, a.sinks = values(draw(0, 1) * a.heads);
    finish_stage(a);

    const Ref x = value(width), convolved = value(width), gated = value(width), mixed = value(width);
    pending_.push_back(AddOp{embedded, norm(linear(a.out, {width})[0]), x, 0.1f});
    conv_width = width;
    finish_stage(CausalConvStage{norm(x), convolved, values(3 * width), values(width), 3, 2, Activation::kSilu, 1, 4});
    pending_.push_back(ActivationOp{norm(convolved), x, gated, static_cast<Activation>(draw(1, 9))});
    pending_.push_back(TakeOp{gated, x, mixed, {{0, 0, width / 2, 2}, {1, 1, width / 2, 1}}});

    const Ref normed = norm(mixed), ids = value(4), weights = value(2), routed = value(width), scaled = value(width);
    const Ref chosen = {ids.buffer, 0, ids.stride, 2};
    pending_.push_back(RouteOp{norm(linear(normed, {experts})[0]), chosen, weights, draw(0, 1) == 1, draw(0, 1) == 1, 0,
                               2, values(draw(0, 1) * experts), values(draw(0, 1) * experts), 3, draw(2, 3)});
    const Gate gate = {static_cast<Activation>(draw(1, 5)), static_cast<Gating>(draw(0, 2)), 3};
    finish_stage(MoeStage{normed, chosen, weights, routed,
                          projection(experts, gate.gating == Gating::kNone ? inner : 2 * inner, width),
                          projection(experts, width, inner), gate});
    pending_.push_back(MulOp{norm(routed), weights, scaled});
    finish_stage(RowStage{});

    rows_ = 1;
    const Ref kept = value(width);
    pending_.push_back(GatherRowsOp{scaled, {}, kept, 0, 1, 4 * width, true});
    const Ref logits = linear(kept, {kVocabulary})[0];
    pending_.push_back(AffineOp{logits, floats_at(2, kVocabulary), 0.01f, values(1), 1, values(kVocabulary)});
    finish_stage(RowStage{});
  }

  static constexpr int64_t kVocabulary = 37;
  ExecutionPlan plan = {{}, {}, 1e9};
  AttentionStage attention;
  int64_t conv_width;

 private:
  Ref value(int64_t width) {
    plan.buffers.push_back({rows_, 4 * width});
    return floats_at(plan.buffers.size() + 2, width);
  }

  template <class Work>
  void finish_stage(const Work& work) {
    plan.stages.push_back({{std::exchange(pending_, {}), rows_, 0, 1000}, work});
  }

  Values values(int64_t count, DType type = any_float_type()) {
    return {data_or_null(bytes_.emplace_back(random_items(type, count))), type};
  }

  // Norms keep the values in range, whatever the weights.
  Ref norm(const Ref& x) {
    const DType type = any_float_type();
    const Norm n = {x.width, values(x.width, type), values(draw(0, 1) * x.width, type), 1e-5f, float(draw(0, 1)),
                    0.5f,    draw(0, 1) == 1};
    const Ref out = value(x.width);
    pending_.push_back(NormOp{x, out, n, true});
    return out;
  }

  std::vector<Ref> linear(const Ref& x, const std::vector<int64_t>& widths) {
    MatmulStage::Input input = {x, {}, {}};
    for (const int64_t width : widths)
      input.projections.push_back(projection(1, width, x.width)), input.outs.push_back(value(width));
    finish_stage(MatmulStage{{input}});
    return input.outs;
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
  int64_t rows_ = 0;
  std::vector<RowOp> pending_;
  std::deque<Bytes> bytes_;
  std::deque<Tensor> tensors_;
  std::deque<std::vector<int64_t>> orders_;
};

// The Python tests hold the scalar kernels to the reference backend, and this holds the others to the scalar ones.
inline void check_plan(const Kernels& kernels) {
  const bool rounds = draw(0, 1);
  const std::vector<int64_t> prompts = {pick<int64_t>({draw(1, 6), draw(7, 40)}), draw(1, 6)}, ones = {1, 1};
  const std::mt19937 start = generator;
  const auto run_on = [&](const Kernels& chosen) {
    generator = start;
    const RandomPlan random(chosen, rounds);
    const AttentionStage& a = random.attention;
    const PageLayout layout = {rounds ? pick({DType::kFloat16, DType::kInt16, DType::kInt8}) : DType::kFloat32,
                               a.key_dim, a.value_dim};
    std::vector<int64_t> ids(prompts[0] + prompts[1]);
    for (int64_t& id : ids) id = draw(0, RandomPlan::kVocabulary - 1);
    return output_of(4 * RandomPlan::kVocabulary, DType::kFloat32, [&](void* out) {
      Bytes pages(a.kv_heads * 3 * layout.bytes(), 0xff), slots(5 * 16 * random.conv_width, 0xff);
      std::fill_n(slots.begin(), 16 * random.conv_width, 0);
      for (const int64_t turn : {0, 1}) {
        Step step = {chosen,
                     {Rows(turn ? ones : prompts), Rows(ones)},
                     {turn * prompts[0], turn * prompts[1]},
                     {{{2}, {1}}},
                     {turn, 2 * turn},
                     {},
                     {{pages.data(), layout.type, 3}, {slots.data(), DType::kFloat32, 5}},
                     {bytes_of(ids), bytes_of(ids), static_cast<uint8_t*>(out) + turn * 8 * RandomPlan::kVocabulary},
                     nullptr};
        step.targets.resize(step.tokens().total());
        for (const int64_t sequence : {1, 2}) step.targets[step.tokens().starts[sequence] - 1] = 2 * turn + sequence;
        run_plan(random.plan, step);
      }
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
