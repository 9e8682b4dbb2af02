#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>
#include <iterator>

namespace int8::cpu {
namespace {

std::vector<const Backend*> detect() {
  std::vector<const Backend*> found;
#ifdef INT8_X86
  // These also check that the operating system saves the registers. Every CPU with AVX2 has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512Vnni);
  if (avx2) found.push_back(&kAvx2);
#endif
  found.push_back(&kPortable);
  return found;
}

std::atomic<const Backend*>& active() {
  static std::atomic<const Backend*> backend =
      usable_backends().empty() ? nullptr : usable_backends().front();
  return backend;
}

}  // namespace

const std::vector<const Backend*>& supported_backends() {
  static const std::vector<const Backend*> backends = detect();
  return backends;
}

const std::vector<const Backend*>& usable_backends() {
  static const std::vector<const Backend*> backends = [] {
    std::vector<const Backend*> passed;
    std::copy_if(supported_backends().begin(), supported_backends().end(),
                 std::back_inserter(passed),
                 [](const Backend* backend) { return passes_known_answer_test(*backend); });
    return passed;
  }();
  return backends;
}

const Backend* active_backend() { return active().load(std::memory_order_relaxed); }

bool select_backend(std::string_view name) {
  const auto& usable = usable_backends();
  const auto found = std::find_if(usable.begin(), usable.end(),
                                  [&](const Backend* backend) { return name == backend->name; });
  if (found == usable.end()) return false;
  active().store(*found, std::memory_order_relaxed);
  return true;
}

}  // namespace int8::cpu
