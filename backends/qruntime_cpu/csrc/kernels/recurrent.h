// The inner loops of the causal convolution, and of the recurrence behind the delta rule and Mamba-2.
#pragma once

#include "kernels/convert.h"
#include "kernels/sums.h"

namespace qruntime::ISA {

inline void convolve_row(const float* const* rows, const float* weights, int64_t taps, int64_t stride,
                         const float* bias, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats sum = bias ? load_some(bias + i, count - i) : Floats{};
    for (int64_t tap = 0; tap < taps; ++tap) {
      sum = fma(load_some(rows[tap] + i, count - i), load_some(weights + tap * stride + i, count - i), sum);
    }
    store_some(to + i, sum, count - i);
  }
}

constexpr int kStateVectors = kStateColumns / kLanes;

// `key @ S`. The rows take turns in several sums, which hides the latency of an addition.
template <int Chains>
struct RowSums {
  Floats sums[Chains][kStateVectors] = {};

  INLINE void add(int chain, const Floats* row, float factor) {
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) sums[chain][v] = fma(row[v], splat(factor), sums[chain][v]);
  }

  INLINE Floats total(int v) const {
    Floats sum = sums[0][v];
    UNROLL
    for (int chain = 1; chain < Chains; ++chain) sum += sums[chain][v];
    return sum;
  }

  // Calls function(row, chain).
  template <class Function>
  INLINE static void for_each_row(int64_t rows, Function function) {
    int64_t i = 0;
    for (; i + Chains <= rows; i += Chains) {
      UNROLL
      for (int chain = 0; chain < Chains; ++chain) function(i + chain, chain);
    }
    for (; Chains > 1 && i < rows; ++i) function(i, 0);
  }
};

INLINE Floats values_of(const RecurrentToken& token, int v, int64_t columns) {
  return v * kLanes < columns ? load_some(token.v + v * kLanes, columns - v * kLanes) : Floats{};
}

template <int Chains>
INLINE void write_output(const RecurrentToken& token, const RowSums<Chains>& y, int64_t columns) {
  UNROLL
  for (int v = 0; v < kStateVectors; ++v) {
    if (v * kLanes < columns) store_some(token.y + v * kLanes, y.total(v), columns - v * kLanes);
  }
}

// Without the delta rule, a row can take several tokens while it is in registers. This needs AVX-512's many.
constexpr int kTokensAtOnce = kStateVectors == 2 ? 4 : 1;

// In place, and with the same bits as one token at a time.
NOINLINE inline void recur_several(const RecurrentToken* tokens, int64_t key_dim, int64_t columns) {
  Floats u[kTokensAtOnce][kStateVectors], decays[kTokensAtOnce];
  const float *q[kTokensAtOnce], *k[kTokensAtOnce];
  RowSums<1> y[kTokensAtOnce];
  UNROLL
  for (int t = 0; t < kTokensAtOnce; ++t) {
    q[t] = tokens[t].q, k[t] = tokens[t].k, decays[t] = splat(tokens[t].decay);
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) u[t][v] = values_of(tokens[t], v, columns) * tokens[t].beta;
  }
  float* state = tokens->state;
  for (int64_t i = 0; i < key_dim; ++i, state += kStateColumns) {
    Floats row[kStateVectors];
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) row[v] = load<Floats>(state + v * kLanes);
    UNROLL
    for (int t = 0; t < kTokensAtOnce; ++t) {
      UNROLL
      for (int v = 0; v < kStateVectors; ++v) row[v] = fma(u[t][v], splat(k[t][i]), row[v] * decays[t]);
      y[t].add(0, row, q[t][i]);
    }
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) store(state + v * kLanes, row[v]);
  }
  UNROLL
  for (int t = 0; t < kTokensAtOnce; ++t) write_output(tokens[t], y[t], columns);
}

// One pass over the block for each token: it decays, takes the token, gives its output, and is read with the next key.
// Going token by token costs no more arithmetic than chunks would, and its bits do not depend on where a call ends.
template <bool Delta>
NOINLINE void recur_as(const float* state, const RecurrentToken* tokens, int64_t count, int64_t key_dim,
                       int64_t columns) {
  using Sums = RowSums<Delta && kStateVectors == 2 ? 2 : 1>;
  constexpr int64_t kAhead = kStreamBytesAhead * 4 / sizeof(float);
  Sums recalled;  // Before this token's decay.
  Sums::for_each_row(Delta ? key_dim : 0, [&](int64_t i, int chain) __attribute__((always_inline)) {
    const float* from = state + i * kStateColumns;
    prefetch_soon(from + kAhead), prefetch_soon(from + kAhead + kStateColumns / 2);
    Floats row[kStateVectors];
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) row[v] = load<Floats>(from + v * kLanes);
    recalled.add(chain, row, tokens->k[i]);
  });
  for (const RecurrentToken* token = tokens; token < tokens + count; state = token++->state) {
    if (!Delta && kTokensAtOnce > 1 && token + kTokensAtOnce <= tokens + count &&
        std::all_of(token, token + kTokensAtOnce, [&](const RecurrentToken& each) { return each.state == state; })) {
      recur_several(token, key_dim, columns);
      token += kTokensAtOnce - 1;
      continue;
    }
    const float *q = token->q, *k = token->k, *next_k = token + 1 < tokens + count ? token[1].k : k;
    const Floats decay = splat(token->decay);
    float* const next_state = token->state;
    Floats u[kStateVectors];
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      u[v] = values_of(*token, v, columns);
      u[v] = (Delta ? u[v] - recalled.total(v) * decay : u[v]) * token->beta;
    }
    Sums y;
    recalled = {};
    const auto pass = [&](auto streams) __attribute__((always_inline)) {
      Sums::for_each_row(key_dim, [&](int64_t i, int chain) __attribute__((always_inline)) {
        const float* from = state + i * kStateColumns;
        float* to = next_state + i * kStateColumns;
        if (streams) prefetch_soon(to + kAhead), prefetch_soon(to + kAhead + kStateColumns / 2);
        if (streams && !Delta) prefetch_soon(from + kAhead), prefetch_soon(from + kAhead + kStateColumns / 2);
        Floats row[kStateVectors];
        UNROLL
        for (int v = 0; v < kStateVectors; ++v)
          row[v] = fma(u[v], splat(k[i]), load<Floats>(from + v * kLanes) * decay);
        UNROLL
        for (int v = 0; v < kStateVectors; ++v) store(to + v * kLanes, row[v]);
        y.add(chain, row, q[i]);
        if (Delta) recalled.add(chain, row, next_k[i]);
      });
    };
    state != next_state ? pass(std::true_type{}) : pass(std::false_type{});
    write_output(*token, y, columns);
  }
}

inline void recur(const float* state, const RecurrentToken* tokens, int64_t count, int64_t key_dim, int64_t columns,
                  bool delta) {
  (delta ? recur_as<true> : recur_as<false>)(state, tokens, count, key_dim, columns);
}

}  // namespace qruntime::ISA
