// The drivers of attention. A task is one head, or one query or one tile of queries of a head.
#include "cpu/operators.h"
#include "cpu/scratch.h"

namespace int8::cpu {
namespace {

constexpr int64_t kGrain = 16 << 10;  // values read that repay waking a thread
constexpr int64_t kMaxSingleQueries = 2;
// Fewer do not repay quantising the other side.
constexpr int64_t kMinInt8Queries = 48;
constexpr int64_t kMinInt8Keys = 65;
constexpr int64_t kPreparedFloats = 4 << 20;  // of the heads that are in hand at a time

void attend_singly(const Context& context, const ScaledDotProduct& a, int64_t workers) {
  Scratch scratch;
  const Arrays<float> buffers = scratch.arrays<float>(workers, a.head_dim + a.keys + kLanes);
  for_each_task(context.pool, workers, a.head_count * a.queries, [&](int64_t task, int64_t worker) {
    context.backend.attend_query(a, a.heads[task / a.queries], task % a.queries, buffers[worker]);
  });
}

// A few groups of heads have their keys and values prepared, and then their tiles are shared out.
void attend_in_tiles(const Context& context, const ScaledDotProduct& a, int64_t workers) {
  const TiledAttention& floats = context.backend.float_attention;
  const TiledAttention& codes = context.backend.int8_attention;
  const bool tries_int8 =
      codes.prepare != nullptr && a.queries >= kMinInt8Queries && a.keys >= kMinInt8Keys;
  const int64_t groups = a.head_count / a.group;
  const int64_t at_once =
      lesser(groups, round_up(kPreparedFloats / prepared_floats(a) + 1, workers));
  const int64_t step = even_part(a.queries, kTileQueries, kLanes);
  const int64_t tiles = ceil_div(a.queries, step);
  Scratch scratch;
  const Arrays<float> prepared = scratch.arrays<float>(at_once, prepared_floats(a));
  const Arrays<float> buffers =
      scratch.arrays<float>(workers, tile_buffer_floats(a.head_dim, a.value_dim));
  std::vector<const TiledAttention*> kinds(at_once);
  for (int64_t first = 0; first < groups; first += at_once) {
    const int64_t count = lesser(at_once, groups - first);
    const AttentionHead* heads = a.heads + first * a.group;
    for_each_task(context.pool, workers, count, [&](int64_t group, int64_t worker) {
      const auto prepare = [&](const TiledAttention& kind) {
        kinds[group] = &kind;
        return kind.prepare(a, heads + group * a.group, prepared[group], buffers[worker]);
      };
      if (!tries_int8 || !prepare(codes)) prepare(floats);
    });
    for_each_task(context.pool, workers, count * a.group * tiles,
                  [&](int64_t task, int64_t worker) {
                    const int64_t head = task / tiles;
                    const int64_t query = task % tiles * step;
                    kinds[head / a.group]->attend(a, heads[head], prepared[head / a.group], query,
                                                  lesser(step, a.queries - query), buffers[worker]);
                  });
  }
}

}  // namespace

void scaled_dot_product(const Context& context, const ScaledDotProduct& problem) {
  const int64_t rows = problem.head_count * problem.queries;
  if (rows == 0 || problem.value_dim == 0) return;
  const int64_t workers = context.pool.workers_for(rows * problem.keys * problem.value_dim, kGrain);
  (problem.queries <= kMaxSingleQueries ? attend_singly : attend_in_tiles)(context, problem,
                                                                           workers);
}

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
