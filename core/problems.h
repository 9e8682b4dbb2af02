// The arguments of the CPU and CUDA kernels: pointers and sizes, with no knowledge of PyTorch.
//
// M counts activation rows (tokens), N weight rows (outputs) and K inputs. A caller's memory may
// have any alignment, and no kernel reads or writes outside it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace int8 {

// The longest row whose sum of 128 x 127 products always fits an int32, rounded down.
inline constexpr int64_t kMaxK = 131072;

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt8 };

// Rows of consecutive elements. A vector is one row. A null `data` means "absent".
template <class Byte>
struct BasicMatrix {
  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_bytes = 0;  // from the start of one row to the start of the next
};
using Matrix = BasicMatrix<const char>;
using MutableMatrix = BasicMatrix<char>;

// How a weight's values are stored. A quantised format's number is its bits for each value.
enum class Format : uint8_t { kFloat = 0, kW3 = 3, kW4 = 4, kW5 = 5, kW6 = 6, kInt8 = 8 };

// One [N, K] weight as the checkpoint stores it.
struct Weight {
  Format format = Format::kFloat;
  Matrix values;
  Matrix scale;  // dense float32 [N, groups], or one scale (row_bytes 0); absent for float values
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 1;
  // What turns low-bit codes into INT8: see low_bits.h. Such a weight has one `scale` a row.
  Matrix group_scale = {};  // float8 e4m3 [N, K / group_size]
  int64_t group_size = 0;   // a power of two, from 16 to 256
  Matrix codebook = {};     // float32, a level for each code; optional
};

// The gated activations read rows of 2K values, the gate first. kDynamicTanh is
// gamma tanh(alpha x) + beta, and its norm_weight has those as rows: alpha, gamma, beta.
enum class Activation : uint8_t {
  kNone,
  kRmsNorm,
  kLayerNorm,
  kDynamicTanh,
  kGelu,
  kGeluTanh,
  kSwiGlu,
  kGeGluTanh
};

// What happens to each input row before the product: the activation, then the rotation.
struct Prologue {
  Matrix x;
  Activation activation = Activation::kNone;
  Matrix norm_weight;
  float norm_eps = 0;
  int64_t rotation = 0;  // the ConvRot group size, or 0
};

// y = residual + residual_scale * (product + bias), in float32, then one cast.
struct Epilogue {
  MutableMatrix y;
  Matrix bias;
  Matrix residual;
  Matrix residual_scale;
};

// The weights share one input, so they agree in K, in their groups and in their format.
// Their outputs stand side by side.
struct Linear {
  int64_t m = 0;
  Prologue prologue;
  std::vector<Weight> weights;
  Epilogue epilogue;
};

struct Quantize {
  Matrix w;
  int64_t n = 0;
  int64_t k = 0;
  int64_t rotation = 0;
  int64_t groups = 1;
  bool per_tensor = false;
  char* codes = nullptr;    // [n, k]
  float* scales = nullptr;  // [n, groups], or one
  int64_t seed = 0;  // above 0, rounds up with the probability of the fraction; on the CPU only
};

struct QuantizeLowBits {
  Quantize rows;  // with one scale a row; its `codes` are the bit planes
  Format format = Format::kW4;
  int64_t group_size = 16;
  Matrix codebook;  // ascending; optional
  char* group_scales = nullptr;
};

// Attention of `tokens` new positions in each of `batch` sequences. Every tensor is dense float32.
struct Attention {
  const float* qkv = nullptr;       // [batch, tokens, heads + 2 kv_heads, head_dim]
  float* cache = nullptr;           // [batch, 2, kv_heads, capacity, head_dim]
  float* y = nullptr;               // [batch, tokens, heads, head_dim]
  const int64_t* starts = nullptr;  // [batch]: the position of each sequence's first new token
  const float* rope = nullptr;      // [position, head_dim]: cosines, then sines
  Matrix q_norm;
  Matrix k_norm;
  float norm_eps = 0;
  float scale = 1;
  int64_t batch = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t capacity = 0;
  int64_t look_back = 0;  // position p sees p - look_back to p + look_ahead
  int64_t look_ahead = 0;
};

// Full attention within each run of consecutive tokens. Every tensor is dense float32. With two
// pairs of queries and keys, the second pair's softmax is subtracted from the first's.
struct WindowAttention {
  const float* qkv = nullptr;       // [tokens, (q, k, v) or (q, k, v, q2, k2), heads, head_dim]
  float* y = nullptr;               // [tokens, heads, head_dim]
  const int64_t* bounds = nullptr;  // [windows + 1]: each window's first token, then the end
  const float* norms = nullptr;     // [2, 3, head_dim]: dynamic tanh of queries and keys; optional
  const float* rope = nullptr;      // [position in the window, rotary_dim]: cosines, then sines
  int64_t windows = 0;
  int64_t longest = 0;
  int64_t pairs = 1;
  int64_t heads = 0;
  int64_t head_dim = 0;    // a multiple of 16
  int64_t rotary_dim = 0;  // how many of a head's first elements RoPE rotates
};

