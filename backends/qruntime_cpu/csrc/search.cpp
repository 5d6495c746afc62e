#include "search.h"

#include "buffer.h"
#include "quantize.h"
#include "threads.h"

namespace qruntime {

void search_ranges(const Kernels& kernels, const Search& search, const void* x, DType type, const WritableWeight& to) {
  const Encoding& e = *to.encoding;
  const int64_t tasks = ceil_div(e.rows, kSearchRows);
  const int threads = std::min<int64_t>(tasks, threads_for(2.0 * e.rows * e.columns));
  const ThreadBuffers<float> rows(threads, kSearchRows * e.columns), scratch(threads, kSearchRows * e.group);
  const ThreadBuffers<float> grids(threads, 2 * kSearchRows * e.groups);
  parallel_for(threads, tasks, [&](int64_t task, int thread) {
    const int64_t first = task * kSearchRows, count = std::min(kSearchRows, e.rows - first);
    const uint8_t* source = static_cast<const uint8_t*>(x) + first * e.columns * size_of(type);
    kernels.widen(source, type, rows[thread], count * e.columns);
    std::fill(rows[thread] + count * e.columns, rows[thread] + kSearchRows * e.columns, 0.0f);

    float *steps = grids[thread], *offsets = steps + kSearchRows * e.groups;
    kernels.search_rows(search, rows[thread], scratch[thread], steps, offsets);
    kernels.narrow(steps, to.scale + first * e.groups * size_of(e.scale), e.scale, count * e.groups);
    if (to.offset)
      kernels.narrow(offsets, to.offset + first * e.groups * size_of(e.offset), e.offset, count * e.groups);
  });
  encode(kernels, x, type, to);
}

}  // namespace qruntime
