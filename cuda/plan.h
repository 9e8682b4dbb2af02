// Which kernel runs, and on what grid: pure functions of the shape and the card.
// The constants come from the cards' published sizes. None has been tuned on a card.
#pragma once

#include <array>

#include "core/problems.h"

namespace int8::cuda {

inline constexpr int kThreads = 256;  // in a block of each of our own kernels
inline constexpr int kWarps = kThreads / 32;
inline constexpr int64_t kMaxDecodeTokens = 16;

struct Card {
  int arch = 0;       // the compute capability, as 90 for 9.0
  int code_arch = 0;  // what the code that it will run was compiled for; 0 if there is none
  int multiprocessors = 0;
  int64_t shared_bytes = 0;  // the most that one block may have
  bool has_wgmma_code = false;
};

// Kernels that pass or fail a known-answer test together.
enum class Family : uint8_t { kDirect, kDecode, kMma, kWgmma, kFloat, kWeights, kAttention };
inline constexpr std::array kFamilyNames = {"direct", "decode",  "mma",      "wgmma",
                                            "float",  "weights", "attention"};

using Families = uint32_t;
constexpr Families bit(Family family) { return 1U << static_cast<uint32_t>(family); }

Families supported(const Card& card);

// The direct kernel takes whatever no allowed family does.
Family choose_family(const Card& card, Families allowed, int64_t m, const Weight& weight);

struct DecodePlan {
  bool fused = false;  // each block quantises the tokens for itself, so there is one launch
  int split = 1;       // warps that share the K of one tile of eight weight rows
  int64_t blocks = 0;
  int64_t shared_bytes = 0;  // for the codes
};

// A row of codes. An odd multiple of 64 keeps two rows apart in shared memory's banks.
constexpr int64_t code_row_bytes(int64_t k) { return round_up(k, 64) | 64; }

DecodePlan plan_decode(const Card& card, int64_t m, int64_t tiles, int64_t k, int64_t groups);

}  // namespace int8::cuda
