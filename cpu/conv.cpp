// The driver of the convolution. A task takes one tile of columns, and all the rows that it can.
#include "cpu/operators.h"
#include "cpu/scratch.h"

namespace int8::cpu {

void conv(const Context& context, const Conv& problem) {
  constexpr int64_t kGrain = 1 << 18;  // multiplications that repay waking a thread
  constexpr int64_t kRowStep = 24;     // a multiple of every back end's tile
  const Backend& backend = context.backend;
  const int64_t tiles = ceil_div(problem.length, backend.conv_columns);
  if (tiles == 0 || problem.rows == 0) return;
  const int64_t workers = context.pool.workers_for(
      problem.length * problem.rows * problem.inputs * problem.taps, kGrain);
  const int64_t task_rows =
      round_up(ceil_div(problem.rows, ceil_div(16 * workers, tiles)), kRowStep);
  const int64_t reach = (problem.taps - 1) * problem.dilation;
  Scratch scratch;
  const Arrays<float> buffers = scratch.arrays<float>(
      workers, problem.inputs * round_up(backend.conv_columns + reach, kLanes));
  const auto run = [&](int64_t task, int64_t worker) {
    const int64_t row = task / tiles * task_rows;
    backend.conv(problem, task % tiles * backend.conv_columns, row,
                 lesser(problem.rows, row + task_rows), buffers[worker]);
  };
  for_each_task(context.pool, workers, tiles * ceil_div(problem.rows, task_rows), run);
}

}  // namespace int8::cpu
