// The driver of norms, activations and RoPE that stand outside a linear layer.
#include "cpu/each_row.h"

namespace int8::cpu {

void modulate(const Context& context, const Modulate& problem) {
  const int64_t total = problem.count * problem.rows;
  for_each_row(context, total, problem.width, [&](int64_t index, float* values) {
    const ModulatedRows& rows = problem.matrices[index / problem.rows];
    Prologue prologue = problem.prologue;
    prologue.x = rows.x;
    context.backend.load_row(prologue, index % problem.rows, problem.width, values);
    context.backend.modulate(problem, rows, index % problem.rows, values);
  });
}

}  // namespace int8::cpu
