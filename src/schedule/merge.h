// One checked merge, as every backend receives it.
#pragma once

#include <span>

#include "core/common.h"

namespace latens {

// `out` is [tokens, heads, dim] in BF16, FP16 or float32, and `lse` is float32 [tokens, heads].
struct Result {
  Rows out;
  Rows lse;
};

struct Merge {
  std::span<const Result> parts;  // in host memory
  Result merged;                  // its `lse.data` may be null
  int64_t tokens = 0;
  int heads = 0;
  int dim = 0;
};

}  // namespace latens
