// Runs tasks on a thread pool that belongs to someone else: torch's, or the standalone check's.
#pragma once

#include <cstdint>
#include <vector>

namespace qruntime {

// The signatures of torch_parallel_for and torch_get_num_threads, from torch's stable C interface.
// A pool with too few threads may skip any index but the first, since every thread helps with the others' tasks.
struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void*), void* state);
  int32_t (*count_threads)(uint32_t* count);
};

// Until this is called, and in a forked child, whose pool has lost its threads, everything runs on the caller.
// A `limit` above 0 keeps work off the rest of the pool's threads.
void use_thread_pool(ThreadPool pool, int limit = 0);

// How many threads are worth waking for work that would take one about `nanoseconds`.
int threads_for(double nanoseconds);

void run_tasks(int threads, int64_t tasks, void (*run)(const void* state, int64_t task, int thread), const void* state);

// Calls function(task, thread) for every task. Each thread takes its own stretch of tasks in order, so that it reads
// memory in one stream, and then helps the others. `function` must not throw.
template <class Function>
void parallel_for(int threads, int64_t tasks, const Function& function) {
  const auto run = [](const void* state, int64_t task, int thread) {
    (*static_cast<const Function*>(state))(task, thread);
  };
  run_tasks(threads, tasks, run, &function);
}

// One call of `parallel_for`, for benchmarks/scaling.py.
struct JobRecord {
  int threads;
  int64_t tasks;
  double estimate, nanoseconds;  // What `threads_for` was last told, and what the job then took.
};

// Gives the calling thread's jobs since its last call, and says whether to record those that follow.
std::vector<JobRecord> record_jobs(bool is_on);

// Memory that a job will stream through, one range after another.
struct MemoryRange {
  const void* memory;
  int64_t bytes;
};
constexpr int kMostRanges = 3;

// Has a team's members fetch the start of their shares of it, for as long as they have nothing else to do.
void read_ahead(const MemoryRange* ranges, int count);

void run_with_team(int threads, void (*run)(const void* state), const void* state);

// Calls function() while the pool's other threads stand by for its calls of `parallel_for`. Those then start sooner,
// and wait only for the threads that have joined them, so one that has lost its core holds nobody up.
template <class Function>
void with_team(int threads, const Function& function) {
  run_with_team(threads, [](const void* state) { (*static_cast<const Function*>(state))(); }, &function);
}

}  // namespace qruntime
