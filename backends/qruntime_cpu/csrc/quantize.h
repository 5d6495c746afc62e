// Whole tensors to codes and back, bit for bit as the reference backend does it.
#pragma once

#include "kernels.h"

namespace qruntime {

// `to` is canonical. With `static_scale`, its scales are given, and are only read.
void quantize(const Kernels& kernels, const void* x, DType type, const WritableWeight& to, bool static_scale);

// The nearest codes, for the scales and offsets that `to` already holds.
void encode(const Kernels& kernels, const void* x, DType type, const WritableWeight& to);

// Rows from `first` on in `matrix`, where a panel begins. A count of more than one matrix's rows takes whole matrices.
struct RowRange {
  int64_t matrix, first, count;
};

void dequantize(const Kernels& kernels, const Weight& weight, RowRange range, void* out, DType type);

// One row of a matrix in the layout that the kernels take. It uses no threads and no memory, so a task may call it.
void read_row(const Kernels& kernels, const Weight& matrix, int64_t row, float* to);

}  // namespace qruntime
