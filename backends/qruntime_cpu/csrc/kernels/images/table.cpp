// The kernels for images, which are compiled for each instruction set as kernels/table.cpp is.
#include "kernels/images/blend.h"
#include "kernels/images/dense.h"
#include "kernels/images/gather.h"

#if defined(MATRIX_UNIT) && QRUNTIME_X86
#include "kernels/images/dense_amx.h"
#endif

namespace qruntime::ISA {

void convolve_block(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end) {
#if defined(MATRIX_UNIT) && QRUNTIME_X86
  if (conv.on_matrix_unit) return convolve_on_tiles(conv, gathered, column, end);
#endif
  (conv.in_float ? convolve_on_vectors<true> : convolve_on_vectors<false>)(conv, gathered, column, end);
}

extern const ImageKernels kImageKernels = {gather_block, convolve_block, blend_pixels, sum_columns};

}  // namespace qruntime::ISA
