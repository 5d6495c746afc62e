#include "executor/row_ops.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "quantize.h"

namespace qruntime {
namespace {

Values as_values(const float* floats) { return {reinterpret_cast<const uint8_t*>(floats), DType::kFloat32}; }

// Calls function(first, count, floats) for pieces of some values of any float type.
template <class Function>
void for_widened(const Kernels& kernels, Values values, int64_t count, Function function) {
  constexpr int64_t kPiece = 256;
  float wide[kPiece];
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t size = std::min(kPiece, count - first);
    kernels.widen(values.from(first).memory, values.type, wide, size);
    function(first, size, wide);
  }
}

// Each of the `count` factors multiplies a run of x.
void multiply_runs(const Kernels& kernels, const float* x, int64_t width, Values factors, int64_t count, float* out) {
  if (count == width) return kernels.scale_channels(x, factors, out, width);
  const int64_t run = width / count;
  for_widened(kernels, factors, count, [&](int64_t first, int64_t size, const float* wide) {
    for (int64_t i = 0; i < size; ++i) {
      kernels.add_scaled(nullptr, x + (first + i) * run, wide[i], out + (first + i) * run, run);
    }
  });
}

// The indices of the `best` greatest of `count` ranks, the greatest first. The earlier of two equal ones wins.
template <class Index>
void find_greatest(const float* ranks, int64_t count, int64_t best, Index* found) {
  for (int64_t index = 0; index < count; ++index) {
    int64_t place = std::min(index, best);
    for (; place > 0 && !(ranks[index] <= ranks[found[place - 1]]); --place) {
      if (place < best) found[place] = found[place - 1];
    }
    if (place < best) found[place] = index;
  }
}

void hide_worse_groups(float* ranks, int64_t experts, int64_t groups, int64_t top_groups) {
  const int64_t size = experts / groups;
  float sums[kMostExperts / 2];
  int32_t order[kMostExperts / 2];
  for (int64_t group = 0; group < groups; ++group) {
    const float* own = ranks + group * size;
    find_greatest(own, size, 2, order);
    sums[group] = own[order[0]] + own[order[1]];
  }
  find_greatest(sums, groups, groups, order);
  for (int64_t i = top_groups; i < groups; ++i) {
    std::fill_n(ranks + order[i] * size, size, -std::numeric_limits<float>::infinity());
  }
}

int64_t count_in(const Rows& rows, int64_t sequence) { return sequence < rows.batch() ? rows.count(sequence) : 0; }

// One of a sequence's rows, or zeros if it has none at that place.
void copy_row(const Step& step, const Ref& x, const Rows& rows, int64_t sequence, int64_t place, void* to,
              int64_t bytes) {
  if (place >= 0 && place < count_in(rows, sequence)) {
    std::memcpy(to, step.at(x, rows.starts[sequence] + place), bytes);
  } else {
    std::memset(to, 0, bytes);
  }
}

}  // namespace

void EmbeddingOp::run(const Row& row) const {
  const int64_t width = table.inputs();
  for (int64_t i = 0; i < ids.width; ++i) {
    int64_t id = row.at<int64_t>(ids)[i];
    if (id < 0 || id >= table.outputs()) row.step.bad_id = id, row.step.bad_table_rows = table.outputs(), id = 0;
    read_row(row.step.kernels, table.weight(), id, row.at(out) + i * width);
  }
  if (scale != 1) row.step.kernels.add_scaled(nullptr, row.at(out), scale, row.at(out), out.width);
}

void NormOp::run(const Row& row) const {
  Norm own = norm;
  const float* from = row.at(x);
  float* to = row.at(out);
  for (int64_t first = 0; first < x.width; first += norm.size) {
    if (!shares_weight) own.weight = norm.weight.from(first), own.bias = norm.bias.from(first);
    row.step.kernels.normalize(own, from + first, to + first);
  }
}

void AddOp::run(const Row& row) const {
  row.step.kernels.add_scaled(row.at(x), row.at(y), scale, row.at(out), x.width);
}

void MulOp::run(const Row& row) const {
  multiply_runs(row.step.kernels, row.at(x), x.width, as_values(row.at(y)), y.width, row.at(out));
}

void DotOp::run(const Row& row) const {
  const int64_t size = x.width / out.width;
  for (int64_t i = 0; i < out.width; ++i) {
    row.step.kernels.dot_rows(row.at(x) + i * size, row.at(y) + i * size, 1, size, row.at(out) + i);
  }
}

