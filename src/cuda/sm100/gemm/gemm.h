// `linear` on Blackwell. This header needs no CUDA.
#pragma once

#include "problems/gemm/tiled_gemm.h"

namespace latens::sm100 {

// Whether the tensor core can read both operands as they lie, and there are tokens enough to do so.
bool suits_native(const Gemm& gemm);
void multiply_native(const Gemm& gemm, Stream stream);

// For any other GEMM.
TiledKernel tiled_kernel(const Gemm& gemm);

}  // namespace latens::sm100
