// PyTorch's intra-op threads, as the pool that the CPU kernels take.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/threads.h"

namespace int8 {

inline cpu::ThreadPool torch_pool() {
  const auto run = [](int64_t count, cpu::ThreadPool::Job job, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, job, context));
  };
  return {torch::stable::get_num_threads(), run};
}

}  // namespace int8
