// Turns rows of bytes into [K / 4][row][4], the layout in which one vector spans rows.
#pragma once

#include "cpu/simd/memory.h"

namespace int8::cpu {

static INT8_INLINE int32_t quad_at(const char* bytes) {
  int32_t quad = 0;
  std::memcpy(&quad, bytes, sizeof quad);
  return quad;
}

// Writes change(quads) for kLanes rows of k bytes, padded with zeros, into their lanes of a layout
// that is `width` rows wide.
template <class V, class Row, class Change>
INT8_INLINE void interleave_rows(Row row_at, int64_t k, int64_t width, char* out, Change change) {
  const char* rows[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = row_at(i);
  const auto step = [&](auto read) INT8_INLINE_LAMBDA {
    V quads[kLanes];
    INT8_UNROLL
    for (int i = 0; i < kLanes; ++i) quads[i] = read(i);
    V::transpose(quads);
    INT8_UNROLL
    for (int q = 0; q < kLanes; ++q, out += 4 * width) change(quads[q]).store(out);
  };
  int64_t at = 0;
  for (; at + 4 * kLanes <= k; at += 4 * kLanes) {
    step([&](int i) INT8_INLINE_LAMBDA { return V::load(rows[i] + at); });
  }
  if (at < k) {
    char tails[kLanes][4 * kLanes] = {};
    for (int i = 0; i < kLanes; ++i) std::memcpy(tails[i], rows[i] + at, k - at);
    step([&](int i) INT8_INLINE_LAMBDA { return V::load(tails[i]); });
  }
}

template <class V, class Row>
INT8_INLINE void interleave_rows(Row row_at, int64_t k, int64_t width, char* out) {
  interleave_rows<V>(row_at, k, width, out, [](const V& same) { return same; });
}

}  // namespace int8::cpu
