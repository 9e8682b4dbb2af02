// The back end that serves, on PyTorch's intra-op threads.
#pragma once

#include "cpu/operators.h"

namespace int8 {

cpu::ThreadPool torch_pool();
cpu::Context cpu_context();

}  // namespace int8
