// The CPU's quantize, dequantize and linear. Arguments are already checked.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens::cpu {

// Of a plain matrix. It is NaN if any element is.
float largest_magnitude(const MatrixView& x);
// NVFP4's global scale is already in `to`.
void quantize(const MatrixView& from, const MatrixView& to, Method method);
void dequantize(const MatrixView& from, const MatrixView& to);

std::size_t linear_workspace_size(const Gemm& gemm);
void linear(const Gemm& gemm, void* workspace);

}  // namespace latens::cpu
