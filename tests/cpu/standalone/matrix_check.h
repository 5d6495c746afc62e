// The check of AMX and i8mm: on the other checks' cases, they give the bits of the dot products that they replace.
#pragma once

#include <atomic>
#include <utility>

#include "harness.h"
#include "image_kernels.h"

#if QRUNTIME_EMULATED
#include "emulated/amx_model.h"
#endif

namespace qruntime::check {

inline const Kernels* watched_kernels;
inline std::atomic<int64_t> matrix_strips;

inline void multiply_watched_strip(const Strip& strip) {
  const int64_t rows = strip.rows * (strip.plan->digit_rows ? kDigits : 1);
  const bool is_for_unit = strip.plan->on_matrix_unit && !strip.direct && rows >= kFewestMatrixRows;
  matrix_strips += is_for_unit;
#if QRUNTIME_EMULATED
  namespace amx = emulated::amx;
  const amx::Shapes left_by_another_library = {1, 0, {}, {8, 16}, {3, 2}};
  amx::configure(&left_by_another_library);
  const int64_t before = amx::products;
  watched_kernels->multiply_strip(strip);
  amx::require(is_for_unit == (amx::products > before), "a strip went to the wrong unit");
  amx::require(!std::memcmp(&amx::state.shapes, &left_by_another_library, sizeof(amx::Shapes)),
               "the other library's shapes were not put back");
#else
  watched_kernels->multiply_strip(strip);
#endif
}

inline void multiply_with_dots(const Strip& strip) {
  Plan plan = *strip.plan;
  plan.on_matrix_unit = false;
  Strip copy = strip;
  copy.plan = &plan;
  watched_kernels->multiply_strip(copy);
}

inline void convolve_with_dots(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end) {
  DenseConv copy = conv;
  copy.on_matrix_unit = false;
  watched_kernels->images->convolve_block(copy, gathered, column, end);
}

inline void convolve_watched_block(const DenseConv& conv, const GatheredBlock& gathered, int64_t column, int64_t end) {
  matrix_strips += conv.on_matrix_unit;
  watched_kernels->images->convolve_block(conv, gathered, column, end);
}

// Says whether the case had any use for the unit.
inline bool check_on_matrix_unit(const Kernels& kernels, void (*check)(const Kernels&)) {
  Kernels watched = kernels, with_dots = kernels;
  watched_kernels = &kernels, watched.multiply_strip = multiply_watched_strip;
  with_dots.multiply_strip = multiply_with_dots;
  ImageKernels watched_images = *kernels.images, images_with_dots = *kernels.images;
  watched.images = &watched_images, watched_images.convolve_block = convolve_watched_block;
  with_dots.images = &images_with_dots, images_with_dots.convolve_block = convolve_with_dots;
  const std::mt19937 start = generator;
  matrix_strips = 0, case_outputs.clear();
  check(watched);
  if (!matrix_strips) return false;
  const Bytes found = std::exchange(case_outputs, {});
  generator = start;
  check(with_dots);
  require(found == case_outputs, "the bits differ from those of the dot products");
  return true;
}

}  // namespace qruntime::check
