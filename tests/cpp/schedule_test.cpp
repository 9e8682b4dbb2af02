#include <gtest/gtest.h>

#include "cpu/dispatch.h"
#include "cpu/plan.h"
#include "tests/cpp/support.h"

namespace int8::cpu::testing {
namespace {

TEST(Tasks, EachRunsOnce) {
  for (const int64_t tasks : {0, 1, 2, 7, 1000}) {
    std::vector<int> runs(tasks);
    for_each_task(real_threads(5), 5, tasks, [&](int64_t task, int64_t) { ++runs[task]; });
    EXPECT_EQ(runs, std::vector<int>(tasks, 1));
  }
}

// PyTorch gives one thread the whole range when it is called inside a parallel region.
TEST(Tasks, OneWorkerFinishesWhatTheOthersNeverStart) {
  const ThreadPool alone = {
      4, [](int64_t count, ThreadPool::Job job, void* context) { job(0, count, context); }};
  std::vector<int> runs(50);
  for_each_task(alone, 4, 50, [&](int64_t task, int64_t) { ++runs[task]; });
  EXPECT_EQ(runs, std::vector<int>(50, 1));
}

TEST(Plan, LargeLayersKeepManyCoresBusy) {
  for (const Backend* backend : supported_backends()) {
    for (const int64_t m : {1, 5, 33, 77, 4096}) {
      const Plan plan = plan_linear(*backend, {m, 4096, 4096}, 32);
      const int64_t batches = plan.slab_tokens / plan.batch_tokens;
      EXPECT_EQ(plan.workers, 32);
      EXPECT_GE(plan.row_tasks(4096) * batches, 4 * 32);
    }
  }
}

TEST(Plan, ASmallLayerWakesNoThread) {
  EXPECT_EQ(plan_linear(make_portable(), {1, 64, 256}, 32).workers, 1);
}

}  // namespace
}  // namespace int8::cpu::testing
