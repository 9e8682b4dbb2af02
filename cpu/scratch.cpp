#include "cpu/scratch.h"

namespace int8::cpu {
namespace {

struct alignas(64) Line {
  char bytes[64];
};

constexpr size_t kMaxKeptBytes = size_t{16} << 20U;

std::vector<std::vector<Line>>& buffers() {
  thread_local std::vector<std::vector<Line>> kept;
  return kept;
}

}  // namespace

void* Scratch::take(int64_t bytes) {
  auto& kept = buffers();
  if (taken_ == kept.size()) kept.emplace_back();
  std::vector<Line>& buffer = kept[taken_++];
  const size_t lines = bytes / sizeof(Line) + 1;
  if (buffer.size() < lines) buffer = std::vector<Line>(lines);
  return buffer.data();
}

Scratch::~Scratch() {
  for (std::vector<Line>& buffer : buffers()) {
    if (buffer.size() * sizeof(Line) > kMaxKeptBytes) buffer = std::vector<Line>();
  }
}

}  // namespace int8::cpu
