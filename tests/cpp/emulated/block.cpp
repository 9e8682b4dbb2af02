#include "tests/cpp/emulated/block.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "tests/cpp/support.h"

namespace int8::cuda::emulated {
namespace {

enum class Stop : uint8_t { kGather, kBarrier, kEnd };

struct Thread {
  ucontext_t context = {};
  Stop stop = Stop::kBarrier;
  bool awaited = false;
  uint64_t given = 0;
  std::vector<char> stack = std::vector<char>(size_t{1} << 17U);
};

struct Grid {
  std::array<Thread, kThreads> threads;
  std::array<uint64_t, 32> gathered = {};
  ucontext_t scheduler = {};
  std::function<void()> kernel;
  void* shared = nullptr;
  int current = 0;
  int64_t block = 0;
  int64_t blocks = 0;
  int64_t launches = 0;
};

Grid& grid() {
  static Grid only;
  return only;
}

Thread& self() { return grid().threads[grid().current]; }

void stop_at(Stop stop) {
  self().stop = stop;
  swapcontext(&self().context, &grid().scheduler);
}

void thread_main() {
  grid().kernel();
  stop_at(Stop::kEnd);
}

// Up to the next barrier, or the end.
Stop run_warp(int warp) {
  Grid& g = grid();
  const Thread* lanes = &g.threads[size_t{32} * warp];
  do {
    for (g.current = 32 * warp; g.current < 32 * (warp + 1); ++g.current)
      swapcontext(&g.scheduler, &self().context);
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes[lane].stop != lanes->stop) throw std::logic_error("a warp's lanes diverged");
      if (!lanes[lane].awaited) throw std::logic_error("a thread did not wait for earlier kernels");
      g.gathered[lane] = lanes[lane].given;
    }
  } while (lanes->stop == Stop::kGather);
  return lanes->stop;
}

void start(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack.ss_sp = thread.stack.data();
  thread.context.uc_stack.ss_size = thread.stack.size();
  makecontext(&thread.context, thread_main, 0);
  thread.awaited = false;
}

void run_block() {
  for (Thread& thread : grid().threads) start(thread);
  for (int ended = 0; ended < kWarps;) {
    for (int i = 0; i < kWarps; ++i) {
      ended += static_cast<int>(
          run_warp((grid().block + grid().launches) % 2 == 0 ? i : kWarps - 1 - i) == Stop::kEnd);
    }
    if (ended % kWarps != 0) throw std::logic_error("only some warps reached a barrier");
  }
}

}  // namespace

int thread_index() { return grid().current; }
int64_t block_index() { return grid().block; }
int64_t block_count() { return grid().blocks; }
int64_t launches() { return grid().launches; }
void* shared_memory() { return grid().shared; }
void sync_block() { stop_at(Stop::kBarrier); }
void await_earlier_kernels() { self().awaited = true; }

const uint64_t* gather(uint64_t value) {
  self().given = value;
  stop_at(Stop::kGather);
  return grid().gathered.data();
}

void run_grid(const Card& card, int64_t blocks, int64_t shared_bytes,
              const std::function<void()>& kernel) {
  if (shared_bytes > card.shared_bytes) throw std::logic_error("too much shared memory");
  const cpu::testing::Guarded<char> shared(round_up(shared_bytes, 16));
  Grid& g = grid();
  g.kernel = kernel;
  g.shared = shared.begin();
  g.blocks = blocks;
  g.launches += static_cast<int64_t>(blocks > 0);
  for (g.block = 0; g.block < blocks; ++g.block) {
    std::fill(shared.begin(), shared.end(), '\x7F');
    run_block();
  }
}

}  // namespace int8::cuda::emulated
