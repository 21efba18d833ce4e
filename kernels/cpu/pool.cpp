#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace firewing {
namespace {

// Kernels of one token follow each other within microseconds, and waking a sleeper takes far longer.
// Past this much idleness the model is waiting for the disk, and the core is better left to the readers.
constexpr auto kSpinTime = std::chrono::microseconds(150);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Tasks are claimed one at a time, so the caller never waits for a worker that has not woken up yet.
// Each thread takes them from a stretch of its own while that lasts: neighbouring tasks read neighbouring memory,
// and what one has prefetched is of use to the next.
class Pool {
 public:
  void resize(int count) {
    std::lock_guard running(running_);
    {
      std::lock_guard lock(sleep_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    stretches_ = std::vector<Stretch>(count);
    for (int i = 1; i < count; ++i) workers_.emplace_back([this, i] { work(i); });
  }

  void run(Index count, void (*task)(const void*, Index), const void* context) {
    std::lock_guard running(running_);
    task_ = task, context_ = context;
    const Index threads = stretches_.size();
    for (Index i = 0; i < threads; ++i) stretches_[i].next = count * i / threads, stretches_[i].end = count * (i + 1) / threads;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      { std::lock_guard lock(sleep_); }
      wake_.notify_all();
    }
    drain(0);
    for (int spins = 0; unfinished_ > 0; ++spins) spins < 2000 ? relax() : std::this_thread::yield();
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<Index> next;
    Index end;
  };

  // For a thread that holds a claim, so some stretch has a task left.
  Index take(size_t thread) {
    for (;; thread = (thread + 1) % stretches_.size())
      if (const Index task = stretches_[thread].next++; task < stretches_[thread].end) return task;
  }

  void drain(size_t thread) {
    for (Index left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(context_, take(thread));  // a claim keeps run() from returning, so all of these are still current
      --unfinished_;
      left = unclaimed_;
    }
  }

  void work(size_t thread) {
    while (!stopping_) {
      drain(thread);
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) relax();
      if (unclaimed_ > 0) continue;
      std::unique_lock lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0 || stopping_; });
      --sleepers_;
    }
  }

  std::vector<std::thread> workers_;
  std::mutex running_, sleep_;
  std::condition_variable wake_;
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  std::vector<Stretch> stretches_ = std::vector<Stretch>(1);
  alignas(64) std::atomic<Index> unclaimed_{0};
  alignas(64) std::atomic<Index> unfinished_{0};
};

std::atomic<int> threads_wanted{1};

// Never destroyed: another thread may still be inside a kernel while the process exits.
Pool& pool() {
  static Pool* instance = new Pool;
  return *instance;
}

}  // namespace

void set_thread_count(int count) { pool().resize(count), threads_wanted = count; }

int thread_count() { return threads_wanted; }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  if (count == 1) task(context, 0);
  if (count > 1) pool().run(count, task, context);
}

float* scratch(Scratch purpose, Index floats) {
  struct alignas(64) Line { float values[16]; };
  thread_local std::vector<Line> areas[size_t(Scratch::count)];
  auto& area = areas[size_t(purpose)];
  if (const size_t lines = floats / 16 + 1; area.size() < lines) area = std::vector<Line>(lines);
  return area.data()->values;
}

}  // namespace firewing
