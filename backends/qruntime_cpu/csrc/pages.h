// Huge pages take fewer faults to fill, and fewer address translations to stream through.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "encoding.h"

namespace qruntime {

// Call it before the memory is first written. It asks only for pages that lie wholly inside, so none is wasted.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPageBytes = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(memory);
  const int64_t first = round_up(start, kPageBytes), end = (start + bytes) / kPageBytes * kPageBytes;
  if (bytes >= 2 * kPageBytes) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace qruntime
