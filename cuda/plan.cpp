#include "cuda/plan.h"

namespace int8::cuda {

Families supported(const Card& card) {
  if (card.code_arch < 75) return 0;
  Families families = bit(Family::kDirect) | bit(Family::kDecode) | bit(Family::kFloat) |
                      bit(Family::kWeights) | bit(Family::kAttention);
  if (card.code_arch >= 80) families |= bit(Family::kMma);
  if (card.arch == 90 && card.has_wgmma_code) families |= bit(Family::kWgmma);
  return families;
}

Family choose_family(const Card& card, Families allowed, int64_t m, const Weight& weight) {
  if (weight.format == Format::kFloat) return Family::kFloat;
  const auto has = [&](Family family) { return (allowed & supported(card) & bit(family)) != 0; };
  if (m <= kMaxDecodeTokens && has(Family::kDecode)) return Family::kDecode;
  // CUTLASS copies 16 bytes at a time, counts in 32 bits, and sums all of K before any scale.
  const bool regular = weight.groups == 1 && weight.k > 0 && weight.k % 16 == 0 &&
                       weight.values.row_bytes % 16 == 0 && weight.values.row_bytes >= weight.k &&
                       reinterpret_cast<uintptr_t>(weight.values.data) % 16 == 0 &&
                       m <= (1 << 30) && weight.n <= (1 << 22);
  if (regular && has(Family::kWgmma)) return Family::kWgmma;
  return regular && has(Family::kMma) ? Family::kMma : Family::kDirect;
}

DecodePlan plan_decode(const Card& card, int64_t m, int64_t tiles, int64_t k, int64_t groups) {
  constexpr int64_t kOtherSharedBytes = 8 << 10;
  constexpr int64_t kWarpsToFill = 16;  // on each multiprocessor, to keep its loads in flight
  constexpr int64_t kLeastShare = 128;  // bytes of a row for each warp
  DecodePlan plan;
  const int64_t codes = m * code_row_bytes(k);
  plan.fused = codes + kOtherSharedBytes <= card.shared_bytes;
  plan.shared_bytes = plan.fused ? codes : 0;
  // Group sums must be added in order, so one warp keeps all of them.
  while (groups == 1 && plan.split < kWarps && k >= 2 * kLeastShare * plan.split &&
         tiles * plan.split < kWarpsToFill * card.multiprocessors) {
    plan.split *= 2;
  }
  // Registers allow two blocks on a multiprocessor. Each repeats the quantising, so much of it
  // means one.
  const int64_t resident = plan.shared_bytes > (32 << 10) ? 1 : 2;
  plan.blocks = lesser(ceil_div(tiles * plan.split, kWarps), resident * card.multiprocessors);
  return plan;
}

}  // namespace int8::cuda
