// The stages with a recurrent state. Each reads a sequence's state from one slot and writes it to others, so a step
// that ends early has spoiled nothing.
#include <cmath>
#include <cstring>

#include "executor/executor.h"

namespace qruntime {
namespace {

float* checked_slots(const Step& step, int64_t state) {
  const Rows& tokens = step.tokens();
  require_of_batch(static_cast<int64_t>(step.sources.size()) == tokens.batch());
  require_of_batch(static_cast<int64_t>(step.targets.size()) == tokens.total());
  for (const auto* slots : {&step.sources, &step.targets}) {
    for (const int64_t slot : *slots) require_of_batch(slot >= 0 && slot < step.states[state].capacity);
  }
  return reinterpret_cast<float*>(step.states[state].memory);
}

// Sets a thread to take numbers below fp32's normal range as zero. A state decays into that range wherever nothing
// feeds it, and x86 processors are up to a hundred times slower there.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

}  // namespace

void CausalConvStage::run(const Step& step, const Prologue& prologue) const {
  constexpr int64_t kChannels = 512, kRows = 64;  // Of a task.
  const Kernels& kernels = step.kernels;
  const Rows& tokens = step.tokens();
  float* slots = checked_slots(step, state);
  prologue.run(step);

  const int64_t blocks = ceil_div(x.width, kChannels), tasks = blocks * ceil_div(tokens.total(), kRows);
  const int threads = threads_for((tokens.total() * 0.6 + 0.5 * taps) * x.width);
  const ThreadBuffers<float> scratch(threads, (2 * taps + 1) * kChannels);
  const ThreadBuffers<const float*> pointers(threads, taps);
  parallel_for(threads, tasks, [&](int64_t task, int thread) {
    const int64_t channel = task % blocks * kChannels, count = std::min(kChannels, x.width - channel);
    float *by_tap = scratch[thread], *by_channel = by_tap + taps * kChannels, *biases = by_channel + taps * kChannels;
    kernels.widen(weight.from(channel * taps).memory, weight.type, by_channel, count * taps);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t i = 0; i < count; ++i) by_tap[tap * kChannels + i] = by_channel[i * taps + tap];
    }
    if (bias) kernels.widen(bias.from(channel).memory, bias.type, biases, count);

    for (int64_t row = task / blocks * kRows, end = std::min(row + kRows, tokens.total()); row < end; ++row) {
      const int64_t sequence = tokens.sequences[row], first = tokens.starts[sequence];
      const auto in_slot = [&](int64_t slot, int64_t i) { return slots + (slot * length + i) * x.width + channel; };
      const auto input = [&](int64_t at) {
        return at >= first ? step.at(x, at) + channel : in_slot(step.sources[sequence], length - first + at);
      };
      for (int64_t tap = 0; tap < taps; ++tap) pointers[thread][tap] = input(row - (taps - 1 - tap) * dilation);
      float* to = step.at(out, row) + channel;
      kernels.convolve_row(pointers[thread], by_tap, taps, kChannels, bias ? biases : nullptr, to, count);
      if (function != Activation::kNone) kernels.gate(function, to, nullptr, to, count);
      for (int64_t i = 0; step.targets[row] && i < length; ++i) {
        std::memcpy(in_slot(step.targets[row], i), input(row - length + 1 + i), count * sizeof(float));
      }
    }
  });
}

void RecurrenceStage::run(const Step& step, const Prologue& prologue) const {
  constexpr int64_t kTokens = 32;  // Their inputs stay in the cache while each block of a head takes them.
  const Rows& tokens = step.tokens();
  float* slots = checked_slots(step, state);
  prologue.run(step);

  const int64_t heads = dt.width, value_dim = v.width / heads, heads_per_key = heads * key_dim / k.width;
  const int64_t blocks = ceil_div(value_dim, kStateColumns), block_size = key_dim * kStateColumns;
  const int threads = threads_for(0.1 * (tokens.total() + 3 * tokens.batch()) * v.width * key_dim);
  // A task is a head, unless that would leave threads idle.
  const int64_t parts = tokens.batch() * heads < 2 * threads ? blocks : 1, own_blocks = blocks / parts;
  const ThreadBuffers<float> scratch(threads, own_blocks * block_size);
  parallel_for(threads, tokens.batch() * heads * parts, [&](int64_t task, int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int64_t head = task / parts % heads, sequence = task / parts / heads, end = tokens.starts[sequence + 1];
    const int64_t key = head / heads_per_key * key_dim;
    const float rate = -std::exp(value_of(step.kernels, log_rate, head));
    RecurrentToken chunk[kTokens];
    for (int64_t first = tokens.starts[sequence]; first < end; first += kTokens) {
      const int64_t count = std::min(kTokens, end - first);
      for (int64_t i = 0, row = first; i < count; ++i, ++row) {
        const float decay = std::exp(rate * step.at(dt, row)[head]);
        chunk[i] = {step.at(q, row) + key, step.at(k, row) + key, nullptr, decay, step.at(beta, row)[head], {}, {}};
      }
      for (int64_t own = 0; own < own_blocks; ++own) {
        const int64_t block = task % parts + own, column = head * value_dim + block * kStateColumns;
        const auto in_slot = [&](int64_t slot) {
          return slots + ((slot * heads + head) * blocks + block) * block_size;
        };
        const auto after = [&](int64_t row) {
          return step.targets[row] ? in_slot(step.targets[row]) : scratch[thread] + own * block_size;
        };
        for (int64_t i = 0, row = first; i < count; ++i, ++row) {
          chunk[i].v = step.at(v, row) + column, chunk[i].y = step.at(out, row) + column, chunk[i].state = after(row);
        }
        step.kernels.recur(first == tokens.starts[sequence] ? in_slot(step.sources[sequence]) : after(first - 1), chunk,
                           count, key_dim, std::min(kStateColumns, value_dim - block * kStateColumns), delta);
      }
    }
  });
}

}  // namespace qruntime
