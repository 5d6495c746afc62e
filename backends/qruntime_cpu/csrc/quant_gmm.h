// act((x @ weight + bias) * scale * token_scale) on int8 values, by groups of rows.
#pragma once

#include "matmul.h"

namespace qruntime {

struct GmmCall {
  const int8_t* x;       // [rows, depth]
  const int8_t* weight;  // [matrices, depth, width]
  int64_t rows, depth, width;
  const float* scale;        // [matrices, width]
  const float* token_scale;  // [rows], or null.
  const int32_t* bias;       // [matrices, width], or null.
  Activation activation;
  void* out;  // [rows, width]
  DType out_type;
};

// Rows past the last group are zero.
void quant_gmm(const Kernels& kernels, const GmmCall& call, const std::vector<RowGroup>& groups);

}  // namespace qruntime