// One head of scaled dot-product attention. Each row is a token.
struct AttentionHead {
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix mask;  // [queries, keys]: added to the scores, or as kInt8, 0 where hidden; optional
  MutableMatrix y;
};

// softmax(scale q k^T + mask) v for each head. A query that sees no key gives zeros.
struct ScaledDotProduct {
  const AttentionHead* heads = nullptr;
  int64_t head_count = 0;
  int64_t group = 1;  // this many consecutive heads share their keys and values
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  float scale = 1;
  bool is_causal = false;     // query i sees keys 0 to i
  bool mask_is_flat = false;  // its first column stands for every key
};

// One matrix of a Modulate. The last three are optional.
struct ModulatedRows {
  Matrix x;
  MutableMatrix y;
  Matrix gain;
  Matrix shift;
  Matrix partner_gain;
};

// With n as the prologue of a row, y = n gain + partner(n) partner_gain + shift. Each element's
// partner is its neighbour in a pair, or else the same element of the row's other half. That covers
// norms with their modulation, and both kinds of RoPE.
struct Modulate {
  Prologue prologue;  // its x is not used
  const ModulatedRows* matrices = nullptr;
  int64_t count = 0;
  int64_t rows = 0;  // in each
  int64_t width = 0;
  bool pairs_halves = false;
};

// A causal convolution. Every tensor is dense float32. With `upsample` above 1, that many
// consecutive rows of the weight make one output channel, and their results alternate in time.
struct Conv {
  const float* x = nullptr;         // [inputs, length]
  const float* history = nullptr;   // [inputs, (taps - 1) dilation]: the columns before x
  const float* weight = nullptr;    // [rows, inputs, taps]
  const float* bias = nullptr;      // [rows / upsample]
  const float* snake = nullptr;     // [2, inputs], for x + sin(x snake[0])^2 snake[1]; optional
  const float* residual = nullptr;  // like y; optional, and only without upsampling
  float* y = nullptr;               // [rows / upsample, length upsample]
  int64_t inputs = 0;
  int64_t length = 0;
  int64_t rows = 0;
  int64_t taps = 1;
  int64_t dilation = 1;
  int64_t upsample = 1;
};

// These helpers are static so that each instruction set's file compiles a copy of its own. The
// linker could otherwise hand the AVX-512 copy to a machine without AVX-512.
static constexpr int64_t element_bytes(DType dtype) {
  if (dtype == DType::kInt8) return 1;
  return dtype == DType::kFloat32 ? 4 : 2;
}
static constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

static constexpr bool is_gated(Activation activation) {
  return activation == Activation::kSwiGlu || activation == Activation::kGeGluTanh;
}

static constexpr bool needs_moments(Activation activation) {
  return activation == Activation::kRmsNorm || activation == Activation::kLayerNorm;
}

// One radix-4 stage of ConvRot. Every back end rounds in this order.
template <class T>
static constexpr void butterfly(T& a, T& b, T& c, T& d) {
  const T front = a + b;
  const T back = c + d;
  const T front_step = a - b;
  const T back_step = c - d;
  a = front + back_step;
  b = front - back_step;
  c = back + front_step;
  d = back - front_step;
}

// Not the macro NAN, which torch's headers undefine on Windows.
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// The scale that maps this largest magnitude to 127; NaN if it is not finite.
static constexpr float scale_for(float magnitude) {
  const float scale = magnitude / 127 > 1e-30F ? magnitude / 127 : 1e-30F;
  return magnitude <= FLT_MAX ? scale : kNaN;
}

// A token's own position, and the keys that it sees.
struct Window {
  int64_t position;
  int64_t first;
  int64_t count;
};

static constexpr Window window_of(const Attention& a, int64_t sequence, int64_t token) {
  const int64_t position = a.starts[sequence] + token;
  const int64_t first = position - lesser(position, a.look_back);
  return {position, first, position + lesser(a.tokens - 1 - token, a.look_ahead) + 1 - first};
}

// One head of qkv, counting the queries, then the keys, then the values.
static constexpr const float* projected(const Attention& a, int64_t row, int64_t head) {
  return a.qkv + (row * (a.heads + 2 * a.kv_heads) + head) * a.head_dim;
}

// Part 0 is the keys, and part 1 the values.
static constexpr float* cached(const Attention& a, int64_t sequence, int64_t part, int64_t head,
                               int64_t position) {
  return a.cache +
         (((sequence * 2 + part) * a.kv_heads + head) * a.capacity + position) * a.head_dim;
}

template <class Byte>
static constexpr Byte* address(const BasicMatrix<Byte>& matrix, int64_t row, int64_t column = 0) {
  return matrix.data + row * matrix.row_bytes + column * element_bytes(matrix.dtype);
}

}  // namespace int8
