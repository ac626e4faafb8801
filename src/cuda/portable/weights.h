// quantize, dequantize and linear on sm_80 and later. This header needs no CUDA.
// Arguments are already checked, and the tensors' device is current.
#pragma once

#include "schedule/product.h"

namespace latens::portable {

// Of a plain matrix. It is NaN if any element is. It waits for `stream`.
float largest_magnitude(const MatrixView& x, Stream stream);
// NVFP4's global scale is already in `to`.
void quantize(const MatrixView& from, const MatrixView& to, Method method, Stream stream);
void dequantize(const MatrixView& from, const MatrixView& to, Stream stream);

std::size_t linear_workspace_size(const Product& product);
void linear(const Product& product, void* workspace, Stream stream);

}  // namespace latens::portable
