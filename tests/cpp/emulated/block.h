// Runs a CUDA grid on the host: one block at a time, with a coroutine for each thread.
//
// Each warp runs as far as it can before the next starts, upwards in even blocks and downwards in
// odd ones, so a missing barrier gives a wrong result. A barrier or warp instruction that only some
// threads reach is an error, as is a thread that never waits for earlier kernels.
#pragma once

#include <functional>

#include "cuda/plan.h"

namespace int8::cuda::emulated {

int thread_index();
int64_t block_index();
int64_t block_count();
void* shared_memory();
void sync_block();
void await_earlier_kernels();
// Waits for the whole warp, and returns what each of its lanes gave.
const uint64_t* gather(uint64_t value);

void run_grid(const Card& card, int64_t blocks, int64_t shared_bytes,
              const std::function<void()>& kernel);
// How many grids have run.
int64_t launches();

}  // namespace int8::cuda::emulated
