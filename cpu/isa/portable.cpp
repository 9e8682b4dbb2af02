// Plain C++ for any CPU. It has only the dot form, whose inner loop compilers vectorise well.
#include "cpu/simd/portable.h"
#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

// Bytes in lanes of 16, for unpacking low-bit weights. This is also the statement of what the other
// instruction sets do in each of their lanes.
struct OneLane {
  using U8 = uint8_t __attribute__((vector_size(16)));
  using U16 = uint16_t __attribute__((vector_size(16)));
  using U32 = uint32_t __attribute__((vector_size(16)));

  template <class F>
  static INT8_INLINE U8 each(F byte_at) {
    uint8_t bytes[sizeof(U8)];
    for (int i = 0; i < 16; ++i) bytes[i] = static_cast<uint8_t>(byte_at(i));
    return BitPlanes<OneLane>::load(bytes);
  }

  // Every lane starts with the same `Count` bytes.
  template <int Count>
  static INT8_INLINE U8 repeat(const char* from) {
    U8 bytes = {};
    std::memcpy(&bytes, from, Count);
    return bytes;
  }
  // By the low four bits of each index, or 0 if its top bit is set.
  static U8 lookup(U8 table, U8 index) {
    const U8 low = index & 15;
    return each([&](int i) { return table[low[i]]; }) & U8(index < 128);
  }
  // The first or the second eight bytes of a and of b, in turn.
  static U8 interleave(U8 a, U8 b, int half) {
    // The bytes are chosen, not the vectors: GCC 12's sanitizer miscompiles `(c ? a : b)[i]`.
    return each([&](int i) { return i % 2 == 0 ? a[8 * half + i / 2] : b[8 * half + i / 2]; });
  }
  // a, 0 or -a, as the signed byte b is above, at or below zero.
  static U8 with_sign(U8 a, U8 b) { return (b < 128 ? a : -a) & U8(b != 0); }
  static U32 weigh_pairs(U16 pairs, uint32_t first, uint32_t second) {
    return (U32(pairs) & 0xFFFF) * first + (U32(pairs) >> 16) * second;
  }
  // Undoes LowBitLoader's order of groups.
  static void store_in_order(const U8 (&step)[2], char* to) { std::memcpy(to, step, sizeof step); }
};

struct Portable {
  using Vec = portable::Vec;
  static constexpr int kBytes = 64;
  struct Bytes {
    int16_t value[kBytes];
  };
  using Sums = int32_t;

  static constexpr int64_t kMaxDotTokens = INT64_MAX;
  static constexpr int64_t kMaxWideDotTokens = INT64_MAX;
  static constexpr int kDotTokens = 4;
  static constexpr int kFloatRows = 2;
  static constexpr int kFloatTokens = 1;
  static constexpr int kConvRows = 3;
  static constexpr int kConvVectors = 1;
  static constexpr int kAttentionRows = 3;
  static constexpr int kInt8AttentionRows = 0;  // floats are faster
  static constexpr int kAttentionVectors = 1;
  static constexpr int kPanelTokens = 0;
  static constexpr int kPackedTokens = 0;
  static constexpr bool kSaturates = false;

  static INT8_INLINE Bytes load(const char* from) {
    int8_t raw[kBytes];
    std::memcpy(raw, from, sizeof raw);
    Bytes bytes;
    for (int i = 0; i < kBytes; ++i) bytes.value[i] = int16_t{raw[i]};
    return bytes;
  }
  static Bytes load_first(const char* from, int64_t count) {
    char bytes[kBytes] = {};
    std::memcpy(bytes, from, count);
    return load(bytes);
  }
  static Sums sums_of(int32_t value) { return value; }
  template <class T>
  static void hide(T& value) {
    asm volatile("" : "+m"(value));
  }

  static Bytes dot_weights(const Bytes& weights) { return weights; }
  static INT8_INLINE Sums dot_add(Sums sum, const Bytes& weights, const Bytes& codes) {
    for (int i = 0; i < kBytes; ++i) sum += weights.value[i] * codes.value[i];
    return sum;
  }
  static void sum_four(const Sums (&sums)[4], int32_t offset, int32_t* out) {
    for (int i = 0; i < 4; ++i) out[i] = sums[i] - offset;
  }
};

}  // namespace

Backend make_portable() { return make_backend<Portable>({{}, unpack_rows<OneLane>}); }

}  // namespace int8::cpu
