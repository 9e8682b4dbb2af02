// Stands in for AVX-512 under the modelled AMX back end, so that it runs on any CPU.
#pragma once

#include "cpu/simd/portable.h"

namespace int8::cpu::INT8_ISA {
using Vec = portable::Vec;
}  // namespace int8::cpu::INT8_ISA
