// Shares out work that takes one row at a time.
#pragma once

#include "cpu/operators.h"
#include "cpu/scratch.h"

namespace int8::cpu {

// Calls body(row, buffer) for each of n rows, with a buffer that holds a padded row of floats.
template <class F>
void for_each_row(const Context& context, int64_t n, int64_t k, const F& body) {
  constexpr int64_t kGrain = 32 << 10;  // values in a task
  const int64_t workers = context.pool.workers_for(n * k, kGrain);
  const int64_t step = ceil_div(kGrain, greater(k, 1));
  Scratch scratch;
  const Arrays<float> buffers = scratch.arrays<float>(workers, round_up(k, kRowPadding));
  for_each_task(context.pool, workers, ceil_div(n, step), [&](int64_t task, int64_t worker) {
    for (int64_t row = task * step; row < lesser(n, (task + 1) * step); ++row) {
      body(row, buffers[worker]);
    }
  });
}

}  // namespace int8::cpu
