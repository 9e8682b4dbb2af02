// How a product is cut up: a pure function of its shape, the back end and the thread count.
#pragma once

#include "cpu/backend.h"

namespace int8::cpu {

enum class Form : uint8_t { kDot, kPanel, kPacked, kFloat };

struct Shape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 1;
  DType weight_dtype = DType::kInt8;
};

// The tokens are prepared a slab at a time, and a slab is cut into batches. A task is one kernel
// call: it multiplies `task_rows` rows of each stripe by one batch.
struct Plan {
  Form form = Form::kDot;
  int64_t workers = 1;
  int64_t slab_tokens = 0;
  int64_t batch_tokens = 0;
  int64_t prepared_together = 1;
  int64_t max_leftover_tokens = 0;
  int64_t task_rows = 0;
  int64_t workspace_bytes = 0;  // for each worker

  [[nodiscard]] bool is_striped() const { return form == Form::kDot || form == Form::kFloat; }
  [[nodiscard]] int64_t stripe_rows(int64_t n) const {
    return is_striped() ? ceil_div(n, kStripes) : n;
  }
  [[nodiscard]] int64_t row_tasks(int64_t n) const { return ceil_div(stripe_rows(n), task_rows); }
};

Plan plan_linear(const Backend& backend, const Shape& shape, int64_t threads);

}  // namespace int8::cpu
