// The arguments of the CPU kernels: pointers and sizes, with no knowledge of PyTorch.
//
// M counts activation rows (tokens), N weight rows (outputs) and K inputs. A caller's memory may
// have any alignment, and no kernel reads or writes outside it.
#pragma once

#include <cstdint>

namespace int8::cpu {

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

// One [N, K] weight as the checkpoint stores it.
struct Weight {
  Matrix values;
  Matrix scale;  // dense float32 [N, groups], or one scale (row_bytes 0); absent for float values
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 1;
};

// The gated activations read rows of 2K values, the gate first.
enum class Activation : uint8_t { kNone, kRmsNorm, kGelu, kGeluTanh, kSwiGlu, kGeGluTanh };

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

template <class Byte>
static constexpr Byte* address(const BasicMatrix<Byte>& matrix, int64_t row, int64_t column = 0) {
  return matrix.data + row * matrix.row_bytes + column * element_bytes(matrix.dtype);
}

}  // namespace int8::cpu
