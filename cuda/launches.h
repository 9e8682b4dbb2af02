// The launches that the operators are made of. Each is defined beside its kernel.
#pragma once

#include "cuda/operators.h"

namespace int8::cuda {

// The prologue's result as plain float32 rows in temporary memory.
Prologue materialize(const Context& context, const Prologue& prologue, int64_t m, int64_t k);

// The same prologue if one warp can do its rotation, and otherwise its materialised result.
Prologue with_near_rotation(const Context& context, const Prologue& prologue, int64_t m, int64_t k);

// These take a prologue from with_near_rotation().
Codes quantize_tokens(const Context& context, const Prologue& prologue, int64_t m, int64_t k);
void decode(const Context& context, const Prologue& prologue, const Linear& problem);

void gemm_direct(const Context& context, const Product& product);
// `product.codes` gives only M.
void gemm_float(const Context& context, const Matrix& x, const Product& product);

}  // namespace int8::cuda
