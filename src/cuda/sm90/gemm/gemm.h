// Hopper's kernels for `linear`. This header needs no CUDA.
#pragma once

#include "problems/gemm/tiled_gemm.h"

namespace latens::sm90 {

// Whether there is one plain token, and bulk copies can read w.
bool suits_vector(const Product& product);
void multiply_vector(const Product& product, Stream stream);

TiledKernel tiled_kernel(const Product& product);

// Whether both operands are FP8, laid out for bulk copies, and large enough.
bool suits_fp8_cores(const Product& product);
void multiply_fp8(const Product& product, Stream stream);

}  // namespace latens::sm90
