// AMX. It gives the right results on Emerald Rapids, but has been neither timed nor tuned.
//
// Rows of weights as stored are the left tiles, and a panel's [K / 4][token][4] is the layout of
// the right ones. Both sides are signed, so there is no offset. A step multiplies 32 rows by 32
// tokens: four products for four loads.
#include "cpu/kernels/panel.h"
#include "cpu/simd/avx512.h"
#include "cpu/simd/tiles.h"

namespace int8::cpu {
namespace {

constexpr int64_t kTileRows = 16;
constexpr int64_t kTileBytes = 64;
// Tiles 0 to 3 hold the sums.
constexpr int kUpper = 4;
constexpr int kLower = 5;
constexpr int kFront = 6;
constexpr int kBack = 7;

// Any other library may configure this thread's tiles between two of our calls, so each call sets
// them up and gives them back.
class ConfiguredTiles {
 public:
  ConfiguredTiles() { tiles::configure(&kShapes); }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ConfiguredTiles& operator=(const ConfiguredTiles&) = delete;
  ~ConfiguredTiles() { tiles::release(); }

 private:
  struct alignas(64) Shapes {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

struct Amx {
  using Vec = INT8_ISA::Vec;
  static constexpr int kTokens = 64;
  static constexpr int kRows = 2 * kTileRows;
  static constexpr int tile_rows(int /*width*/) { return kRows; }

  static void interleave(const char* codes, int64_t row_bytes, int64_t padded_k, int64_t width,
                         char* panel) {
    interleave_rows<Vec>([=](int64_t token) { return codes + token * row_bytes; }, padded_k, width,
                         panel);
  }

  // At the weight's edges, the tiles come from a copy with zeros, so that nothing past it is read.
  static INT8_INLINE void load_weights(const PanelTile& tile, int64_t at) {
    int64_t stride = tile.rows[1] - tile.rows[0];
    const char* from = tile.rows[0] + at;
    alignas(64) char edge[kRows][kTileBytes];
    if (tile.end - at < kTileBytes || tile.rows[kRows - 1] - tile.rows[0] != (kRows - 1) * stride) {
      std::memset(edge, 0, sizeof edge);
      for (int r = 0; r < kRows; ++r) {
        std::memcpy(edge[r], tile.rows[r] + at, lesser(kTileBytes, tile.end - at));
      }
      from = *edge;
      stride = kTileBytes;
    }
    tiles::load<kUpper>(from, stride);
    tiles::load<kLower>(from + kTileRows * stride, stride);
  }

  static INT8_INLINE void look_ahead(const PanelTile& tile, int64_t at) {
    for (int r = 0; r < kRows && tile.is_first_visit; ++r)
      INT8_PREFETCH_L2(tile.next + at * kRows + r * kTileBytes);
    Lines& lines = *tile.lines;
    for (int i = 0; i < 4 && lines.count > 0; ++i, --lines.count, lines.next += lines.step) {
      INT8_PREFETCH_L2(lines.next);
    }
  }

  // Takes the 32 tokens from Token, or the last 16.
  template <int Width, int Token = 0>
  static void multiply(const PanelTile& tile, int32_t (*sums)[Width]) {
    constexpr bool kBoth = Token + kLanes < Width;
    constexpr int64_t kStride = int64_t{4} * Width;
    tiles::zero<0>();
    tiles::zero<1>();
    tiles::zero<2>();
    tiles::zero<3>();
    for (int64_t at = tile.begin; at < tile.end; at += kTileBytes) {
      const char* codes = tile.panel + at * Width + int64_t{4} * Token;
      load_weights(tile, at);
      tiles::load<kFront>(codes, kStride);
      tiles::multiply_add<0, kUpper, kFront>();
      tiles::multiply_add<1, kLower, kFront>();
      if constexpr (kBoth) {
        tiles::load<kBack>(codes + kTileBytes, kStride);
        tiles::multiply_add<2, kUpper, kBack>();
        tiles::multiply_add<3, kLower, kBack>();
      }
      if constexpr (Token == 0) look_ahead(tile, at);
    }
    tiles::store<0>(&sums[0][Token], kStride);
    tiles::store<1>(&sums[kTileRows][Token], kStride);
    if constexpr (kBoth) {
      tiles::store<2>(&sums[0][Token + kLanes], kStride);
      tiles::store<3>(&sums[kTileRows][Token + kLanes], kStride);
    }
    if constexpr (Token + 2 * kLanes < Width) multiply<Width, Token + 2 * kLanes>(tile, sums);
  }
};

void panel_on_tiles(const WeightRows& rows, const Tokens& tokens, const Epilogue& epilogue,
                    char* workspace, bool is_filled) {
  const ConfiguredTiles configured;
  panel<Amx>(rows, tokens, epilogue, workspace, is_filled);
}

int64_t multiply_in_tiles(int64_t rounds) {
  const ConfiguredTiles configured;
  for (int64_t round = 0; round < rounds; ++round) {
    tiles::multiply_add<0, kUpper, kFront>();
    tiles::multiply_add<1, kLower, kFront>();
    tiles::multiply_add<2, kUpper, kBack>();
    tiles::multiply_add<3, kLower, kBack>();
  }
  return rounds * 4 * kTileRows * kLanes * kTileBytes * 2;
}

}  // namespace

Backend with_amx(Backend backend) {
  backend.panel = panel_kernels<Amx>(0);
  backend.panel.multiply = panel_on_tiles;
  backend.multiply_in_registers = multiply_in_tiles;
  backend.dot.max_tokens = backend.dot.max_wide_tokens = 4;  // where SGLang changes over
  backend.packed = {};
  return backend;
}

}  // namespace int8::cpu
