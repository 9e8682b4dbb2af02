#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>

#include "cpu/features.h"

namespace int8::cpu {
namespace {

std::vector<Candidate> detect() {
  std::vector<Candidate> found;
  const auto add = [&](const char* name, const char* missing, Backend (*make)()) {
    Backend backend = missing == nullptr ? make() : Backend{};
    backend.name = name;
    const bool failed = missing == nullptr && !passes_known_answer_test(backend);
    found.push_back({backend, missing == nullptr, ""});
    if (missing != nullptr || failed)
      found.back().objection = failed ? "failed its known-answer test" : missing;
  };
#ifdef INT8_AMX
  add("amx", lacks_amx(), [] { return with_amx(make_avx512_vnni()); });
#endif
#ifdef INT8_X86
  add("avx512_vnni", lacks_avx512_vnni(), make_avx512_vnni);
#ifdef INT8_AMX
  add("avx_vnni", lacks_avx_vnni(), [] { return with_avx_vnni(make_avx2()); });
#endif
  add("avx2", lacks_avx2(), make_avx2);
#endif
#ifdef INT8_ARM
  add("neon_i8mm", lacks_i8mm(), [] { return with_i8mm(make_neon()); });
  add("neon", lacks_neon(), make_neon);
#ifdef __APPLE__
  std::swap(found[0], found[1]);  // published peaks of the M2: 425 GOPS for sdot, 347 for smmla
#endif
#endif
  add("portable", nullptr, make_portable);
  return found;
}

template <class F>
std::vector<const Backend*> backends_where(F test) {
  std::vector<const Backend*> chosen;
  for (const Candidate& candidate : candidates()) {
    if (test(candidate)) chosen.push_back(&candidate.backend);
  }
  return chosen;
}

std::atomic<const Backend*>& active() {
  static std::atomic<const Backend*> backend =
      usable_backends().empty() ? nullptr : usable_backends().front();
  return backend;
}

}  // namespace

const std::vector<Candidate>& candidates() {
  static const std::vector<Candidate> all = detect();
  return all;
}

std::vector<const Backend*> supported_backends() {
  return backends_where([](const Candidate& candidate) { return candidate.is_supported; });
}

std::vector<const Backend*> usable_backends() {
  return backends_where([](const Candidate& candidate) { return *candidate.objection == 0; });
}

const Backend* active_backend() { return active().load(std::memory_order_relaxed); }

bool select_backend(std::string_view name) {
  const auto usable = usable_backends();
  const auto found = std::find_if(usable.begin(), usable.end(),
                                  [&](const Backend* backend) { return name == backend->name; });
  if (found == usable.end()) return false;
  active().store(*found, std::memory_order_relaxed);
  return true;
}

}  // namespace int8::cpu
