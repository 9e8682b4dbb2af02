// The drivers of attention. A task is one head.
#include "cpu/operators.h"
#include "cpu/scratch.h"

namespace int8::cpu {

constexpr int64_t kGrain = 16 << 10;  // values read that repay waking a thread

// First every new key and value enters the cache, then every head attends.
void attention(const Context& context, const Attention& problem) {
  const Backend& backend = context.backend;
  const ThreadPool& pool = context.pool;

  const int64_t keys = problem.batch * problem.tokens * problem.kv_heads;
  for_each_task(pool, pool.workers_for(keys * problem.head_dim, kGrain), keys,
                [&](int64_t head, int64_t) { backend.append_key_value(problem, head); });

  int64_t seen = 0;
  for (int64_t i = 0; i < problem.batch; ++i) seen += problem.starts[i] + problem.tokens;
  const int64_t workers =
      pool.workers_for(seen * problem.tokens * problem.heads * problem.head_dim, kGrain);
  Scratch scratch;
  const Arrays<float> buffers =
      scratch.arrays<float>(workers, problem.head_dim + problem.capacity + kLanes);
  for_each_task(
      pool, workers, problem.batch * problem.heads * problem.tokens,
      [&](int64_t head, int64_t worker) { backend.attend(problem, head, buffers[worker]); });
}

void window_attention(const Context& context, const WindowAttention& problem) {
  const int64_t workers = context.pool.workers_for(
      problem.bounds[problem.windows] * problem.heads * problem.head_dim, kGrain);
  Scratch scratch;
  const Arrays<float> buffers = scratch.arrays<float>(workers, window_buffer_floats(problem));
  for_each_task(context.pool, workers, problem.windows * problem.heads,
                [&](int64_t head, int64_t worker) {
                  context.backend.attend_window(problem, head, buffers[worker]);
                });
}

}  // namespace int8::cpu
