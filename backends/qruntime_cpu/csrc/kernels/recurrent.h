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

// One pass over the block for each token: it decays, takes the token, gives its output, and is read with the next key.
// Going token by token costs no more arithmetic than chunks would, and its bits do not depend on where a call ends.
template <bool Delta>
NOINLINE void recur_as(const float* state, const RecurrentToken* tokens, int64_t count, int64_t key_dim,
                       int64_t columns) {
  constexpr int64_t kAhead = kStreamBytesAhead * 4 / sizeof(float);
  Floats recalled[kStateVectors] = {};  // k @ S, before this token's decay.
  for (int64_t i = 0; Delta && i < key_dim; ++i) {
    const float* row = state + i * kStateColumns;
    prefetch_far(row + kAhead), prefetch_far(row + kAhead + kStateColumns / 2);
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      recalled[v] = fma(load<Floats>(row + v * kLanes), splat(tokens->k[i]), recalled[v]);
    }
  }
  for (const RecurrentToken* token = tokens; token < tokens + count; state = token++->state) {
    const float *q = token->q, *k = token->k, *next_k = token + 1 < tokens + count ? token[1].k : k;
    const Floats decay = splat(token->decay);
    const bool streams = state != token->state;
    float* to = token->state;
    Floats u[kStateVectors], y[kStateVectors] = {};
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      u[v] = v * kLanes < columns ? load_some(token->v + v * kLanes, columns - v * kLanes) : Floats{};
      u[v] = (Delta ? u[v] - recalled[v] * decay : u[v]) * token->beta;
      recalled[v] = Floats{};
    }
    for (int64_t i = 0; i < key_dim; ++i, state += kStateColumns, to += kStateColumns) {
      if (streams) {
        prefetch_far(to + kAhead), prefetch_far(to + kAhead + kStateColumns / 2);
        if (!Delta) prefetch_far(state + kAhead), prefetch_far(state + kAhead + kStateColumns / 2);
      }
      Floats row[kStateVectors];
      UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        row[v] = fma(u[v], splat(k[i]), load<Floats>(state + v * kLanes) * decay);
      }
      UNROLL
      for (int v = 0; v < kStateVectors; ++v) store(to + v * kLanes, row[v]), y[v] = fma(row[v], splat(q[i]), y[v]);
      UNROLL
      for (int v = 0; Delta && v < kStateVectors; ++v) recalled[v] = fma(row[v], splat(next_k[i]), recalled[v]);
    }
    UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      if (v * kLanes < columns) store_some(token->y + v * kLanes, y[v], columns - v * kLanes);
    }
  }
}

inline void recur(const float* state, const RecurrentToken* tokens, int64_t count, int64_t key_dim, int64_t columns,
                  bool delta) {
  (delta ? recur_as<true> : recur_as<false>)(state, tokens, count, key_dim, columns);
}

}  // namespace qruntime::ISA
