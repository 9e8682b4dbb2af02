// How a product is cut up: a pure function of its shape, the back end and the thread count.
#pragma once

#include "cpu/backend.h"

namespace int8::cpu {

struct FormType;

struct Shape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 1;
  Format format = Format::kInt8;
  int64_t row_bytes = k;  // of the weight as it is stored

  [[nodiscard]] int64_t padded_k() const { return round_up(greater(k, 1), kRowPadding); }
};

// The tokens are prepared a slab at a time, and a slab is cut into batches. A task is one kernel
// call: it multiplies `task_rows` rows of each stripe by one batch.
struct Plan {
  const FormType* form = nullptr;
  int64_t workers = 1;
  int64_t slab_tokens = 0;
  int64_t batch_tokens = 0;
  int64_t stripes = 1;
  int64_t task_rows = 0;

  [[nodiscard]] int64_t stripe_rows(int64_t n) const { return ceil_div(n, stripes); }
  [[nodiscard]] int64_t row_tasks(int64_t n) const { return ceil_div(stripe_rows(n), task_rows); }
};

Plan plan_linear(const Backend& backend, const Shape& shape, int64_t threads);

}  // namespace int8::cpu
