// Shares out a `DenseConv` among the threads.
#pragma once

#include "image_kernels.h"

namespace qruntime {

// It decides how the input is gathered, and so sets the fields from `row_bytes` to `pitch` itself.
void dense_conv(const Kernels& kernels, DenseConv conv);

}  // namespace qruntime
