// The one source file that is compiled for each instruction set. For AVX2, say, it defines `kernels_avx2`.
#include "kernels/attention.h"
#include "kernels/gmm_strip.h"
#include "kernels/input.h"
#include "kernels/rotation.h"
#include "kernels/rows.h"
#include "kernels/strip.h"

#define DEFINE_KERNELS(isa) extern const Kernels kernels_##isa = isa::table(#isa)
#define DEFINE_KERNELS_OF(macro) DEFINE_KERNELS(macro)

namespace qruntime::ISA {

constexpr Kernels table(const char* name) {
  return {
      name,          kHasDot,    kX86,           kTileColumns,     kChunkWords,    widen,          narrow,
      find_ranges,   encode,     dequantize_row, dequantize_panel, prepare_row,    multiply_strip, multiply_gmm_strip,
      gate,          add_scaled, scale_and_cap,  normalize,        scale_channels, rotate,         inverse_root,
      gather_pixels, turn_heads, store_position, attend,           merge_spans};
}

}  // namespace qruntime::ISA

namespace qruntime {
DEFINE_KERNELS_OF(ISA);
}
