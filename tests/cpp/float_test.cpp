// The float kernels of every back end against the portable ones, on buffers that end at a guard
// page.
#include <memory>
#include <random>

#include "cpu/operators.h"
#include "tests/cpp/backends.h"
#include "tests/cpp/support.h"

namespace int8::cpu::testing {
namespace {

class Buffers {
 public:
  explicit Buffers(int seed) : random_(seed) {}

  Guarded<float>& random(int64_t count) {
    Guarded<float>& made = *all_.emplace_back(std::make_unique<Guarded<float>>(count));
    for (float& value : made) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return made;
  }
  int64_t up_to(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }

 private:
  std::mt19937 random_;
  std::vector<std::unique_ptr<Guarded<float>>> all_;
};

template <class F>
void expect_portable_result(const Backend& backend, const Guarded<float>& y, float tolerance,
                            F run) {
  const Backend portable = make_portable();
  run(Context{portable, {}});
  const std::vector<float> expected = y.copy();
  std::fill(y.begin(), y.end(), NAN);
  run(Context{backend, real_threads(3)});
  for (size_t i = 0; i < expected.size(); ++i)
    ASSERT_NEAR(y.begin()[i], expected[i], tolerance) << i;
}

TEST_P(EachBackend, Prologues) {
  for (int trial = 0; trial < 24; ++trial) {
    Buffers b(trial);
    const int64_t m = b.up_to(9);
    const int64_t k = b.up_to(150);
    const auto activation = static_cast<Activation>(trial % 8);
    const int64_t width = is_gated(activation) ? 2 * k : k;
    const Guarded<float>& y = b.random(m * 5);
    const Matrix norm = b.random((activation == Activation::kDynamicTanh ? 3 : 1) * k).in(k);
    const Linear problem = {m,
                            {b.random(m * width).in(width), activation, norm, 1e-3F, 0},
                            {{Format::kFloat, b.random(5 * k).in(k), {}, 5, k}},
                            {y.out(5), {}, {}, {}}};
    expect_portable_result(*GetParam(), y, 1e-5F, [&](const Context& c) { linear(c, problem); });
  }
}

// Every finite 16-bit value goes in as a bias. It comes out widened, and then scaled and narrowed.
TEST_P(EachBackend, HalfPrecisionHasThePortableBits) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    std::vector<uint16_t> finite;
    for (uint32_t bits = 0; bits < (dtype == DType::kFloat16 ? 0x7C00U : 0x7F80U); ++bits) {
      finite.insert(finite.end(),
                    {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits | 0x8000U)});
    }
    const auto n = static_cast<int64_t>(finite.size());
    const Guarded<float> zeros(n);
    const Guarded<float> gains(n);
    const Guarded<uint16_t> y(n);
    std::fill(gains.begin(), gains.end(), 1.5F);
    const Matrix bias = {reinterpret_cast<const char*>(finite.data()), dtype, 0};
    const Linear problem = {1,
                            {zeros.in(1), Activation::kNone, {}, 0, 0},
                            {{Format::kFloat, zeros.in(1), {}, n, 1}},
                            {{y.out(n).data, dtype, 0}, bias, zeros.in(n), gains.in(n)}};
    const Backend portable = make_portable();
    linear({portable, {}}, problem);
    const std::vector<uint16_t> expected = y.copy();
    linear({*GetParam(), {}}, problem);
    EXPECT_EQ(y.copy(), expected);
  }
}

TEST_P(EachBackend, WindowAttention) {
  for (int trial = 0; trial < 8; ++trial) {
    Buffers b(trial);
    const int64_t first = b.up_to(140);
    const int64_t bounds[] = {0, first, first + b.up_to(20)};
    WindowAttention a;
    a.bounds = bounds;
    a.windows = 2;
    a.longest = greater(first, bounds[2] - first);
    a.pairs = 1 + trial % 2;
    a.heads = b.up_to(3);
    a.head_dim = 16 * b.up_to(5);
    a.rotary_dim = trial < 4 ? 0 : 2 * b.up_to(8);
    a.norms = trial < 4 ? nullptr : b.random(6 * a.head_dim).begin();
    a.rope = trial < 4 ? nullptr : b.random(a.longest * a.rotary_dim).begin();
    a.qkv = b.random(bounds[2] * (2 * a.pairs + 1) * a.heads * a.head_dim).begin();
    const Guarded<float>& y = b.random(bounds[2] * a.heads * a.head_dim);
    a.y = y.begin();
    expect_portable_result(*GetParam(), y, 1e-5F,
                           [&](const Context& c) { window_attention(c, a); });
  }
}

