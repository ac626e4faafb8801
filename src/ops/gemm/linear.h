// What other operations need of `linear`.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens {

// Checks the operands.
Gemm gemm_of(const Linear& operands);

}  // namespace latens
