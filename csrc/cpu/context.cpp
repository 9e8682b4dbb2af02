#include "csrc/cpu/context.h"

#include <torch/csrc/stable/ops.h>

#ifdef __linux__
#include <pthread.h>
#endif

#include "cpu/dispatch.h"

namespace int8 {
namespace {

// GNU OpenMP waits for ever, in the child of a fork, for threads that only the parent has.
bool was_forked = false;
#ifdef __linux__
[[maybe_unused]] const int kWatching = pthread_atfork(nullptr, nullptr, [] { was_forked = true; });
#endif

void run_on_torch_threads(int64_t count, cpu::ThreadPool::Job job, void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, job, context));
}

}  // namespace

cpu::ThreadPool torch_pool() {
  return {torch::stable::get_num_threads(),
          was_forked ? cpu::run_on_new_threads : run_on_torch_threads};
}

cpu::Context cpu_context() {
  const cpu::Backend* backend = cpu::active_backend();
  STD_TORCH_CHECK(backend != nullptr, "no CPU back end passed its known-answer test");
  return {*backend, torch_pool()};
}

}  // namespace int8
