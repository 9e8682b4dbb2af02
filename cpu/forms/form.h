// A form is one way to lay out a product. It owns the prepared tokens and any other buffer that its
// kernels need, and does its step of each task for the driver, cpu/linear.cpp. None keeps a weight
// between calls.
#pragma once

#include <memory>

#include "cpu/operators.h"
#include "cpu/plan.h"
#include "cpu/scratch.h"

namespace int8::cpu {

inline constexpr int64_t kSlabBytes = 2 << 20;  // prepared tokens stay in the last-level cache

// The most that a form wants in each part of a plan, and the steps in which it takes them.
struct Tiling {
  int64_t slab_tokens;
  int64_t batch_tokens;
  int64_t token_step;
  int64_t task_rows;
  int64_t row_step;
  int64_t stripes = 1;
};

// What every step of one product shares.
struct Call {
  const Context& context;
  const Linear& problem;
  const Shape& shape;
  const Plan& plan;
  Scratch& scratch;
};

struct Task {
  WeightRows rows;
  int64_t batch;
  int64_t worker;
  bool has_same_rows;  // as this worker's last task
};

// Consecutive rows, as the dot form's kernels take them.
inline WeightRows as_stripes(WeightRows rows) {
  rows.stripe = ceil_div(rows.end - rows.begin, kStripes);
  rows.end = rows.begin + rows.stripe;
  return rows;
}

class Form {
 public:
  Form() = default;
  Form(const Form&) = delete;
  Form& operator=(const Form&) = delete;
  virtual ~Form() = default;

  // Takes tokens [first, first + count) of the call, and returns how many batches they make.
  virtual int64_t prepare(int64_t first, int64_t count) = 0;
  virtual void multiply(const Task& task) const = 0;
};

struct FormType {
  const char* name;
  bool (*suits)(const Backend& backend, const Shape& shape, int64_t workers);
  Tiling (*tiling)(const Backend& backend, const Shape& shape);
  std::unique_ptr<Form> (*make)(const Call& call);
};

template <class F>
constexpr FormType form_type(const char* name) {
  return {name, F::suits, F::tiling,
          [](const Call& call) -> std::unique_ptr<Form> { return std::make_unique<F>(call); }};
}

extern const FormType kFloatForm;
extern const FormType kLowBitForm;  // the only one whose kernels take low-bit codes
extern const FormType kDotForm;
extern const FormType kPanelForm;
extern const FormType kPackedForm;

}  // namespace int8::cpu
