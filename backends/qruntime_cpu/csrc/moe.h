// A whole mixture-of-experts layer in one call.
#pragma once

#include "projection.h"

namespace qruntime {

// Numbered as in describe.py.
enum class Gating {
  kNone,    // activation(y)
  kHalves,  // activation(gate) * up, with the gate first.
  kPairs,   // gpt-oss's: gate and up alternate, both are clamped, and one is added to up.
};

struct Gate {
  Activation activation;
  Gating gating;
  float limit;

  // Gives `width` values, in y or in `scratch`. It may overwrite y.
  const float* apply(const Kernels& kernels, float* y, int64_t width, float* scratch) const;
};

struct MoeCall {
  const void* x;  // [tokens, H]
  int64_t tokens, top_k;
  const int64_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  void* out;             // [tokens, H]
  DType out_type;
  int64_t x_stride = 0;  // In bytes, if x is not dense.
};

// `down` takes fp32. A scale that spans rows spans those of one pass.
void moe(const Kernels& kernels, const Projection& gate_up, const Gate& gate, const Projection& down,
         const MoeCall& call);

}  // namespace qruntime
