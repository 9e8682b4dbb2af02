// Temporary memory for one call. Each calling thread keeps its own between calls, because fresh
// pages cost more than a small product does. No contents are carried over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/problems.h"

namespace int8::cpu {

struct alignas(64) CacheLine {
  // NOLINTNEXTLINE(modernize-use-equals-default): that would have one thread zero every page
  CacheLine() {}
  char bytes[64];
};

// `count` arrays, each starting on a cache line of its own.
template <class T>
class Arrays {
 public:
  Arrays(T* data, int64_t stride) : data_(data), stride_(stride) {}
  T* operator[](int64_t index) const { return data_ + index * stride_; }
  [[nodiscard]] int64_t stride() const { return stride_; }

 private:
  T* data_;
  int64_t stride_;
};

// One may exist on a thread at a time. What it hands out lasts until it is destroyed.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  Arrays<T> arrays(int64_t count, int64_t length) {
    constexpr auto kSize = static_cast<int64_t>(sizeof(T));
    const int64_t bytes = round_up(length * kSize, 64);
    return {static_cast<T*>(take(count * bytes)), bytes / kSize};
  }

 private:
  using Buffers = std::vector<std::vector<CacheLine>>;

  static Buffers& of_this_thread();
  void* take(int64_t bytes);

  Buffers& kept_ = of_this_thread();
  size_t taken_ = 0;
};

}  // namespace int8::cpu
