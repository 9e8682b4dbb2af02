// Which back ends this CPU can run, and which of them serves.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/backend.h"

namespace int8::cpu {

// The back ends whose instructions this CPU and its operating system have, best first.
const std::vector<const Backend*>& supported_backends();

// Those of them that pass the known-answer test.
const std::vector<const Backend*>& usable_backends();

bool passes_known_answer_test(const Backend& backend);

// The back end that serves every thread: the best usable one, unless another was selected.
// Null if none is usable.
const Backend* active_backend();

// Returns false, and changes nothing, if no usable back end has this name.
bool select_backend(std::string_view name);

}  // namespace int8::cpu
