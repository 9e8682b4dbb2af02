#include "cpu/threads.h"

#include <future>

namespace int8::cpu {

void run_on_new_threads(int64_t count, ThreadPool::Job job, void* context) {
  std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
  others.reserve(count);
  for (int64_t i = 1; i < count; ++i)
    others.push_back(std::async(std::launch::async, job, i, i + 1, context));
  job(0, 1, context);
}

}  // namespace int8::cpu
