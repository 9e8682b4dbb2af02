// Buffers that end at a guard page, and a pool of real threads.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <thread>
#include <vector>

#include "cpu/threads.h"

namespace int8::cpu::testing {

// Reading or writing one byte past the last element ends the process.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count) : count_(count) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = round_up(count * kSize, page);
    bytes_ = usable + page;
    memory_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void* guard = static_cast<char*>(memory_) + usable;
    mprotect(guard, page, PROT_NONE);
    data_ = static_cast<T*>(guard) - count;
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(memory_, bytes_); }

  T& operator[](int64_t index) const { return data_[index]; }
  [[nodiscard]] T* begin() const { return data_; }
  [[nodiscard]] T* end() const { return data_ + count_; }
  [[nodiscard]] std::vector<T> copy() const { return {begin(), end()}; }
  [[nodiscard]] Matrix in(int64_t columns) const {
    return {out(columns).data, kDType, columns * kSize};
  }
  [[nodiscard]] MutableMatrix out(int64_t columns) const {
    return {reinterpret_cast<char*>(data_), kDType, columns * kSize};
  }

 private:
  static constexpr int64_t kSize = sizeof(T);
  static constexpr DType kDType = kSize == 1 ? DType::kInt8 : DType::kFloat32;

  int64_t count_;
  int64_t bytes_;
  void* memory_;
  T* data_;
};

inline ThreadPool real_threads(int64_t threads) { return {threads, run_on_new_threads}; }

}  // namespace int8::cpu::testing
