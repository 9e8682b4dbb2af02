// The back ends under test: those that this CPU supports, and AMX over a model of its tiles.
#pragma once

#include <gtest/gtest.h>

#include "cpu/dispatch.h"

namespace int8::cpu {

Backend with_modelled_amx(Backend backend);  // cpu/isa/amx.cpp, compiled against modelled/

namespace testing {

inline const Backend& modelled_amx() {
  static const Backend backend = [] {
    Backend made = with_modelled_amx(*supported_backends().front());
    made.name = "modelled_amx";
    return made;
  }();
  return backend;
}

inline std::vector<const Backend*> tested_backends() {
  std::vector<const Backend*> backends = supported_backends();
  backends.push_back(&modelled_amx());
  return backends;
}

class EachBackend : public ::testing::TestWithParam<const Backend*> {};

}  // namespace testing
}  // namespace int8::cpu
