// Hopper's kernels for `linear`. This header needs no CUDA.
#pragma once

#include "problems/gemm/tiled_gemm.h"

namespace latens::sm90 {

// Whether there is one plain token, and TMA can read w.
bool suits_gemv(const Gemm& gemm, int sms);
void multiply_gemv(const Gemm& gemm, Stream stream);

TiledKernel tiled_kernel(const Gemm& gemm);

// Whether both operands are FP8, laid out for TMA, and large enough.
bool suits_fp8_cores(const Gemm& gemm, int sms);
void multiply_fp8(const Gemm& gemm, Stream stream);

}  // namespace latens::sm90
