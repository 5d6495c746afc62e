#include "threads.h"

#include <pthread.h>

#include <atomic>

#include "buffer.h"

namespace qruntime {
namespace {

// Below this much work for each, starting and joining threads costs more than they save.
constexpr double kNanosecondsPerThread = 2500;

ThreadPool pool = {};

struct alignas(kLineBytes) Queue {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  Queue* queues;
  int threads;
  void (*run)(const void*, int64_t, int);
  const void* state;
};

void work(int64_t thread, int64_t, void* state) {
  const Job job = *static_cast<const Job*>(state);
  for (int i = 0; i < job.threads; ++i) {
    Queue& queue = job.queues[(thread + i) % job.threads];
    while (queue.next.load(std::memory_order_relaxed) < queue.end) {
      const int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
      if (task < queue.end) job.run(job.state, task, thread);
    }
  }
}

}  // namespace

void use_thread_pool(ThreadPool chosen) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { pool = {}; });
  pool = chosen;
}

int threads_for(double nanoseconds) {
  const double wanted = nanoseconds / kNanosecondsPerThread;
  uint32_t available = 1;
  if (wanted < 2 || !pool.count_threads || pool.count_threads(&available) != 0) return 1;
  return std::min<double>(wanted, available);
}

void run_tasks(int threads, int64_t tasks, void (*run)(const void*, int64_t, int), const void* state) {
  threads = std::min<int64_t>(threads, tasks);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(state, task, 0);
    return;
  }
  const Buffer<Queue> queues(threads);
  for (int i = 0; i < threads; ++i) new (&queues[i]) Queue{{tasks * i / threads}, tasks * (i + 1) / threads};
  Job job = {queues.get(), threads, run, state};
  // Any one worker finishes every queue, so a pool that fails only costs time.
  if (pool.parallel_for(0, threads, 1, work, &job) != 0) work(0, 1, &job);
}

}  // namespace qruntime
