// Which back ends this CPU can run, and which of them serves.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/backend.h"

namespace int8::cpu {

struct Candidate {
  Backend backend;        // only its name, unless it is supported
  bool is_supported;      // this CPU and its operating system have its instructions
  const char* objection;  // why it cannot serve; empty if it can
};

// Every back end of this build, best first.
const std::vector<Candidate>& candidates();
std::vector<const Backend*> supported_backends();
// Those that also pass the known-answer test.
std::vector<const Backend*> usable_backends();

bool passes_known_answer_test(const Backend& backend);

// The back end that serves every thread: the best usable one, unless another was selected.
// Null if none is usable.
const Backend* active_backend();

// Returns false, and changes nothing, if no usable back end has this name.
bool select_backend(std::string_view name);

}  // namespace int8::cpu
