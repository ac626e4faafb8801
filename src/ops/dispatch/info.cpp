// The build system defines these macros for this file alone, so that a new commit recompiles little.
#include "ops/dispatch/info.h"

namespace latens {

const char* version() { return LATENS_VERSION; }

const char* commit() { return LATENS_COMMIT; }

std::span<const int> built_architectures() {
  static const std::vector<int> architectures{LATENS_ARCHITECTURES};
  return architectures;
}

}  // namespace latens
