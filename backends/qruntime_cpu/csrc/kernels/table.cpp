// This is compiled for each instruction set. For AVX2, say, it defines `kernels_avx2`.
#include "kernels/attention.h"
#include "kernels/gmm_strip.h"
#include "kernels/input.h"
#include "kernels/kv_pages.h"
#include "kernels/recurrent.h"
#include "kernels/rotation.h"
#include "kernels/rows.h"
#include "kernels/search.h"
#include "kernels/strip.h"

#define DEFINE_KERNELS(name, matrix_run) extern const Kernels kernels_##name = ISA::table(#name, matrix_run)
#define DEFINE_KERNELS_OF(macro, matrix_run) DEFINE_KERNELS(macro, matrix_run)

namespace qruntime::ISA {

extern const ImageKernels kImageKernels;

constexpr Kernels table(const char* name, int64_t matrix_run) {
  return {name,
          kHasDot,
          kX86,
          kTileColumns,
          kChunkWords,
          matrix_run,
          QRUNTIME_BF16 && !matrix_run,
          widen,
          narrow,
          find_ranges,
          encode,
          dequantize_row,
          dequantize_panel,
          prepare_row,
          multiply_strip,
          multiply_gmm_strip,
          gate,
          add_scaled,
          normalize,
          scale_channels,
          rotate,
          dot_rows,
          inverse_root,
          gather_pixels,
          apply_rope,
          store_position,
          round_query,
          attend,
          merge_partial,
          finish_partial,
          convolve_row,
          recur,
          search_rows,
          &kImageKernels};
}

}  // namespace qruntime::ISA

namespace qruntime {
DEFINE_KERNELS_OF(ISA, 0);
#ifdef MATRIX_UNIT  // The same functions under a second name, whose plans use the unit.
DEFINE_KERNELS_OF(MATRIX_UNIT, ISA::MatrixTiles::kShortestRun);
#endif
}  // namespace qruntime
