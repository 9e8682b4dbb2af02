// The low-bit kernels of the AVX-512 back ends. They keep to 256 bits, where one load gives a whole
// vector's tables, and so differ from AVX-VNNI's only in how one instruction is encoded.
#include "cpu/isa/avx2.h"
#include "cpu/kernels/low_bit_dot.h"

namespace int8::cpu {

LowBitKernels avx512_low_bit_kernels() { return low_bit_kernels<INT8_ISA::Vnni256>(); }

}  // namespace int8::cpu