TEST_P(EachBackend, AttentionOverACache) {
  for (int trial = 0; trial < 8; ++trial) {
    Buffers b(trial);
    const int64_t starts[] = {0, b.up_to(60)};
    Attention a;
    a.starts = starts;
    a.batch = 2;
    a.tokens = b.up_to(20);
    a.kv_heads = b.up_to(2);
    a.heads = a.kv_heads * b.up_to(3);
    a.head_dim = 2 * b.up_to(50);
    a.capacity = starts[1] + a.tokens;
    a.look_back = b.up_to(80);
    a.look_ahead = trial % 3;
    a.norm_eps = 1e-3F;
    a.scale = 0.1F;
    a.q_norm = a.k_norm = b.random(a.head_dim).in(0);
    a.rope = b.random(a.capacity * a.head_dim).begin();
    a.cache = b.random(4 * a.kv_heads * a.capacity * a.head_dim).begin();
    a.qkv = b.random(2 * a.tokens * (a.heads + 2 * a.kv_heads) * a.head_dim).begin();
    const Guarded<float>& y = b.random(2 * a.tokens * a.heads * a.head_dim);
    a.y = y.begin();
    expect_portable_result(*GetParam(), y, 1e-5F, [&](const Context& c) { attention(c, a); });
  }
}

// The portable back end always attends in floats. The others take INT8 for the larger trials.
TEST_P(EachBackend, ScaledDotProduct) {
  for (int trial = 0; trial < 24; ++trial) {
    Buffers b(trial);
    const bool is_large = trial % 3 == 2;
    ScaledDotProduct a;
    a.head_count = 4;
    a.group = 1 + trial % 2;
    a.queries = is_large ? 47 + b.up_to(50) : b.up_to(trial % 3 == 0 ? 2 : 47);
    a.keys = (is_large ? 64 : 0) + b.up_to(140);
    a.head_dim = b.up_to(70);
    a.value_dim = trial % 5 == 0 ? 64 : b.up_to(70);
    a.scale = 3 / std::sqrt(static_cast<float>(a.head_dim));
    a.is_causal = trial % 4 == 1;
    const Guarded<float>& y = b.random(a.head_count * a.queries * a.value_dim);
    std::vector<AttentionHead> heads;
    for (int64_t i = 0; i < a.head_count; ++i) {
      AttentionHead head = i % a.group != 0 ? heads.back() : AttentionHead{};
      if (i % a.group == 0) {
        head.k = b.random(a.keys * a.head_dim).in(a.head_dim);
        head.v = b.random(a.keys * a.value_dim).in(a.value_dim);
      }
      head.q = b.random(a.queries * a.head_dim).in(a.head_dim);
      if (trial >= 12) head.mask = b.random(a.queries * a.keys).in(a.keys);
      head.y = y.out(a.value_dim);
      head.y.data = address(head.y, i * a.queries);
      heads.push_back(head);
    }
    a.heads = heads.data();
    expect_portable_result(*GetParam(), y, is_large ? 0.025F : 1e-5F,
                           [&](const Context& c) { scaled_dot_product(c, a); });
  }
}

TEST_P(EachBackend, Convolution) {
  for (int trial = 0; trial < 8; ++trial) {
    Buffers b(trial);
    Conv c;
    c.inputs = b.up_to(12);
    c.length = b.up_to(200);
    c.upsample = trial % 2 == 0 ? 1 : b.up_to(4);
    c.rows = c.upsample * b.up_to(30);
    c.taps = b.up_to(7);
    c.dilation = b.up_to(9);
    c.x = b.random(c.inputs * c.length).begin();
    c.history = b.random(c.inputs * (c.taps - 1) * c.dilation).begin();
    c.weight = b.random(c.rows * c.inputs * c.taps).begin();
    c.bias = b.random(c.rows / c.upsample).begin();
    c.snake = trial < 4 ? nullptr : b.random(2 * c.inputs).begin();
    c.residual = c.upsample == 1 ? b.random(c.rows * c.length).begin() : nullptr;
    const Guarded<float>& y = b.random(c.rows * c.length);
    c.y = y.begin();
    expect_portable_result(*GetParam(), y, 1e-5F,
                           [&](const Context& context) { conv(context, c); });
  }
}

}  // namespace
}  // namespace int8::cpu::testing
