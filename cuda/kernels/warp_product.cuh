// One warp's INT8 product on tensor cores, straight from row-major weights and codes.
//
// An integer sum may take its terms in any order. So of each 64 inputs a lane loads 16 consecutive
// bytes of its token and of its weight row, and four instructions take one word of each.
#pragma once

#include "cuda/kernels/epilogue.cuh"

namespace int8::cuda {

// TokenTiles x RowTiles tiles of 8 x 8, from `token` and `row`. Steps x 64 inputs are loaded at
// once.
template <int TokenTiles, int RowTiles, int Steps>
class WarpProduct {
 public:
  using Sums = int32_t[TokenTiles][RowTiles][2];

  INT8_DEVICE WarpProduct(const Product& product, int64_t token, int64_t row)
      : p_(product), token_(token + lane_index() / 4), row_(row) {}

  // The exact sums over inputs [begin, end), where begin is a multiple of 16.
  INT8_DEVICE void sum(int64_t begin, int64_t end, Sums& sums) const {
    INT8_UNROLLED
    for (int i = 0; i < 2 * TokenTiles * RowTiles; ++i)
      sums[i / 2 / RowTiles][i / 2 % RowTiles][i % 2] = 0;
    for (int64_t base = begin; base < end; base += int64_t{64} * Steps) {
      const int64_t first = base + int64_t{16} * (lane_index() % 4);
      Words weights[Steps][RowTiles];
      INT8_UNROLLED
      for (int i = 0; i < Steps * RowTiles; ++i) {
        const int64_t at = first + int64_t{64} * (i / RowTiles);
        // Past the edge a row or token is repeated, and the epilogue drops the repeats.
        const int64_t row =
            lesser(row_ + int64_t{8} * (i % RowTiles) + lane_index() / 4, p_.weight.n - 1);
        weights[i / RowTiles][i % RowTiles] =
            load_words(address(p_.weight.values, row, at), end - at);
      }
      INT8_UNROLLED
      for (int i = 0; i < Steps * TokenTiles; ++i) {
        const int t = i % TokenTiles;
        const int64_t at = first + int64_t{64} * (i / TokenTiles);
        const char* codes =
            p_.codes.data + lesser(token_of(t), p_.codes.m - 1) * p_.codes.row_bytes;
        const Words tokens = at < end ? as<Words>(codes + at) : Words{};
        INT8_UNROLLED
        for (int j = 0; j < 4 * RowTiles; ++j) {
          mma_8x8x16(sums[t][j % RowTiles], tokens.word[j / RowTiles],
                     weights[i / TokenTiles][j % RowTiles].word[j / RowTiles]);
        }
      }
    }
  }

  INT8_DEVICE void store(const Sums& sums) const {
    store_totals([&](int t, int pair, int j) { return static_cast<float>(sums[t][pair][j]); });
  }

  // The whole product, for any form of scale.
  INT8_DEVICE void run() const {
    const int64_t groups = p_.weight.groups;
    const int64_t run = p_.weight.k / groups;
    float totals[TokenTiles][RowTiles][2] = {};
    for (int64_t group = 0; group < groups; ++group) {
      Sums sums;
      sum(group * run, (group + 1) * run, sums);
      INT8_UNROLLED
      for (int i = 0; i < 2 * RowTiles; ++i) {
        const int pair = i / 2;
        const int64_t row = lesser(row_of(pair) + i % 2, p_.weight.n - 1);
        const float scale = groups == 1 ? 1 : as<float>(address(p_.weight.scale, row, group));
        INT8_UNROLLED
        for (int t = 0; t < TokenTiles; ++t) {
          float& total = totals[t][pair][i % 2];
          total = fmaf(static_cast<float>(sums[t][pair][i % 2]), scale, total);
        }
      }
    }
    store_totals([&](int t, int pair, int j) { return totals[t][pair][j]; });
  }

 private:
  [[nodiscard]] INT8_DEVICE int64_t token_of(int t) const { return token_ + int64_t{8} * t; }
  [[nodiscard]] INT8_DEVICE int64_t row_of(int pair) const {
    return row_ + (8 * pair + 2 * (lane_index() % 4));
  }

  template <class Total>
  INT8_DEVICE void store_totals(Total total) const {
    finish<TokenTiles, RowTiles>(
        p_, [&](int t) { return token_of(t); }, [&](int pair) { return row_of(pair); }, total);
  }

  const Product& p_;
  int64_t token_;
  int64_t row_;
};

}  // namespace int8::cuda
