// What all the checks share: threads, layouts and sizes.
#pragma once

#include <thread>

#include "layout.h"
#include "oracle.h"

namespace qruntime::check {

constexpr double kRounding = 0x1p-24;
constexpr double kActivationError = 0x1p-20;  // Relative to the argument.

inline uint32_t thread_count = 1;

// While a matrix unit is checked, cases lean towards what it takes: many int8 rows, in long runs. Their outputs are
// kept.
inline bool for_matrix_unit = false;
inline Bytes case_outputs;

inline int32_t run_on_new_threads(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*),
                                  void* state) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(run, i, i + 1, state);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

// The output of `write`, which must be the same on one thread and on three.
template <class Write>
Bytes output_of(int64_t count, DType type, Write write) {
  Bytes first(count * size_of(type), 0x55), second(first.size(), 0xaa);
  thread_count = 1;
  write(first.data());
  thread_count = 3;
  write(second.data());
  require(first == second, "the result depends on the threads, or is not written in full");
  if (for_matrix_unit) case_outputs.insert(case_outputs.end(), first.begin(), first.end());
  return first;
}

inline Tensor in_other_layout(Tensor& source) {
  Encoding e = source.e;
  e.in_panels = !e.in_panels;
  Tensor target(e);
  if (e.sharing != Sharing::kRow) target.scale = source.scale, target.offset = source.offset;
  target.global_scale = source.global_scale;
  change_layout(source.weight(), target.writable());
  return target;
}

inline Tensor as_kernels_take_it(Tensor canonical) {
  return canonical.e.element.bits < 8 || (canonical.e.element.kind != Kind::kFloat && draw(0, 2))
             ? in_other_layout(canonical)
             : canonical;
}

// Around the edges of vectors, blocks, tiles and chunks.
inline int64_t any_width() { return pick<int64_t>({1, 16, 64, draw(1, 40), draw(1, 150)}); }
inline int64_t any_depth() {
  return pick<int64_t>({draw(1, 40), 128, 32 * draw(1, 10), draw(1, 300), draw(500, 1100), 256 * draw(1, 3)});
}

}  // namespace qruntime::check
