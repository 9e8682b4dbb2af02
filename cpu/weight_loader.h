// Gives each task its rows in a format that the form's kernels take. Low-bit rows are unpacked into
// the worker's own buffer, and any others are left where they are.
#pragma once

#include "core/low_bits.h"
#include "cpu/forms/form.h"

namespace int8::cpu {

// Rows of a low-bit weight as an INT8 weight of their own, whose codes are to be in `codes`.
inline Weight int8_view(const Weight& weight, int64_t first, int64_t count,
                        const MutableMatrix& codes) {
  const Matrix scale = {address(weight.scale, first), DType::kFloat32, weight.scale.row_bytes};
  return {Format::kInt8, {codes.data, DType::kInt8, codes.row_bytes}, scale, count, weight.k};
}

class WeightLoader {
 public:
  explicit WeightLoader(const Call& call)
      : backend_(call.context.backend),
        unpacks_(is_low_bit(call.shape.format) && call.plan.form != &kLowBitForm),
        row_bytes_(call.shape.k + kRowPadding),  // keeps rows off the same cache sets
        buffers_(call.scratch.arrays<char>(unpacks_ ? call.plan.workers : 0,
                                           call.plan.task_rows * row_bytes_)) {}

  // The rows may refer to `view`, which must then outlive them.
  WeightRows load(const Task& task, Weight& view) const {
    const WeightRows& rows = task.rows;
    if (!unpacks_) return rows;
    const int64_t count = rows.end - rows.begin;
    const MutableMatrix codes = {buffers_[task.worker], DType::kInt8, row_bytes_};
    if (!task.has_same_rows) backend_.low_bits.unpack(*rows.weight, rows.begin, count, codes);
    view = int8_view(*rows.weight, rows.begin, count, codes);
    return {&view, 0, count, rows.column + rows.begin, count};
  }

 private:
  const Backend& backend_;
  bool unpacks_;
  int64_t row_bytes_;
  Arrays<char> buffers_;
};

}  // namespace int8::cpu
