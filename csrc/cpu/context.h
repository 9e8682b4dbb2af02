// The back end that serves, on PyTorch's intra-op threads.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/dispatch.h"
#include "cpu/operators.h"

namespace int8 {

inline cpu::ThreadPool torch_pool() {
  const auto run = [](int64_t count, cpu::ThreadPool::Job job, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, job, context));
  };
  return {torch::stable::get_num_threads(), run};
}

inline cpu::Context cpu_context() {
  const cpu::Backend* backend = cpu::active_backend();
  STD_TORCH_CHECK(backend != nullptr, "no CPU back end passed its known-answer test");
  return {*backend, torch_pool()};
}

}  // namespace int8
