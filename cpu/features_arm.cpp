#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#else
#include <sys/auxv.h>
#endif

#include "cpu/features.h"

namespace int8::cpu {
namespace {

#ifdef __APPLE__
bool is_set(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
bool has_dot_product() { return is_set("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm() { return is_set("hw.optional.arm.FEAT_I8MM"); }
#elif defined(_WIN32)
bool has_dot_product() {
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0;
}
bool has_i8mm() { return false; }
#else
// HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
bool has_dot_product() { return (getauxval(AT_HWCAP) & (1UL << 20U)) != 0; }
bool has_i8mm() { return (getauxval(AT_HWCAP2) & (1UL << 13U)) != 0; }
#endif

}  // namespace

const char* lacks_neon() {
  return has_dot_product() ? nullptr : "this CPU has no dot-product instructions";
}

const char* lacks_i8mm() {
  return has_dot_product() && has_i8mm() ? nullptr : "this CPU has no i8mm";
}

}  // namespace int8::cpu
