// This header needs no CUDA.
#pragma once

#include "problems/transform/kernels.h"

namespace latens::portable {

void run(const transform::Kernel& kernel, Stream stream);

}  // namespace latens::portable
