// Up to 16 tokens: the prologue, rotation, quantising, product and epilogue in one launch.
//
// Each block quantises the tokens into its own shared memory, while its first weights are on their
// way to L2. It then takes tiles of eight weight rows. Where there are too few tiles to fill the
// card, several warps share the K of each. Tokens that do not fit are quantised by an earlier
// launch.
#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/warp_product.cuh"
#include "cuda/launches.h"

namespace int8::cuda {
namespace {

constexpr int kMaxWeights = 3;  // in one launch: query, key and value

struct Decode {
  Source source;
  Product first;  // with no codes, the block makes them
  Weight others[kMaxWeights - 1];
  int64_t tiles;
  int split;
};

struct alignas(16) Shared {
  RowStatistics statistics;
  float scales[kMaxDecodeTokens];
  int32_t partial[kWarps][4][32];
};

// Makes `product` that of the weight which holds this tile, and returns the tile's first row in it.
INT8_DEVICE int64_t locate(const Decode& a, int64_t tile, Product& product) {
  product.weight = a.first.weight;
  product.column = a.first.column;
  INT8_UNROLLED
  for (const Weight& next : a.others) {
    if (tile >= ceil_div(product.weight.n, 8)) {
      tile -= ceil_div(product.weight.n, 8);
      product.column += product.weight.n;
      product.weight = next;
    }
  }
  return 8 * tile;
}

// Adds the sums of each team of `split` warps into those of its first.
template <int TokenTiles>
INT8_DEVICE void add_across_warps(int32_t (&sums)[TokenTiles][1][2], int split, Shared& shared) {
  INT8_UNROLLED
  for (int i = 0; i < 2 * TokenTiles; ++i)
    shared.partial[warp_index()][i][lane_index()] = sums[i / 2][0][i % 2];
  sync_block();
  for (int other = 1; other < split && warp_index() % split == 0; ++other) {
    INT8_UNROLLED
    for (int i = 0; i < 2 * TokenTiles; ++i)
      sums[i / 2][0][i % 2] += shared.partial[warp_index() + other][i][lane_index()];
  }
  sync_block();
}

template <int TokenTiles>
INT8_KERNEL void decode_kernel(Decode a) {
  const int teams = kWarps / a.split;
  const int team = warp_index() / a.split;
  const int64_t k = a.source.k;
  const int64_t share = round_up(ceil_div(k, a.split), 64);
  const int64_t begin = lesser(k, warp_index() % a.split * share);
  const int64_t end = lesser(k, begin + share);
  Product product = a.first;

  if (const int64_t tile = block_index() * teams + team; tile < a.tiles) {
    const int64_t row = locate(a, tile, product) + lane_index() / 4;
    for (int64_t at = begin + int64_t{128} * (lane_index() % 4); at < lesser(end, begin + 2048);
         at += 512) {
      prefetch(address(product.weight.values, lesser(row, product.weight.n - 1), at));
    }
  }
  await_earlier_kernels();
  Shared& shared = *static_cast<Shared*>(shared_memory());
  if (product.codes.data == nullptr) {
    product.codes.data = static_cast<char*>(shared_memory()) + sizeof(Shared);
    product.codes.scales = shared.scales;
    quantize_rows(a.source, 0, product.codes, shared.statistics);
  }

  for (int64_t base = block_index() * teams; base < a.tiles; base += block_count() * teams) {
    // A team without a tile of its own must still reach the barriers.
    const bool live = base + team < a.tiles;
    const int64_t row = locate(a, lesser(base + team, a.tiles - 1), product);
    const WarpProduct<TokenTiles, 1, 4> warp(product, 0, row);
    if (product.weight.groups > 1) {
      if (live) warp.run();
      continue;
    }
    int32_t sums[TokenTiles][1][2];
    warp.sum(begin, live ? end : begin, sums);
    if (a.split > 1) add_across_warps(sums, a.split, shared);
    if (live && warp_index() % a.split == 0) warp.store(sums);
  }
}

}  // namespace

void decode(const Context& context, const Prologue& prologue, const Linear& problem) {
  const Weight& any = problem.weights[0];
  Decode a = {{prologue, any.k, {}, 0},
              {{nullptr, code_row_bytes(any.k), nullptr, problem.m}, {}, 0, problem.epilogue},
              {},
              0,
              1};
  for (size_t first = 0; first < problem.weights.size(); first += kMaxWeights) {
    int64_t columns = 0;
    a.tiles = 0;
    for (size_t i = 0; i < kMaxWeights; ++i) {
      const Weight weight =
          first + i < problem.weights.size() ? problem.weights[first + i] : Weight{};
      (i == 0 ? a.first.weight : a.others[i - 1]) = weight;
      a.tiles += ceil_div(weight.n, 8);
      columns += weight.n;
    }
    const DecodePlan plan = plan_decode(context.card, problem.m, a.tiles, any.k, any.groups);
    if (!plan.fused && first == 0)
      a.first.codes = quantize_tokens(context, prologue, problem.m, any.k);
    a.split = plan.split;
    launch(context, problem.m <= 8 ? decode_kernel<1> : decode_kernel<2>, plan.blocks,
           static_cast<int64_t>(sizeof(Shared)) + plan.shared_bytes, a);
    a.first.column += columns;
  }
}

}  // namespace int8::cuda
