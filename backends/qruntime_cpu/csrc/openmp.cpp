#include "openmp.h"

namespace qruntime {
namespace {

OpenMp openmp = {};

struct Region {
  int64_t begin, end;
  void (*run)(int64_t, int64_t, void*);
  void* state;
};

void take_part(void* shared) {
  const Region& region = *static_cast<const Region*>(shared);
  const int64_t index = region.begin + openmp.thread_number();
  if (index < region.end) region.run(index, index + 1, region.state);
}

// Like torch, this wakes every thread: asking for fewer makes GCC's runtime end the others.
int32_t run_region(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*), void* state) {
  // The `ident_t` of LLVM's and Intel's runtimes. Its flag 2 says that the caller uses their C interface.
  static constexpr struct {
    int32_t fields[4];
    const char* source;
  } kLocation = {{0, 2, 0, 0}, ";unknown;unknown;0;0;;"};
  Region region = {begin, end, run, state};
  if (openmp.gomp_parallel) {
    openmp.gomp_parallel(take_part, &region, 0, 0);
  } else {
    openmp.kmpc_fork_call(&kLocation, 1, [](int32_t*, int32_t*, void* shared) { take_part(shared); }, &region);
  }
  return 0;
}

int32_t count_threads(uint32_t* count) {
  *count = openmp.thread_count();
  return 0;
}

}  // namespace

ThreadPool pool_of(const OpenMp& runtime) {
  openmp = runtime;
  return {run_region, count_threads};
}

}  // namespace qruntime
