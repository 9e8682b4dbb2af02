#include <cpuid.h>

#include <cstdint>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

#include "cpu/features.h"

namespace int8::cpu {
namespace {

struct Leaf {
  uint32_t eax = 0;
  uint32_t ebx = 0;
  uint32_t ecx = 0;
  uint32_t edx = 0;
};

// All zero if the CPU has no such leaf.
Leaf leaf(uint32_t number, uint32_t subleaf = 0) {
  Leaf found;
  __get_cpuid_count(number, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

template <class... Bits>
bool has(uint32_t word, Bits... bits) {
  return ((((word >> bits) & 1U) != 0) && ...);
}

// The kinds of register that the operating system saves.
uint32_t saved_state() {
  Leaf state;  // NOLINT(misc-const-correctness): the assembly writes it
  if (has(leaf(1).ecx, 27)) asm volatile("xgetbv" : "=a"(state.eax), "=d"(state.edx) : "c"(0));
  return state.eax;
}

}  // namespace

const char* lacks_avx2() {
  // FMA, AVX and F16C; AVX2.
  const bool present =
      has(leaf(1).ecx, 12, 28, 29) && has(leaf(7).ebx, 5) && has(saved_state(), 1, 2);
  return present ? nullptr : "this CPU has no AVX2";
}

const char* lacks_avx_vnni() {
  const bool present = lacks_avx2() == nullptr && leaf(7).eax >= 1 && has(leaf(7, 1).eax, 4);
  return present ? nullptr : "this CPU has no AVX-VNNI";
}

const char* lacks_avx512_vnni() {
  // F, DQ, BW and VL; VNNI.
  const bool present = lacks_avx2() == nullptr && has(leaf(7).ebx, 16, 17, 30, 31) &&
                       has(leaf(7).ecx, 11) && has(saved_state(), 5, 6, 7);
  return present ? nullptr : "this CPU has no AVX-512 VNNI";
}

const char* lacks_amx() {
  if (lacks_avx512_vnni() != nullptr || !has(leaf(7).edx, 24, 25)) return "this CPU has no AMX";
  if (!has(saved_state(), 17, 18))
    return "the operating system has not enabled AMX; Linux does from 5.16";
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0)
    return "Linux refused this process the use of AMX";
#elif defined(_WIN32)
  // The register above may be a host's, as under Wine, where a tile instruction would then fault.
  if (!has(static_cast<uint32_t>(GetEnabledXStateFeatures()), 17, 18))
    return "this Windows does not let programs use AMX";
#endif
  return nullptr;
}

}  // namespace int8::cpu
