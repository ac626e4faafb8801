// What this build holds, and what it finds on this machine.
#pragma once

#include <latens/attention.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace latens {

struct Gpu {
  std::string name;
  int compute_capability;          // as in sm_90
  std::optional<Backend> backend;  // the one that `auto` prefers; none if this build cannot run there
};

const char* version();
const char* commit();
std::span<const int> built_architectures();  // ascending
std::vector<Gpu> gpus();
// Why there are none, if the driver is too old for this build. Otherwise empty.
std::string driver_mismatch();

}  // namespace latens