void AffineOp::run(const Row& row) const {
  const Kernels& kernels = row.step.kernels;
  float* to = row.at(out);
  if (weight) multiply_runs(kernels, row.at(x), x.width, weight, weights, to);
  if (!weight || scale != 1) kernels.add_scaled(nullptr, weight ? to : row.at(x), scale, to, x.width);
  for_widened(kernels, bias, bias ? x.width : 0, [&](int64_t first, int64_t size, const float* wide) {
    kernels.add_scaled(to + first, wide, 1, to + first, size);
  });
}

void ActivationOp::run(const Row& row) const {
  row.step.kernels.gate(function, row.at(x), row.at(up), row.at(out), x.width);
}

void ClampOp::run(const Row& row) const {
  std::transform(row.at(x), row.at(x) + x.width, row.at(out),
                 [&](float value) { return std::clamp(value, low, high); });
}

void TakeOp::run(const Row& row) const {
  float* to = row.at(out);
  for (const auto [of_y, first, count, step] : columns) {
    const float* from = row.at(of_y ? y : x) + first;
    if (step == 1) std::memcpy(to, from, count * sizeof(float));
    for (int64_t i = 0; step != 1 && i < count; ++i) to[i] = from[i * step];
    to += count;
  }
}

void GatherRowsOp::run(const Row& row) const {
  const Rows &given = row.step.rows[x_rows], &wanted = row.step.rows[out_rows];
  const int64_t sequence = wanted.sequences[row.index], count = count_in(given, sequence);
  const int64_t place = row.index - (from_end ? wanted.starts[sequence + 1] - count : wanted.starts[sequence]);
  for (int64_t i = 0; i < std::max<int64_t>(index.width, 1); ++i) {
    const int64_t taken = index ? row.at<int64_t>(index)[i] : std::min(std::max<int64_t>(place, 0), count - 1);
    copy_row(row.step, x, given, sequence, taken, row.at<uint8_t>(out) + i * bytes, bytes);
  }
}

void ConcatRowsOp::run(const Row& row) const {
  const Rows &first = row.step.rows[x_rows], &second = row.step.rows[y_rows], &joined = row.step.rows[out_rows];
  const int64_t sequence = joined.sequences[row.index], place = row.index - joined.starts[sequence];
  const int64_t count = count_in(first, sequence), bytes = out.width * sizeof(float);
  if (place < count) return copy_row(row.step, x, first, sequence, place, row.at(out), bytes);
  copy_row(row.step, y, second, sequence, place - count, row.at(out), bytes);
}

void RopeTableOp::run(const Row& row) const {
  const int64_t* position = row.at<int64_t>(positions);
  float *cosines = row.at(out), *sines = cosines + axes.size();
  row.step.kernels.widen(frequencies.memory, frequencies.type, cosines, axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const float angle = static_cast<float>(position[axes[i]]) * cosines[i];
    cosines[i] = std::cos(angle) * scale, sines[i] = std::sin(angle) * scale;
  }
}

void RopeOp::run(const Row& row) const {
  row.step.kernels.apply_rope(row.at(x), row.at(out), x.width / head_dim, head_dim, row.at(table), table.width / 2);
}

void RouteOp::run(const Row& row) const {
  const Kernels& kernels = row.step.kernels;
  const int64_t experts = logits.width, top_k = ids.width;
  const float *given = row.at(logits), greatest = *std::max_element(given, given + experts);
  int64_t* chosen = row.at<int64_t>(ids);
  float* weight = row.at(weights);
  // A softmax keeps the order of its logits, and its sum cancels when the weights are renormalized.
  const bool needs_all = !is_softmax || !renormalizes || epsilon || bias || top_groups < groups;
  float scores[kMostExperts], ranks[kMostExperts];
  if (!is_softmax) {
    kernels.gate(Activation::kSigmoid, given, nullptr, scores, experts);
  } else if (needs_all) {
    float total = 0;
    for (int64_t i = 0; i < experts; ++i) total += scores[i] = std::exp(given[i] - greatest);
    kernels.add_scaled(nullptr, scores, 1 / total, scores, experts);
  }
  if (bias) kernels.widen(bias.memory, bias.type, ranks, experts);
  if (needs_all) kernels.add_scaled(bias ? ranks : nullptr, scores, 1, ranks, experts);
  if (top_groups < groups) hide_worse_groups(ranks, experts, groups, top_groups);
  find_greatest(needs_all ? ranks : given, experts, top_k, chosen);

  float total = epsilon;
  for (int64_t i = 0; i < top_k; ++i) {
    total += weight[i] = needs_all ? scores[chosen[i]] : std::exp(given[chosen[i]] - greatest);
  }
  for (int64_t i = 0; i < top_k; ++i) {
    weight[i] = weight[i] / (renormalizes ? total : 1) * scale;
    if (expert_scales) weight[i] *= value_of(kernels, expert_scales, chosen[i]);
  }
}

}  // namespace qruntime
