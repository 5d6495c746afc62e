#include "threads.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

#include "buffer.h"

namespace qruntime {
namespace {

// Below this much work for each, starting and joining threads costs more than they save.
constexpr double kNanosecondsPerThread = 2500, kNanosecondsPerMember = 1000;

ThreadPool pool = {};
uint32_t most_threads = 1;

struct alignas(kLineBytes) Queue {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  Queue* queues;
  int threads;
  void (*run)(const void*, int64_t, int);
  const void* state;

  void deal(int64_t tasks) const {
    for (int i = 0; i < threads; ++i) new (&queues[i]) Queue{{tasks * i / threads}, tasks * (i + 1) / threads};
  }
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

// After a few microseconds this offers its core, since the thread that it waits for may need it.
template <class Condition>
void spin_until(Condition holds) {
  constexpr int kSpins = 512;
  for (int turn = 0; !holds(); turn += turn < kSpins) {
    if (turn == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// A leader hands out one job after another, and members join those that are still open when they look.
class Team {
 public:
  explicit Team(int size) : size_(size), queues_(size) {}

  int size() const { return size_; }

  void lead(Job job, int64_t tasks) {
    job.queues = queues_.get();
    job.deal(tasks);
    job_ = job;
    state_.fetch_add(kNextJob + kOpen, std::memory_order_release);
    work(0, 1, &job);
    if (state_.fetch_sub(kOpen, std::memory_order_acq_rel) & kMembers) {
      spin_until([&] { return !(state_.load(std::memory_order_acquire) & kMembers); });
    }
  }

  void serve(int thread) {
    for (uint64_t state = 0, done = 0, read = 0;;) {
      const auto is_called = [&] {
        state = state_.load(std::memory_order_relaxed);
        return state & kDismissed || (state & kOpen && state / kNextJob != done);
      };
      spin_until([&] { return is_called() || hints_.load(std::memory_order_acquire) != read; });
      if (state & kDismissed) return;
      if (!is_called()) {
        read = hints_.load(std::memory_order_acquire);
        fetch_share(thread, is_called);
        continue;
      }
      state = state_.fetch_add(1, std::memory_order_acquire);
      if (state & kOpen && thread < job_.threads) work(thread, thread + 1, &job_);
      done = state / kNextJob;
      state_.fetch_sub(1, std::memory_order_release);
    }
  }

  void hint(const MemoryRange* ranges, int count) {
    for (int i = 0; i < kMostRanges; ++i) {
      ahead_[i].memory.store(i < count ? ranges[i].memory : nullptr, std::memory_order_relaxed);
      ahead_[i].bytes.store(i < count ? ranges[i].bytes : 0, std::memory_order_relaxed);
    }
    hints_.store(hints_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  void dismiss() { state_.fetch_or(kDismissed, std::memory_order_relaxed); }

 private:
  // A hint may be replaced while it is read, which at worst prefetches in vain.
  template <class Condition>
  void fetch_share(int thread, Condition is_called) const {
    constexpr int64_t kMostBytes = 256 << 10, kTurnBytes = 16 * kLineBytes;
    int64_t total = 0;
    for (const auto& range : ahead_) total += range.bytes.load(std::memory_order_relaxed);
    int64_t skipped = total * thread / size_, left = std::min(total / size_, kMostBytes);
    for (const auto& range : ahead_) {
      const char* memory = static_cast<const char*>(range.memory.load(std::memory_order_relaxed));
      const int64_t bytes = range.bytes.load(std::memory_order_relaxed);
      for (; skipped < bytes && left > 0 && !is_called(); skipped += kTurnBytes, left -= kTurnBytes) {
        for (int64_t i = 0; i < kTurnBytes; i += kLineBytes) __builtin_prefetch(memory + skipped + i, 0, 2);
      }
      if (skipped < bytes) return;
      skipped -= bytes;
    }
  }

  // From the lowest bit: how many members are inside the job, two flags, and the job's number.
  static constexpr uint64_t kMembers = 0xffff, kOpen = 1 << 16, kDismissed = 1 << 17, kNextJob = 1 << 18;

  const int size_;
  const Buffer<Queue> queues_;
  alignas(kLineBytes) std::atomic<uint64_t> state_{0};
  Job job_ = {};
  alignas(kLineBytes) std::atomic<uint64_t> hints_{0};
  struct {
    std::atomic<const void*> memory{nullptr};
    std::atomic<int64_t> bytes{0};
  } ahead_[kMostRanges];
};

thread_local Team* led_team = nullptr;

struct JobLog {
  std::vector<JobRecord> jobs;
  double estimate = 0;
};
thread_local JobLog* job_log = nullptr;

void run_job(int threads, int64_t tasks, void (*run)(const void*, int64_t, int), const void* state) {
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(state, task, 0);
    return;
  }
  if (Team* team = led_team) return team->lead({nullptr, threads, run, state}, tasks);
  const Buffer<Queue> queues(threads);
  Job job = {queues.get(), threads, run, state};
  job.deal(tasks);
  // Any one worker finishes every queue, so a pool that fails only costs time.
  if (pool.parallel_for(0, threads, 1, work, &job) != 0) work(0, 1, &job);
}

}  // namespace

void use_thread_pool(ThreadPool chosen, int limit) {
#ifndef _WIN32
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { pool = {}; });
#endif
  pool = chosen;
  most_threads = limit > 0 ? limit : UINT32_MAX;
}

int threads_for(double nanoseconds) {
  if (job_log) job_log->estimate = nanoseconds;
  if (const Team* team = led_team) return std::clamp<double>(nanoseconds / kNanosecondsPerMember, 1, team->size());
  const double wanted = nanoseconds / kNanosecondsPerThread;
  uint32_t available = 1;
  if (wanted < 2 || !pool.count_threads || pool.count_threads(&available) != 0) return 1;
  return std::min<double>(wanted, std::min(available, most_threads));
}

void run_tasks(int threads, int64_t tasks, void (*run)(const void*, int64_t, int), const void* state) {
  threads = std::min<int64_t>(threads, tasks);
  if (!job_log) return run_job(threads, tasks, run, state);
  const double estimate = job_log->estimate;
  const auto start = std::chrono::steady_clock::now();
  run_job(threads, tasks, run, state);
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  job_log->jobs.push_back({threads, tasks, estimate, time.count()});
}

std::vector<JobRecord> record_jobs(bool is_on) {
  const std::unique_ptr<JobLog> log(std::exchange(job_log, is_on ? new JobLog : nullptr));
  return log ? log->jobs : std::vector<JobRecord>{};
}

void read_ahead(const MemoryRange* ranges, int count) {
  if (Team* team = led_team) team->hint(ranges, count);
}

void run_with_team(int threads, void (*run)(const void*), const void* state) {
  struct Session {
    Team team;
    void (*run)(const void*);
    const void* state;
    std::exception_ptr error;
    bool has_run;
  } session = {Team(threads), run, state, nullptr, false};

  // Pools give the first stretch to the calling thread, and start no other before it.
  const auto take_part = [](int64_t thread, int64_t, void* shared) {
    Session& s = *static_cast<Session*>(shared);
    if (thread) return s.team.serve(thread);
    Team* const outer = std::exchange(led_team, &s.team);
    try {
      s.run(s.state);
    } catch (...) {
      s.error = std::current_exception();
    }
    led_team = outer;
    s.has_run = true;
    s.team.dismiss();
  };
  if (threads > 1) pool.parallel_for(0, threads, 1, take_part, &session);
  if (!session.has_run) take_part(0, 1, &session);
  if (session.error) std::rethrow_exception(session.error);
}

}  // namespace qruntime
