// Shares tasks among the threads of a pool that the caller owns.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/problems.h"

namespace int8::cpu {

struct ThreadPool {
  using Job = void (*)(int64_t begin, int64_t end, void* context);

  int64_t threads = 1;
  // Covers [0, count) with calls of `job`, at once or in turn, and returns when all have ended.
  void (*run)(int64_t count, Job job, void* context) = nullptr;

  // How many threads `work` pays for, if each needs `grain` of it to repay being woken.
  [[nodiscard]] int64_t workers_for(int64_t work, int64_t grain) const {
    return greater(1, lesser(threads, work / grain));
  }
};

// A ThreadPool::run that needs no pool.
void run_on_new_threads(int64_t count, ThreadPool::Job job, void* context);

// Calls body(task, worker) once for each task. The body must not throw.
//
// Each worker starts on a run of consecutive tasks, so that its reads stay sequential, and then
// takes over what is left of the others' runs. A slow or busy core thus holds up one task at most.
template <class F>
void for_each_task(const ThreadPool& pool, int64_t workers, int64_t tasks, const F& body) {
  workers = lesser(workers, tasks);
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs(workers);
  for (int64_t i = 0; i < workers; ++i) {
    runs[i].next.store(tasks * i / workers, std::memory_order_relaxed);
    runs[i].end = tasks * (i + 1) / workers;
  }
  auto work = [&](int64_t worker) {
    for (int64_t i = 0; i < workers; ++i) {
      Run& run = runs[(worker + i) % workers];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
        if (task < run.end) body(task, worker);
      }
    }
  };
  const auto job = [](int64_t begin, int64_t /*end*/, void* context) {
    (*static_cast<decltype(work)*>(context))(begin);
  };
  pool.run(workers, job, &work);
}

}  // namespace int8::cpu
