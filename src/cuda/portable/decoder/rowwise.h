// The decoder's small kernels on a GPU. This header needs no CUDA.
#pragma once

#include "problems/decoder/rowwise.h"

namespace latens::portable {

void run(const rowwise::Kernel& kernel, Stream stream);

}  // namespace latens::portable
