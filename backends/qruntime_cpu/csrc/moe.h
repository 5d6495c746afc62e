// A whole mixture-of-experts layer in one call.
#pragma once

#include "kernels.h"

namespace qruntime {

struct MoePlan {
  Plan gate_up;
  Plan down;  // Its input is fp32.
  Activation activation;
  DType bias_type, out_type;
};

struct MoeCall {
  const void* x;  // [tokens, H]
  int64_t tokens, top_k;
  Weight gate_up, down;
  const int64_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  const void *gate_up_bias, *down_bias;
  void* out;  // [tokens, H]
};

// Neither plan's input may have one scale for all rows.
void moe(const Kernels& kernels, const MoePlan& plan, const MoeCall& call);

}  // namespace qruntime
