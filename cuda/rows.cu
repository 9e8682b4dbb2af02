// Kernels that go along rows: quantising tokens and weights, dequantising, and wide rotations.
#include "cuda/kernels/rows.cuh"
#include "cuda/launches.h"

namespace int8::cuda {
namespace {

// The chunk that this warp takes, of rows [0, rows).
struct Place {
  int64_t row;
  int64_t at;
};

INT8_DEVICE Place own_chunk(int64_t k) {
  const int64_t unit = block_index() * kWarps + warp_index();
  const int64_t chunks = ceil_div(k, kChunk);
  return {unit / chunks, unit % chunks * kChunk + int64_t{kRun} * lane_index()};
}

int64_t blocks_for_chunks(int64_t rows, int64_t k) {
  return ceil_div(rows * ceil_div(k, kChunk), kWarps);
}

struct WriteRows {
  Source source;
  int64_t rows;
  MutableMatrix out;
};

INT8_KERNEL void write_rows(WriteRows a) {
  await_earlier_kernels();
  const Prologue& p = a.source.prologue;
  const auto [row, at] = own_chunk(a.source.k);
  if (row >= a.rows) return;
  Run v;
  source_values(a.source, row, at, row_moments(p, row, a.source.k), v);
  store_run(v, a.out, row, at, a.source.k - at);
}

struct RotateFar {
  float* values;
  int64_t quads;
  int64_t stride;
};

INT8_KERNEL void rotate_far(RotateFar a) {
  await_earlier_kernels();
  const int64_t quad = block_index() * kThreads + thread_index();
  if (quad >= a.quads) return;
  float* v = a.values + quad / a.stride * 4 * a.stride + quad % a.stride;
  butterfly(v[0], v[a.stride], v[2 * a.stride], v[3 * a.stride]);
}

Prologue materialize_source(const Context& context, const Source& source, int64_t rows) {
  void* values = context.allocate(rows * source.k * 4);
  const MutableMatrix out = {static_cast<char*>(values), DType::kFloat32, source.k * 4};
  launch(context, write_rows, blocks_for_chunks(rows, source.k), 0, {source, rows, out});
  const int64_t quads = rows * source.k / 4;
  for (int64_t stride = kNearRotation; stride < source.prologue.rotation; stride *= 4) {
    launch(context, rotate_far, ceil_div(quads, kThreads), 0,
           {static_cast<float*>(values), quads, stride});
  }
  Prologue plain;
  plain.x = {out.data, out.dtype, out.row_bytes};
  return plain;
}

struct QuantizeTokens {
  Source source;
  Codes codes;
  int64_t block_rows;
};

INT8_KERNEL void quantize_token_rows(QuantizeTokens a) {
  await_earlier_kernels();
  const int64_t first = block_index() * a.block_rows;
  const Codes own = {a.codes.data + first * a.codes.row_bytes, a.codes.row_bytes,
                     a.codes.scales + first, lesser(a.block_rows, a.codes.m - first)};
  quantize_rows(a.source, first, own, *static_cast<RowStatistics*>(shared_memory()));
}

// A weight's scale may span any part of a row, or all rows, so the largest magnitudes meet in
// memory.
struct QuantizeWeight {
  Source source;
  Quantize q;
  uint32_t* largest;
};

template <bool Encode>
INT8_KERNEL void quantize_weight(QuantizeWeight a) {
  await_earlier_kernels();
  const Quantize& q = a.q;
  const auto [row, at] = own_chunk(q.k);
  if (row >= q.n) return;
  Run v;
  source_values(a.source, row, at, {}, v);
  const int64_t place = q.per_tensor ? 0 : row * q.groups + at / (q.k / q.groups);
  if constexpr (Encode) {
    if (at < q.k)
      store_words(encode(v, scale_for(float_from_bits(a.largest[place]))), q.codes + row * q.k + at,
                  q.k - at);
  } else {
    const uint32_t own = q.groups == 1 ? warp_max(largest_magnitude(v)) : largest_magnitude(v);
    if (at < q.k && (q.groups > 1 || lane_index() == 0)) atomic_max(a.largest + place, own);
  }
}

struct WriteScales {
  const uint32_t* largest;
  float* scales;
  int64_t count;
};

INT8_KERNEL void write_scales(WriteScales a) {
  await_earlier_kernels();
  const int64_t i = block_index() * kThreads + thread_index();
  if (i < a.count) a.scales[i] = scale_for(float_from_bits(a.largest[i]));
}

}  // namespace

Prologue materialize(const Context& context, const Prologue& prologue, int64_t m, int64_t k) {
  return materialize_source(context, {prologue, k, {}, 0}, m);
}

Prologue with_near_rotation(const Context& context, const Prologue& prologue, int64_t m,
                            int64_t k) {
  return prologue.rotation > kNearRotation ? materialize(context, prologue, m, k) : prologue;
}

Codes quantize_tokens(const Context& context, const Prologue& prologue, int64_t m, int64_t k) {
  const Codes codes = {static_cast<char*>(context.allocate(m * code_row_bytes(k))),
                       code_row_bytes(k), static_cast<float*>(context.allocate(m * 4)), m};
  // As many rows as give each warp one chunk, so that up to K = 4096 nothing is computed twice.
  const int64_t block_rows = greater(1, kWarps / greater(1, ceil_div(k, kChunk)));
  launch(context, quantize_token_rows, ceil_div(m, block_rows), sizeof(RowStatistics),
         {{prologue, k, {}, 0}, codes, block_rows});
  return codes;
}

void quantize(const Context& context, const Quantize& problem) {
  const int64_t count = problem.per_tensor ? 1 : problem.n * problem.groups;
  if (count == 0) return;
  Prologue prologue;
  prologue.x = problem.w;
  prologue.rotation = problem.rotation;
  const QuantizeWeight arguments = {
      {with_near_rotation(context, prologue, problem.n, problem.k), problem.k, {}, 0},
      problem,
      static_cast<uint32_t*>(context.allocate(count * 4))};
  fill_zeros(context, arguments.largest, count * 4);
  const int64_t blocks = blocks_for_chunks(problem.n, problem.k);
  launch(context, quantize_weight<false>, blocks, 0, arguments);
  launch(context, quantize_weight<true>, blocks, 0, arguments);
  launch(context, write_scales, ceil_div(count, kThreads), 0,
         {arguments.largest, problem.scales, count});
}

void dequantize(const Context& context, const Weight& weight, int64_t rotation,
                const MutableMatrix& out) {
  Source source = {{weight.values, Activation::kNone, {}, 0, rotation},
                   weight.k,
                   weight.scale,
                   weight.k / weight.groups};
  if (rotation > kNearRotation)
    source = {materialize_source(context, source, weight.n), weight.k, {}, 0};
  launch(context, write_rows, blocks_for_chunks(weight.n, weight.k), 0, {source, weight.n, out});
}

}  // namespace int8::cuda
