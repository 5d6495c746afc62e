// The OpenMP runtime that torch has loaded, as a thread pool. It stands in for the C interface that torch 2.9 lacks.
#pragma once

#include "threads.h"

namespace qruntime {

// Functions of libraries that are already loaded. One of the first two may be null.
struct OpenMp {
  void (*gomp_parallel)(void (*run)(void*), void* state, unsigned threads, unsigned flags);  // GCC's
  void (*kmpc_fork_call)(const void* location, int32_t arguments, void (*run)(int32_t*, int32_t*, void*), ...);
  int (*thread_number)();  // omp_get_thread_num
  int (*thread_count)();   // at::get_num_threads, which also hands torch's setting to a thread that is new to it
};

ThreadPool pool_of(const OpenMp& runtime);

}  // namespace qruntime
