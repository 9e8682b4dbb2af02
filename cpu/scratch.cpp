#include "cpu/scratch.h"

namespace int8::cpu {

constexpr size_t kMaxKeptBytes = size_t{32} << 20U;

Scratch::Buffers& Scratch::of_this_thread() {
  thread_local Buffers kept;
  return kept;
}

void* Scratch::take(int64_t bytes) {
  if (taken_ == kept_.size()) kept_.emplace_back();
  std::vector<CacheLine>& buffer = kept_[taken_++];
  const size_t lines = bytes / sizeof(CacheLine) + 1;
  if (buffer.size() < lines) buffer = std::vector<CacheLine>(lines);
#ifdef INT8_CHECKED
  buffer = std::vector<CacheLine>(
      ceil_div(bytes, sizeof(CacheLine)));  // so that nothing past it goes unseen
#endif
  return buffer.data();
}

Scratch::~Scratch() {
  for (std::vector<CacheLine>& buffer : kept_) {
    if (buffer.size() * sizeof(CacheLine) > kMaxKeptBytes) buffer = std::vector<CacheLine>();
  }
}

}  // namespace int8::cpu
