#include "csrc/cpu/quantize_low_bits.h"

#include "core/low_bits.h"
#include "csrc/checks.h"
#include "csrc/cpu/context.h"
#include "csrc/weights.h"

namespace int8 {

std::tuple<Tensor, Tensor, Tensor> quantize_low_bits(const Tensor& w, int64_t bits,
                                                     int64_t convrot_groupsize,
                                                     int64_t scale_groupsize,
                                                     const OptionalTensor& codebook, int64_t seed) {
  check_float("w", w, w);
  check_matrix("w", w);
  const int64_t n = w.size(0);
  const int64_t k = w.size(1);
  const Format format = checked_format(bits);
  STD_TORCH_CHECK(is_low_bit(format), "bits must be below 8, got ", bits);
  STD_TORCH_CHECK(k > 0 && k % kLowBitColumns == 0, "w must have K a multiple of 64, got ",
                  describe(w.sizes()));
  check_rotation(convrot_groupsize, k);
  STD_TORCH_CHECK(is_group_size(scale_groupsize, k),
                  "scale_groupsize must be a power of 2 from 16 to 256 that divides K = ", k,
                  ", got ", scale_groupsize);
  Inputs inputs;
  const Matrix levels = checked_codebook(inputs, format, codebook ? &*codebook : nullptr, w);
  const Tensor codes = allocate(w, {n, k * bits / 8}, ScalarType::Char);
  const Tensor scales = allocate(w, {n}, ScalarType::Float);
  const Tensor group_scales = allocate(w, {n, k / scale_groupsize}, ScalarType::Byte);
  const Quantize rows = {inputs.rows(w),
                         n,
                         k,
                         convrot_groupsize,
                         1,
                         false,
                         output_rows(codes).data,
                         scales.mutable_data_ptr<float>(),
                         seed};
  cpu::quantize_low_bits(cpu_context(),
                         {rows, format, scale_groupsize, levels, output_rows(group_scales).data});
  return {codes, scales, group_scales};
}

}  // namespace int8
