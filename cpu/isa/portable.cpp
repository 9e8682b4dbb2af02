// Plain C++ for any CPU. It has only the dot form, whose inner loop compilers vectorise well.
#include "cpu/simd/portable.h"
#include "cpu/kernels/make_backend.h"

namespace int8::cpu {
namespace {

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

Backend make_portable() { return make_backend<Portable>(); }

}  // namespace int8::cpu
